"""Decode speed of two ranks with one thread each, against one rank with two. The last row needs root."""

import argparse
import statistics
from contextlib import ExitStack
from typing import Any

import hosts
from moiety import LLM
from moiety.cli.benchmark import NO_DRAFTS, Workload, measure

# The layout, its streams, and the streams of the one rank.
CASES: list[tuple[str, dict[str, Any], int, int]] = [
    ("--tp 2", {"tensor_parallel_size": 2}, 1, 1),
    ("--dp 2", {"data_parallel_size": 2}, 32, 32),
    ("--pp 2", {"pipeline_parallel_size": 2}, 32, 16),
    ("--dp 2, two hosts", {"data_parallel_size": 2}, 32, 32),
]


def decode_speed(llm: LLM, streams: int) -> float:
    return measure(llm.engine, Workload(8, 64 if streams == 1 else 16, streams)).decode_tokens_per_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    common: dict[str, Any] = {"quantization": "int8", "max_model_len": 256, "speculative_config": NO_DRAFTS}

    print(f"{'layout':18} streams  tokens/s  one rank  ratio")
    with LLM(arguments.model, data_parallel_size=1, threads=2, **common) as one:
        for name, layout, streams, streams_of_one in CASES:
            with ExitStack() as stack:
                start = stack.enter_context(hosts.Hosts(3)).start_engine if "hosts" in name else LLM
                two = stack.enter_context(start(arguments.model, threads=1, **common, **layout))
                pairs = [
                    (decode_speed(two, streams), decode_speed(one, streams_of_one))
                    for _ in range(arguments.rounds)
                ]
            ours, base = (statistics.median(column) for column in zip(*pairs, strict=True))
            print(f"{name:18} {streams:7} {ours:9.1f} {base:9.1f} {ours / base:6.2f}", flush=True)


if __name__ == "__main__":
    main()
