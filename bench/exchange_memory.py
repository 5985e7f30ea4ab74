#!/usr/bin/env python3
"""Print the memory that a Buffer costs each rank: 128 tokens, hidden 7168, top 8 of 256 experts, 8 ranks.

It is the growth in proportional set size, so a page that several ranks map is shared out among them. The
tensors that the calls return have been freed by then. MOIETY_TRANSPORT=ucx measures the other transport.
"""

import multiprocessing
import re
import socket
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np

from moiety.ep import Rendezvous
from moiety.ep.mooncake import Buffer

RANKS, TOKENS, HIDDEN, EXPERTS, TOP_K, ROUNDS = 8, 128, 7168, 256, 8, 50


def proportional_bytes() -> int:
    return 1024 * int(
        re.findall(r"^Pss:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text(), re.MULTILINE)[0]
    )


def run_rank(group: Rendezvous, together: Barrier) -> None:
    rng = np.random.default_rng(group.rank)
    x, weights = np.ones((TOKENS, HIDDEN), np.float16), np.ones((TOKENS, TOP_K), np.float32)
    together.wait(60)
    before = proportional_bytes()
    buffer = Buffer(group)
    for _ in range(ROUNDS):
        ids = rng.random((TOKENS, EXPERTS)).argsort(axis=1)[:, :TOP_K]
        rows, _, handle, _, _ = buffer.dispatch(x, ids, None, TOKENS, EXPERTS, 60_000_000, use_fp8=False)
        sums, _, _ = buffer.combine(rows, ids, weights, None, 60_000_000, handle)
        assert (sums == TOP_K).all()
    del rows, handle, sums
    together.wait(60)
    print(f"rank {group.rank}: {(proportional_bytes() - before) / 1e6:.1f} MB\n", end="")  # In one write.
    together.wait(60)


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    context = multiprocessing.get_context("spawn")
    together = context.Barrier(RANKS)
    ranks = [
        context.Process(target=run_rank, args=(Rendezvous(address, rank, RANKS), together))
        for rank in range(RANKS)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    raise SystemExit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
