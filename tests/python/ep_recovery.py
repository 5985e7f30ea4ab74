"""A rank that recovers from stalls as vLLM does: it cleans its mask, and masks the dead again."""

import torch

import ranks
from moiety.ep import deepep

IDS, WEIGHTS = torch.tensor([[0, 1, 2]] * 4), torch.ones(4, 3)


def recovers(group, store, device="cpu"):
    """Rank 2 ends after a step. Each expert returns its rows, so a sum counts the ranks that took part."""
    buffer = deepep.Buffer(group, num_rdma_bytes=4096, enable_shrink=True, timeout=0.5)
    store, status = ranks.store_at(store), torch.zeros(3, dtype=torch.int32, device=device)

    def dispatch(value, **options):
        x = torch.full((4, 8), float(value), device=device)
        return buffer.low_latency_dispatch(x, IDS.to(device), 4, 3, use_fp8=False, **options)

    def step(value):
        rows, counts, handle, _, _ = dispatch(value)
        assert (rows[0, : counts[0]] == value).all()
        y = buffer.low_latency_combine(rows, IDS.to(device), WEIGHTS.to(device), handle)[0]
        buffer.low_latency_query_mask_buffer(status)
        assert (y == value * (3 - status.sum())).all()
        return status.tolist()

    def recover():
        buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        buffer.low_latency_update_mask_buffer(2, True)

    def while_rank_1_stalls(name, work):
        if group.rank == 0:
            work()
            store.set(name, "")
        store.wait([name])

    assert step(1) == [0, 0, 0]
    # With nothing wrong, any rank may unmask any other by itself.
    for peer in [[1, 2], [2], []][group.rank]:
        buffer.low_latency_update_mask_buffer(peer, False)
    assert step(2) == [0, 0, 0]
    if group.rank == 2:
        return
    buffer.low_latency_update_mask_buffer(2, True)
    both, alone = [0, 0, 1], [group.rank, 1 - group.rank, 1]
    # A whole step; a dispatch alone, which leaves rank 1 a message that looks current; a dropped dispatch.
    for number, work in enumerate(
        [lambda: step(2), lambda: dispatch(3), lambda: dispatch(4, return_recv_hook=True)]
    ):
        while_rank_1_stalls(f"stall {number}", work)
        recover()
        assert [step(10 + number), step(20 + number), step(30 + number)] == [both] * 3

    # Calls in flight, and a clean before each: one rank may be an offer ahead of the other.
    for value in range(40, 48, 2):
        recover()
        first = dispatch(value, return_recv_hook=True)
        recover()
        second = dispatch(value + 1)
        first[4]()
        for (rows, counts, *_), wanted in ((first, value), (second, value + 1)):
            assert rows[0, : counts[0], 0].tolist() == [wanted] * 8

    # Rank 1 gives up a step halfway, and cleans while rank 0 is still in it.
    assert dispatch(9) if group.rank == 1 else step(9) == alone
    recover()
    assert step(5) == both

    # But a late rank that has not cleaned is never taken to be in the other's step.
    while_rank_1_stalls("late", lambda: (step(6), recover()))
    assert step(7 - group.rank) == alone
    store.set(f"done {group.rank}", "")
    store.wait(["done 0", "done 1"])
    recover()
    assert step(8) == both
