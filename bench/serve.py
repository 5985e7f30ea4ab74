"""The server under load: against `moiety bench`, beside a long prompt, and with a repeated prefix."""

import argparse
import asyncio
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from moiety.cli.benchmark import NO_DRAFTS
from server_process import Server, wait_for

PROMPT_TOKENS = 8
LONG_TOKENS = 2000


@dataclass
class Client:
    fields: dict[str, Any]
    leaves_after: int | None = None
    """Tokens. One that leaves after none stays connected, and never reads."""
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    async def run(self, server: Server) -> None:
        async with contextlib.aclosing(server.stream(self.fields)) as choices:
            async for choice in choices:
                self.tokens += choice["token_ids"]
                self.times += [time.perf_counter()] * len(choice["token_ids"])
                if self.leaves_after and len(self.tokens) >= self.leaves_after:
                    return


def request(rng: np.random.Generator, prompt_tokens: int, max_tokens: int) -> dict[str, Any]:
    prompt = rng.integers(2, 250, prompt_tokens).tolist()
    return {"prompt": prompt, "seed": int(rng.integers(2**31)), "max_tokens": max_tokens, "ignore_eos": True}


def crowd(rng: np.random.Generator, count: int, max_tokens: int) -> list[Client]:
    """Of every 16, one never reads and one leaves half way."""
    manners = itertools.cycle([0, max_tokens // 2, *[None] * 14])
    return [Client(request(rng, PROMPT_TOKENS, max_tokens), next(manners)) for _ in range(count)]


def run(server: Server, clients: list[Client]) -> None:
    async def read_all() -> None:
        async with asyncio.timeout(600):
            await asyncio.gather(*(client.run(server) for client in clients if client.leaves_after != 0))

    with contextlib.ExitStack() as connections:
        for client in clients:
            if client.leaves_after == 0:
                connections.enter_context(server.post(client.fields | {"stream": True}))
        asyncio.run(read_all())
    wait_for(lambda: server.metric("vllm:num_requests_running") == 0)


def decode_speed(clients: list[Client]) -> float:
    """From when all have a token until the first has ended, as `moiety bench` has it."""
    readers = [client for client in clients if client.leaves_after != 0]
    stayers = [client for client in readers if client.leaves_after is None]
    start = max(client.times[0] for client in readers)
    end = min(client.times[-1] for client in stayers)

    def tokens(client: Client) -> int:
        return sum(start < at <= end for at in client.times)

    # Those that never read get a token each step too.
    unread = (len(clients) - len(readers)) * statistics.median(map(tokens, stayers))
    return (sum(map(tokens, readers)) + unread) / (end - start)


def compare(
    server: Server, arguments: argparse.Namespace, flags: list[str], rng: np.random.Generator
) -> None:
    workload = [
        "--prompt-tokens",
        PROMPT_TOKENS,
        "--output-tokens",
        arguments.tokens,
        "--concurrency",
        arguments.clients,
    ]
    command = [
        sys.executable,
        "-m",
        "moiety",
        "bench",
        arguments.model,
        "--json",
        *flags,
        *map(str, workload),
    ]
    run(server, crowd(rng, arguments.clients, 4))
    ratios = []
    for _ in range(arguments.rounds):
        alone = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[
            "decode_tokens_per_s"
        ]
        clients = crowd(rng, arguments.clients, arguments.tokens + 8)
        run(server, clients)
        ratios.append(decode_speed(clients) / alone)
        own, workers = (size / 1e6 for size in server.resident_bytes())
        print(
            f"served {decode_speed(clients):.1f} tokens/s, bench {alone:.1f}; "
            f"resident MB: server {own:.0f}, workers {workers:.0f}",
            flush=True,
        )
    print(f"median ratio {statistics.median(ratios):.3f}")


def prefix(server: Server, rng: np.random.Generator) -> None:
    shared = request(rng, LONG_TOKENS, 1)["prompt"]
    seconds = []
    for _ in range(4):
        client = Client(request(rng, 16, 1))
        client.fields["prompt"] = shared + client.fields["prompt"]
        start = time.perf_counter()
        run(server, [client])
        seconds.append(client.times[0] - start)
    cold, warm = seconds[0], statistics.median(seconds[1:])
    print(f"first token after {cold:.2f} s, and {warm:.3f} s with the prefix cached: {cold / warm:.0f}x")


def beside_a_long_prompt(server: Server, rng: np.random.Generator) -> None:
    stream, long = Client(request(rng, PROMPT_TOKENS, 100)), Client(request(rng, LONG_TOKENS, 1))
    with ThreadPoolExecutor() as pool:
        streaming = pool.submit(run, server, [stream])
        # Sent together, the long prompt could get in first, and leave no gap to measure.
        wait_for(lambda: stream.tokens)
        sent = time.perf_counter()
        run(server, [long])
        streaming.result()
    gaps = np.diff(stream.times)
    meanwhile = sum(sent < at < long.times[0] for at in stream.times)
    print(
        f"in the {long.times[0] - sent:.1f} s of a long prompt, a stream gets {meanwhile} tokens; "
        f"its longest gap is {gaps.max():.2f} s, and its usual one {np.median(gaps):.3f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the engine.")
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=5)
    arguments, flags = parser.parse_known_args()
    # Of a flag that is given twice the later counts, so the caller can turn drafts on.
    flags = ["--speculative-config", json.dumps(NO_DRAFTS), *flags, "--max-num-seqs", str(arguments.clients)]
    rng = np.random.default_rng(0)
    with Server(arguments.model, *flags) as server:
        compare(server, arguments, flags, rng)
        prefix(server, rng)
        beside_a_long_prompt(server, rng)


if __name__ == "__main__":
    main()
