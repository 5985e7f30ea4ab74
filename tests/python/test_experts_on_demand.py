"""With `expert_memory_bytes`, a rank reads its experts from disk as tokens want them, and no bit changes."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

import hosts
import moiety
from checkpoints import edit_config, edit_tensors, random_tokens, write
from disks import cached_bytes, least_expert_bytes, same_bits
from moiety import LLM, SamplingParams
from ranks import free_address
from soak import STREAMS, all_up, collect, wait_until
from test_failures import streaming
from test_integrity import flip_a_weight_of, overwrite
from test_plan import DEEPSEEK_V3, plan, run

TOKENS = random_tokens(90)
PARAMS = SamplingParams(seed=0, max_tokens=40, ignore_eos=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deepseek_v3", {}),
        ("deepseek_v3", {"tensor_parallel_size": 2, "data_parallel_size": 2, "quantization": "int4"}),
        ("gpt_oss", {"data_parallel_size": 3, "overlap": "on", "quantization": "int8"}),
        ("granitemoe", {"pipeline_parallel_size": 2, "expert_only_ranks": 1, "quantization": "fp8"}),
        ("deepseek_v4", {"data_parallel_size": 2, "expert_copies": 2, "dtype": "float32"}),
    ],
    ids=str,
)
def test_any_budget_gives_the_same_bits(name, options, written):
    options = {"model": written(name)[0], "max_num_batched_tokens": 32, **options}
    with LLM(**options) as llm:
        expected = llm.logits(TOKENS, prompt_len=70)
        assert llm.stats().expert_misses == 0
    for experts in (1, 3, 9, 1000):
        with LLM(**options, expert_memory_bytes=experts * least_expert_bytes(**options)) as llm:
            assert same_bits(llm.logits(TOKENS, prompt_len=70), expected)
            misses = llm.stats().expert_misses
            assert same_bits(llm.logits(TOKENS, prompt_len=70), expected)
            if experts in (1, 1000):
                assert (llm.stats().expert_misses > misses) == (experts == 1)


@pytest.mark.parametrize("copies", [1, 2])
def test_a_survivor_takes_over_within_its_budget(copies, written, tmp_path):
    folder, _ = written("deepseek_v3")
    with LLM(folder) as llm:
        expected = [collect(llm, *stream) for stream in STREAMS]
    budget = 5 * least_expert_bytes(model=folder)
    options = {"data_parallel_size": 2, "expert_copies": copies, "weight_cache_dir": tmp_path}
    with LLM(folder, **options, expert_memory_bytes=budget) as llm, streaming(llm, expected):
        before = llm.ranks()[1].weight_bytes
        os.kill(llm.ranks()[0].pid, signal.SIGKILL)
        wait_until(lambda: llm.stats().failovers == 1)
        wait_until(lambda: all_up(llm))
        assert llm.ranks()[1].weight_bytes == before


def test_a_chunk_reads_each_expert_once_and_small_budgets_still_hit(written):
    folder, model = written("mixtral")
    layers, top_k = model.config.num_hidden_layers, model.config.num_experts_per_tok
    expert = least_expert_bytes(model=folder)
    # Less than one token's experts, where one order of eviction for all layers would never hit.
    with LLM(
        folder,
        expert_memory_bytes=(layers * top_k - 1) * expert,
        speculative_config={"num_speculative_tokens": 0},
    ) as llm:
        llm.logits(TOKENS)
        stats = llm.stats()
        assert (stats.steps, stats.expert_hits, stats.expert_misses) == (1, 0, stats.experts_touched)
        assert stats.expert_bytes_read > stats.expert_misses * expert / 2
        llm.generate({"prompt_token_ids": [1]}, PARAMS)
        stats = llm.stats()
        assert stats.expert_hits + stats.expert_misses == stats.experts_touched
        assert stats.expert_hits > 0.1 * 40 * layers * top_k


def test_memory_stays_within_the_plan_and_the_page_cache_stays_empty(tmp_path):
    write(
        "mixtral", tmp_path, changes={"hidden_size": 384, "intermediate_size": 2048, "num_local_experts": 8}
    )
    path = tmp_path / "model.safetensors"
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(path) > 0:
        pytest.skip("this file system keeps its files in memory")
    budget = path.stat().st_size // 5
    (rank,) = plan(tmp_path, f"--expert-memory-bytes {budget} --max-model-len 128 --max-num-seqs 1")["ranks"]
    with LLM(tmp_path, expert_memory_bytes=budget, max_model_len=128, max_num_seqs=1) as llm:
        before = cached_bytes(path)
        llm.generate({"prompt_token_ids": TOKENS[:80]}, SamplingParams(seed=0, max_tokens=8))
        (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{llm.ranks()[0].pid}/status").read_text())
        assert llm.stats().expert_bytes_read > 3 * budget
        assert llm.ranks()[0].weight_bytes == rank["weight_bytes"]
    assert cached_bytes(path) - before < budget / 10
    planned = rank["weight_bytes"] + rank["kv_cache_bytes"] + rank["working_bytes"]
    assert budget < 1024 * int(peak) < min(1.1 * planned, path.stat().st_size)


def test_a_model_that_does_not_fit_is_refused_with_a_budget_that_works(written, tmp_path, monkeypatch):
    monkeypatch.setenv("MOIETY_CLUSTER_KEY", hosts.KEY)
    shutil.copy(written("mixtral")[0] / "config.json", tmp_path)
    edit_config(tmp_path, hidden_size=384, intermediate_size=1024, num_local_experts=64)

    def start(**options):
        port = int(free_address().split(":")[1])
        with (
            hosts.worker("--master-port", port, "--memory-bytes", 200_000_000),
            LLM(tmp_path, load_format="dummy", master_port=port, local_ranks=0, **options) as llm,
        ):
            return llm.logits([1, 2])

    with pytest.raises(moiety.OutOfMemoryError, match=r"does not fit.*--expert-memory-bytes \d+") as refusal:
        start()
    advised = int(re.findall(r"expert_memory_bytes=(\d+)", str(refusal.value))[0])
    assert advised > 80_000_000
    assert start(expert_memory_bytes=advised).shape[0] == 2


def test_a_model_far_larger_than_this_machine_gets_that_advice_from_its_config(written, tmp_path):
    shutil.copy(written("mixtral")[0] / "config.json", tmp_path)
    edit_config(
        tmp_path, hidden_size=1536, intermediate_size=8192, num_local_experts=2048, num_hidden_layers=32
    )
    for options in ({}, {"expert_memory_bytes": 1 << 42}):
        with pytest.raises(moiety.OutOfMemoryError, match=r"TiB.* with expert_memory_bytes=\d+ "):
            LLM(tmp_path, load_format="dummy", **options)


def test_the_plan_gives_the_hit_rate_and_the_reads(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3))
    whole = plan(tmp_path, "--dp 2")
    assert whole["expert_bytes"] == pytest.approx(58 * 256 * 3 * 7168 * 2048, rel=0.04)
    assert (whole["expert_hit_rate"], whole["disk_bytes_per_token"]) == (1, 0)
    flags = f"--dp 2 --expert-memory-bytes {whole['expert_bytes'] // 8} --kv-cache-dir {tmp_path}"
    quarter = plan(tmp_path, flags)
    assert quarter["expert_hit_rate"] == pytest.approx(0.25)
    assert quarter["disk_bytes_per_token"] == pytest.approx(0.75 * 58 * 8 * 3 * 7168 * 2048, rel=0.01)
    assert quarter["kv_cache_dir_tokens"] == pytest.approx(20e9 / (61 * 576 * 2), rel=0.01)
    assert "25% of a token's experts are in memory" in run(tmp_path, flags)


@pytest.mark.parametrize("fault", ["changed", "truncated"])
def test_a_checkpoint_that_changes_under_a_rank_gives_no_other_answer(fault, copy_of):
    folder = copy_of("mixtral")
    with LLM(
        folder,
        expert_memory_bytes=least_expert_bytes(model=folder),
        restart_workers=False,
        recovery_timeout=0,
    ) as llm:
        if fault == "changed":
            overwrite(folder, flip_a_weight_of("w2.weight"))
        else:
            os.truncate(folder / "model.safetensors", 100)
        with pytest.raises(moiety.RankError, match=r"model.safetensors (has changed|is truncated)"):
            llm.logits(TOKENS)


def test_a_checkpoint_that_is_deleted_goes_on_serving(copy_of):
    folder = copy_of("mixtral")
    with LLM(folder) as llm:
        expected = llm.logits(TOKENS)
    with LLM(folder, expert_memory_bytes=least_expert_bytes(model=folder)) as llm:
        shutil.rmtree(folder)
        assert same_bits(llm.logits(TOKENS), expected)


def test_a_replacement_is_refused_if_the_files_are_others(copy_of, tmp_path):
    folder = copy_of("mixtral")
    edit_tensors(other := shutil.copytree(folder, tmp_path / "other"), flip_a_weight_of("w2.weight"))
    (link := tmp_path / "current").symlink_to(folder)
    with LLM(link, expert_memory_bytes=1 << 30, recovery_timeout=0.5) as llm:
        link.unlink()
        link.symlink_to(other)
        os.kill(llm.ranks()[0].pid, signal.SIGKILL)
        with pytest.raises(moiety.RankError, match="have changed since the engine started"):
            llm.logits(TOKENS)


def test_a_damaged_copy_is_evicted_before_its_step_commits(written, copy_of, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("MOIETY_CLUSTER_KEY", hosts.KEY)
    folder, damaged, port = written("mixtral")[0], copy_of("mixtral"), int(free_address().split(":")[1])
    edit_tensors(damaged, flip_a_weight_of("w1.weight"))
    with LLM(folder, master_port=port, expert_memory_bytes=1 << 30, kv_cache_dir=tmp_path) as llm:
        expected = llm.logits(TOKENS)
        with hosts.worker(damaged, "--master-port", port):
            wait_until(lambda: len(llm.ranks()) == 2 and all_up(llm))
            assert same_bits(llm.logits(TOKENS), expected)
        assert "w1.weight differs from what rank 0 loaded first" in llm.health().failures[0].reason
    assert "another copy of the checkpoint" in capfd.readouterr().err
