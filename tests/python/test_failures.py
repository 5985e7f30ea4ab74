"""Ranks that fail, come back, come and go. The time limits only tell prompt from never."""

import ctypes
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import hosts
import moiety
import soak
from checkpoints import edit_tensors, random_tokens, write
from moiety import LLM
from moiety.engine import client
from moiety.engine.convert import fill
from ranks import free_address
from soak import STREAMS, all_up, collect, wait_until


@pytest.fixture(scope="module")
def model(written):
    """A folder, and its streams when nothing fails."""
    folder, _ = written("deepseek_v3")
    with LLM(folder) as llm:
        return folder, [collect(llm, *stream) for stream in STREAMS]


@contextmanager
def streaming(llm, expected):
    """Keeps the streams running throughout the block, and checks each."""
    over = False

    def repeat():
        while True:
            last = over
            assert [result.outputs[0] for result in llm.generate(*zip(*STREAMS, strict=True))] == expected
            if last:
                return

    with ThreadPoolExecutor() as pool:
        running = pool.submit(repeat)
        try:
            wait_until(lambda: llm.stats().steps > 0)
            yield
        finally:
            over = True
        running.result()


@pytest.mark.parametrize("setting", soak.SETTINGS[:-2], ids=str)
def test_a_short_soak(tmp_path, setting, monkeypatch):
    if setting.apart and not hosts.are_possible():
        pytest.skip("network namespaces need root and iproute2")
    monkeypatch.setenv("MOIETY_CLUSTER_KEY", hosts.KEY)
    setting.write(tmp_path)
    soak.soak(tmp_path, setting, faults=3)


@pytest.mark.parametrize("copies", [1, 2])
def test_survivors_are_enough(model, copies):
    with LLM(model[0], data_parallel_size=3, expert_copies=copies, restart_workers=False) as llm:
        before = llm.ranks()
        with streaming(llm, model[1]):
            os.kill(before[1].pid, signal.SIGKILL)
        after = llm.ranks()
        assert [rank.state for rank in after] == ["up", "down", "up"]
        assert (after[0].weight_bytes > before[0].weight_bytes) == (copies == 1)
        assert llm.stats().failovers == 1


def test_a_replacement_gets_its_share_back(model):
    with LLM(model[0], data_parallel_size=3) as llm, streaming(llm, model[1]):
        before = llm.ranks()
        os.kill(before[0].pid, signal.SIGKILL)
        wait_until(lambda: llm.ranks()[0].pid != before[0].pid and all_up(llm))
        wait_until(
            lambda: [rank.weight_bytes for rank in llm.ranks()] == [rank.weight_bytes for rank in before]
        )


def test_a_rank_that_beats_but_is_stuck_is_evicted(model, capfd):
    with LLM(model[0], data_parallel_size=2, heartbeat_timeout=0.5) as llm, streaming(llm, model[1]):
        pid = llm.ranks()[1].pid
        # As a debugger would, this stops the main thread alone.
        seize, interrupt = 0x4206, 0x4207
        if any(ctypes.CDLL(None).ptrace(request, pid, None, None) != 0 for request in (seize, interrupt)):
            pytest.skip("ptrace is not allowed")
        wait_until(lambda: llm.stats().failovers == 1)
    assert f"rank 1 (pid {pid}) has made no progress" in capfd.readouterr().err


def test_a_slow_rank_stays(written, tmp_path, monkeypatch):
    config = json.loads((written("mixtral")[0] / "config.json").read_text())
    config |= {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setenv("MOIETY_ISA", "portable")
    with LLM(tmp_path, load_format="dummy", expert_only_ranks=1, threads=1, heartbeat_timeout=0.3) as llm:
        llm.logits(random_tokens(120))  # One step, of some seconds.
        assert llm.stats().failovers == 0


def test_requests_wait_and_then_name_what_is_missing(model):
    folder, expected = model
    port = int(free_address().split(":")[1])
    options = fill(moiety._core.EngineOptions(), model=folder, expert_only_ranks=1, max_model_len=256)
    planned = moiety._core.Engine.plan(options, 1).ranks[0]
    tight = planned.weight_bytes + planned.kv_cache_bytes + planned.working_bytes + 10_000
    with (
        hosts.worker("--master-port", port, "--memory-bytes", tight) as attention,
        hosts.worker("--master-port", port, "--expert-only") as experts,
        LLM(
            folder,
            expert_only_ranks=1,
            master_port=port,
            local_ranks=0,
            max_model_len=256,
            recovery_timeout=1,
            kv_cache_memory_bytes=planned.kv_cache_bytes,
        ) as llm,
    ):
        stream = llm.stream(*STREAMS[0])
        experts.kill()
        start = time.monotonic()
        words = r"within 1 s: no rank has room for \d+ experts .* of layer 1; rank 1 .* closed"
        with pytest.raises(moiety.RankError, match=words):
            list(stream)
        assert time.monotonic() - start >= 0.9

        with hosts.worker("--master-port", port, "--expert-only"):
            wait_until(lambda: all_up(llm))
            assert collect(llm, *STREAMS[0]) == expected[0]
            attention.kill()
            with pytest.raises(moiety.RankError, match="no replica has all of its ranks; rank 0"):
                collect(llm, *STREAMS[0])


def test_restarts_back_off(copy_of, capfd):
    folder = copy_of("mixtral")
    with LLM(folder, recovery_timeout=2) as llm:
        (folder / "model.safetensors").rename(folder / "away")
        os.kill(llm.ranks()[0].pid, signal.SIGKILL)
        with pytest.raises(moiety.RankError, match=r"rank 0 .* has no model.safetensors"):
            llm.generate(STREAMS[0][0])
        (folder / "away").rename(folder / "model.safetensors")
        assert 2 <= capfd.readouterr().err.count("has no model.safetensors") <= 5  # After 0.1, 0.2, 0.4... s.
        wait_until(lambda: all_up(llm))


def test_a_replacement_that_freezes_as_it_starts_is_replaced_again(model, tmp_path, monkeypatch, capfd):
    program, flag = tmp_path / "worker", tmp_path / "freeze"
    program.write_text(f'#!/bin/sh\nrm {flag} 2>/dev/null && kill -STOP $$\nexec {client.WORKER} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setattr(client, "WORKER", program)
    with LLM(model[0], recovery_timeout=8) as llm, streaming(llm, model[1]):
        flag.touch()
        os.kill(llm.ranks()[0].pid, signal.SIGKILL)
    assert "has not come up within 2 s" in capfd.readouterr().err


def test_shrinking_onto_a_rank_that_has_just_died(model):
    with LLM(model[0], data_parallel_size=2) as llm, streaming(llm, model[1]):
        os.kill(llm.ranks()[0].pid, signal.SIGKILL)
        wait_until(lambda: llm.stats().failovers == 1)
        llm.resize(data_parallel_size=1)
        assert [rank.state for rank in llm.ranks()] == ["up"]


def test_a_shrink_onto_a_rank_that_stays_dead_leaves_the_other_serving(model):
    with (
        LLM(
            model[0], data_parallel_size=2, restart_workers=False, heartbeat_timeout=1, join_timeout=2
        ) as llm,
        streaming(llm, model[1]),
    ):
        os.kill(llm.ranks()[0].pid, signal.SIGSTOP)  # So that the resize begins before the loss is noticed.
        with pytest.raises(moiety.RankError, match=r"not complete.*rank 0 has been silent"):
            llm.resize(data_parallel_size=1)


def test_resize(model):
    with LLM(model[0], pipeline_parallel_size=2, threads=1) as llm, streaming(llm, model[1]):
        alone = [rank.weight_bytes for rank in llm.ranks()]
        for replicas in (3, 2, 1, 2, 1):
            llm.resize(data_parallel_size=replicas)
            assert sorted(rank.role.replica for rank in llm.ranks()) == sorted([*range(replicas)] * 2)
            assert all_up(llm)
            assert (llm.ranks()[1].weight_bytes == alone[1]) == (replicas == 1)
        with pytest.raises(moiety.InvalidArgumentError, match="data_parallel_size is 0"):
            llm.resize(data_parallel_size=0)
        assert llm.stats().failovers == 0


def test_shrinking_when_nothing_needs_loading(model):
    with LLM(model[0], data_parallel_size=2, expert_copies=2) as llm, streaming(llm, model[1]):
        llm.resize(data_parallel_size=1)
        assert len(llm.ranks()) == 1


def test_additional_workers_take_a_share(model):
    port = int(free_address().split(":")[1])
    with (
        hosts.worker("--master-port", port),
        LLM(model[0], master_port=port, local_ranks=0, join_timeout=3) as llm,
        streaming(llm, model[1]),
    ):
        with hosts.worker("--master-port", port, "--expert-only"):
            wait_until(lambda: len(llm.ranks()) == 2 and llm.ranks()[1].expert_rows > 0)
        with pytest.raises(moiety.RankError, match=r"not complete after 3 s.*rank 2 has not come"):
            llm.resize(data_parallel_size=2)
        with hosts.worker("--master-port", port) as late:
            llm.resize(data_parallel_size=2)
            assert (llm.ranks()[2].pid, llm.ranks()[2].state) == (late.pid, "up")
            llm.resize(data_parallel_size=1)
            assert late.wait(10) == 0


def test_a_spare_worker_takes_over_from_a_lost_one(model):
    port = int(free_address().split(":")[1])
    with (
        hosts.worker("--master-port", port) as first,
        LLM(model[0], master_port=port, local_ranks=0, recovery_timeout=3) as llm,
        hosts.worker("--master-port", port) as spare,
    ):
        wait_until(lambda: len(llm.ranks()) == 2 and all_up(llm))
        with streaming(llm, model[1]):
            first.kill()
        wait_until(lambda: [(rank.rank, rank.pid) for rank in llm.ranks()] == [(0, spare.pid)])


def test_a_newcomer_that_cannot_connect_is_the_one_to_go(model):
    port = int(free_address().split(":")[1])
    with LLM(model[0], data_parallel_size=3, master_port=port) as llm, streaming(llm, model[1]):
        pids = [rank.pid for rank in llm.ranks()]
        with hosts.worker("--master-port", port, MOIETY_TRANSPORT="ucx", UCX_TLS="nothing") as newcomer:
            assert "cannot connect to the others: UCX cannot" in newcomer.communicate(timeout=30)[1]
        wait_until(lambda: [rank.pid for rank in llm.ranks() if rank.state == "up"] == pids)


def test_rebalancing_evens_out_zipf_routing_and_changes_no_bit(tmp_path):
    changes = {
        "n_routed_experts": 64,
        "num_experts_per_tok": 1,
        "num_hidden_layers": 2,
        "n_group": 1,
        "topk_group": 1,
    }
    write("deepseek_v3", tmp_path, changes=changes | {"vocab_size": 64})

    def send_token_to_its_expert(tensors):
        tensors["model.embed_tokens.weight"] = 1000 * torch.eye(64, 84)
        tensors["model.layers.1.post_attention_layernorm.weight"].fill_(1)
        tensors["model.layers.1.mlp.gate.weight"] = torch.eye(64, 84)
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"].zero_()

    edit_tensors(tmp_path, send_token_to_its_expert)
    zipf = 1 / np.arange(1, 65)
    texts = np.random.default_rng(0).choice(64, size=(48, 500), p=zipf / zipf.sum()).tolist()
    with LLM(tmp_path) as plain:
        expected = [plain.logits(text) for text in texts]

    def busiest(llm):
        before = np.array([rank.expert_rows for rank in llm.ranks()])
        with ThreadPoolExecutor(8) as pool:
            assert all(map(np.array_equal, pool.map(llm.logits, texts), expected))
        rows = [rank.expert_rows for rank in llm.ranks()] - before
        return rows.max() / rows.mean()

    spares = {"data_parallel_size": 8, "threads": 1, "num_redundant_experts": 8}
    with (
        LLM(tmp_path, **spares) as fixed,
        LLM(tmp_path, **spares, enable_eplb=True, eplb_interval=8) as balanced,
    ):
        ratios = [busiest(fixed), *(busiest(balanced) for _ in range(4))]
    print("the busiest rank over the mean, without rebalancing and then with:", np.round(ratios, 3))
    assert ratios[0] > 3
    assert ratios[-1] <= 1.1
