"""Attention on a GPU in BF16: decode against the bandwidth, and prefill beside PyTorch's.

The program that attention.cpp builds times moiety's side. Its path is the one argument.
"""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from gpu_timing import Row, bandwidth, seconds

SHARE_OF_BANDWIDTH = 0.7


class Sizes(NamedTuple):
    decodes: tuple[tuple[int, int], ...] = ((1, 8192), (1, 65536), (32, 8192))
    """(sequences, tokens of context)"""
    prompts: tuple[int, ...] = (2048, 8192)
    cache_bytes: int = 2**30
    """Decode runs layers with this much KV cache in all, so that none of it stays in the GPU's L2."""
    repeats: int = 9


class Heads(NamedTuple):
    """A kind of attention, with the shapes that attention.cpp gives it."""

    kind: str
    queries: int

    def __str__(self) -> str:
        return f"{self.kind.upper()}, {self.queries} heads"

    @property
    def token_bytes(self) -> int:
        return 2 * (576 if self.kind == "mla" else 8 * 2 * 128)


# Mixtral's, and DeepSeek-V3's on one of eight ranks and whole.
GQA, MLA_SLICE, MLA = Heads("gqa", 32), Heads("mla", 16), Heads("mla", 128)


def own_seconds(program: str, heads: Heads, *numbers: int) -> float:
    return float(subprocess.check_output([program, *map(str, (*heads, *numbers))]))


def decode(program: str, sizes: Sizes, device: str = "cuda") -> Iterator[Row]:
    """Counts the KV cache's bytes once. Whole MLA does 242 operations on each, so it also shows TFLOP/s."""
    most = bandwidth(device)
    for heads in (GQA, MLA_SLICE, MLA):
        for sequences, context in sizes.decodes:
            size = sequences * context * heads.token_bytes
            layers = -(-sizes.cache_bytes // size)
            own = own_seconds(program, heads, sequences, context, 1, layers, sizes.repeats)
            share = size / own / most
            flops = 2 * sequences * context * heads.queries * (576 + 512 if heads.kind == "mla" else 2 * 128)
            yield Row(
                f"Decode {heads}, {sequences} x {context} tokens",
                f"{own * 1e6:.0f} us, {share:.0%} of {most / 1e9:.0f} GB/s, {flops / own / 1e12:.0f} TFLOP/s",
                share >= SHARE_OF_BANDWIDTH,
            )


def prefill(program: str, sizes: Sizes, device: str = "cuda") -> Iterator[Row]:
    """Counts the causal half of the products. For MLA, only moiety's time includes expanding the latents."""
    noise = partial(torch.randn, dtype=torch.bfloat16, device=device)
    for heads, kv_heads, key_cols in ((GQA, 8, 128), (MLA_SLICE, MLA_SLICE.queries, 192)):
        for tokens in sizes.prompts:
            teraflops = tokens * (tokens + 1) * heads.queries * (key_cols + 128) / 1e12
            own = own_seconds(program, heads, 1, tokens, tokens, 1, sizes.repeats)
            queries, keys = (noise(1, count, tokens, key_cols) for count in (heads.queries, kv_heads))
            work = partial(
                scaled_dot_product_attention,
                *(queries, keys, noise(1, kv_heads, tokens, 128)),
                is_causal=True,
                enable_gqa=kv_heads < heads.queries,
            )
            try:
                peer = f"{teraflops / seconds(work, device, sizes.repeats, as_graph=False):.1f}"
            except torch.OutOfMemoryError:
                peer = "does not fit"
            yield Row(
                f"Prefill {heads}, {tokens} tokens", f"{teraflops / own:.1f} TFLOP/s, and PyTorch {peer}"
            )


if __name__ == "__main__":
    for row in chain(decode(sys.argv[1], Sizes()), prefill(sys.argv[1], Sizes())):
        print(row, flush=True)
