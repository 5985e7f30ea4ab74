"""Drafts change no token and no logprob, whoever proposes them, for each kind of cache."""

import functools
import math
import os
import random
import signal
from dataclasses import replace

import pytest

from checkpoints import HYBRIDS, VOCAB, edit_tensors, least_cache_bytes, random_tokens, write
from drafting import ANY_TOKEN, OFF, answers, fixed, outputs, spoiled
from moiety import LLM, InvalidArgumentError, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=45, ignore_eos=True, logprobs=2)
SAMPLED = replace(GREEDY, temperature=0.9, top_p=0.95, seed=5)
PENALISED = replace(SAMPLED, repetition_penalty=1.3, presence_penalty=0.4, frequency_penalty=0.2)
# The longest passes a compressed entry of 128 positions while it decodes.
STREAMS = [
    ({"prompt_token_ids": random_tokens(length, seed=length)}, params)
    for length, params in [
        (1, GREEDY),
        (14, SAMPLED),
        (31, PENALISED),
        (110, replace(PENALISED, temperature=0)),
    ]
]
# Plain pages, MLA's latents, an indexer's keys, windows alone, KDA, and the mixes of these.
CACHES = ["qwen3_moe", "deepseek_v3", "deepseek_v32", "mixtral_windowed", "kimi_linear", *HYBRIDS]


@pytest.fixture(scope="module")
def plain(written):
    """(model, tensor slices) -> the answers to STREAMS with drafts off."""

    @functools.cache
    def run(name, slices=1):
        with LLM(written(name)[0], tensor_parallel_size=slices, speculative_config=OFF) as llm:
            expected = answers(llm, STREAMS)
            assert llm.stats().draft_tokens == 0
            return expected

    return run


def following(expected, stream, tokens, count):
    return expected[stream][0][len(tokens) :][:count]


def partly_right(expected, seed=0):
    """A proposer whose drafts have any length, and go wrong at any place or at none."""
    chance = random.Random(seed)

    def propose(stream, tokens):
        return spoiled(following(expected, stream, tokens, chance.randint(0, 20)), chance.randint(0, 12))

    return propose


@pytest.mark.parametrize("name", CACHES)
def test_any_proposer_gives_the_same_bits(name, written, plain):
    expected = plain(name)
    with LLM(written(name)[0], speculative_config=fixed(20)) as llm:

        def accepted_and_rejected(propose):
            before = llm.stats()
            assert answers(llm, STREAMS, propose) == expected
            after = llm.stats()
            accepted = after.accepted_tokens - before.accepted_tokens
            return accepted, after.draft_tokens - before.draft_tokens - accepted

        # Of 45 tokens, the prompt gives one, and each of three steps one beyond its draft.
        assert accepted_and_rejected(lambda *at: following(expected, *at, 20)) == (4 * 41, 0)
        accepted, rejected = accepted_and_rejected(lambda *at: spoiled(following(expected, *at, 3), 0))
        assert (accepted, rejected) == (0, 4 * (41 * 3 + 2 + 1))
        assert accepted_and_rejected(lambda _, tokens: random_tokens(5, seed=len(tokens)))[1] > 700
        assert min(accepted_and_rejected(partly_right(expected))) > 50


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("deepseek_v3", {"data_parallel_size": 2, "pipeline_parallel_size": 2, "overlap": "on"}),
        ("gemma4", {"max_num_batched_tokens": 7, "max_num_seqs": 1}),
        ("qwen3_5_moe", {"max_num_batched_tokens": 9, "overlap": "on"}),
        ("qwen4_exp", {"tensor_parallel_size": 2, "overlap": "on", "max_num_batched_tokens": 24}),
        ("glm5_next", {"pipeline_parallel_size": 3, "max_num_batched_tokens": 24}),
        ("deepseek_v4", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "overlap": "on"}),
    ],
)
def test_drafts_on_any_layout(name, layout, written, plain):
    expected = plain(name, layout.get("tensor_parallel_size", 1))
    with LLM(written(name)[0], threads=1, speculative_config=fixed(20), **layout) as llm:
        assert answers(llm, STREAMS, partly_right(expected)) == expected
        assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4", "qwen4_exp", "deepseek_v4"])
def test_drafts_survive_killed_ranks(name, written, plain):
    expected, calls = plain(name), iter(range(10_000))
    propose = partly_right(expected)
    options = {"data_parallel_size": 2, "expert_only_ranks": 1, "restart_workers": False, "threads": 1}
    with LLM(written(name)[0], speculative_config=fixed(20), **options) as llm:
        # Losing the first rank abandons a step, and losing the second loses a cache too.
        victims = {9: llm.ranks()[2].pid, 17: llm.ranks()[0].pid}

        def propose_and_kill(stream, tokens):
            if pid := victims.get(next(calls)):
                os.kill(pid, signal.SIGKILL)
            return propose(stream, tokens)

        assert answers(llm, STREAMS, propose_and_kill) == expected
        assert llm.stats().failovers == 2
        assert llm.stats().replayed_requests > 0


# With states, a second sequence is admitted only in nearly twice the least cache.
@pytest.mark.parametrize(("name", "slack"), [("deepseek_v3", 1.6), ("gemma4", 1.6), ("qwen3_5_moe", 1.9)])
def test_drafts_in_a_cache_that_forces_preemption(name, slack, written):
    streams = [
        ({"prompt_token_ids": random_tokens(9, seed=n)}, replace(PENALISED, max_tokens=300)) for n in range(3)
    ]
    options = {"model": written(name)[0], "max_model_len": 310, "max_num_batched_tokens": 32}
    with LLM(**options, speculative_config=OFF) as llm:
        expected = answers(llm, streams)
    size = int(slack * least_cache_bytes(**options))
    with LLM(**options, kv_cache_memory_bytes=size, speculative_config=fixed(20)) as llm:
        assert answers(llm, streams, partly_right(expected)) == expected
        assert min(llm.stats().preemptions, llm.stats().accepted_tokens) > 0


def test_a_stop_token_or_the_limit_inside_a_draft_ends_the_request_there(written, plain):
    prompt, params = STREAMS[1]
    tokens = plain("qwen3_5_moe")[1][0]
    place = next(i for i in range(5, 20) if tokens[i] not in tokens[:i])
    streams = [
        (prompt, replace(params, stop_token_ids=[tokens[place]])),
        (prompt, replace(params, max_tokens=7)),
    ]
    with LLM(written("qwen3_5_moe")[0], speculative_config=fixed(20)) as llm:
        stopped, cut = answers(llm, streams, lambda _, so_far: tokens[len(so_far) :])
        assert (stopped[0], len(stopped[1]), stopped[2]) == (tokens[: place + 1], place + 1, ["stop"])
        assert (cut[0], cut[2]) == (tokens[:7], ["length"])
        assert llm.stats().drafts == 2


def test_a_rejected_draft_leaves_nothing_in_the_prefix_cache(tmp_path):
    """The reply passes position 4,096, where a state is kept for later prompts."""
    write("qwen3_5_moe", tmp_path, changes={"max_position_embeddings": 8192})
    prompt = random_tokens(4080)
    streams = [({"prompt_token_ids": prompt}, SAMPLED)]
    with LLM(tmp_path, speculative_config=OFF) as llm:
        expected = answers(llm, streams)
        longer = {"prompt_token_ids": prompt + expected[0][0]}
        (again,) = llm.generate(longer, SAMPLED)
    with LLM(tmp_path, speculative_config=fixed(20)) as llm:
        assert answers(llm, streams, lambda *at: spoiled(following(expected, *at, 20), 5)) == expected
        (result,) = llm.generate(longer, SAMPLED)
        assert (result, result.num_cached_tokens) == (again, 4096)


def test_matches_are_drafted_for_several_samples(written):
    prompts = [{"prompt_token_ids": random_tokens(150, seed=seed)} for seed in range(2)]
    params = [replace(PENALISED, n=3, temperature=0.3), replace(GREEDY, max_tokens=150)]
    with LLM(written("qwen3_next")[0], speculative_config=OFF) as llm:
        expected = llm.generate(prompts, params)
    for config in (None, fixed(8)):
        with LLM(written("qwen3_next")[0], speculative_config=config) as llm:
            assert llm.generate(prompts, params) == llm.generate(prompts, params) == expected
            stats = llm.stats()
            assert sum(stats.accepted_tokens_per_position) == stats.accepted_tokens > 100


@pytest.mark.parametrize(
    ("options", "remembers"),
    [
        ({}, True),
        ({"speculative_config": {"method": "ngram"}}, False),
        ({"enable_prefix_caching": False}, False),
    ],
)
def test_earlier_replies_are_drafted_from_only_where_allowed(options, remembers, written):
    prompt, params = {"prompt_token_ids": [3, 4]}, replace(SAMPLED, temperature=5, max_tokens=200)
    with LLM(written("qwen3_moe")[0], **options) as llm:
        assert llm.generate(prompt, params) == llm.generate(prompt, params)
        assert (llm.stats().accepted_tokens > 100) == remembers


def test_drafts_stop_where_they_are_rejected(written, plain):
    expected = plain("qwen3_moe")
    with LLM(written("qwen3_moe")[0]) as llm:
        totals = []
        for _ in range(3):
            answers(llm, STREAMS[:1], lambda *at: spoiled(following(expected, *at, 20), 0))
            totals.append(llm.stats().draft_tokens)
        # A fixed length would check 670 tokens in each round.
        assert totals[0] > 0
        assert totals[2] - totals[1] < 100


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "qwen3_5_moe", "deepseek_v4"])
def test_a_draft_token_that_is_not_finite_harms_nothing(name, copy_of, plain):
    folder, expected = copy_of(name), plain(name)[2:3]
    damaged = min(set(range(VOCAB)) - {*STREAMS[2][0]["prompt_token_ids"], *expected[0][0]})

    def damage(tensors):
        next(tensor for key, tensor in tensors.items() if "embed" in key and len(tensor) == VOCAB)[
            damaged
        ] = math.nan

    edit_tensors(folder, damage)
    with LLM(folder, speculative_config=fixed(20)) as llm:
        for _ in range(2):  # The second run takes the first one's pages.
            assert answers(llm, STREAMS[2:3], lambda *at: [*following(expected, *at, 2), damaged]) == expected


def test_bad_drafts_are_refused_and_the_request_goes_on(written, plain):
    with LLM(written("qwen3_moe")[0]) as llm:

        def propose(*_):
            for draft, masks, message in [
                ([VOCAB], [ANY_TOKEN], "token id 211 in the draft is outside"),
                ([1, 2], [ANY_TOKEN], "a draft of 2 tokens needs a mask after each, but has 1"),
                ([1], [b"\0"], "allows no token"),
            ]:
                with pytest.raises(InvalidArgumentError, match=message):
                    llm.engine.allow(1, ANY_TOKEN, draft, masks)
            return [7] * 500

        assert answers(llm, STREAMS[:1], propose) == plain("qwen3_moe")[:1]
        with pytest.raises(InvalidArgumentError, match=r"draft_logits needs .* 'mtp'"):
            next(outputs(llm, STREAMS, propose, draft_logits=True))
