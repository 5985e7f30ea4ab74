#!/usr/bin/env python3
"""Print a model's speed against the number of threads, on any machine.

Each count gets an engine of its own, in turn. Run nothing else meanwhile. Without a model, four layers of
Qwen3-30B-A3B with dummy weights are timed, and nothing is downloaded.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import psutil

from moiety import LLM
from moiety.cli import benchmark

DUMMY_CONFIG = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": 16384,  # Cut down as the layers are, so that the output head keeps its share of a step.
    "max_position_embeddings": 40960,
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def json_object(text: str) -> dict[str, Any]:
    return {**json.loads(text)}


def describe_processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), "Unknown processor"
    )


def measure(args: argparse.Namespace, llm: LLM, seed: int) -> list[float]:
    short, streams = (
        benchmark.measure(llm.engine, workload, seed)
        for workload in (benchmark.Workload(512, 32, 1), benchmark.Workload(1, 16, 16))
    )
    long = benchmark.measure(llm.engine, benchmark.Workload(args.context, 32, 1), seed, warm_up=False)
    return [short.prefill_tokens_per_s, *(speeds.decode_tokens_per_s for speeds in (short, streams, long))]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", help="a folder, a GGUF file, or a name on the hub")
    parser.add_argument(
        "--threads",
        type=positive,
        nargs="+",
        help="for each rank, after the model; by default 1, 2, 4 and so on",
    )
    parser.add_argument(
        "--context", type=positive, default=8192, help="tokens before the last column's decode (%(default)s)"
    )
    parser.add_argument("--options", type=json_object, default={}, help="a JSON object of keywords for LLM")
    parser.add_argument("--rounds", type=positive, default=3, help="of which the median counts (%(default)s)")
    return parser


def print_table(args: argparse.Namespace, model: str, options: dict[str, Any]) -> None:
    """Prints each row as soon as it is complete, so that a run that is cut short still tells something."""
    with LLM(model, **options) as llm:
        ranks = llm.ranks()
        if max(args.context, 512) + 32 >= llm.engine.max_model_len:
            make_parser().error(
                f"the prompts leave no room in this model's {llm.engine.max_model_len} tokens"
            )
    cores = psutil.cpu_count(logical=False)
    print(f"{describe_processor()}, {cores} cores. Ranks: {len(ranks)}. Kernels: {ranks[0].kernels}.")
    print("Tokens/s, and the speed-up over the first row.\n")
    print(f"| Threads per rank | Prefill of 512 | Decode | 16 streams | Decode after {args.context:,} |")
    print("|---|---|---|---|---|")

    most = ranks[0].threads
    rounds: dict[int, list[list[float]]] = {
        count: [] for count in args.threads or [*(2**i for i in range((most - 1).bit_length())), most]
    }
    first: list[float] = []
    for seed in range(args.rounds):
        for count, results in rounds.items():
            options["threads"] = count
            with LLM(model, **options) as llm:
                results.append(measure(args, llm, seed))
            if len(results) == args.rounds:
                speeds = [statistics.median(each) for each in zip(*results, strict=True)]
                first = first or speeds
                cells = (f"{own:.1f} ({own / base:.2f}) |" for own, base in zip(speeds, first, strict=True))
                print(f"| {count} |", *cells, flush=True)


def main() -> None:
    args = make_parser().parse_args()
    options: dict[str, Any] = {"speculative_config": benchmark.NO_DRAFTS} | args.options
    if args.model:
        print_table(args, args.model, options)
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(DUMMY_CONFIG))
        print_table(args, folder, {"load_format": "dummy"} | options)


if __name__ == "__main__":
    main()
