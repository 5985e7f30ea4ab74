"""Ranks of an elastic buffer die, stall, leave and join while the others go on. As a script, the long run:

.venv/bin/python tests/python/ep_churn.py 200
"""

import os
import random
import signal
import sys
import threading
import time

import numpy as np

from ep_faults import HIDDEN, LOCAL, MOMENTS, RANKS, TIMEOUT_US, TOKENS, step
from moiety.ep.mooncake import Buffer
from ranks import TRANSPORTS, Rank, store_at, tcp_store


class Member:
    """A rank, which does what the test tells it. `ep_faults.step` sees it as a Buffer with `active_ranks`."""

    def __init__(self, rank, port):
        self.rank, self.seconds = rank, 0.0
        self.buffer = Buffer.create_elastic(
            rank=rank, tcp_store_group=store_at(port), timeout_ms=TIMEOUT_US // 1000
        )
        hint = Buffer.get_rdma_size_hint(TOKENS, HIDDEN, RANKS, RANKS * LOCAL)
        self.buffer.update_memory_buffers(RANKS, LOCAL, hint)
        self.get_next_combine_buffer = self.buffer.get_next_combine_buffer

    def active(self):
        mask = np.empty(RANKS, np.int32)
        self.buffer.query_mask_buffer(mask)
        return 1 - mask

    def dispatch(self, x, ids, active, tokens, experts, _timeout, use_fp8):
        outputs = self.buffer.dispatch(x, ids, tokens, experts, use_fp8=use_fp8)
        active[:] = self.active()
        return outputs

    def combine(self, x, ids, weights, active, _timeout, handle, zero_copy):
        outputs = self.buffer.combine(x, ids, weights, handle, zero_copy=zero_copy)
        active[:] = self.active()
        return outputs

    def steps(self, stamps, fault=None, moment=None, share=0.0):
        def strike():
            os.kill(os.getpid(), fault)

        timer = threading.Timer(share * self.seconds, strike)
        if moment == "before dispatch":
            strike()
        if moment == "in transfer":
            timer.start()
        for number, stamp in enumerate(stamps):
            start = time.perf_counter()
            step(self, self.active(), stamp, strike if (moment, number) == ("between", 0) else lambda: None)
            self.seconds = time.perf_counter() - start
            if moment == "in transfer":
                timer.join()
        return self.active().tolist()

    def connect_meanwhile(self, peer):
        self.connecting = threading.Thread(target=self.buffer.connect_ranks, args=([peer], False))
        self.connecting.start()

    def await_connection(self):
        self.connecting.join()

    def warm_up(self, stamps, barriers):
        """Calls that no other rank makes. A barrier is half a step, so it also swaps the channels."""
        for _ in range(barriers):
            self.buffer.barrier()
        self.steps(stamps)

    def recover_and_step(self, stamps):
        self.buffer.get_local_buffer_tensor(np.int8)[:] = 0
        self.buffer.clean_mask_buffer()
        return self.steps(stamps)


def serve(rank, port, pipe):
    member = Member(rank, port)
    while True:
        name, *arguments = pipe.recv()
        pipe.send(("result", (getattr(member, name, None) or getattr(member.buffer, name))(*arguments)))


class Churn:
    def __init__(self, transport, seed):
        self.transport, self.choose, self.store, self.stamp = transport, random.Random(seed), tcp_store(), 0
        self.ranks = [self.start(rank) for rank in range(RANKS)]

    def start(self, rank):
        return Rank(self.transport, serve, rank, self.store.port, Rank.PIPE)

    def stamps(self, count):
        self.stamp += count
        return range(self.stamp - count, self.stamp)

    def tell(self, ranks, *order):
        for rank in ranks:
            self.ranks[rank].pipe.send(order)

    def hear(self, ranks):
        return [self.ranks[rank].receive() for rank in ranks]

    def ask(self, ranks, *order):
        self.tell(ranks, *order)
        return self.hear(ranks)

    def step_together(self, ranks, call="steps"):
        expected = [int(rank in ranks) for rank in range(RANKS)]
        assert self.ask(ranks, call, self.stamps(self.choose.randint(1, 2))) == [expected] * len(ranks)

    def strike(self, victim, others, fault, moment):
        stamps = self.stamps(3)
        self.tell([victim], "steps", stamps, fault, moment, self.choose.random())
        expected = [int(rank != victim) for rank in range(RANKS)]
        assert self.ask(others, "steps", stamps) == [expected] * len(others), (victim, fault, moment)

    def stall(self, victim, others, moment):
        """The victim wakes while the others go on. It has made fewer calls than they when all recover."""
        self.strike(victim, others, signal.SIGSTOP, moment)
        os.kill(self.ranks[victim].process.pid, signal.SIGCONT)
        self.step_together(others)
        assert self.hear([victim]) == [[int(rank == victim) for rank in range(RANKS)]]
        self.ask([victim], "warm_up", [], self.choose.randint(0, 1))
        self.step_together(range(RANKS), "recover_and_step")

    def replace(self, rank, others):
        """A new process connects while the others go on, and each of them takes it in at another step."""
        self.ask(others, "disconnect_ranks", [rank])
        self.ranks[rank].end()
        self.ranks[rank] = self.start(rank)
        self.ask(others, "connect_meanwhile", rank)
        self.tell([rank], "connect_ranks", range(RANKS), False)
        self.step_together(others)
        self.hear([rank])
        self.ask(others, "await_connection")
        self.ask([rank], "warm_up", self.stamps(self.choose.randint(0, 2)), self.choose.randint(0, 1))
        self.step_together(others)
        for other in self.choose.sample(others, len(others)):
            self.ask([other], "update_mask_buffer", rank, False)
            self.ask([rank], "update_mask_buffer", other, False)
            masks = self.ask(range(RANKS), "steps", self.stamps(1))
            assert masks[other][rank] == masks[rank][other] == 1
        assert masks == [[1] * RANKS] * RANKS

    def run(self, faults):
        self.ask(range(RANKS), "connect_ranks", range(RANKS))
        self.step_together(range(RANKS))
        for trial in range(faults):
            victim = self.choose.randrange(RANKS)
            others = [rank for rank in range(RANKS) if rank != victim]
            moment = MOMENTS[min((trial // 2 + 2) % 4, 2)]  # Half come at a random moment of a step.
            if trial % 2:
                self.stall(victim, others, moment)
            else:
                self.strike(victim, others, signal.SIGKILL, moment)
                self.replace(victim, others)
            if trial % 4 == 1:  # It leaves in good order.
                self.replace(victim, others)
            self.step_together(range(RANKS))


def run_churn(transport, faults, seed=0):
    churn = Churn(transport, seed)
    try:
        churn.run(faults)
    finally:
        for rank in churn.ranks:
            rank.end()


if __name__ == "__main__":
    for name in TRANSPORTS:
        run_churn(name, int(sys.argv[1]), seed=1)
        print(f"MOIETY_TRANSPORT={name}: {sys.argv[1]} faults, and every row was right", flush=True)
