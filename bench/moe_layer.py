#!/usr/bin/env python3
"""Time `moiety.MoE` and transformers' own block on one layer of a BF16 checkpoint, in turn."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

import moiety

# Each call gets new tokens, so that few tokens do not find their experts in the cache.
CALLS = {1: 64, 16: 6, 512: 1}
ROUNDS = 5


class Call(NamedTuple):
    hidden: torch.Tensor
    routing: moiety.SimulatedRouting | None
    ids: torch.Tensor  # The experts that moiety takes.


def milliseconds(layer: Callable[[Call], Any], calls: list[Call]) -> float:
    start = time.perf_counter()
    for call in calls:
        layer(call)
    elapsed = time.perf_counter() - start
    time.sleep(0.3)  # For the other side's threads to stop spinning.
    return 1000 * elapsed / len(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--layer", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--routing", choices=["model", "balanced", "random"], default="model")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(args.threads)
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16, num_hidden_layers=args.layer + 1
    )
    block = model.model.layers[args.layer].mlp
    ours = moiety.MoE.from_checkpoint(args.model, args.layer)

    def run_ours(call: Call) -> Any:
        return ours(call.hidden, routing=call.routing)

    def run_theirs(call: Call) -> Any:
        if call.routing is None:
            return block(call.hidden)
        # Both sides run their routers, and then the same simulated experts.
        with block.experts.register_forward_pre_hook(lambda _, given: (given[0], call.ids, *given[2:])):
            return block(call.hidden)

    seeds = itertools.count()

    def new_call(tokens: int) -> Call:
        hidden = torch.randn(1, tokens, ours.hidden_size).bfloat16()
        routing = None if args.routing == "model" else moiety.SimulatedRouting(args.routing, seed=next(seeds))
        return Call(hidden, routing, ours.route(hidden[0], routing=routing)[1])

    print("| Tokens | moiety, ms | transformers, ms | Ratio |\n|---|---|---|---|")
    for tokens, count in CALLS.items():
        times: dict[str, list[float]] = {"moiety": [], "eager": [], "grouped_mm": []}
        for _ in range(ROUNDS):
            calls = [new_call(tokens) for _ in range(count)]
            for name, rounds in times.items():
                if name != "moiety":
                    model.set_experts_implementation(name)
                rounds.append(milliseconds(run_ours if name == "moiety" else run_theirs, calls))
        own, *others = (statistics.median(rounds) for rounds in times.values())
        print(f"| {tokens} | {own:.2f} | {min(others):.2f} | {min(others) / own:.2f} |")


if __name__ == "__main__":
    main()
