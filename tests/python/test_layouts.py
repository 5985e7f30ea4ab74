"""Tensor, pipeline and hybrid parallelism, expert-only ranks and overlap, on one host."""

import itertools
import json
from collections import defaultdict

import numpy as np
import pytest

import moiety
from checkpoints import assert_matches, random_tokens, remember_logits, write
from moiety import LLM, SamplingParams
from test_same_bits import PARAMS, PROMPTS, bits

# Enough heads and layers for any layout of four ranks. The widths leave some slices short and others empty.
CHANGES = {
    "deepseek_v2": {"num_attention_heads": 7, "num_key_value_heads": 7},
    "deepseek_v2_lite": {"num_attention_heads": 7, "num_key_value_heads": 7},
    "granitemoe": {},
    "mixtral": {"num_key_value_heads": 3},
}
GRIDS = [grid for grid in itertools.product(range(1, 5), repeat=3) if np.prod(grid) <= 4] + [(2, 2, 2)]
LAYOUTS = [(pp, dp, tp, ep) for pp, dp, tp in GRIDS for ep in range(1, dp * tp + 1) if dp * tp % ep == 0]
TOKENS = random_tokens(90)


def layout(pp=1, dp=1, tp=1, ep=None, **others):
    names = ("pipeline", "data", "tensor", "expert")
    return {
        f"{name}_parallel_size": size for name, size in zip(names, (pp, dp, tp, ep), strict=True)
    } | others


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in CHANGES}
    return {
        name: (
            folder,
            remember_logits(write(name, folder, changes={"num_hidden_layers": 4, **CHANGES[name]})),
        )
        for name, folder in folders.items()
    }


@pytest.mark.parametrize("name", CHANGES)
def test_every_layout_matches_transformers(models, name):
    folder, model = models[name]
    worst = 0
    for sizes in LAYOUTS:
        with LLM(folder, dtype="float32", threads=1, max_num_batched_tokens=16, **layout(*sizes)) as llm:
            assert len(llm.ranks()) == np.prod(sizes[:3])
            worst = max(worst, assert_matches(llm, model))
    print(f"{len(LAYOUTS)} layouts, worst relative error: {worst:.1e}")


@pytest.mark.parametrize(
    ("name", "quantization", "tp", "slices"),
    [
        ("deepseek_v2", None, 1, 1),
        ("deepseek_v2", None, 2, 2),
        ("granitemoe", "int8", 2, 1),
        ("mixtral", "int8", 1, 2),
    ],
)
def test_a_fixed_tensor_split_has_the_same_bits(models, name, quantization, tp, slices, monkeypatch):
    def run(dp, **others):
        options = layout(dp=dp, tp=tp, ep=dp * tp // slices, threads=1, quantization=quantization, **others)
        with LLM(models[name][0], **options) as llm:
            results = llm.generate(PROMPTS, PARAMS), bits(llm.logits(TOKENS, prompt_len=60)).tolist()
            assert (llm.stats().overlapped_steps > 0) == (others["overlap"] == "on")
            assert all(rank.expert_rows > 0 for rank in llm.ranks() if rank.role.replica is None)
            return results

    least = max(1, slices // tp)
    expected = run(least, overlap="off")
    assert run(least, overlap="on") == expected
    assert run(2 * least, overlap="on", expert_only_ranks=1, max_num_batched_tokens=33) == expected
    assert run(least, pp=3, overlap="off", max_num_batched_tokens=50) == expected
    monkeypatch.setenv("MOIETY_TRANSPORT", "ucx")
    assert run(2, pp=2, overlap="on", expert_only_ranks=1) == expected


def test_a_stage_loads_only_its_layers(models):
    with LLM(models["mixtral"][0]) as one, LLM(models["mixtral"][0], pipeline_parallel_size=4) as four:
        for field in ("weight_bytes", "kv_cache_bytes"):
            assert sum(getattr(rank, field) for rank in four.ranks()) == getattr(one.ranks()[0], field)


def test_the_default_is_a_tensor_parallel_rank_per_numa_node(models, monkeypatch):
    monkeypatch.setenv("HWLOC_SYNTHETIC", "node:2 core:1 pu:1")
    folder, model = models["mixtral"]
    with LLM(folder, dtype="float32") as llm, LLM(folder, data_parallel_size=1) as chosen:
        assert [(rank.role.replica, rank.role.slice, rank.threads) for rank in llm.ranks()] == [
            (0, 0, 1),
            (0, 1, 1),
        ]
        assert len(chosen.ranks()) == 1
        assert_matches(llm, model)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (layout(tp=7), "tensor_parallel_size is 7, but the model has only 6 attention heads"),
        (layout(pp=5), "pipeline_parallel_size is 5, but the model has only 4 layers"),
        (layout(dp=2, tp=2, ep=3), "expert_parallel_size is 3, but it must divide .* 2 x 2"),
        (layout(dp=200, tp=6), "1200 ranks, but the limit is 1024"),
        (layout(dp=2, local_ranks=3), "local_ranks is 3, but the layout has only 2"),
        (layout(pp=2, expert_copies=2), "expert_copies is 2, but .* a stage has only 1"),
        ({"num_layers": 5}, "num_layers is 5, but the model has 4"),
        ({"overlap": "maybe"}, "overlap is .maybe., but it must be auto or on or off"),
        ({"trace": "/nowhere/trace.json"}, "cannot write the trace to /nowhere/trace.json"),
    ],
)
def test_an_impossible_layout_is_refused(models, options, words):
    with pytest.raises(moiety.InvalidArgumentError, match=words):
        LLM(models["mixtral"][0], **options)


def test_the_trace_has_every_rank_and_nests(models, tmp_path):
    with LLM(models["deepseek_v2"][0], **layout(2, 2, 2), overlap="on", trace=tmp_path / "trace.json") as llm:
        llm.generate(PROMPTS, SamplingParams(max_tokens=2))
    threads, names = defaultdict(list), defaultdict(set)
    for event in json.loads((tmp_path / "trace.json").read_text()):
        if event["ph"] == "X":
            threads[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
            names[event["pid"]].add(event["name"])
    assert len(names) == 8
    assert all({"attention", "dispatch", "experts", "combine", "waiting"} <= each for each in names.values())
    for spans in threads.values():
        open_ends = []
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            open_ends = [other for other in open_ends if other > start + 0.01]
            assert all(end <= other + 0.01 for other in open_ends)
            open_ends.append(end)


@pytest.mark.parametrize("routing", ["balanced", "random"])
def test_dummy_weights_need_only_a_config(models, routing, tmp_path):
    (tmp_path / "config.json").write_text((models["deepseek_v2"][0] / "config.json").read_text())
    options = {"load_format": "dummy", "num_layers": 3, "dtype": "float32"}
    with LLM(tmp_path, **options, **layout(dp=3), routing=routing) as llm:
        llm.logits(random_tokens(600))
        rows = [rank.expert_rows for rank in llm.ranks()]
    assert sum(rows) == 600 * 3 * 2  # Top-3, and one of the layers is dense.
    assert rows == pytest.approx([1200] * 3, abs=0 if routing == "balanced" else 90)
    with LLM(tmp_path, **options) as whole, LLM(tmp_path, **options, **layout(tp=2)) as split:
        assert whole.logits(TOKENS).std() > 0.5
        np.testing.assert_allclose(split.logits(TOKENS), whole.logits(TOKENS), atol=1e-4)
