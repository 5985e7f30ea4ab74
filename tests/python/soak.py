"""Faults at random moments under eight sampled streams, whose tokens and logprobs must be those of an engine
with neither faults nor drafts.

PYTHONPATH=bench python tests/python/soak.py FAULTS
"""

import os
import random
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import psutil

import checkpoints
import drafting
import hosts
import mtp
from moiety import LLM, CompletionOutput, SamplingParams

STREAMS = [
    (
        {"prompt_token_ids": checkpoints.random_tokens(5 + 13 * n, seed=n)},
        SamplingParams(seed=n, top_p=0.95, presence_penalty=0.3, max_tokens=120, ignore_eos=True, logprobs=2),
    )
    for n in range(8)
]


@dataclass(frozen=True)
class Setting:
    dp: int = 1
    tp: int = 1
    pp: int = 1
    copies: int = 1
    family: str = "deepseek_v3"
    drafts: str = "suffix"
    disk: bool = False
    """Experts are read on demand, and packed weights and KV pages are kept on disk."""
    apart: bool = False
    """Each rank has a host of its own, and links between them are cut too."""

    def write(self, folder):
        (mtp.write if self.drafts == "mtp" else checkpoints.write)(self.family, folder)


SETTINGS = [
    Setting(),
    Setting(dp=2, copies=2),
    Setting(dp=3),
    Setting(tp=2),
    Setting(pp=2),
    Setting(dp=2, tp=2, copies=2, drafts="mtp"),
    Setting(dp=2, pp=2),
    Setting(dp=2, copies=2, family="qwen4_exp", drafts="ngram"),
    Setting(pp=2, family="glm5_next", drafts="mtp"),
    Setting(dp=2, tp=2, family="deepseek_v4", drafts="ngram"),
    Setting(dp=2, pp=2, family="gemma4"),
    Setting(dp=2, tp=2, family="qwen3_5_moe", drafts="mtp", disk=True),
    Setting(dp=2, copies=2, apart=True, disk=True),
    Setting(tp=2, apart=True),
    Setting(pp=2, apart=True),
]


def collect(llm, prompt, params):
    whole = CompletionOutput()
    for chunk in llm.stream(prompt, params):
        whole.extend(chunk)
    return whole


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the engine does not get there"
        time.sleep(0.005)


def all_up(llm):
    return all(rank.state == "up" for rank in llm.ranks())


def footprint(llm):
    """The resident megabytes and the descriptors, of the caller and of the largest rank."""
    ranks = [psutil.Process(rank.pid) for rank in llm.ranks()]
    return [
        max(measure(process) for process in processes)
        for processes in ([psutil.Process()], ranks)
        for measure in (lambda p: p.memory_info().rss >> 20, psutil.Process.num_fds)
    ]


class Saboteur:
    def __init__(self, llm, network, seed):
        self.llm, self.network, self.random = llm, network, random.Random(seed)

    def strike(self, kind):
        """One fault, and one time in four a second during the recovery. Returns how many there were."""
        time.sleep(self.random.uniform(0, 0.15))
        ranks = self.random.sample(self.llm.ranks(), k=len(self.llm.ranks()))
        before = {rank.pid for rank in ranks}
        victims = ranks[: 2 if kind != "cut" and self.random.random() < 0.25 else 1]
        for victim in victims:
            if kind == "cut":
                self.network.set_link(1, 2, works=False)
            else:
                os.kill(victim.pid, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
            time.sleep(self.random.uniform(0, 0.05))

        def gone():
            return before - {rank.pid for rank in self.llm.ranks() if rank.state != "down"}

        wait_until(lambda: len(gone()) >= len(victims))
        assert kind == "cut" or gone() == {victim.pid for victim in victims}
        if self.network:
            self.network.set_link(1, 2, works=True)
            for pid in gone():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)  # It wakes, and must harm nobody.
                self.network.replace_worker(pid)
        wait_until(lambda: all_up(self.llm))
        return len(victims)


def soak(folder, setting, faults, seed=0):
    """Returns the number of faults, and the footprint after the first few and at the end."""
    options = {
        "model": folder,
        "tensor_parallel_size": setting.tp,
        "threads": 1,
        "max_num_batched_tokens": 40,
    }
    with LLM(**options, speculative_config=drafting.OFF) as calm:
        expected = [collect(calm, *stream) for stream in STREAMS]
    options |= {
        "data_parallel_size": setting.dp,
        "pipeline_parallel_size": setting.pp,
        "expert_copies": setting.copies,
        "heartbeat_timeout": 0.5,
        # "suffix" drafts a stream from its last run, and is mostly right. The others are mostly wrong.
        "speculative_config": {"method": "suffix"}
        if setting.drafts == "suffix"
        else drafting.fixed(3, method=setting.drafts),
    }
    with ExitStack() as stack:
        if setting.disk:
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            options |= {"expert_memory_bytes": 1 << 20, "weight_cache_dir": cache, "kv_cache_dir": cache}
        network = stack.enter_context(hosts.Hosts(3)) if setting.apart else None
        llm = network.start_engine(**options) if network else LLM(**options)
        pool = stack.enter_context(ThreadPoolExecutor(len(STREAMS)))
        stack.enter_context(llm)
        # A run before any fault, so that even a short soak has replies to draft from.
        assert list(pool.map(lambda stream: collect(llm, *stream), STREAMS)) == expected
        drafted_before = llm.stats().draft_tokens
        over = threading.Event()

        def repeat(stream, wanted):
            while not over.is_set():
                assert collect(llm, *stream) == wanted

        streams = [pool.submit(repeat, *pair) for pair in zip(STREAMS, expected, strict=True)]
        saboteur = Saboteur(llm, network, seed)
        kinds = ["kill", "stop", "cut", "kill"] if network else ["kill", "stop", "kill"]
        done, rounds, early = 0, 0, None
        while (done < faults or rounds < len(kinds) - 1) and not any(stream.done() for stream in streams):
            done += saboteur.strike(kinds[rounds % len(kinds)])
            rounds += 1
            if early is None and done >= faults // 4:
                time.sleep(0.3)
                early = footprint(llm)
        over.set()
        for stream in streams:
            stream.result()
        assert llm.stats().failovers >= rounds
        assert llm.stats().draft_tokens > drafted_before
        return done, early, footprint(llm)


def main():
    os.environ["MOIETY_LOG_LEVEL"] = "off"
    total = 0
    print("Megabytes and descriptors of the caller, then of the largest rank: early on -> at the end")
    for seed, setting in enumerate(SETTINGS):
        with tempfile.TemporaryDirectory() as folder:
            setting.write(folder)
            done, early, late = soak(folder, setting, -(-int(sys.argv[1]) // len(SETTINGS)), seed)
        print(f"{setting}: {done} faults, {early} -> {late}", flush=True)
        assert all(
            after <= before + slack for before, after, slack in zip(early, late, (8, 2, 8, 2), strict=True)
        )
        total += done
    print(f"{total} faults, and no token or logprob changed")


if __name__ == "__main__":
    main()
