#!/usr/bin/env python3
"""Print the time of a step that checks several positions of one stream, relative to a step with one.

Masks that allow one token each hold the stream to a fixed text, so every draft is accepted whole. A real
model follows the edits of draft_prompts.toml with its own routers. The shapes have dummy weights and uniform
routing, which shares fewer experts between neighbouring tokens than real routers do.

Only a few layers of a shape fit in 16 GB, so its vocabulary is cut to keep the whole model's ratio of routed
experts to weights that every step reads. Qwen keeps 8 of its 40 layers, and a fifth of its vocabulary.
DeepSeek keeps 1 of its 58 MoE layers, with a head as large as 1/58 of its head and 3 dense layers together.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from drafts import read_cases
from moiety import LLM, _core
from moiety.engine import client, convert

POSITIONS = (1, 2, 4, 8, 16, 32)
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 8,
        "vocab_size": 248320 // 5,
        "hidden_size": 2048,
        "max_position_embeddings": 262144,
        "full_attention_interval": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "DeepSeek-V3": {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "vocab_size": 6440,  # The head has 927 M weights and a dense layer 583 M, in rows of 7,168.
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "max_position_embeddings": 163840,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_group": 8,
        "topk_group": 4,
    },
}


def only(token: int) -> bytes:
    """The mask that allows one token."""
    return (1 << token).to_bytes(token // 8 + 1, "little")


def step_seconds(engine: _core.Engine, text: list[int], args: argparse.Namespace) -> list[float]:
    """The median time of a step for each of POSITIONS. The lengths take turns, since machines drift."""
    tokens = cycle(text)
    params = convert.fill(_core.SamplingParams(), temperature=0, max_tokens=None, ignore_eos=True)
    request = _core.Request(list(islice(tokens, args.context)), params)
    request.allow(only(next(tokens)))
    times: dict[int, list[float]] = {positions: [] for positions in POSITIONS}
    with client.Requests(engine, engine.submit([request])) as running:
        outputs = iter(running)
        request_id = next(outputs).id
        for positions in POSITIONS * (1 + args.rounds):
            expected = list(islice(tokens, positions))
            mask, *masks = map(only, expected)
            start = time.perf_counter()
            engine.allow(request_id, mask, expected[:-1], masks)
            output = next(outputs)
            times[positions].append(time.perf_counter() - start)
            if output.token_ids != expected:
                sys.exit(f"a step of {positions} positions gave {output.token_ids}, not {expected}")
    return [statistics.median(each[1:]) for each in times.values()]  # The first round touches memory.


def print_row(name: str, seconds: list[float]) -> None:
    ratios = (f"{each / seconds[0]:.2f} |" for each in seconds)
    print(f"| {name} |", *ratios, f"{1000 * seconds[0]:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", help="a real model, to measure as well")
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--context", type=int, default=256, help="tokens before the first step")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    length = args.context + sum(POSITIONS) * (2 + args.rounds)
    options: dict[str, Any] = {
        "threads": args.threads,
        "quantization": args.quantization,
        "max_model_len": length,
        "max_num_seqs": 1,
        "speculative_config": {"num_speculative_tokens": max(POSITIONS) - 1, "adaptive": False},
    }

    print("| Positions |", *(f"{positions} |" for positions in POSITIONS), "One, ms |")
    print("|---" * (len(POSITIONS) + 2) + "|")
    if args.model:
        with LLM(args.model, **options) as llm:
            edits = "\n".join(case.text for case in read_cases() if case.group == "edit")
            text = llm.need_tokenizer("a real model's text").encode(edits, len(edits))
            print_row(Path(args.model).name, step_seconds(llm.engine, text, args))
    for name in args.shapes:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(SHAPES[name]))
            with LLM(folder, load_format="dummy", routing="random", **options) as llm:
                text = np.random.default_rng(0).integers(llm.engine.vocab_size, size=length).tolist()
                print_row(name, step_seconds(llm.engine, text, args))


if __name__ == "__main__":
    main()
