#!/usr/bin/env python3
"""Time `moiety.MoE` and transformers' own block on one layer of a BF16 checkpoint, in turn."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import moiety

# Each call gets new tokens, so that few tokens do not find their experts in the cache.
CALLS = {1: 64, 16: 6, 512: 1}
ROUNDS = 5


def milliseconds(layer: Callable[[torch.Tensor], Any], batches: torch.Tensor) -> float:
    start = time.perf_counter()
    for batch in batches:
        layer(batch)
    elapsed = time.perf_counter() - start
    time.sleep(0.3)  # For the other side's threads to stop spinning.
    return 1000 * elapsed / len(batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--layer", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(args.threads)
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16, num_hidden_layers=args.layer + 1
    )
    block = model.model.layers[args.layer].mlp
    ours = moiety.MoE.from_checkpoint(args.model, args.layer)

    print("| Tokens | moiety, ms | transformers, ms | Ratio |\n|---|---|---|---|")
    for tokens, calls in CALLS.items():
        times: dict[str, list[float]] = {"moiety": [], "eager": [], "grouped_mm": []}
        for _ in range(ROUNDS):
            batches = torch.randn(calls, 1, tokens, ours.hidden_size).bfloat16()
            for name, rounds in times.items():
                if name != "moiety":
                    model.set_experts_implementation(name)
                rounds.append(milliseconds(ours if name == "moiety" else block, batches))
        own, *others = (statistics.median(rounds) for rounds in times.values())
        print(f"| {tokens} | {own:.2f} | {min(others):.2f} | {min(others) / own:.2f} |")


if __name__ == "__main__":
    main()
