"""The engine with `device="cuda"`. The most telling tests come first: a run on a GPU may be cut short."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import drafting
import gpus
import mtp
from checkpoints import MODELS, assert_matches, position_errors, random_tokens, reference_logits
from moiety import LLM, InvalidArgumentError, SamplingParams

SMALL = {
    "device": "cuda",
    "max_num_batched_tokens": 24,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "threads": 1,
}
PROMPTS = [{"prompt_token_ids": random_tokens(length, seed=length)} for length in (3, 30)]
# These models launch most kernels between them.
FIRST = ["deepseek_v3", "qwen4_exp", "deepseek_v4", "gemma4"]
DRAWS = SamplingParams(seed=1, max_tokens=12, ignore_eos=True, top_p=0.9, logprobs=2)


def answers(llm):
    return [
        (result.outputs[0].token_ids, result.outputs[0].logprobs) for result in llm.generate(PROMPTS, DRAWS)
    ]


def assert_matches_on_gpu(llm, name, written):
    for rank in llm.ranks():
        assert rank.kernels.startswith("sm_") == (rank.role.replica is not None)
    # An indexer over groups of positions first has to leave one out at position 31.
    length = 34 if name in ("qwen4_exp", "qwen4_moe", "glm5_next", "deepseek_v4") else 30
    print(f"worst relative error: {assert_matches(llm, written(name)[1], length):.1e}")


def assert_drafts_and_a_cache_hit_change_no_bit(llm):
    """Returns the request and its answer."""
    streams = [({"prompt_token_ids": random_tokens(19, seed=1)}, replace(DRAWS, max_tokens=10))]
    expected = drafting.answers(llm, streams)
    reply, before = expected[0][0], llm.stats()
    # Two tokens of each draft are right, so the next step has to replay them into the state.
    assert (
        drafting.answers(llm, streams, lambda _, tokens: drafting.spoiled(reply[len(tokens) :][:3], 2))
        == expected
    )
    assert (before.draft_tokens, llm.stats().accepted_tokens) == (0, 6)
    assert llm.stats().cached_tokens - before.cached_tokens == 16
    return streams, expected


@pytest.mark.parametrize("name", FIRST)
def test_float32_logits_match_transformers(name, written, gpu):
    with LLM(written(name)[0], dtype="float32", **SMALL) as llm:
        assert_matches_on_gpu(llm, name, written)


def test_a_hybrid_model_keeps_its_bits_through_drafts_a_cache_hit_and_a_killed_gpu(written, gpu):
    options = {"data_parallel_size": 2, "speculative_config": drafting.fixed(3), "restart_workers": False}
    with LLM(written("qwen4_exp")[0], **SMALL, **options) as llm:
        streams, expected = assert_drafts_and_a_cache_hit_change_no_bit(llm)

        # The request waits for each proposal, so the rank that has its state dies in the middle of it.
        def kill_once(_, tokens):
            if len(tokens) == 4:
                os.kill(llm.ranks()[0].pid, signal.SIGKILL)
            return []

        assert drafting.answers(llm, streams, kill_once) == expected
        assert (llm.stats().failovers, llm.stats().replayed_requests) == (1, 1)


# Windows with compressed entries, and full pages with states. MLA's pages are in the test of layouts.
@pytest.mark.parametrize("name", ["deepseek_v4", "qwen3_5_moe"])
def test_each_kind_of_cache_works_beside_cpu_experts(name, written, gpu):
    options = {"dtype": "float32", "cpu_moe": True, "speculative_config": drafting.fixed(3)}
    with LLM(written(name)[0], **SMALL, **options) as llm:
        assert_drafts_and_a_cache_hit_change_no_bit(llm)
        assert_matches_on_gpu(llm, name, written)
        assert [rank.expert_rows > 0 for rank in llm.ranks()[:2]] == [False, True]


@pytest.mark.parametrize(
    "layout",
    [
        {"cpu_moe": True},
        {"cpu_moe": True, "expert_only_ranks": 2, "tensor_parallel_size": 2},
        {"tensor_parallel_size": 2},
    ],
    ids=str,
)
def test_layouts_match_transformers(layout, written, gpu):
    with LLM(written("deepseek_v3")[0], dtype="float32", **SMALL, **layout) as llm:
        assert_matches_on_gpu(llm, "deepseek_v3", written)
        for rank in llm.ranks():
            assert (rank.expert_rows > 0) == (rank.role.replica is None or "cpu_moe" not in layout)


def test_drafts_change_no_bit(tmp_path, gpu):
    mtp.write("deepseek_v3", tmp_path)
    # Two replies in which even a random head is often right: one sampled on the host, and one on the GPU.
    few_tokens = replace(DRAWS, logit_bias={5: 100, 6: 100}, temperature=50)
    params = [few_tokens, replace(DRAWS, temperature=50, top_p=1)]
    with LLM(tmp_path, speculative_config=drafting.OFF, **SMALL) as llm:
        expected = llm.generate(PROMPTS, params)
    with LLM(tmp_path, speculative_config=drafting.fixed(2, method="mtp"), **SMALL) as llm:
        for prompt, each, wanted in zip(PROMPTS, params, expected, strict=True):
            before = llm.stats().accepted_tokens
            assert llm.generate(prompt, each) == [wanted]
            assert llm.stats().accepted_tokens > before


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quantization": "int8", "dispatch_dtype": "int8"},
        {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    ],
    ids=str,
)
def test_rounded_modes_are_as_close_as_on_the_cpu(options, written, gpu):
    (folder, model), tokens = written("deepseek_v3"), random_tokens(30)
    errors = {}
    for device in ("cpu", "cuda"):
        with LLM(folder, **SMALL | options | {"device": device}) as llm:
            errors[device] = np.median(
                position_errors(llm.logits(tokens, prompt_len=20), reference_logits(model, tokens))
            )
    assert errors["cuda"] < 2 * errors["cpu"] + 0.01


@pytest.fixture(scope="module")
def expected(written, gpu):
    with LLM(written("deepseek_v3")[0], **SMALL) as llm:
        return answers(llm)


@pytest.mark.parametrize(
    ("layout", "variables"),
    [
        ({"data_parallel_size": 2, "overlap": "on", "expert_copies": 2}, {}),
        (
            {"pipeline_parallel_size": 2, "expert_only_ranks": 1, "max_num_batched_tokens": 7},
            {"MOIETY_EMULATED_GPUS": "2"},
        ),
        ({"data_parallel_size": 2}, {"MOIETY_EMULATED_ISOLATION": "1"}),
        (
            {"data_parallel_size": 2, "pipeline_parallel_size": 2},
            {"MOIETY_TRANSPORT": "ucx", "UCX_NET_DEVICES": "lo"},
        ),
    ],
    ids=["peer memory", "a pipeline", "no peer memory", "ucx"],
)
def test_same_bits_on_any_layout(layout, variables, written, expected, monkeypatch):
    gpus.skip_without_ucx(variables.get("MOIETY_TRANSPORT"))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with LLM(written("deepseek_v3")[0], **SMALL | layout) as llm:
        assert answers(llm) == expected


@pytest.mark.parametrize(
    ("layout", "victim"),
    [({"data_parallel_size": 2}, 0), ({"cpu_moe": True, "expert_only_ranks": 2}, 1)],
    ids=["a GPU rank", "a CPU rank"],
)
def test_a_killed_rank_costs_no_token(layout, victim, written, gpu):
    params = SamplingParams(seed=1, max_tokens=100 if gpus.IS_REAL else 24, ignore_eos=True)
    with LLM(written("deepseek_v3")[0], **SMALL, **layout, restart_workers=False) as llm:
        whole, tokens = llm.generate(PROMPTS[:1], params)[0].outputs[0].token_ids, []
        for chunk in llm.stream(PROMPTS[0], params):
            if not tokens:
                os.kill(llm.ranks()[victim].pid, signal.SIGKILL)
            tokens += chunk.token_ids
        assert tokens == whole == llm.generate(PROMPTS[:1], params)[0].outputs[0].token_ids
        assert llm.stats().failovers == 1
        assert "cpu_moe" not in layout or llm.ranks()[0].expert_rows == 0


def test_pages_and_states_of_a_gpu_and_experts_of_a_cpu_come_from_disk(written, gpu, tmp_path):
    options = {"model": written("kimi_linear")[0], "cpu_moe": True, **SMALL}
    prompt, params = {"prompt_token_ids": random_tokens(35)}, SamplingParams(seed=1, max_tokens=3, logprobs=2)
    with LLM(**options, kv_cache_dir=tmp_path, weight_cache_dir=tmp_path) as llm:
        expected = llm.generate(prompt, params)
    with LLM(**options, kv_cache_dir=tmp_path, weight_cache_dir=tmp_path, expert_memory_bytes=200_000) as llm:
        assert llm.generate(prompt, params) == expected
        assert llm.stats().restored_tokens == 32
        assert llm.stats().weight_cache_hits == llm.stats().expert_misses > 0


def test_a_draw_on_the_host_agrees_with_one_on_the_gpu(written, expected):
    params = SamplingParams(seed=1, max_tokens=12, ignore_eos=True, top_p=0.9, logit_bias={0: 0})
    with LLM(written("deepseek_v3")[0], **SMALL) as llm:
        assert [result.outputs[0].token_ids for result in llm.generate(PROMPTS, params)] == [
            each[0] for each in expected
        ]


@pytest.mark.skipif(gpus.IS_REAL, reason="only the emulator lists its launches")
def test_decode_steps_replay_as_graphs(written, gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("MOIETY_EMULATED_LAUNCHES", str(log := tmp_path / "launches"))
    with LLM(written("deepseek_v3")[0], **SMALL) as llm:
        llm.generate(PROMPTS[:1], SamplingParams(max_tokens=40, ignore_eos=True))
    # The last steps' contexts have a page more than the first ones'.
    steps = [step.split() for step in log.read_text().split("SampleTokens")[4:-1]]
    assert len(steps) == 36
    for launches in steps:
        assert "graph" in launches and "Attend" not in launches and len(launches) < 12


@pytest.mark.parametrize("name", [name for name in MODELS if name not in FIRST])
def test_other_families_match_transformers(name, written, gpu):
    with LLM(written(name)[0], dtype="float32", **SMALL) as llm:
        assert_matches_on_gpu(llm, name, written)


@pytest.mark.parametrize(
    "variables",
    [{"MOIETY_CUDA_DRIVER": "/no/libcuda.so"}, {"MOIETY_EMULATED_GPUS": "0", "CUDA_VISIBLE_DEVICES": ""}],
)
def test_without_a_gpu_there_is_one_message(variables, written):
    command = [sys.executable, "-m", "moiety", "bench", written("mixtral")[0], "--device", "cuda"]
    environment = os.environ | {"MOIETY_CUDA_DRIVER": gpus.DRIVER} | variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("error: no GPU can be used: ")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mixtral", {"head_dim": 640}, "an attention head may have 576 columns, not 640"),
        ("deepseek_v3", {"kv_lora_rank": 576}, "an attention head may have 576 columns"),
        ("deepseek_v32", {"index_head_dim": 160}, "an indexer's head may have 128 columns, not 160"),
    ],
)
def test_a_head_that_is_too_wide_is_refused_at_the_start(name, changes, message, written):
    with pytest.raises(InvalidArgumentError, match=message):
        LLM(written(name)[0], hf_overrides=changes, load_format="dummy", **SMALL)


def test_cpu_moe_needs_cuda(written):
    with pytest.raises(InvalidArgumentError, match="cuda for cpu_moe"):
        LLM(written("mixtral")[0], cpu_moe=True)
