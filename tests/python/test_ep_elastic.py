"""Ranks that join, leave and get back in step, and the names by which engines import the library."""

import os
import signal
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import psutil
import pytest
import torch

import ep_churn
import ranks
from ep_recovery import IDS, WEIGHTS, recovers
from moiety import Error, InvalidArgumentError, RankError
from moiety.ep import Rendezvous, deepep, mooncake


@pytest.mark.parametrize("transport", ranks.TRANSPORTS)
def test_ranks_die_stall_leave_and_join(transport):
    ep_churn.run_churn(transport, 4)


@pytest.mark.parametrize("transport", ranks.TRANSPORTS)
def test_ranks_that_clean_their_masks_are_in_step_again(transport):
    store = ranks.tcp_store()
    ranks.run(recovers, 3, store.port, transport=transport)


def cleans_beside_a_dead_rank(group):
    buffer = deepep.Buffer(group, enable_shrink=True, timeout=0.6)
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    before = psutil.Process().num_fds()
    buffer.low_latency_clean_mask_buffer()
    buffer.clean_low_latency_buffer(0, 0, 0)
    return psutil.Process().num_fds() - before


def test_waiting_for_a_dead_rank_to_rejoin_does_not_use_up_file_descriptors():
    address = ranks.free_address()
    both = [ranks.Rank("ucx", cleans_beside_a_dead_rank, Rendezvous(address, rank, 2)) for rank in range(2)]
    try:
        assert both[0].receive() <= 2
    finally:
        for rank in both:
            rank.end()


def joinable(rank, store, size=3, **options):
    buffer = mooncake.Buffer.create_elastic(rank=rank, tcp_store_group=store, **options)
    buffer.update_memory_buffers(size, 1, 4096)
    return buffer


def one_peer_at_a_time(group, port):
    """Rank 0 names its peers in calls of their own, while they name everyone at once."""
    buffer = joinable(group.rank, ranks.store_at(port), size=4)
    for peers in [[2], [1]] if group.rank == 0 else [[0, 1, 2]]:
        buffer.connect_ranks(peers)
    rows, counts, handle, _, _ = buffer.dispatch(torch.ones(4, 8), IDS, 5, use_fp8=False)
    return rows.shape, counts.item(), buffer.combine(rows, IDS, WEIGHTS, handle)[0].unique().item()


def test_ranks_connect_in_any_order_and_outputs_fit_the_active_ones():
    store = ranks.tcp_store()
    assert ranks.run(one_peer_at_a_time, 3, store.port) == [((1, 15, 8), 12, 3)] * 3


def test_bad_calls_of_a_joinable_buffer():
    store, x = torch.distributed.HashStore(), torch.ones(4, 8)
    bare = mooncake.Buffer.create_elastic()
    for call in (
        partial(bare.dispatch, x, IDS, 4),
        partial(bare.connect_ranks, [1]),
        partial(bare.query_mask_buffer, x),
    ):
        with pytest.raises(Error, match="update_memory_buffers first"):
            call()
    buffer, peer, larger = (
        joinable(0, store, metadata_timeout_ms=500),
        joinable(1, store),
        joinable(2, store, 4),
    )

    def with_peer(other, call, errors):
        def connect():
            try:
                other.connect_ranks([0])
            except InvalidArgumentError as error:
                errors.append(error)

        thread = threading.Thread(target=connect)
        thread.start()
        try:
            call()
        finally:
            thread.join()

    with pytest.raises(RankError, match=r"rank 2 did not connect to rank 0 within 0\.5 s"):
        with_peer(peer, lambda: buffer.connect_ranks([1, 2]), errors := [])
    assert (buffer.transports(), errors) == (["shared memory"] * 2 + ["none"], [])
    for call, words in [
        (lambda: with_peer(larger, lambda: buffer.connect_ranks([2]), errors), "disagree.*3 ranks.*4 ranks"),
        (lambda: buffer.connect_ranks([1]), "connected already"),
        (lambda: buffer.connect_ranks([2, 2]), "twice"),
        (lambda: buffer.disconnect_ranks([3]), "is 3, but it must be from 0 to 2"),
        (lambda: buffer.update_mask_buffer(0, True), "itself"),
        (lambda: buffer.update_mask_buffer(2, False), "not connected"),
        (lambda: buffer.dispatch(x, IDS * 0, 4, 1), "num_experts is 1.* 2 to 3 ranks"),
        (lambda: buffer.dispatch(x, IDS, 4, 4), "num_experts is 4"),
        (lambda: buffer.get_local_buffer_tensor(torch.int32, offset=2), "misaligned"),
        (lambda: buffer.get_local_buffer_tensor(torch.int32, (1025,)), "4096 bytes"),
        (lambda: joinable(3, store), "rank 3 of 3"),
        (lambda: joinable(0, None).connect_ranks([1]), "needs a store"),
    ]:
        with pytest.raises(InvalidArgumentError, match=words):
            call()
    assert len(errors) == 1
    buffer.disconnect_ranks([1, 2])
    assert buffer.dispatch(x, IDS * 0, 4)[1].tolist() == [4]


def test_scratch_memory_keeps_what_is_written():
    buffer = deepep.Buffer(Rendezvous(ranks.free_address(), 0, 1), num_nvl_bytes=64, num_rdma_bytes=32)
    buffer.get_local_buffer_tensor(torch.bfloat16, torch.Size([2, 3]), offset=4)[:] = 2
    assert buffer.get_local_buffer_tensor(torch.bfloat16).tolist() == [0] * 4 + [2] * 6 + [0] * 22
    assert buffer.get_local_buffer_tensor(np.int32, use_rdma_buffer=True).tolist() == [0] * 8


def v2_loses_a_rank(group):
    buffer = mooncake.ElasticBuffer(group, num_max_tokens_per_rank=4, num_gpu_timeout_secs=0.5)

    def round_trip(between):
        rows, _, _, handle, _ = buffer.dispatch(torch.ones(4, 8), IDS, num_experts=3, do_expand=True)
        between()
        return buffer.combine(rows, handle)[0].unique().item()

    if group.timeout == 60:  # The first process of its rank.
        with pytest.raises(RankError, match="rank 1 was silent"):
            round_trip(lambda: group.rank == 1 and os.kill(os.getpid(), signal.SIGKILL))
        buffer.update_ep_member()
    return round_trip(lambda: None)


def test_an_elastic_buffer_raises_for_a_killed_rank_and_takes_its_replacement():
    address = ranks.free_address()
    both = [ranks.Rank("auto", v2_loses_a_rank, Rendezvous(address, rank, 2)) for rank in range(2)]
    try:
        both[1].process.join(60)
        both.append(ranks.Rank("auto", v2_loses_a_rank, Rendezvous(address, 1, 2, timeout=59)))
        assert [both[0].receive(), both[2].receive()] == [3, 3]
    finally:
        for rank in both:
            rank.end()


ALIASES = """
import importlib.util, sys
import moiety.ep
assert importlib.util.find_spec("deep_ep") is None
moiety.ep.install_aliases()
moiety.ep.install_aliases()
import deep_ep, mooncake.ep
from mooncake.mooncake_ep_buffer import Buffer
from mooncake.mooncake_elastic_buffer import ElasticBuffer
assert all(map(importlib.util.find_spec, ["deep_ep", "mooncake", "mooncake.ep"]))
assert deep_ep.ElasticBuffer is moiety.ep.deepep.ElasticBuffer and mooncake.ep.Buffer is Buffer
assert (Buffer, ElasticBuffer) == (moiety.ep.mooncake.Buffer, moiety.ep.mooncake.ElasticBuffer)
print(importlib.util.find_spec("mooncake.engine") is not None)
sys.modules["deep_ep"] = sys
try:
    moiety.ep.install_aliases()
except moiety.Error as error:
    print(error)
"""


@pytest.mark.parametrize("is_installed", [False, True])
def test_the_engines_import_names_lead_here_only_when_asked(tmp_path, is_installed):
    if is_installed:
        (tmp_path / "mooncake").mkdir()
        for name in ("__init__", "engine", "mooncake_ep_buffer"):
            (tmp_path / "mooncake" / f"{name}.py").touch()
    output = subprocess.check_output([sys.executable, "-c", ALIASES], cwd=tmp_path, text=True, timeout=120)
    assert output.startswith(f"{is_installed}\ndeep_ep has been imported already")
