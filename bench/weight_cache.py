#!/usr/bin/env python3
"""Print what weight_cache_dir saves: at a start in int4, and when a survivor has to load experts in int8."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from disk import direct_read_seconds, places_in
from failover import OPTIONS, bystander, report
from moiety import LLM


def start_seconds(model: str, **options: Any) -> float:
    start = time.perf_counter()
    with LLM(model, quantization="int4", skip_tokenizer_init=True, **options):
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", help="on the disk to measure; the cache is made in it, and removed")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=args.folder) as cache:
        plain = min(start_seconds(args.model) for _ in range(2))
        filling = start_seconds(args.model, weight_cache_dir=cache)
        print(f"start without the cache {plain:.2f} s, filling it {filling:.2f} s")
        places = places_in(Path(cache).glob("*/*"))
        rounds = [
            (
                start_seconds(args.model, weight_cache_dir=cache),
                direct_read_seconds(places),
                direct_read_seconds(places, keeps=True),
            )
            for _ in range(args.rounds)
        ]
        warm, read, kept = (statistics.median(column) for column in zip(*rounds, strict=True))
        print(f"start from it: {warm:.2f} s")
        print(
            f"reading it: {read:.2f} s, ratio {warm / read:.2f}; "
            f"into new memory: {kept:.2f} s, ratio {warm / kept:.2f}"
        )

    with (
        tempfile.TemporaryDirectory(dir=args.folder) as cache,
        LLM(args.model, **OPTIONS, weight_cache_dir=cache) as llm,
    ):
        report("surviving replica, 1 copy", [bystander(llm) for _ in range(args.rounds)])


if __name__ == "__main__":
    main()
