#!/usr/bin/env python3
"""Time moiety and a llama-bench in turn on the same model, and print medians and ratios.

The two alternate because shared machines drift. Run nothing else meanwhile.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from typing import Any, NamedTuple


class Speeds(NamedTuple):
    prefill: float
    decode: float


def run_json(*command: object) -> Any:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, capture_output=True, text=True, errors="replace")
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if result.returncode != 0:
        sys.exit(f"{shlex.join(words)} failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout)


def time_moiety(args: argparse.Namespace) -> Speeds:
    def bench(prompt_tokens: int, output_tokens: int) -> Any:
        return run_json(
            *(sys.executable, "-m", "moiety", "bench", args.model, "--json", "--threads", args.threads),
            *(
                "--prompt-tokens",
                prompt_tokens,
                "--output-tokens",
                output_tokens,
                *shlex.split(args.moiety_args),
            ),
        )

    # Two runs, because llama-bench decodes from an empty context.
    return Speeds(
        bench(args.prompt_tokens, 1)["prefill_tokens_per_s"],
        bench(1, args.output_tokens)["decode_tokens_per_s"],
    )


def time_peer(args: argparse.Namespace) -> Speeds:
    # Its first repetition touches memory for the first time, so it serves as the warm-up.
    tests = run_json(
        *(args.llama_bench, "-m", args.gguf, "-t", args.threads, "-p", args.prompt_tokens),
        *("-n", args.output_tokens, "-r", 2, "-o", "json", *shlex.split(args.llama_args)),
    )
    speeds = {test["n_gen"] > 0: test["samples_ts"][-1] for test in tests}
    return Speeds(speeds[False], speeds[True])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True, help="the checkpoint's folder")
    parser.add_argument("--gguf", required=True, help="the same weights, for llama-bench")
    parser.add_argument("--llama-bench", required=True, help="the program")
    parser.add_argument("--moiety-args", default="", help='such as "--quantization int8"')
    parser.add_argument("--llama-args", default="", help='such as "-rtr 1"')
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    ours, theirs = [], []
    for number in range(1, args.rounds + 1):
        ours.append(time_moiety(args))
        theirs.append(time_peer(args))
        print(
            f"round {number}: moiety {ours[-1].prefill:.1f} / {ours[-1].decode:.1f}",
            end=", ",
            file=sys.stderr,
        )
        print(f"llama-bench {theirs[-1].prefill:.1f} / {theirs[-1].decode:.1f}", file=sys.stderr)

    print(f"{'tokens/s':10}{'moiety':>10}{'llama-bench':>14}{'ratio':>8}")
    for phase in Speeds._fields:
        own, peer = (statistics.median(getattr(speeds, phase) for speeds in runs) for runs in (ours, theirs))
        print(f"{phase:10}{own:10.1f}{peer:14.1f}{own / peer:8.2f}")


if __name__ == "__main__":
    main()
