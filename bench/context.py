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

from moiety import LLM, SamplingParams, _core
from moiety.cli.benchmark import NO_DRAFTS
from moiety.engine.convert import fill

STEPS = 60


def run(llm: LLM, length: int) -> tuple[float, float]:
    """The median seconds of a step after a prompt of this length, and the share of the cache in use."""
    params = SamplingParams(max_tokens=STEPS, ignore_eos=True, seed=0)
    times, usage = [], 0.0
    for _ in llm.stream(
        {"prompt_token_ids": [(length + i) % llm.engine.vocab_size for i in range(length)]}, params
    ):
        times.append(time.perf_counter())
        usage = max(usage, llm.stats().kv_cache_usage)
    return statistics.median(later - earlier for earlier, later in pairwise(times)), usage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a checkpoint's folder, or a config.json for dummy weights")
    parser.add_argument(
        "--change", type=json.loads, default={}, help="a JSON object of other values for the latter"
    )
    parser.add_argument("--quantization", default="int4", help="or none")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1000, 4000, 10000])
    parser.add_argument("--layers", type=int, help="how many of its layers to run")
    parser.add_argument("--rounds", type=int, default=1, help="the lengths take turns, since machines drift")
    parser.add_argument("--no-prefix-caching", action="store_true")
    args = parser.parse_args()
    if args.change and args.model.is_dir():
        parser.error("--change needs a config.json")

    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {
            "model": str(args.model),
            "quantization": None if args.quantization == "none" else args.quantization,
            "num_layers": args.layers,
            "max_num_seqs": 1,
            "enable_prefix_caching": not args.no_prefix_caching,
        }
        if not args.model.is_dir():
            Path(folder, "config.json").write_text(
                json.dumps(json.loads(args.model.read_text()) | args.change)
            )
            options |= {"model": folder, "load_format": "dummy"}
        plan = _core.Engine.plan(fill(_core.EngineOptions(), **options), 1)
        with LLM(**options, speculative_config=NO_DRAFTS) as llm:
            if max(args.lengths) + STEPS > llm.engine.max_model_len:
                parser.error(f"--lengths leave no room in this model's {llm.engine.max_model_len} tokens")
            rank = llm.ranks()[0]
            steps: dict[int, list[float]] = {length: [] for length in args.lengths}
            memory: dict[int, tuple[float, float]] = {}
            for length in args.lengths * args.rounds:
                step, usage = run(llm, length)
                steps[length].append(step)
                memory.setdefault(
                    length, (psutil.Process(rank.pid).memory_info().rss, rank.kv_cache_bytes * usage)
                )

    # As if all weights had the same bits, and a step read the embedding table whole, as it does a tied one.
    weights = rank.weight_bytes * plan.active_parameters / plan.parameters
    print("| Context | Step, ms | Resident MB | Cache in use, MB | GB/s read |\n|---|---|---|---|---|")
    for length, (resident, cache) in memory.items():
        step = statistics.median(steps[length])
        rate = (weights + cache) / step / 1e9
        print(f"| {length:,} | {1000 * step:.2f} | {resident / 1e6:.0f} | {cache / 1e6:.0f} | {rate:.1f} |")


if __name__ == "__main__":
    main()
