#!/usr/bin/env python3
"""Time a dispatch and a combine between two ranks through DeepEP's two interfaces, in turn.

Rows are 7,168 BF16 values, with top 8 of 256 experts. The figures are medians on rank 0, in microseconds.
"""

import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable

import torch

from moiety.ep import Rendezvous, deepep

HIDDEN, EXPERTS, TOP_K = 7168, 256, 8
ROUNDS = {1: 2000, 8: 1000, 128: 100, 2048: 10}


def round_trips(group: Rendezvous, tokens: int) -> list[Callable[[], object]]:
    """V1's and V2's round trips with a row per rank, and then with a row per expert."""
    v1, v2 = deepep.Buffer(group), deepep.ElasticBuffer(group, num_max_tokens_per_rank=tokens)
    x, (weights, ids) = torch.randn(tokens, HIDDEN).bfloat16(), torch.rand(tokens, EXPERTS).topk(TOP_K)

    def normal() -> object:
        per_rank, _, per_expert, in_rank, _ = v1.get_dispatch_layout(ids, EXPERTS)
        rows, _, _, _, handle, _ = v1.dispatch(x, None, per_rank, None, in_rank, per_expert, ids, weights)
        assert handle is not None
        return v1.combine(rows, handle)

    def low_latency() -> object:
        rows, _, handle, _, _ = v1.low_latency_dispatch(x, ids, tokens, EXPERTS, use_fp8=False)
        return v1.low_latency_combine(rows, ids, weights, handle)

    def elastic(expands: bool) -> object:
        rows, _, _, handle, _ = v2.dispatch(
            x, ids, weights, num_experts=EXPERTS, do_expand=expands, do_cpu_sync=not expands
        )
        return v2.combine(rows, handle)

    return [normal, lambda: elastic(False), low_latency, lambda: elastic(True)]


def run_rank(group: Rendezvous) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[group.rank]])
    torch.set_num_threads(1)
    torch.manual_seed(group.rank)
    for tokens, rounds in ROUNDS.items():
        calls = round_trips(group, tokens)
        times: list[list[float]] = [[] for _ in calls]
        for _ in range(rounds):
            for call, own in zip(calls, times, strict=True):
                start = time.perf_counter()
                call()
                own.append(1e6 * (time.perf_counter() - start))
        medians = [statistics.median(own) for own in times]
        cells = [f"{v1:,.0f} | {v2:,.0f} | {v2 / v1:.2f}" for v1, v2 in (medians[:2], medians[2:])]
        if group.rank == 0:
            print(f"| {tokens:,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    print("| Tokens per rank | V1 normal | V2 | Ratio | V1 low latency | V2 expanded | Ratio |")
    print("|---" * 7 + "|", flush=True)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.map(run_rank, [Rendezvous(address, rank, 2) for rank in range(2)], chunksize=1)


if __name__ == "__main__":
    main()
