"""Checkpoints of one MoE layer in the quantised formats, and their tensors as arguments of `MoE`.

Ranks import this file, so only the functions that need `formats`, and with it transformers, import it.
"""

import json
import re
from collections import defaultdict

import torch
from safetensors.torch import load_file, save_file

from plain_moe import EXPERTS, TOP_K, tensors

# An expert has two groups of 128 columns, so it can be sliced, and no routed matrix is square.
HIDDEN, WIDTH = 128, 256
_PREFIX = "model.layers.0.mlp."
_CONFIG = {
    "model_type": "qwen2_moe",
    "vocab_size": 8,
    "max_position_embeddings": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "moe_intermediate_size": WIDTH,
    "shared_expert_intermediate_size": WIDTH,
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
}


def kinds():
    """The formats, less one that needs attention's matrices."""
    from formats import FORMATS

    return [kind for kind in FORMATS if kind != "ct_partly_symmetric"]


def write(kind, folder):
    """Returns the floats that the folder's layer stands for, named as `plain_layer` takes them."""
    from formats import FORMATS

    given = tensors(biases=False, hidden=HIDDEN, width=WIDTH)
    modules = {"gate": given["router"], "shared_expert_gate": given["shared_router"]}
    for name in ("gate", "up", "down"):
        modules[f"shared_expert.{name}_proj"] = given[f"shared_{name}"]
        modules |= {f"experts.{number}.{name}_proj": each.clone() for number, each in enumerate(given[name])}
    stored = {f"{_PREFIX}{module}.weight": value for module, value in modules.items()}
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    torch.manual_seed(0)
    return _stacked(stored | FORMATS[kind](folder))


def _stacked(stored):
    """Renames a checkpoint's tensors as docs/moe-layer.md says, and stacks the experts'."""
    given, experts = {}, defaultdict(dict)
    for key, value in stored.items():
        module, _, part = key.removeprefix(_PREFIX).rpartition(".")
        if part == "weight_shape" or part.startswith("input_"):
            continue
        suffix = "" if part == "weight" else "_" + part.removeprefix("weight_")
        if found := re.fullmatch(r"experts\.(\d+)\.(\w+)_proj", module):
            experts[found[2] + suffix][int(found[1])] = value
        elif found := re.fullmatch(r"shared_expert\.(\w+)_proj", module):
            given[f"shared_{found[1]}{suffix}"] = value
        else:
            given[{"gate": "router", "shared_expert_gate": "shared_router"}[module]] = value
    return given | {name: torch.stack([each[e] for e in range(EXPERTS)]) for name, each in experts.items()}


def arguments(folder):
    """The keywords with which `MoE` makes the folder's layer from tensors."""
    files = {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}
    config = files.pop("config.json")
    (settings,) = files.values() or [config["quantization_config"]]
    return _stacked(load_file(folder / "model.safetensors")) | {
        "quantization_config": settings,
        "top_k": TOP_K,
    }
