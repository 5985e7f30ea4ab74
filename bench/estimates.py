#!/usr/bin/env python3
"""Print the decode speed that `moiety plan` estimates, beside the one that `moiety bench` measures."""

import argparse
import json
import shlex
import statistics
import subprocess
import sys


def decode_speed(*words: str) -> float:
    printed = subprocess.run(
        [sys.executable, "-m", "moiety", *words, "--json"], check=True, stdout=subprocess.PIPE
    )
    return float(json.loads(printed.stdout)["decode_tokens_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="each with any flags, in one argument")
    parser.add_argument("--formats", nargs="+", default=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print("| Model | Weights | Estimate | Measured | Ratio |\n|---|---|---|---|---|")
    for model in args.models:
        for name in args.formats:
            flags = [*shlex.split(model), *([] if name == "stored" else ["--quantization", name])]
            rounds = [
                (decode_speed("plan", *flags), decode_speed("bench", *flags)) for _ in range(args.rounds)
            ]
            estimate, measured = (statistics.median(column) for column in zip(*rounds, strict=True))
            print(
                f"| {model} | {name} | {estimate:.1f} | {measured:.1f} | {estimate / measured:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
