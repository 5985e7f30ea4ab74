#!/usr/bin/env python3
"""Time moiety and ik_llama.cpp's llama-bench in turn, and print medians and ratios.

The model is a checkpoint, or with --dummy-layers the first layers of any config.json, with dummy weights.
The two alternate because shared machines drift, and both start afresh for each timing, since a start's luck
with memory counts too. Run nothing else meanwhile.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from moiety import LLM
from moiety.cli import benchmark

# The peer's file for each way of loading the folder. Any other name is a GGUF type, whose file both run.
PEER_FORMATS = {"int8": "Q8_0", "int4": "Q4_K_M", "bf16": "BF16"}


class Case(NamedTuple):
    name: str
    workload: benchmark.Workload
    peer_flags: str

    @classmethod
    def parse(cls, text: str) -> "Case":
        kind, _, number = text.partition(":")
        size = int(number or 0)
        if kind == "prefill" and size > 0:
            return cls(f"Prefill, {size:,} tokens", benchmark.Workload(size, 1, 1), f"-p {size} -n 0")
        if kind == "streams" and size > 0:
            # llama-bench has no streams, and a prefill of as many tokens reads the same weights.
            return cls(f"Decode, {size} streams", benchmark.Workload(1, 16, size), f"-p {size} -n 0")
        if kind == "decode" and size > 0:
            # Beside the prompt's time, a longer and steadier sample costs little.
            workload = benchmark.Workload(size, 256, 1)
            return cls(f"Decode after {size:,} tokens", workload, f"-p 0 -n 0 -gp {size},256")
        if kind == "decode":
            return cls("Decode, one stream", benchmark.Workload(1, 64, 1), "-p 0 -n 64")
        raise ValueError(text)

    @property
    def warms_up(self) -> bool:
        """A first run touches memory for the first time. Beside a long prompt, that does not count."""
        return self.workload.prompt_tokens <= 1024


def run_json(*command: object) -> Any:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, capture_output=True, text=True, errors="replace")
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if result.returncode != 0:
        sys.exit(f"{shlex.join(words)} failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout)


def time_peer(args: argparse.Namespace, weights: str, case: Case, settings: str) -> float:
    model = args.gguf.format(PEER_FORMATS.get(weights, weights))
    flags = f"-t {args.threads} -r {2 if case.warms_up else 1} -o json {case.peer_flags} {settings}"
    (test,) = run_json(args.llama_bench, "-m", model, *shlex.split(flags))
    return float(test["samples_ts"][-1])


def time_moiety(args: argparse.Namespace, weights: str, case: Case, seed: int) -> float:
    options: dict[str, Any] = (
        {"load_format": "dummy", "num_layers": args.dummy_layers} if args.dummy_layers else {}
    )
    with LLM(
        args.model if weights in PEER_FORMATS else args.gguf.format(weights),
        threads=args.threads,
        quantization=weights if weights.startswith("int") else None,
        speculative_config=benchmark.NO_DRAFTS,
        **options | args.options,
    ) as llm:
        speeds = benchmark.measure(llm.engine, case.workload, seed, warm_up=case.warms_up)
    return speeds.prefill_tokens_per_s if case.workload.output_tokens == 1 else speeds.decode_tokens_per_s


def compare(args: argparse.Namespace, weights: str, case: Case) -> dict[str, Any]:
    rounds = []
    for number in range(args.rounds):
        own = time_moiety(args, weights, case, number)
        peer = [time_peer(args, weights, case, settings) for settings in args.llama_args]
        print(f"{weights}, {case.name}: {own:.1f} and {peer}", file=sys.stderr)
        rounds.append((own, *peer))
    own, *peer = map(statistics.median, zip(*rounds, strict=True))
    return {"case": case.name, "weights": weights, "moiety": own, "peer": max(peer)}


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
    parser.add_argument("--options", type=json.loads, default={}, help="a JSON object of keywords for LLM")
    parser.add_argument(
        "--weights", nargs="+", default=list(PEER_FORMATS), help="these, or types such as IQ4_XS"
    )
    parser.add_argument(
        "--cases",
        nargs="+",
        type=Case.parse,
        default=[Case.parse("prefill:512"), Case.parse("decode")],
        help="prefill:TOKENS, decode, decode:CONTEXT or streams:COUNT",
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="a picture to write, which needs matplotlib")
    args = parser.parse_args()

    rows = []
    print("| Tokens/s | Weights | moiety | Peer | Ratio |\n|---|---|---|---|---|")
    for weights in args.weights:
        for case in args.cases:
            rows.append(compare(args, weights, case))
            own, peer = rows[-1]["moiety"], rows[-1]["peer"]
            print(f"| {case.name} | {weights} | {own:.1f} | {peer:.1f} | {own / peer:.2f} |", flush=True)
    if args.chart:
        draw(rows, args.chart)


if __name__ == "__main__":
    main()
