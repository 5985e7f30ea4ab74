#!/usr/bin/env python3
"""Print each rank's peak memory beside what `moiety plan` expects, after a load that fills the KV cache."""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np

from moiety import LLM, SamplingParams, _core
from moiety.engine import convert

PROMPT_TOKENS, OUTPUT_TOKENS, REQUESTS_PER_REPLICA = 1000, 24, 2


def peak_bytes(pid: int) -> int:
    (kib,) = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kib) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for flag in ("--dp", "--tp", "--pp"):
        parser.add_argument(flag, type=int, default=1)
    parser.add_argument("--quantization")
    parser.add_argument("--dummy-layers", type=int, help="how many layers of the folder's config.json to run")
    args = parser.parse_args()
    options: dict[str, Any] = {
        "data_parallel_size": args.dp,
        "tensor_parallel_size": args.tp,
        "pipeline_parallel_size": args.pp,
        "quantization": args.quantization,
        "max_model_len": PROMPT_TOKENS + OUTPUT_TOKENS,
        "max_num_seqs": REQUESTS_PER_REPLICA,
    }
    if args.dummy_layers:
        options |= {"load_format": "dummy", "num_layers": args.dummy_layers}

    with LLM(args.model, **options) as llm:
        plan = _core.Engine.plan(convert.fill(_core.EngineOptions(), model=llm.path, **options), 1)
        shape = (args.dp * REQUESTS_PER_REPLICA, PROMPT_TOKENS)
        prompts = np.random.default_rng(0).integers(llm.engine.vocab_size, size=shape)
        params = SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True, seed=0)
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
        print(f"{'MB':8}{'weights':>10}{'KV cache':>10}{'planned':>10}{'peak':>10}")
        for rank, planned in zip(llm.ranks(), plan.ranks, strict=True):
            total = planned.weight_bytes + planned.kv_cache_bytes + planned.working_bytes
            sizes = (rank.weight_bytes, rank.kv_cache_bytes, total, peak_bytes(rank.pid))
            print(f"rank {rank.rank:<3}" + "".join(f"{size / 1e6:10.0f}" for size in sizes))


if __name__ == "__main__":
    main()
