"""Kills and freezes ranks in the middle of exchanges, and replaces them. As a script, the long run:

.venv/bin/python tests/python/ep_faults.py 200
"""

import os
import random
import signal
import sys
import threading
import time

import numpy as np

from moiety.ep import Rendezvous
from moiety.ep.mooncake import Buffer
from ranks import TRANSPORTS, Rank, free_address

RANKS, LOCAL, TOP_K, TOKENS, HIDDEN = 3, 2, 3, 48, 8192
STEPS, FAULT_STEP, EVICTED_STEP = 9, 2, 5
TIMEOUT_US = 400_000
MOMENTS = ["before dispatch", "between", "in transfer"]


def inputs(stamp, rank):
    """Rows that say which step, rank and token they are from, so that a stale one shows."""
    ids = np.random.default_rng([stamp, rank]).integers(RANKS * LOCAL, size=(TOKENS, TOP_K))
    return np.arange(TOKENS, dtype=np.float32) + TOKENS * (rank + RANKS * (stamp % 1000)), ids


def step(buffer, active, stamp, between):
    me = buffer.rank
    values, ids = inputs(stamp, me)
    x = np.repeat(values[:, None], HIDDEN, axis=1)
    rows, counts, handle, _, _ = buffer.dispatch(x, ids, active, TOKENS, RANKS * LOCAL, TIMEOUT_US, False)
    heard_from = [inputs(stamp, rank) for rank in np.flatnonzero(active)]
    between()
    zero_copy = stamp % 2 == 1
    results = buffer.get_next_combine_buffer(handle) if zero_copy else rows
    for local in range(LOCAL):
        expert = me * LOCAL + local
        expected = np.concatenate([theirs[(slots == expert).any(axis=1)] for theirs, slots in heard_from])
        assert counts[local] == len(expected)
        assert (rows[local, : len(expected)] == expected[:, None]).all()
        results[local, : len(expected)] = rows[local, : len(expected)] + expert
    y, _, _ = buffer.combine(
        results, ids, np.ones(ids.shape, np.float32), active, TIMEOUT_US, handle, zero_copy
    )
    assert (y == ((values[:, None] + ids) * active[ids // LOCAL]).sum(axis=1)[:, None]).all()


def serve(group, pipe):
    buffer = Buffer(group)
    while True:
        trial, victim, fault, moment, share = pipe.recv()
        active, seconds, timer = np.ones(RANKS, np.int32), 0.0, None

        def strike(fault=fault):
            os.kill(os.getpid(), fault)

        for number in range(STEPS):
            due = moment if group.rank == victim and number == FAULT_STEP else None
            if due == "before dispatch":
                strike()
            if due == "in transfer":
                timer = threading.Timer(share * seconds, strike)
                timer.start()
            if timer and number == FAULT_STEP + 2:
                timer.join()
            if group.rank != victim and number == EVICTED_STEP:
                pipe.send(("active", active.tolist()))
            start = time.perf_counter()
            step(buffer, active, trial * STEPS + number, strike if due == "between" else lambda: None)
            seconds = time.perf_counter() - start
        pipe.send(("active", active.tolist()))
        buffer.update_ep_member() if group.rank != victim else pipe.recv()


def run_faults(transport, count, seed=0):
    choose, address = random.Random(seed), free_address()

    def start(rank):
        return Rank(transport, serve, Rendezvous(address, rank, RANKS), Rank.PIPE)

    ranks = [start(rank) for rank in range(RANKS)]
    try:
        for trial in range(count):
            victim, fault = choose.randrange(RANKS), [signal.SIGKILL, signal.SIGSTOP][trial % 2]
            # Half of the faults come at a random moment of a step.
            order = (trial, victim, fault, MOMENTS[min(trial // 2 % 4, 2)], choose.random())
            for rank in ranks:
                rank.pipe.send(order)
            survivors = [rank for rank in ranks if rank is not ranks[victim]]
            expected = [int(rank != victim) for rank in range(RANKS)]
            assert [rank.receive() for rank in survivors] == [expected] * len(survivors), order
            if fault == signal.SIGSTOP:
                # It wakes while the others go on, and finds itself alone.
                os.kill(ranks[victim].process.pid, signal.SIGCONT)
                assert ranks[victim].receive() == [1 - alive for alive in expected], order
            assert [rank.receive() for rank in survivors] == [expected] * len(survivors), order
            ranks[victim].end()
            ranks[victim] = start(victim)
    finally:
        for rank in ranks:
            rank.end()


if __name__ == "__main__":
    for name in TRANSPORTS:
        run_faults(name, int(sys.argv[1]), seed=1)
        print(f"MOIETY_TRANSPORT={name}: {sys.argv[1]} faults, and every row was right", flush=True)
