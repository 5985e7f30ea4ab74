"""A request's logits and tokens do not depend on how it was run."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from checkpoints import least_cache_bytes, random_tokens
from moiety import LLM, SamplingParams

PROMPTS = [{"prompt_token_ids": random_tokens(n, seed=n)} for n in (1, 290, 17, 64, 5, 33)]
PARAMS = [
    SamplingParams(seed=n, top_p=0.9, repetition_penalty=1.2, max_tokens=40, ignore_eos=True, logprobs=2)
    for n in range(len(PROMPTS))
]
LONG = random_tokens(560)  # Three attention spans.

LAYOUTS = [
    {"threads": 1},
    {"threads": 7},
    {"threads": 64},
    {"data_parallel_size": 2, "threads": 1},
    {"data_parallel_size": 3, "threads": 2},
    {"data_parallel_size": 2, "max_num_batched_tokens": 7},
    {"max_num_batched_tokens": 1},
    {"max_num_batched_tokens": 257, "max_num_seqs": 2},
    {"max_num_batched_tokens": 2048, "threads": 3},
    {"pipeline_parallel_size": 3, "max_num_batched_tokens": 45, "overlap": "on"},
]
MODES = [
    ("deepseek_v3", {}),
    ("deepseek_v32", {"quantization": "int8", "kv_cache_dtype": "fp8"}),
    ("deepseek_v2_lite", {"dtype": "float32"}),
    ("granitemoe", {"quantization": "int8"}),
    ("gpt_oss", {"quantization": "int4", "dispatch_dtype": "fp8"}),
    ("qwen4_exp", {"quantization": "int8"}),
    ("glm5_next", {"kv_cache_dtype": "fp8"}),
    ("deepseek_v4", {}),
]


def bits(logits):
    return logits.view(np.uint32)


@pytest.fixture(scope="module", params=MODES, ids=str)
def baseline(request, written):
    """Each request alone, on one thread of one rank."""
    name, mode = request.param
    options = {"model": written(name)[0], **mode}
    with LLM(**options, threads=1) as llm:
        results = [llm.generate(prompt, params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]
        return options, results, llm.logits(LONG, prompt_len=530)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_any_layout_and_batch(baseline, layout):
    options, results, logits = baseline
    with LLM(**options, **layout) as llm, ThreadPoolExecutor() as pool:
        batched = pool.submit(llm.generate, PROMPTS, PARAMS)
        assert np.array_equal(bits(llm.logits(LONG, prompt_len=530)), bits(logits))
        assert batched.result() == results
        assert llm.generate(PROMPTS[1], PARAMS[1]) == results[1:2]  # With idle ranks.


@pytest.mark.parametrize("ranks", [1, 2])
def test_after_preemption(baseline, ranks):
    options, results, _ = baseline
    # Room for the longest request, and for another to begin.
    cache_bytes = sum(least_cache_bytes(max_model_len=length, **options) for length in (336, 16))
    with LLM(
        **options, data_parallel_size=ranks, kv_cache_memory_bytes=cache_bytes, max_num_batched_tokens=50
    ) as llm:
        assert llm.generate(PROMPTS * 4, PARAMS * 4) == results * 4
        assert llm.stats().preemptions > 0


def test_over_ucx(baseline, monkeypatch):
    options, results, _ = baseline
    monkeypatch.setenv("MOIETY_TRANSPORT", "ucx")
    with LLM(**options, data_parallel_size=3) as llm:
        assert "libucp" in Path(f"/proc/{llm.ranks()[0].pid}/maps").read_text()
        assert llm.generate(PROMPTS, PARAMS) == results


def test_more_ranks_than_experts_and_cores(written):
    folder, _ = written("mixtral")
    with LLM(folder) as one, LLM(folder, data_parallel_size=8) as eight:
        assert eight.generate(PROMPTS, PARAMS) == one.generate(PROMPTS, PARAMS)


def test_generated_positions_have_the_bits_of_the_decode_form(written):
    prompt = random_tokens(20)
    with LLM(written("deepseek_v3")[0]) as llm:
        output = llm.generate({"prompt_token_ids": prompt}, PARAMS[0])[0].outputs[0]
        tokens = prompt + output.token_ids[:-1]
        replayed, as_prompt = llm.logits(tokens, prompt_len=20)[19:], llm.logits(tokens)[19:]
    shifted = replayed - replayed.max(1, keepdims=True)
    logprobs = shifted - np.log(np.exp(shifted.astype(np.float64)).sum(1, keepdims=True))
    reported = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
    np.testing.assert_allclose(logprobs[np.arange(40), output.token_ids], reported, atol=1e-6)
    assert not np.array_equal(replayed[1:], as_prompt[1:])
