#!/usr/bin/env python3
"""Print how fast a checkpoint that is in the page cache loads, in its own bytes for each thread."""

import argparse
import statistics
import time

from moiety import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    for quantization in (None, "int8", "int4", "fp8"):
        times = []
        for _ in range(4):  # The first fills the cache.
            start = time.perf_counter()
            with LLM(
                args.model, threads=args.threads, quantization=quantization, skip_tokenizer_init=True
            ) as llm:
                times.append(time.perf_counter() - start)
        files = [llm.path] if llm.path.is_file() else llm.path.glob("*.safetensors")
        size = sum(path.stat().st_size for path in files)
        speed = size / statistics.median(times[1:]) / args.threads / 1e9
        print(f"{quantization or 'as stored'}: {speed:.2f} GB/s a thread")


if __name__ == "__main__":
    main()
