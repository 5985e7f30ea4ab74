#!/usr/bin/env python3
"""Print the time of a decode step, and a rank's memory, at several lengths of context."""

import argparse
import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from moiety import LLM, SamplingParams
from moiety.cli.benchmark import NO_DRAFTS

STEPS = 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a config.json, to be run with dummy weights in int4")
    parser.add_argument("--change", type=json.loads, default={}, help="a JSON object of other values for it")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1000, 4000, 10000])
    parser.add_argument("--layers", type=int, help="how many of its layers to run")
    parser.add_argument("--no-prefix-caching", action="store_true")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(json.loads(args.config.read_text()) | args.change))
        options: dict[str, Any] = {
            "max_num_seqs": 1,
            "enable_prefix_caching": not args.no_prefix_caching,
            "speculative_config": NO_DRAFTS,
        }
        with LLM(folder, load_format="dummy", quantization="int4", num_layers=args.layers, **options) as llm:
            rank = llm.ranks()[0]
            print("| Context | Step, ms | Resident MB | Cache in use, MB |\n|---|---|---|---|")
            for length in args.lengths:
                params = SamplingParams(max_tokens=STEPS, ignore_eos=True, seed=0)
                times, usage = [], 0.0
                for _ in llm.stream({"prompt_token_ids": list(range(length))}, params):
                    times.append(time.perf_counter())
                    usage = max(usage, llm.stats().kv_cache_usage)
                step = statistics.median(later - earlier for earlier, later in pairwise(times))
                resident = psutil.Process(rank.pid).memory_info().rss
                cache = rank.kv_cache_bytes * usage
                print(
                    f"| {length:,} | {1000 * step:.2f} | {resident / 1e6:.0f} | {cache / 1e6:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
