"""Bad calls raise an error that names the values, and the buffer stays usable."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

import ep_cases
import ranks
from moiety import Error, InvalidArgumentError, RankError
from moiety.ep import RawBuffer, Rendezvous, deepep, mooncake, permute, unpermute

X, IDS, WEIGHTS = torch.ones(3, 8, dtype=torch.bfloat16), torch.tensor([[0, 3]] * 3), torch.ones(3, 2)


def bad_calls(group):
    buffer, other = deepep.Buffer(group), mooncake.Buffer(group)

    def dispatch(x=X, ids=IDS, most=4, experts=4, **options):
        return buffer.low_latency_dispatch(x, ids, most, experts, **{"use_fp8": False} | options)

    def normal(x=X, **options):
        _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(IDS, 4)
        return buffer.dispatch(x, is_token_in_rank=in_rank, num_tokens_per_expert=per_expert, **options)

    rows, _, handle, _, _ = dispatch()
    foreign = other.dispatch(X, IDS, None, 4, 4, -1, False)[2]
    wide = torch.ones(3, 8 + group.rank, dtype=torch.bfloat16)
    combine = buffer.low_latency_combine
    v2 = deepep.ElasticBuffer(group, num_max_tokens_per_rank=3)

    def elastic(x=X, **options):
        return v2.dispatch(x, **{"topk_idx": IDS, "num_experts": 4} | options)

    v2_rows, _, _, v2_handle, _ = elastic()
    cases = [
        (lambda: elastic(num_experts=None), "num_experts is None"),
        (lambda: elastic(num_max_tokens_per_rank=2), "3 tokens, but num_max_tokens_per_rank is 2"),
        (lambda: elastic(expert_alignment=0), "expert_alignment is 0"),
        (lambda: elastic(topk_weights=WEIGHTS[:, :1]), r"topk_weights has shape \[3, 1\]"),
        (lambda: elastic(handle=v2_handle), "must not be given with a handle"),
        (
            lambda: v2.dispatch(X, handle=v2_handle, do_expand=True),
            "do_expand is True, but the handle's is False",
        ),
        (lambda: elastic(do_expand=group.rank == 0), "disagree.*expanded"),
        (lambda: v2.combine(v2_rows.repeat(2, 1), v2_handle), "12 rows, but the dispatch gave 6"),
        (lambda: v2.combine(v2_rows[1:], v2_handle), "must have at least"),
        (lambda: v2.combine(v2_rows, handle), "what an ElasticBuffer's dispatch returned"),
        (lambda: other.dispatch(X, IDS, None, 4, 4, -1, topk_weights=X), "topk_weights is bfloat16"),
        (lambda: dispatch(most=2), "3 tokens.* 2 per rank"),
        (lambda: dispatch(experts=3), "token 0 has expert id 3, but there are 3"),
        (lambda: dispatch(ids=IDS - 2), "expert id -2"),
        (lambda: dispatch(ids=IDS + 2**40), "expert id 1099511627776"),
        (lambda: dispatch(x=X.double()), "x is float64"),
        (lambda: dispatch(x=X[0]), r"x has shape \[8\]"),
        (lambda: dispatch(x=[1]), "not list"),
        (lambda: dispatch(ids=IDS.float()), "topk_idx is float32"),
        (lambda: dispatch(ids=IDS[:2]), r"topk_idx has shape \[2, 2\].*\[3, any\]"),
        (lambda: dispatch(most=-1), "-1"),
        (lambda: dispatch(async_finish=True, return_recv_hook=True), "cannot both"),
        (lambda: dispatch(use_fp8=True, use_ue8m0=True), "round_scale"),
        (lambda: buffer.get_dispatch_layout(IDS, 2), "expert id 3"),
        (lambda: normal(topk_idx=IDS), "together"),
        (lambda: normal(expert_alignment=0), "expert_alignment is 0"),
        (lambda: normal(num_worst_tokens=5), "5.* 6"),
        (lambda: combine(rows[:1], IDS, WEIGHTS, handle), r"x has shape \[1, 8, 8\]"),
        (lambda: combine(rows, IDS, WEIGHTS.half(), handle), "topk_weights is float16"),
        (lambda: combine(rows, IDS // 2, WEIGHTS, handle), "not dispatched to expert 1"),
        (lambda: combine(rows, IDS, WEIGHTS, handle, out=X.T.contiguous().T), "contiguous"),
        (lambda: combine(rows, IDS, WEIGHTS, handle, zero_copy=True), "zero_copy"),
        (lambda: combine(rows, IDS, WEIGHTS, foreign), "another buffer"),
        (lambda: buffer.combine(X, handle), "normal dispatch"),
        (lambda: other.dispatch(X, IDS, torch.ones(1).int(), 4, 4, -1), "1 entries for 2 ranks"),
        (lambda: dispatch(x=wide), "disagree.*(8 BF16.*9 BF16|9 BF16.*8 BF16)"),
        (lambda: dispatch(most=4 + group.rank), "disagree.*at most 5 tokens"),
        (lambda: dispatch(experts=4 + group.rank), "disagree.*of 5 experts"),
        (lambda: dispatch(use_fp8=group.rank == 0, return_recv_hook=True)[4](), "disagree.*FP8"),
        (lambda: normal(x=wide), "disagree.*9 BF16"),
        (lambda: combine(rows.float() if group.rank else rows, IDS, WEIGHTS, handle), "disagree.*F32"),
        (lambda: RawBuffer(group, 4, 10, 16 + group.rank), "disagree.*17"),
    ]
    for call, words in cases:
        with pytest.raises(InvalidArgumentError, match=words):
            call()
        again, _, fresh, _, _ = dispatch()
        assert (combine(again, IDS, WEIGHTS, fresh)[0] == 2).all()
        assert (v2.combine(v2_rows, v2_handle)[0] == 2).all()

    first, second = dispatch(return_recv_hook=True), dispatch(x=2 * X, async_finish=True)
    with pytest.raises(InvalidArgumentError, match="one dispatch too many: at most 2"):
        dispatch()
    first[4]()
    # A combine finishes its own dispatch, and two of them can be in flight as well.
    sums = [combine(sent[0], IDS, WEIGHTS, sent[2], return_recv_hook=True) for sent in (second, first)]
    with pytest.raises(InvalidArgumentError, match="one combine too many"):
        combine(rows, IDS, WEIGHTS, handle)
    for (y, _, hook), value in zip(sums, (4, 2), strict=True):
        hook()
        assert (y == value).all()
    for _ in range(5):
        dispatch(return_recv_hook=True)  # Dropped, so it holds no channel.
    assert dispatch(async_finish=True)[1].sum() == 6  # Finished when its event is dropped.

    raw = RawBuffer(group, 4, 10, 16)
    counts, some = np.array([1, 2, 1, 2]), np.zeros((6, 4), np.int32)
    for call, words in [
        (lambda: raw.dispatch(np.array([5, 6, 0, 0])), "rows is 11"),
        (lambda: raw.dispatch(counts, row_bytes=17), "row_bytes is 17, but it must be from 0 to 16"),
        (lambda: raw.dispatch(counts, row_bytes=8 + group.rank), "disagree.*of 9"),
        (lambda: raw.dispatch(counts, rows=some, row_bytes=8), "sizes of a row differ"),
        (lambda: raw.dispatch(counts, rows=some[1:]), "rows to send need 6 rows, but their array has 5"),
        (lambda: raw.dispatch(counts, rows=raw.send_rows[1:]), "must start where it starts"),
        (lambda: raw.dispatch(counts, out=raw.send_rows), "sent from"),
        (lambda: raw.dispatch(counts, out=some[1:]), "received rows need 6 rows, but their array has 5"),
        (lambda: raw.dispatch(counts, starts=np.arange(4)), "rows to send overlap"),
        (lambda: raw.dispatch(counts, out_starts=np.arange(2)), "received rows overlap"),
        (lambda: raw.combine(out=some[1:]), "received results need 6 rows"),
    ]:
        with pytest.raises(InvalidArgumentError, match=words):
            call()
        assert raw.dispatch(counts).tolist() == [[1, 1], [2, 2]]
    raw.destroy()
    with pytest.raises(Error, match="destroyed"):
        raw.dispatch(counts)
    ep_cases.check_normal(ep_cases.Case(1, 2, group.rank), buffer)
    buffer.destroy()
    with pytest.raises(Error, match="destroyed"):
        dispatch()


@pytest.mark.parametrize("transport", ranks.TRANSPORTS)
def test_bad_calls(transport):
    ranks.run(bad_calls, 2, transport=transport)


def test_bad_permutations():
    with pytest.raises(InvalidArgumentError, match="expert id 3"):
        permute(X, IDS, 3)
    with pytest.raises(InvalidArgumentError, match="out has size"):
        permute(X, IDS, 4, out=X.clone())
    with pytest.raises(InvalidArgumentError, match="position is 3"):
        unpermute(X, IDS)


def masks(group):
    shrinking = deepep.Buffer(group, 0, 0, True, 24, True, False, False, True, timeout=1.0)
    strict, raw = deepep.Buffer(group, timeout=0.3), RawBuffer(group, 2, 2, 1)
    status = torch.zeros(2).int()

    def round_trip():
        rows, _, handle, _, _ = shrinking.low_latency_dispatch(X, IDS, 4, 4, use_fp8=False)
        y = shrinking.low_latency_combine(rows, IDS, WEIGHTS, handle)[0]
        shrinking.low_latency_query_mask_buffer(status)
        return y[0, 0].item(), status.tolist()

    if group.rank == 0:
        shrinking.low_latency_update_mask_buffer(1, True)
    # The masked rank learns at once that it was left out.
    assert round_trip() == (1, [group.rank, 1 - group.rank])
    shrinking.low_latency_clean_mask_buffer()
    assert round_trip() == (2, [0, 0])
    if group.rank == 0:
        shrinking.clean_low_latency_buffer(4, 8, 4)
        assert round_trip() == (1, [0, 1])
        with pytest.raises(RankError, match="rank 1 was silent"):
            strict.low_latency_dispatch(X, IDS, 4, 4)
        active, raw.received_results[:], raw.send_results[:] = np.ones(2, np.int32), 9, 7
        assert raw.dispatch(np.array([1, 1]), active, 5000).tolist() == [[1, 0]]
        raw.combine(active, 5000)
        assert raw.received_results.tolist() == [[7], [0]]


@pytest.mark.parametrize("transport", ranks.TRANSPORTS)
def test_masks_and_timeouts(transport):
    ranks.run(masks, 2, transport=transport)


def interrupted(group):
    buffer = mooncake.Buffer(group)
    if group.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            buffer.dispatch(X, IDS, None, 4, 4, -1)


def test_ctrl_c_ends_an_endless_wait():
    ranks.run(interrupted, 2)


def test_bad_groups(monkeypatch):
    address = ranks.free_address()
    with pytest.raises(RankError, match="rank 1 did not join"):
        mooncake.Buffer(Rendezvous(address, 0, 2, timeout=0.1))
    for group, words in [
        (Rendezvous("nowhere", 0, 1), "HOST:PORT"),
        (Rendezvous(address, 2, 2), "rank 2 of 2"),
        (3, "not 3"),
    ]:
        with pytest.raises(InvalidArgumentError, match=words):
            mooncake.Buffer(group)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(RankError, match="found no meeting"):
        mooncake.Buffer(Rendezvous(f"127.0.0.1:{mute.getsockname()[1]}", 0, 2, timeout=0.1))
    monkeypatch.setenv("MOIETY_TRANSPORT", "pigeon")
    with pytest.raises(InvalidArgumentError, match="pigeon"):
        mooncake.Buffer(Rendezvous(address, 0, 1))


def after_strangers(group):
    if group.rank == 1:
        host, port = group.address.split(":")
        for _ in range(3000):
            with socket.socket() as garbage:
                if garbage.connect_ex((host, int(port))) == 0:
                    garbage.sendall(b"GET / HTTP/1.1\r\n" * 9)
                    break
            time.sleep(0.01)
        with socket.create_connection((host, int(port))):  # Says nothing.
            with pytest.raises(InvalidArgumentError, match=r"rank 1 of 3 does not fit.* 2 ranks"):
                mooncake.Buffer(Rendezvous(group.address, 1, 3))
            return mooncake.Buffer(group).group_size
    return mooncake.Buffer(group).group_size


def test_strangers_do_not_disturb_a_meeting():
    assert ranks.run(after_strangers, 2) == [2, 2]


SIGNALS = """
import re, sys, threading, numpy
def handled():
    # glibc keeps two signals above 31 for its threads.
    status = open("/proc/self/status").read()
    return [int(mask, 16) % 2**31 for mask in re.findall(r"Sig(?:Ign|Cgt):\\s*(\\w+)", status)]
before = handled()
from moiety.ep import Rendezvous, deepep, mooncake
other = threading.Thread(target=mooncake.Buffer, args=[Rendezvous(sys.argv[1], 1, 2)])
other.start()
assert mooncake.Buffer(Rendezvous(sys.argv[1], 0, 2)).transports()[1] == "ucx"
other.join()
assert handled() == before and "torch" not in sys.modules
"""


def test_neither_the_import_nor_ucx_touches_signal_handlers():
    variables = os.environ | {"MOIETY_TRANSPORT": "ucx"}
    subprocess.run(
        [sys.executable, "-c", SIGNALS, ranks.free_address()], env=variables, check=True, timeout=120
    )
