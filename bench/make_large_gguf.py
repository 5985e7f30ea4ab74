#!/usr/bin/env python3
"""Write a GGUF file of random Q4_K weights that is larger than memory, without holding it there.

It has the layers of Qwen3-235B-A22B, each of 1.4 GB, and a fifth of its vocabulary. The embedding dominates
the residual stream, so routing is close to uniform. Needs gguf.
"""

import argparse
import math
from pathlib import Path

import gguf
import numpy as np

HIDDEN, HEADS, KV_HEADS, HEAD, EXPERT, EXPERTS, TOP_K, VOCAB = 4096, 64, 4, 128, 1536, 128, 8, 30720
TYPE = gguf.GGMLQuantizationType.Q4_K
BLOCK_WEIGHTS, BLOCK_BYTES = gguf.GGML_QUANT_SIZES[TYPE]
RANDOM = np.random.default_rng(0)


def random_blocks(deviation: float) -> np.ndarray:
    """A pool that tensors repeat. Its length is a prime, so that no two rows are alike."""
    blocks = RANDOM.integers(256, size=(1_000_003, BLOCK_BYTES), dtype=np.uint8)
    scales = blocks.view(np.float16)[:, :2]
    scales[:] = RANDOM.choice([-1, 1], (len(blocks), 1)) * [1, 7.5]
    scales *= deviation / gguf.dequantize(blocks[:256], TYPE).std()
    return blocks


def shapes(layers: int) -> dict[str, tuple[int, ...]]:
    layer = {
        "attn_norm": (HIDDEN,), "attn_q": (HEADS * HEAD, HIDDEN), "attn_k": (KV_HEADS * HEAD, HIDDEN),
        "attn_v": (KV_HEADS * HEAD, HIDDEN), "attn_output": (HIDDEN, HEADS * HEAD), "attn_q_norm": (HEAD,),
        "attn_k_norm": (HEAD,), "ffn_norm": (HIDDEN,), "ffn_gate_inp": (EXPERTS, HIDDEN),
        "ffn_gate_exps": (EXPERTS, EXPERT, HIDDEN), "ffn_up_exps": (EXPERTS, EXPERT, HIDDEN),
        "ffn_down_exps": (EXPERTS, HIDDEN, EXPERT),
    }  # fmt: skip
    tensors = {"token_embd": (VOCAB, HIDDEN), "output_norm": (HIDDEN,), "output": (VOCAB, HIDDEN)}
    return tensors | {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, default=28)
    args = parser.parse_args()

    writer = gguf.GGUFWriter(args.path, "qwen3moe")
    for key, value in {
        "context_length": 16384, "embedding_length": HIDDEN, "block_count": args.layers, "vocab_size": VOCAB,
        "feed_forward_length": 12288, "attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD, "attention.value_length": HEAD, "expert_feed_forward_length": EXPERT,
        "expert_count": EXPERTS, "expert_used_count": TOP_K,
    }.items():  # fmt: skip
        writer.add_uint32(f"qwen3moe.{key}", value)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("no_vocab")

    tensors = shapes(args.layers)
    floats = {name: np.ones(shape, np.float32) for name, shape in tensors.items() if "norm" in name}
    floats |= {
        name: RANDOM.normal(0, 0.02, shape).astype(np.float32)
        for name, shape in tensors.items()
        if "_inp" in name
    }
    for name, shape in tensors.items():
        if name in floats:
            writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), floats[name].nbytes)
        else:
            stored = gguf.quant_shape_to_byte_shape(shape, TYPE)
            writer.add_tensor_info(f"{name}.weight", stored, np.dtype(np.uint8), math.prod(stored), TYPE)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    large, small = random_blocks(1), random_blocks(0.003)
    for name, shape in tensors.items():
        if name in floats:
            writer.write_tensor_data(floats[name])
        else:
            pool = np.roll(large if name == "token_embd" else small, RANDOM.integers(len(small)), 0)
            writer.write_tensor_data(np.resize(pool, (math.prod(shape) // BLOCK_WEIGHTS, BLOCK_BYTES)))
    writer.close()


if __name__ == "__main__":
    main()
