#!/usr/bin/env python3
"""Time moiety and ik_llama.cpp's llama-bench in turn, and print medians and ratios.

The model is quarter-lite, or with --dummy-layers the first layers of any config.json, with dummy weights.
The two alternate because shared machines drift. Run nothing else meanwhile.
"""

import argparse
import json
import math
import shlex
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import make_quarter_lite as shape
from moiety import LLM
from moiety.cli import benchmark

# The peer's file for each way of loading the folder. Any other name is a GGUF type, whose file both run.
PEER_FORMATS = {"int8": "Q8_0", "int4": "Q4_K_M", "bf16": "BF16"}


class Case(NamedTuple):
    name: str
    workload: benchmark.Workload
    peer_flags: str


PREFILL = Case("Prefill, 512 tokens", benchmark.Workload(512, 1, 1), "-p 512 -n 0")
DECODE = Case("Decode, one stream", benchmark.Workload(1, 64, 1), "-p 0 -n 64")
# llama-bench has no streams, and a prefill of 16 tokens reads the same weights.
STREAMS = Case("Decode, 16 streams", benchmark.Workload(1, 16, 16), "-p 16 -n 0")
LONG = Case("Decode after 4,096 tokens", benchmark.Workload(4096, 32, 1), "-p 0 -n 0 -gp 4096,32")


def run_json(*command: object) -> Any:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, capture_output=True, text=True, errors="replace")
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if result.returncode != 0:
        sys.exit(f"{shlex.join(words)} failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout)


def time_peer(args: argparse.Namespace, weights: str, cases: list[Case], settings: str) -> dict[str, float]:
    def speeds(some: list[Case], repetitions: int) -> dict[str, float]:
        flags = [word for case in some for word in case.peer_flags.split()]
        model = args.gguf.format(PEER_FORMATS.get(weights, weights))
        tests = run_json(
            args.llama_bench,
            "-m",
            model,
            "-t",
            args.threads,
            "-r",
            repetitions,
            "-o",
            "json",
            *flags,
            *shlex.split(settings),
        )
        by_size = {(test["n_prompt"], test["n_gen"]): test["samples_ts"] for test in tests}
        sizes = {PREFILL: (512, 0), DECODE: (0, 64), STREAMS: (16, 0), LONG: (4096, 32)}
        # The first of several repetitions touches memory for the first time, as the long case's prompt does.
        return {case.name: statistics.mean(by_size[sizes[case]][1:] or by_size[sizes[case]]) for case in some}

    return speeds([case for case in cases if case != LONG], 2) | (speeds([LONG], 1) if LONG in cases else {})


def share_of_ceiling(
    llm: LLM, weights: str, case: Case, speeds: benchmark.Speeds, ceilings: dict[str, float]
) -> float:
    """Prefill by its products with weights, decode by the bytes of weights and cache that it reads."""
    table, expert = shape.VOCAB * shape.HIDDEN, 3 * shape.HIDDEN * shape.EXPERT
    routed_layers = shape.LAYERS - 1
    attention = (
        (shape.QUERY + shape.LATENT + shape.ROPE + shape.HEADS * shape.VALUE) * shape.HIDDEN
        + shape.HEADS * (shape.NOPE + shape.ROPE) * shape.QUERY
        + shape.HEADS * (shape.NOPE + shape.VALUE) * shape.LATENT
    )
    always = shape.LAYERS * attention + 3 * shape.HIDDEN * shape.DENSE + routed_layers * shape.SHARED * expert
    if case == PREFILL:
        # Only the last position needs the last FFN.
        products = always + (routed_layers - 1) * shape.TOP_K * expert - shape.SHARED * expert
        return (
            2
            * products
            * speeds.prefill_tokens_per_s
            / 1e9
            / ceilings["bf16_gops" if weights == "bf16" else "int8_gops"]
        )
    bytes_a_weight = (llm.ranks()[0].weight_bytes - 2 * table) / (
        always + table + routed_layers * shape.EXPERTS * expert
    )
    cache = 2 * case.workload.prompt_tokens * shape.LAYERS * (shape.LATENT + shape.ROPE)
    step_bytes = bytes_a_weight * (always + table + speeds.experts_touched_per_step * expert) + cache
    return (
        step_bytes * speeds.decode_tokens_per_s / case.workload.concurrency / 1e9 / ceilings["read_gb_per_s"]
    )


def compare(args: argparse.Namespace, weights: str) -> list[dict[str, Any]]:
    is_dummy = args.dummy_layers is not None
    cases = [PREFILL, DECODE] if args.short or is_dummy else [PREFILL, DECODE, STREAMS, LONG]
    options: dict[str, Any] = {"load_format": "dummy", "num_layers": args.dummy_layers} if is_dummy else {}
    samples: dict[Case, list[tuple[float, ...]]] = {case: [] for case in cases}
    model = args.model if weights in PEER_FORMATS else args.gguf.format(weights)
    with LLM(
        model,
        threads=args.threads,
        quantization=weights if weights.startswith("int") else None,
        speculative_config=benchmark.NO_DRAFTS,
        **options,
    ) as llm:
        for number in range(args.rounds):
            ours = {
                case: benchmark.measure(llm.engine, case.workload, seed=number, warm_up=case != LONG)
                for case in cases
            }
            ceilings = run_json(args.roofline, args.threads)
            print(ceilings, file=sys.stderr)
            theirs = [time_peer(args, weights, cases, settings) for settings in args.llama_args]
            for case, speeds in ours.items():
                own = speeds.prefill_tokens_per_s if case == PREFILL else speeds.decode_tokens_per_s
                share = (
                    math.nan
                    if args.short or is_dummy
                    else share_of_ceiling(llm, weights, case, speeds, ceilings)
                )
                peer = [each[case.name] for each in theirs]
                samples[case].append((own, share, *peer))
                print(f"{weights}, {case.name}: {own:.1f} and {peer}", file=sys.stderr)
    rows = []
    for case, rounds in samples.items():
        own, share, *peer = map(statistics.median, zip(*rounds, strict=True))
        rows.append({"case": case.name, "weights": weights, "moiety": own, "peer": max(peer), "share": share})
    return rows


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib import pyplot

    cases = list(dict.fromkeys(row["case"] for row in rows))
    figure, panels = pyplot.subplots(1, len(cases), figsize=(3 * len(cases), 3), layout="constrained")
    for case, panel in zip(cases, panels, strict=True):
        own = [row for row in rows if row["case"] == case]
        for key, label, shift, colour in [
            ("moiety", "moiety", -0.2, "#1f6f8b"),
            ("peer", "ik_llama.cpp", 0.2, "#b8b8b8"),
        ]:
            bars = panel.bar(
                [i + shift for i in range(len(own))],
                [row[key] for row in own],
                0.4,
                label=label,
                color=colour,
            )
            panel.bar_label(bars, fmt="%.0f", fontsize=8)
        panel.set_xticks(range(len(own)), [row["weights"] for row in own])
        panel.set_title(case, fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Tokens/s")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True, help="the checkpoint's folder")
    parser.add_argument("--gguf", required=True, help="the same weights, with {} for the type")
    parser.add_argument("--dummy-layers", type=int, help="how many layers of the folder's config.json to run")
    parser.add_argument("--llama-bench", required=True, help="the program")
    parser.add_argument(
        "--llama-args",
        nargs="+",
        default=["-rtr 1 -muge 1 -mqkv 1", "-rtr 0"],
        help="settings to try: each case counts its fastest",
    )
    parser.add_argument("--roofline", default="build/release/bin/roofline", help="the program")
    parser.add_argument(
        "--weights", nargs="+", default=list(PEER_FORMATS), help="these, or types such as IQ4_XS"
    )
    parser.add_argument("--short", action="store_true", help="only prefill, and decode of one stream")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="a picture to write, which needs matplotlib")
    args = parser.parse_args()

    rows = [row for weights in args.weights for row in compare(args, weights)]
    print("| Tokens/s | Weights | moiety | Peer | Ratio | Of the ceiling |\n|---|---|---|---|---|---|")
    for row in rows:
        own, peer = row["moiety"], row["peer"]
        share = "" if math.isnan(row["share"]) else f"{row['share']:.0%}"
        figures = f"{own:.1f} | {peer:.1f} | {own / peer:.2f} | {share}"
        print(f"| {row['case']} | {row['weights']} | {figures} |")
    if args.chart:
        draw(rows, args.chart)


if __name__ == "__main__":
    main()
