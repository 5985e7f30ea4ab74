#!/usr/bin/env python3
"""Print a stream's longest gap beside a long prefill, and what short chunks cost that prefill."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

from kv_cache import random_prompt
from moiety import LLM, SamplingParams


def beside_a_stream(llm: LLM, tokens: int, seed: int) -> tuple[float, float]:
    """Returns the prefill's seconds, and the stream's longest gap meanwhile."""
    endless = SamplingParams(max_tokens=None, ignore_eos=True, seed=seed)
    prompt = {"prompt_token_ids": random_prompt(llm, tokens, seed)}
    with closing(llm.stream("Once upon a time", endless)) as stream, ThreadPoolExecutor(1) as pool:
        next(stream)
        times = [time.perf_counter()]
        prefill = pool.submit(llm.generate, prompt, SamplingParams(max_tokens=1))
        while not prefill.done():
            next(stream)
            times.append(time.perf_counter())
        prefill.result()
    return times[-1] - times[0], max(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    print("| Timed chunks: prefill, s | Longest gap | Whole chunks: prefill | Longest gap | Ratio |")
    print("|---|---|---|---|---|")
    rows = []
    with (
        LLM(args.model, quantization=args.quantization) as timed,
        LLM(args.model, quantization=args.quantization, prefill_step_seconds=0) as whole,
    ):
        for seed in range(args.rounds):
            order = (timed, whole) if seed % 2 else (whole, timed)
            measured = {llm: beside_a_stream(llm, args.tokens, seed) for llm in order}
            rows.append((*measured[timed], *measured[whole], measured[timed][0] / measured[whole][0]))
    for row in [*rows, [statistics.median(column) for column in zip(*rows, strict=True)]]:
        print("|", *(f"{value:.2f} |" for value in row))
    print("The last row has the medians.")


if __name__ == "__main__":
    main()
