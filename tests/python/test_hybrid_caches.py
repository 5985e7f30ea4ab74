"""Models with sliding windows, recurrent states and compressed entries: what they keep, and for how long."""

import json
import os
import signal

import pytest

import texts
from checkpoints import HYBRIDS, edit_config, least_cache_bytes, random_tokens, write
from moiety import LLM, CheckpointError, InvalidArgumentError, SamplingParams

PARAMS = SamplingParams(seed=3, max_tokens=40, ignore_eos=True, logprobs=3)
LONG_CONTEXT = {"max_position_embeddings": 32768}


def complete(llm, prompt):
    return llm.generate({"prompt_token_ids": prompt}, PARAMS)[0]


@pytest.mark.parametrize("name", HYBRIDS)
def test_snapshots_outlive_abandoned_steps_and_other_ranks(name, written):
    prompt = random_tokens(300)
    with LLM(written(name)[0], enable_prefix_caching=False) as llm:
        expected = complete(llm, prompt)
    with LLM(written(name)[0], expert_only_ranks=1, max_num_batched_tokens=70, overlap="on") as llm:
        chunks = llm.stream({"prompt_token_ids": prompt}, PARAMS)
        tokens = next(chunks).token_ids
        os.kill(llm.ranks()[1].pid, signal.SIGKILL)
        tokens = tokens + [token for chunk in chunks for token in chunk.token_ids]
        assert tokens == expected.outputs[0].token_ids
        again = complete(llm, prompt)
        assert (again, again.num_cached_tokens) == (expected, 288)
        assert (llm.stats().failovers, llm.stats().replayed_requests) == (1, 0)


# As Qwen's: the prompt opens the reasoning, and a reply in the history has lost it.
DROPS_REASONING = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }};{% endfor %}"
    "<assistant><think>\n"
)
KEEPS_REPLIES = "{% for m in messages %}<{{ m.role }}>{{ m.content }};{% endfor %}<assistant>"


@pytest.mark.parametrize("template", [DROPS_REASONING, KEEPS_REPLIES], ids=["drops", "keeps"])
@pytest.mark.parametrize("name", HYBRIDS)
def test_each_turn_of_a_chat_computes_little_more_than_what_is_new(name, template, tmp_path):
    texts.write_byte_model(tmp_path, name, template, LONG_CONTEXT)
    params = SamplingParams(seed=1, max_tokens=30, ignore_eos=True, logprobs=1)
    messages, before, extras = [], 0, []
    with LLM(tmp_path, max_num_seqs=1) as llm:
        for turn in range(10):
            # The prompts end at many places in a page, and each is longer than what may be recomputed.
            messages.append({"role": "user", "content": "abcdefghij"[turn] * (270 + 3 * turn)})
            computed = llm.stats().computed_tokens
            (result,) = llm.chat(messages, params)
            length = len(result.prompt_token_ids)
            extras.append(llm.stats().computed_tokens - computed - (length - before) - (30 - 1))
            messages.append({"role": "assistant", "content": "Hm.</think>" + result.outputs[0].text})
            before = length
    print(f"tokens beyond the new ones and the last reply, by turn: {extras}")
    assert max(extras) < 48
    with LLM(tmp_path, enable_prefix_caching=False) as cold:
        assert cold.chat(messages[:-1], params) == [result]


# A token's BF16 keys and values in the one full layer.
@pytest.mark.parametrize(("name", "token_bytes"), [("gpt_oss", 2 * 44 * 2), ("qwen3_5_moe", 2 * 48 * 2)])
def test_only_full_layers_take_more_memory_for_a_longer_context(name, token_bytes, tmp_path):
    write(name, tmp_path, changes=LONG_CONTEXT)
    short, long = (least_cache_bytes(model=tmp_path, max_model_len=length) for length in (1008, 6000))
    assert long - short == (6000 - 1008) * token_bytes
    prompt = random_tokens(6000 - 40)
    with LLM(tmp_path, kv_cache_memory_bytes=long) as tight, LLM(tmp_path) as roomy:
        assert tight.engine.max_model_len == 6000
        assert complete(tight, prompt) == complete(roomy, prompt)
        assert tight.stats().preemptions == 0
        assert complete(roomy, [*prompt[:5000], 1]).num_cached_tokens == 4096


@pytest.mark.parametrize("slack", [1.2, 1.4, 1.6])
def test_a_window_in_a_tight_cache_does_not_preempt_itself_over_and_over(slack, tmp_path):
    write("mixtral_windowed", tmp_path, changes={"sliding_window": 200})
    options = {
        "model": tmp_path,
        "max_model_len": 1024,
        "max_num_batched_tokens": 64,
        "enable_prefix_caching": False,
    }
    prompts = [{"prompt_token_ids": random_tokens(800, seed=seed)} for seed in range(3)]
    with LLM(**options, kv_cache_memory_bytes=int(slack * least_cache_bytes(**options))) as llm:
        llm.generate(prompts, SamplingParams(max_tokens=100, ignore_eos=True, seed=0))
        assert llm.stats().computed_tokens < 1.5 * 3 * 900


def test_a_running_requests_snapshots_outlast_those_of_finished_ones(written):
    long = random_tokens(600)
    others = [random_tokens(60, seed=seed) for seed in range(1, 40)]
    params = [SamplingParams(max_tokens=n, ignore_eos=True, seed=0) for n in [300] + [2] * len(others)]
    with LLM(written("qwen3_5_moe")[0], max_num_seqs=2) as llm:
        llm.generate([{"prompt_token_ids": prompt} for prompt in (long, *others)], params)
        assert complete(llm, [*long, 5]).num_cached_tokens == 592
        assert complete(llm, others[0]).num_cached_tokens == 0


def test_several_samples_compute_their_prompt_once(written):
    with LLM(written("qwen3_5_moe")[0]) as llm:
        llm.generate({"prompt_token_ids": random_tokens(900)}, SamplingParams(n=4, max_tokens=1, seed=0))
        assert llm.stats().computed_tokens == 900 + 3 * (900 - 896)


def test_a_model_of_states_alone_has_a_fixed_size(written):
    with LLM(written("qwen3_next")[0], num_layers=2, max_num_seqs=1) as llm:
        first = complete(llm, random_tokens(900))
        assert complete(llm, random_tokens(900)) == first
        size = llm.ranks()[0].kv_cache_bytes
    with LLM(written("qwen3_next")[0], num_layers=2, max_num_seqs=1, max_model_len=10) as llm:
        assert llm.ranks()[0].kv_cache_bytes == size


def test_layers_that_share_an_indexer_stay_in_one_stage(copy_of):
    folder = copy_of("glm_moe_dsa")
    with pytest.raises(InvalidArgumentError, match=r"share an indexer.*only 2"):
        LLM(folder, pipeline_parallel_size=3)
    kinds = json.loads((folder / "config.json").read_text())["indexer_types"]
    edit_config(folder, indexer_types=kinds[1:] + kinds[:1])
    with pytest.raises(CheckpointError, match=r"indexer_types.*needs an indexer of its own"):
        LLM(folder)
