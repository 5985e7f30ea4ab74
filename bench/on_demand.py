#!/usr/bin/env python3
"""Print the decode speed of a GGUF file that is larger than memory, beside the limit that the disk sets.

The limit is the speed of direct reads from that file, over the bytes that a token misses. Each round measures
both, since a shared disk drifts.
"""

import argparse
import random
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from disk import READ_BYTES, direct_read_seconds, places_in
from memory import peak_bytes
from moiety import LLM, SamplingParams, _core
from moiety.cli.benchmark import NO_DRAFTS
from moiety.engine.convert import fill

PROBE_READS = 1000


def decode(llm: LLM, tokens: int, seed: int) -> tuple[float, float, float]:
    """Returns the tokens/s, the hit rate, and the bytes that a token reads."""
    before, start = llm.stats(), time.perf_counter()
    llm.generate({"prompt_token_ids": [seed]}, SamplingParams(max_tokens=tokens, ignore_eos=True, seed=seed))
    seconds, after = time.perf_counter() - start, llm.stats()
    hits, misses = after.expert_hits - before.expert_hits, after.expert_misses - before.expert_misses
    return (
        tokens / seconds,
        hits / (hits + misses),
        (after.expert_bytes_read - before.expert_bytes_read) / tokens,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--expert-memory-bytes", type=int, required=True)
    parser.add_argument("--weight-cache-dir", help="which the prefill fills")
    parser.add_argument("--layers", type=int, help="how many of its layers to run")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    options: dict[str, Any] = {
        "expert_memory_bytes": args.expert_memory_bytes,
        "weight_cache_dir": args.weight_cache_dir,
        "num_layers": args.layers,
        "max_model_len": 1024,
        "max_num_seqs": 1,
    }
    (plan,) = _core.Engine.plan(fill(_core.EngineOptions(), model=args.file, **options), 1).ranks

    with LLM(args.file, **options, speculative_config=NO_DRAFTS) as llm:
        prompt = np.random.default_rng(0).integers(llm.engine.vocab_size, size=512)
        start = time.perf_counter()
        llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=1))
        print(f"A cold prefill of 512: {512 / (time.perf_counter() - start):.1f} tokens/s", flush=True)
        print("| Tokens/s | Hits | GB a token | Disk, GB/s | Share of the limit |\n|---|---|---|---|---|")
        rows = []
        for seed in range(args.rounds):
            disk = (
                PROBE_READS
                * READ_BYTES
                / direct_read_seconds(random.choices(places_in([args.file]), k=PROBE_READS))
            )
            speed, hits, read = decode(llm, args.tokens, seed)
            rows.append((speed, hits, read / 1e9, disk / 1e9, speed * read / disk))
        for row in [*rows, [statistics.median(column) for column in zip(*rows, strict=True)]]:
            print("| {:.2f} | {:.0%} | {:.2f} | {:.2f} | {:.0%} |".format(*row))
        planned = plan.weight_bytes + plan.kv_cache_bytes + plan.working_bytes
        peak = peak_bytes(llm.ranks()[0].pid)
        print(f"The last row has the medians. Peak memory: {peak / 1e6:.0f} MB, planned {planned / 1e6:.0f}")


if __name__ == "__main__":
    main()
