"""The pauses when one of two replicas is killed and comes back, and the cost of a second copy."""

import argparse
import os
import signal
import statistics
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from moiety import LLM, SamplingParams
from moiety.cli.benchmark import NO_DRAFTS, Workload, measure

OPTIONS: dict[str, Any] = {
    "data_parallel_size": 2,
    "threads": 1,
    "quantization": "int8",
    "max_model_len": 4096,
    "max_num_seqs": 8,
    "speculative_config": NO_DRAFTS,
}
RANDOM = np.random.default_rng(0)


def random_prompt(llm: LLM, tokens: int) -> dict[str, Any]:
    return {"prompt_token_ids": RANDOM.integers(llm.engine.vocab_size, size=tokens)}


def wait_until(condition: Callable[[], bool]) -> float:
    while not condition():
        time.sleep(0.005)
    return time.perf_counter()


class Stream:
    """Notes when each token comes. An idle engine gives it to replica 0."""

    def __init__(self, llm: LLM, prompt_tokens: int) -> None:
        self.times: list[float] = []
        self._over = False
        chunks = llm.stream(
            random_prompt(llm, prompt_tokens), SamplingParams(max_tokens=None, ignore_eos=True)
        )

        def read() -> None:
            for chunk in chunks:
                self.times += [time.perf_counter()] * len(chunk.token_ids)
                if self._over:
                    return

        self._thread = threading.Thread(target=read)
        self._thread.start()
        self.wait_for(16)
        self.step = statistics.median(np.diff(self.times).tolist())

    def wait_for(self, more: int) -> float:
        count = len(self.times) + more
        return wait_until(lambda: len(self.times) >= count)

    def longest_gap(self, start: float, end: float) -> float:
        pairs = pairwise(list(self.times))
        return max(later - earlier for earlier, later in pairs if later > start and earlier < end)

    def close(self) -> None:
        self._over = True
        self._thread.join()


def kill(llm: LLM, rank: int, stream: Stream) -> float:
    """Returns the stream's pause."""
    start = time.perf_counter()
    os.kill(llm.ranks()[rank].pid, signal.SIGKILL)
    return stream.longest_gap(start, stream.wait_for(3))


def is_up(llm: LLM) -> bool:
    return all(rank.state == "up" for rank in llm.ranks())


def bystander(llm: LLM) -> dict[str, float]:
    stream = Stream(llm, 8)
    pause = kill(llm, 1, stream)
    joined = wait_until(lambda: is_up(llm))
    stream.wait_for(4)
    stream.close()
    # Until the rank joins, it loads on the other core, and the survivor computes every expert.
    alone = statistics.median(np.diff([t for t in stream.times if t < joined][-12:]).tolist())
    rejoin = stream.longest_gap(joined - 0.1, joined + 0.1)
    return {"step": stream.step, "pause": pause, "step alone": alone, "pause at the rejoin": rejoin}


def replayed(llm: LLM) -> dict[str, float]:
    """The rank is not restarted, so that a prefill can be timed on the same survivor."""
    stream = Stream(llm, 496)
    tokens = 496 + len(stream.times)
    pause = kill(llm, 0, stream)
    stream.close()
    start = time.perf_counter()
    llm.generate(random_prompt(llm, tokens), SamplingParams(max_tokens=1))
    return {"pause": pause, "prefill of its tokens": time.perf_counter() - start}


def report(title: str, runs: list[dict[str, float]]) -> None:
    medians = (f"{name} {1000 * statistics.median(run[name] for run in runs):.0f} ms" for name in runs[0])
    print(
        f"{title}: {', '.join(medians)}; longest pause {1000 * max(run['pause'] for run in runs):.0f} ms",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rounds = range(arguments.rounds)

    with LLM(arguments.model, **OPTIONS, expert_copies=2) as two, LLM(arguments.model, **OPTIONS) as one:
        ratios = []
        for _ in range(5 * arguments.rounds):
            speeds = [measure(llm.engine, Workload(4, 24, 2)).decode_tokens_per_s for llm in (two, one)]
            ratios.append(speeds[0] / speeds[1])
        low, middle, high = statistics.quantiles(ratios)
        print(f"decode with 2 copies, over 1 copy: {middle:.3f} (quartiles {low:.3f} and {high:.3f})")
        report("surviving replica, 2 copies", [bystander(two) for _ in rounds])
        report("surviving replica, 1 copy", [bystander(one) for _ in rounds])
    runs = []
    for _ in rounds:
        with LLM(arguments.model, **OPTIONS, expert_copies=2, restart_workers=False) as llm:
            runs.append(replayed(llm))
    report("replayed stream, 2 copies", runs)


if __name__ == "__main__":
    main()
