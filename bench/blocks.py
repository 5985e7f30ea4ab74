#!/usr/bin/env python3
"""Print the share of a prefill step and of a decode step that each block of a model takes.

It runs the first layers of a config.json with dummy weights, and reads the engine's trace.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from moiety import LLM, SamplingParams
from moiety.cli.benchmark import NO_DRAFTS

CHUNK, DECODE_STEPS = 512, 32


def own_times(events: list[dict[str, Any]]) -> list[Counter[str]]:
    """For each step, each activity's microseconds, without those of the activities within it."""
    steps: list[Counter[str]] = []
    open_events: list[dict[str, Any]] = []
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        while open_events and open_events[-1]["ts"] + open_events[-1]["dur"] <= event["ts"] + 1e-3:
            open_events.pop()
        if event["name"] == "step":
            steps.append(Counter())
        elif open_events:
            steps[-1][open_events[-1]["name"]] -= event["dur"]
        steps[-1][event["name"]] += event["dur"]
        open_events.append(event)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--chunks", type=int, default=6, help=f"the prompt's length, in chunks of {CHUNK}")
    args = parser.parse_args()

    with tempfile.NamedTemporaryFile("r") as trace:
        options: dict[str, Any] = {"load_format": "dummy", "num_layers": args.layers, "max_num_seqs": 1}
        with LLM(
            args.model,
            quantization=args.quantization,
            trace=trace.name,
            speculative_config=NO_DRAFTS,
            **options,
        ) as llm:
            params = SamplingParams(max_tokens=1 + DECODE_STEPS, ignore_eos=True, seed=0)
            llm.generate({"prompt_token_ids": list(range(args.chunks * CHUNK))}, params)
        steps = own_times([event for event in json.loads(Path(trace.name).read_text()) if "dur" in event])

    prefill, decode = steps[args.chunks - 1], sum(steps[args.chunks :], Counter[str]())
    print("| Block | Prefill | Decode |\n|---|---|---|")
    for name, _ in (prefill + decode).most_common():
        shares = (f"{times[name] / times.total():.1%} |" for times in (prefill, decode))
        print(f"| {'other' if name == 'step' else name} |", *shares)
    print(f"| Tokens/s | {1e6 * CHUNK / prefill.total():.1f} | {1e6 * DECODE_STEPS / decode.total():.1f} |")


if __name__ == "__main__":
    main()
