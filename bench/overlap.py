"""How much of a slow link's cost two-batch overlap hides, for two replicas on two hosts. It needs root."""

import argparse
import statistics
import time
from contextlib import ExitStack

import numpy as np

import hosts
from moiety import LLM, SamplingParams
from moiety.cli.benchmark import NO_DRAFTS

MODES = ("off", "on", "auto")
SHARE = 0.3
RANDOM = np.random.default_rng(0)


def step_time(llm: LLM, tokens: int) -> float:
    """One step, with a prompt for each replica."""
    prompts = [{"prompt_token_ids": row} for row in RANDOM.integers(llm.engine.vocab_size, size=(2, tokens))]
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=1))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--megabits", type=float, help="the slow link's rate; by default it is searched for")
    arguments = parser.parse_args()
    tokens: int = arguments.tokens

    with ExitStack() as stack:
        network = stack.enter_context(hosts.Hosts(3))
        engines = {
            mode: stack.enter_context(
                network.start_engine(
                    arguments.model,
                    hosts.PORT + i,
                    data_parallel_size=2,
                    threads=1,
                    quantization="int8",
                    max_model_len=tokens + 1,
                    overlap=mode,
                    speculative_config=NO_DRAFTS,
                )
            )
            for i, mode in enumerate(MODES)
        }

        def timed(mode: str, megabits: float | None, size: int = tokens) -> float:
            for host in (1, 2):
                network.limit_rate(host, megabits)
            return step_time(engines[mode], size)

        rate = arguments.megabits or 200.0
        free = min(timed("off", None) for _ in range(2))
        for _ in range(0 if arguments.megabits else 3):
            rate *= float(np.clip((timed("off", rate) / free - 1) * (1 - SHARE) / SHARE, 0.5, 2)) ** 0.8
        print(f"Seconds for a step, and how often auto split it, on a link of {rate:.0f} Mbit/s")

        for size, rounds in ((tokens, arguments.rounds), (8, 6 * arguments.rounds)):
            for mode in ("on", *["auto"] * 4):  # auto times each way twice before it chooses.
                timed(mode, rate, size)
            before = engines["auto"].stats().overlapped_steps
            runs = [("off", None), *((mode, rate) for mode in MODES)]
            table = [[timed(mode, megabits, size) for mode, megabits in runs] for _ in range(rounds)]
            free, off, on, auto = (statistics.median(column) for column in zip(*table, strict=True))
            splits = engines["auto"].stats().overlapped_steps - before
            print(f"{size} tokens a rank: unlimited link {free:.3f}, off {off:.3f}, on {on:.3f}", end="")
            print(f", auto {auto:.3f} ({splits} of {rounds})")
            cost, hidden = 1 - free / off, (off - on) / (off - free)
            if cost > SHARE / 3:
                print(f"  the link costs {cost:.0%} of a step, of which on hides {hidden:.0%}")
            print(f"  auto is {auto / min(on, off) - 1:+.1%} beside the better", flush=True)


if __name__ == "__main__":
    main()
