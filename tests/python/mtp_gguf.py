"""The checkpoints of mtp.py as GGUF files, laid out as llama.cpp's converter does."""

import numpy as np

import gguf_files
import gguf_layout
import mtp

# llama.cpp writes DeepSeek-V4's head only to a file of its own, and has no architecture for qwen4_moe.
MODELS = [name for name in mtp.MODELS if name not in ("deepseek_v4", "qwen4_moe")]
_GGUF_NAMES = {
    "token_embd": "embed_tokens",
    "output": "shared_head_head",
    "output_norm": "shared_head_norm",
    "output_hc_norm": "hc_head_norm",
    "output_hc_down": "hc_head_down",
    "output_hc_up": "hc_head_up",
}


def write(name, path, *, fused=False):
    """Writes one of MODELS with a head, in float32, and returns its Reference."""
    block = gguf_files.small_model(name, **mtp.block_settings(name))
    reference = mtp.Reference(name, gguf_files.small_model(name), block)
    contents, head = (
        gguf_files.convert(model, lambda *_: "F32", fused=fused) for model in (reference.model, block)
    )
    layers, prefix = reference.layers, f"blk.{reference.layers}."
    for key, tensor in head.tensors.items():
        module = key.removesuffix(".weight")
        if key.startswith("blk.0."):
            contents.tensors[key.replace("blk.0.", prefix)] = tensor
        elif reference.has_copies or module not in ("token_embd", "output"):
            contents.tensors[f"{prefix}nextn.{_GGUF_NAMES[module]}.weight"] = tensor
    join = {key: tensor.numpy() for key, tensor in reference.join.state_dict().items()}
    if "e_proj.weight" in join:
        join["eh_proj.weight"] = np.hstack([join.pop("e_proj.weight"), join.pop("h_proj.weight")])
    config = block.config.get_text_config().to_dict()
    for key, values in join.items():
        contents.tensors[f"{prefix}nextn.{key}"] = gguf_layout.stored_values(config, key, values), "F32"

    # The head's block counts as a layer in every list but that of the indexers.
    for key, value in contents.keys.items():
        if isinstance(value, list) and len(value) == layers and not key.endswith("indexer.types"):
            contents.keys[key] = value + np.ravel(head.keys[key]).tolist()
    contents.keys[f"{contents.architecture}.block_count"] = layers + 1
    contents.keys[f"{contents.architecture}.nextn_predict_layers"] = 1
    contents.write(path)
    return reference
