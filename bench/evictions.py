"""Counts the evictions of four healthy ranks that share this machine with whatever else runs on it."""

import argparse
import os
import time

import numpy as np

from moiety import LLM, SamplingParams
from moiety.cli.benchmark import NO_DRAFTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=10)
    arguments = parser.parse_args()
    random = np.random.default_rng(0)

    with LLM(
        arguments.model,
        data_parallel_size=2,
        tensor_parallel_size=2,
        quantization="int8",
        speculative_config=NO_DRAFTS,
    ) as llm:
        loads, end = [], time.monotonic() + 60 * arguments.minutes
        while time.monotonic() < end:
            prompts = [random.integers(llm.engine.vocab_size, size=size) for size in (8, 30, 200)]
            llm.generate([{"prompt_token_ids": ids} for ids in prompts], SamplingParams(ignore_eos=True))
            loads.append(os.getloadavg()[0])
        stats = llm.stats()
    print(f"{stats.failovers} evictions in {stats.steps} steps, at a mean load of {np.mean(loads):.1f}")


if __name__ == "__main__":
    main()
