"""One DeepSeek-V3 MoE layer in FP8 on a GPU, against its bandwidth and PyTorch's grouped product in BF16."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import moiety
from gpu_timing import Row, bandwidth, seconds

TOP_K = 8
SHARE_OF_BANDWIDTH = 0.8


class Shape(NamedTuple):
    experts: int = 256
    hidden: int = 7168
    width: int = 2048
    few_tokens: tuple[int, ...] = (1, 8, 32, 128)
    many_tokens: int = 4096
    repeats: int = 20


def grouped(x: Any, router: Any, gate_up: Any, down: Any) -> Any:
    weights, ids = (x @ router.T).float().sigmoid().topk(TOP_K)
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True).int()
    gate, up = torch._grouped_mm(x[order // TOP_K], gate_up.mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
    return (weights.to(x.dtype)[:, None] @ rows[order.argsort()].unflatten(0, ids.shape))[:, 0]


def measure(shape: Shape, device: str = "cuda") -> Iterator[Row]:
    """The routed experts alone, on both sides."""

    def noise(*size: int) -> Any:
        return torch.randn(size, dtype=torch.bfloat16, device=device).mul_(size[-1] ** -0.5)

    most = bandwidth(device)
    torch.manual_seed(0)
    router = noise(shape.experts, shape.hidden)
    gate_up, down = (
        noise(shape.experts, 2 * shape.width, shape.hidden),
        noise(shape.experts, shape.hidden, shape.width),
    )
    layer = moiety.MoE(
        router=router,
        gate_up=gate_up,
        down=down,
        top_k=TOP_K,
        scoring="sigmoid",
        quantization="fp8",
        max_tokens=shape.many_tokens,
    )

    for tokens in (*shape.few_tokens, shape.many_tokens):
        x = noise(tokens, shape.hidden) * shape.hidden**0.5
        own = seconds(partial(layer, x), device, shape.repeats)
        name = f"FP8 layer, {tokens} tokens"
        if tokens == shape.many_tokens:
            # Before sm_90, PyTorch's product waits for the GPU, which a graph cannot.
            as_graph = device == "cuda" and torch.cuda.get_device_capability()[0] == 9
            peer = seconds(partial(grouped, x, router, gate_up, down), device, shape.repeats, as_graph)
            yield Row(name, f"{own * 1e3:.2f} ms, and PyTorch {peer * 1e3:.2f} ms", own < peer)
        else:
            touched = len((x.float() @ router.float().T).topk(TOP_K).indices.unique())
            share = touched * layer.weight_bytes / shape.experts / own / most
            figures = f"{own * 1e3:.3f} ms, {share:.0%} of {most / 1e9:.0f} GB/s"
            yield Row(name, figures, share >= SHARE_OF_BANDWIDTH)


if __name__ == "__main__":
    for row in measure(Shape()):
        print(row)
