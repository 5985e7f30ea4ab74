"""Requests share the KV pages of a common start, and nothing shows but the time saved."""

import os
import signal

import numpy as np
import pytest

from checkpoints import random_tokens, reference_logits
from moiety import LLM, SamplingParams

PARAMS = SamplingParams(seed=3, max_tokens=40, ignore_eos=True, logprobs=3)
START = random_tokens(300)


def complete(llm, *prompts, params=PARAMS):
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)


def conversation(llm):
    """A prompt, its repeat, one that parts from it, and one that goes on from its answer."""
    results = complete(llm, START)
    for prompt in (
        START,
        [*START[:100], *START[:9]],
        [*START, *results[0].outputs[0].token_ids, 5],
        START[:32],
    ):
        results += complete(llm, prompt)
    return results


@pytest.mark.parametrize(
    ("name", "options", "after_parting", "after_answer"),
    [
        ("granitemoe", {"quantization": "int8"}, 96, 336),
        ("gpt_oss", {"pipeline_parallel_size": 2, "max_num_batched_tokens": 37}, 96, 336),
        ("gemma4", {"overlap": "on"}, 96, 336),
        # With MLA, a generated position cannot stand in for one of a prompt.
        ("deepseek_v3", {"data_parallel_size": 2}, 96, 288),
        ("deepseek_v32", {"kv_cache_dtype": "fp8"}, 96, 288),
        # A state resumes only from a snapshot, as at the end of a prompt.
        ("qwen3_5_moe", {"pipeline_parallel_size": 2, "max_num_batched_tokens": 37}, 0, 288),
        ("qwen4_exp", {"tensor_parallel_size": 2, "overlap": "on"}, 0, 288),
        ("glm5_next", {"max_num_batched_tokens": 16}, 0, 288),
        ("deepseek_v4", {"quantization": "int8"}, 0, 288),
    ],
)
def test_the_bits_are_the_same_with_and_without(name, options, after_parting, after_answer, written):
    with LLM(written(name)[0], **options, enable_prefix_caching=False) as llm:
        expected = conversation(llm)
        assert llm.stats().cached_tokens == 0
        without = llm.stats().computed_tokens
    with LLM(written(name)[0], **options) as llm:
        results = conversation(llm)
        assert results == expected
        cached = [result.num_cached_tokens for result in results]
        assert cached == [0, 288, after_parting, after_answer, 16 if after_parting else 0]
        assert without - llm.stats().computed_tokens == sum(cached) == llm.stats().cached_tokens


def test_a_request_goes_to_its_prefix_unless_that_replica_is_crowded(written):
    prompts = [random_tokens(200, seed=seed) for seed in (1, 2, 3)]
    with LLM(written("mixtral")[0], data_parallel_size=3) as llm:
        complete(llm, *prompts)  # One on each replica.
        assert [complete(llm, prompt)[0].num_cached_tokens for prompt in reversed(prompts)] == [192] * 3
        crowd = complete(llm, *[prompts[1]] * 12)
        assert 0 < sum(result.num_cached_tokens == 0 for result in crowd) < 12


def test_the_longest_idle_pages_make_room(written):
    folder = written("mixtral")[0]
    with LLM(folder, max_model_len=16, max_num_seqs=1) as llm:
        page_bytes = llm.ranks()[0].kv_cache_bytes
    one = SamplingParams(max_tokens=1, temperature=0, logprobs=1)
    a, b, c = (random_tokens(4 * 16 + 1, seed=seed) for seed in (1, 2, 3))
    with LLM(folder, kv_cache_memory_bytes=10 * page_bytes) as llm:
        results = [complete(llm, prompt, params=one)[0] for prompt in (a, b, a, c, a, b)]
        assert [result.num_cached_tokens for result in results] == [0, 0, 64, 0, 64, 16]
        assert results[5] == results[1]
        assert llm.stats().kv_cache_usage == 0
        # Six at once, whose tables name 30 pages.
        assert complete(llm, *[b] * 6, params=one) == [results[1]] * 6


def test_a_lost_replica_takes_its_cache_with_it(written):
    with LLM(written("mixtral")[0]) as llm:
        expected = complete(llm, START)
        os.kill(llm.ranks()[0].pid, signal.SIGKILL)
        assert complete(llm, START) == expected
        assert complete(llm, START)[0].num_cached_tokens == 288


@pytest.mark.parametrize(
    "layout", [{"max_num_batched_tokens": 29, "overlap": "on"}, {"tensor_parallel_size": 2}]
)
def test_prompt_logprobs_cover_a_cached_prompt_too(layout, written):
    folder, reference = written("qwen3_moe")
    logits = reference_logits(reference, START).astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    with LLM(folder, dtype="float32", max_num_seqs=4, **layout) as llm:
        (plain,) = complete(llm, START)
        scoring = SamplingParams(**vars(PARAMS) | {"prompt_logprobs": 2})
        result, short = complete(llm, START, START[:1], params=scoring)
    assert result.outputs == plain.outputs
    assert short.prompt_logprobs == [None]
    assert result.prompt_logprobs[0] is None
    for row, token, entry in zip(expected[:-1], START[1:], result.prompt_logprobs[1:], strict=True):
        assert entry.keys() == {token, *np.argsort(-row)[:2]}
        assert entry[token].logprob == pytest.approx(row[token], abs=1e-4)
