"""The checkpoints' own heads for multi-token prediction.

A wrong head would give the right final tokens too, so its own logits are compared with a reference's.
"""

import functools
import os
import signal
from dataclasses import replace

import pytest

import mtp
import mtp_gguf
from checkpoints import VOCAB, position_errors, random_tokens
from drafting import OFF, answers, fixed, outputs, spoiled
from moiety import LLM, CheckpointError, InvalidArgumentError, SamplingParams

PARAMS = SamplingParams(seed=2, presence_penalty=0.5, max_tokens=16, ignore_eos=True, logprobs=1)
# Decoding starts past every indexer's top-k and every window, and crosses a page's end.
STREAMS = [({"prompt_token_ids": random_tokens(length, seed=length)}, PARAMS) for length in (41, 2)]
THREE = fixed(3, method="mtp")


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, mtp.write(name, folder)

    return write


def assert_head_matches(llm, reference, streams=STREAMS[:1]):
    """For three tokens: after the prompt, and after drafts accepted whole, in part and not at all."""
    expected = answers(llm, streams)
    wrong_places = [iter([3, 1, 0, 2] * 4) for _ in streams]

    def propose(stream, tokens):
        return spoiled(expected[stream][0][len(tokens) :][:3], next(wrong_places[stream]))

    texts = [list(prompt["prompt_token_ids"]) for prompt, _ in streams]
    errors = []
    for stream, output in outputs(llm, streams, propose, draft_logits=True):
        texts[stream] += output.token_ids
        if len(output.draft) == 3:
            wanted = reference.draft_logits(texts[stream], output.draft[:2])
            errors.append(position_errors(output.logits.reshape(3, VOCAB), wanted))
    print("The worst error by draft:", [f"{max(by_step):.1e}" for by_step in zip(*errors, strict=True)])
    assert len(errors) == 5 * len(streams)
    assert max(max(by_draft[:2]) for by_draft in errors) < 1e-4
    # Rounding errors grow with each pass of a random head, in the reference too.
    assert max(by_draft[2] for by_draft in errors) < 3e-4


@pytest.mark.parametrize("name", mtp.MODELS)
def test_a_heads_logits_match_the_reference(name, with_head):
    folder, reference = with_head(name)
    with LLM(folder, dtype="float32", speculative_config=THREE, enable_prefix_caching=False) as llm:
        assert_head_matches(llm, reference)


@pytest.mark.parametrize("name", mtp_gguf.MODELS)
def test_a_head_in_a_gguf_file_matches_the_reference(name, tmp_path):
    reference = mtp_gguf.write(name, tmp_path / "model.gguf", fused=name == "qwen4_exp")
    with LLM(tmp_path / "model.gguf", dtype="float32", speculative_config=THREE) as llm:
        assert_head_matches(llm, reference)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("deepseek_v32", {"data_parallel_size": 2, "pipeline_parallel_size": 2, "expert_only_ranks": 2}),
        ("glm5_next", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "overlap": "on"}),
        ("qwen4_exp", {"tensor_parallel_size": 2, "overlap": "on"}),
    ],
)
def test_a_head_on_any_layout(name, layout, with_head):
    folder, reference = with_head(name)
    options = {"dtype": "float32", "threads": 1, "max_num_batched_tokens": 30, "enable_prefix_caching": False}
    with LLM(folder, speculative_config=THREE, **options, **layout) as llm:
        assert_head_matches(llm, reference, STREAMS)


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe", "deepseek_v4"])
def test_a_head_changes_no_bit_and_survives_a_killed_rank(name, with_head):
    prompt = STREAMS[0][0]
    # A hot draw from few tokens lets even a random head agree often.
    params = replace(PARAMS, max_tokens=300, logit_bias={5: 100, 6: 100, 7: 100}, temperature=4)
    with LLM(with_head(name)[0], speculative_config=OFF) as llm:
        (expected,) = llm.generate(prompt, params)
    with LLM(with_head(name)[0], data_parallel_size=2, threads=1, speculative_config=THREE) as llm:
        chunks = llm.stream(prompt, params)
        whole = next(chunks)
        os.kill(llm.ranks()[0].pid, signal.SIGKILL)
        for chunk in chunks:
            whole.extend(chunk)
        assert whole == expected.outputs[0]
        stats = llm.stats()
        assert stats.failovers == 1
        assert 0 < stats.accepted_tokens_per_position[2] < stats.accepted_tokens < stats.draft_tokens
    with LLM(with_head(name)[0], speculative_config={"method": "mtp"}) as llm:
        assert llm.generate(prompt, params) == [expected]
        assert llm.stats().accepted_tokens > 0


def test_a_head_is_loaded_only_when_asked_for(with_head):
    def weight_bytes(config):
        with LLM(with_head("glm4_moe")[0], speculative_config=config) as llm:
            return llm.ranks()[0].weight_bytes

    assert weight_bytes(None) == weight_bytes({"method": "mtp", **OFF}) < weight_bytes({"method": "mtp"})


def test_a_missing_head_is_named(written, with_head):
    config = {"method": "mtp"}
    with pytest.raises(InvalidArgumentError, match="granitemoe model has no MTP head"):
        LLM(written("granitemoe")[0], speculative_config=config)
    with pytest.raises(CheckpointError, match="is missing, so the checkpoint has no MTP head"):
        LLM(written("deepseek_v3")[0], speculative_config=config)
    with pytest.raises(InvalidArgumentError, match="num_layers must not be set"):
        LLM(with_head("deepseek_v3")[0], speculative_config=config, num_layers=2)
