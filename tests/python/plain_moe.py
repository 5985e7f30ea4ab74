"""An MoE layer in plain torch, and tensors for one."""

import torch
from torch.nn import functional

HIDDEN, WIDTH, EXPERTS, TOP_K = 70, 90, 6, 3


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.float() - expected).norm() / expected.norm().clamp_min(1e-30))


def plain_route(
    logits, top_k, scoring="softmax", renormalize=False, num_groups=1, top_groups=1, bias=None, scale=1.0
):
    scores = {
        "softmax": logits.softmax(-1),
        "sigmoid": logits.sigmoid(),
        "sqrtsoftplus": functional.softplus(logits).sqrt(),
    }[scoring]
    choice = (scores if bias is None else scores + bias).unflatten(-1, (num_groups, -1))
    if top_groups < num_groups:
        merit = choice.amax(-1) if bias is None else choice.topk(2).values.sum(-1)
        losers = merit.argsort(descending=True, stable=True)[..., top_groups:]
        choice = choice.scatter(-2, losers[..., None].expand(*losers.shape, choice.shape[-1]), -torch.inf)
    ids = choice.flatten(-2).argsort(descending=True, stable=True)[..., :top_k]
    weights = scores.gather(-1, ids)
    return scale * (weights / weights.sum(-1, True) if renormalize else weights), ids


def tensors(gated=True, shared=True, biases=True, hidden=HIDDEN, width=WIDTH):
    shapes = {"router": (EXPERTS, hidden), "up": (EXPERTS, width, hidden), "down": (EXPERTS, hidden, width)}
    if gated:
        shapes["gate"] = shapes["up"]
    if shared:
        shapes |= {f"shared_{name}": shape[1:] for name, shape in shapes.items() if name != "router"}
    made = {
        name: 2 * noise(seed, *shape) / shape[-1] ** 0.5 for seed, (name, shape) in enumerate(shapes.items())
    }
    if biases:
        made |= {f"{name}_bias": noise(len(name), *shape[:-1]) for name, shape in shapes.items()}
    return made | ({"shared_router": noise(99, 1, hidden) / 8} if shared else {})


def plain_layer(x, given, routing=None, activation="silu", alpha=1.0, limit=torch.inf, up_offset=0.0):
    def linear(name, rows, *expert):
        bias = given.get(f"{name}_bias")
        return functional.linear(rows, given[name][expert], None if bias is None else bias[expert])

    def f(z):
        if activation == "silu":
            return z * (alpha * z).sigmoid()
        return functional.gelu(z, approximate="tanh" if activation == "gelu_tanh" else "none")

    def ffn(prefix, *expert):
        up = linear(f"{prefix}up", x, *expert)
        if "gate" not in given:
            return linear(f"{prefix}down", f(up), *expert)
        gate = linear(f"{prefix}gate", x, *expert).clamp(max=limit)
        return linear(f"{prefix}down", f(gate) * (up.clamp(-limit, limit) + up_offset), *expert)

    weights, ids = routing or plain_route(linear("router", x), TOP_K)
    out = sum((weights * (ids == expert)).sum(-1, True) * ffn("", expert) for expert in range(EXPERTS))
    return out + linear("shared_router", x).sigmoid() * ffn("shared_") if "shared_up" in given else out
