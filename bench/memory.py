#!/usr/bin/env python3
"""Print each rank's peak memory beside its weights and KV cache, after a load that fills the cache."""

import argparse
import re
from pathlib import Path

import numpy as np

from moiety import LLM, SamplingParams

PROMPT_TOKENS, OUTPUT_TOKENS, REQUESTS_PER_RANK = 1000, 24, 2


def peak_bytes(pid: int) -> int:
    (kib,) = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kib) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dp", type=int, default=2)
    parser.add_argument("--quantization")
    args = parser.parse_args()

    with LLM(
        args.model,
        data_parallel_size=args.dp,
        quantization=args.quantization,
        max_model_len=PROMPT_TOKENS + OUTPUT_TOKENS,
        max_num_seqs=REQUESTS_PER_RANK,
    ) as llm:
        shape = (args.dp * REQUESTS_PER_RANK, PROMPT_TOKENS)
        prompts = np.random.default_rng(0).integers(llm.engine.vocab_size, size=shape)
        params = SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True, seed=0)
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
        print(f"{'MB':8}{'weights':>10}{'KV cache':>10}{'peak':>10}{'the rest':>10}")
        for rank in llm.ranks():
            peak = peak_bytes(rank.pid)
            sizes = (
                rank.weight_bytes,
                rank.kv_cache_bytes,
                peak,
                peak - rank.weight_bytes - rank.kv_cache_bytes,
            )
            print(f"rank {rank.rank:<3}" + "".join(f"{size / 1e6:10.0f}" for size in sizes))


if __name__ == "__main__":
    main()
