#!/usr/bin/env python3
"""Print what kv_cache_dir saves on a long prompt, after a kill and after a restart, and what it costs."""

import argparse
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from moiety import LLM, SamplingParams
from moiety.cli.benchmark import NO_DRAFTS

PARAMS = SamplingParams(max_tokens=48, ignore_eos=True, seed=0)
LONG_ANSWER = SamplingParams(max_tokens=128, ignore_eos=True, seed=0)
KILL_AFTER = 24
REPLICAS = {"data_parallel_size": 2, "expert_copies": 2}


def random_prompt(llm: LLM, tokens: int, seed: int = 0) -> list[int]:
    return list(np.random.default_rng(seed).integers(llm.engine.vocab_size, size=tokens))


def answer(llm: LLM, prompt: list[int], kills: bool = False) -> tuple[list[int], float, float]:
    """Returns the tokens, the time to the first, and the longest pause. An idle engine uses replica 0."""
    tokens, times = [], [time.perf_counter()]
    for chunk in llm.stream({"prompt_token_ids": prompt}, PARAMS):
        tokens += chunk.token_ids
        times.append(time.perf_counter())
        if kills and len(tokens) == KILL_AFTER:
            os.kill(llm.ranks()[0].pid, signal.SIGKILL)
    first, *gaps = (later - earlier for earlier, later in pairwise(times))
    return tokens, first, max(gaps)


def forget(folder: str) -> None:
    """Drops the files from the page cache, as a reboot would."""
    os.sync()
    for path in Path(folder).glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def engine(args: argparse.Namespace, cache: str | None, **options: Any) -> Iterator[LLM]:
    with LLM(
        args.model, quantization="int8", kv_cache_dir=cache, speculative_config=NO_DRAFTS, **options
    ) as llm:
        yield llm


def show_gains(args: argparse.Namespace, cache: str) -> None:
    with engine(args, cache, **REPLICAS) as llm:
        prompt = random_prompt(llm, args.tokens)
        expected, computed, _ = answer(llm, prompt)
    print(f"first token when computed: {computed:.1f} s")
    for _ in range(args.rounds):
        forget(cache)
        with engine(args, cache, **REPLICAS) as llm:
            tokens, first, pause = answer(llm, prompt, kills=True)
            print(
                f"after a restart: {first:.2f} s, {computed / first:.0f} times sooner; "
                f"pause after a kill: {pause:.2f} s; replayed requests: {llm.stats().replayed_requests}; "
                f"same tokens: {tokens == expected}",
                flush=True,
            )


def speeds(llm: LLM, prompt: list[int]) -> np.ndarray:
    """Returns the tokens/s of prefill and of decode."""
    times = [time.perf_counter()]
    times += (time.perf_counter() for _ in llm.stream({"prompt_token_ids": prompt}, LONG_ANSWER))
    return np.array([len(prompt) / (times[1] - times[0]), (len(times) - 2) / (times[-1] - times[1])])


def show_costs(args: argparse.Namespace, cache: str) -> None:
    with engine(args, cache, **REPLICAS) as keeping, engine(args, None, **REPLICAS) as plain:
        ratios = []
        for seed in range(1, args.pairs + 1):
            prompt = random_prompt(plain, args.tokens, seed)
            measured = {
                llm: speeds(llm, prompt) for llm in ((keeping, plain) if seed % 2 else (plain, keeping))
            }
            ratios.append(measured[keeping] / measured[plain])
    for name, column in zip(("prefill", "decode"), zip(*ratios, strict=True), strict=True):
        low, middle, high = statistics.quantiles(column)
        print(f"{name} with the folder, over without: {middle:.3f} (quartiles {low:.3f} and {high:.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", help="on the disk to measure; the cache is made in it, and removed")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=3, help="of a restart and a kill")
    parser.add_argument("--pairs", type=int, default=6, help="of runs with and without the folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as cache:
        if args.rounds:
            show_gains(args, cache)
        if args.pairs:
            show_costs(args, cache)


if __name__ == "__main__":
    main()
