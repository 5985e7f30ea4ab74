"""Small GGUF files, written with the gguf package, and transformers on the floats that it makes of them."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

import gguf_layout
from checkpoints import MODELS, build

# The types that the package can quantise to, whose blocks have 32 weights.
SIMPLE_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"]
# For the others, where a block has its F16 scale, and any that of its minimum with the mean code.
_SCALES = {"Q2_K": (80, 82, 1.5), "Q3_K": (108,), "Q4_K": (0, 2, 7.5), "Q5_K": (0, 2, 15.5), "Q6_K": (208,)}
_SCALES |= dict.fromkeys(
    ["IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"], (0,)
)
BLOCK_TYPES = [*SIMPLE_TYPES, *_SCALES]

# Widths that are whole blocks, for the settings that a model has.
_WIDTHS = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "head_dim": 32,
    "global_head_dim": 48,
    "linear_value_head_dim": 32,
    "linear_head_dim": 32,
    "indexer_head_dim": 20,
    "hc_lowrank": 32,
    "o_lora_rank": 32,
    "ple_embed_dim": 192,
}
# What GGUF has no keys for.
_EXPRESSIBLE = {
    "deepseek_v3": {"rope_parameters": MODELS["deepseek_v2_lite"]["rope_parameters"]},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "hash_moe", "moe", "moe"], "qk_rope_head_dim": 8},
    "qwen2_moe": {"use_sliding_window": False},
    "qwen4_exp": {"ple_layer_ids": [2]},
}


def small_model(name, **changes):
    settings = MODELS[name]
    text = {"hidden_size": 1} | settings.get("text_config", settings)
    text |= {key: width for key, width in _WIDTHS.items() if text.get(key)} | _EXPRESSIBLE.get(name, {})
    return build(settings | {"text_config": text | changes} if "text_config" in settings else text | changes)


def mixed_types(name, shape):
    """Quantises the matrices that llama.cpp does, each to a type that follows from its name."""
    if len(shape) < 2 or shape[-1] % 32 or not name.endswith("weight") or re.search("_inp|_ape|conv1d", name):
        return "F32"
    choices = [*SIMPLE_TYPES, "IQ4_NL", "F16", "BF16"]
    return choices[zlib.crc32(name.encode()) % len(choices)]


def _random_blocks(kind, values, rng):
    """Random blocks, scaled to the size of `values`."""
    cols, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(256, size=(values.size // cols, size), dtype=np.uint8)
    words = blocks.view(np.uint16)

    def set_scales(scales):
        if kind == "IQ1_M":  # Its scale is in the top four bits of its last four words.
            nibbles = scales.astype(np.float16).view(np.uint16)[:, None] >> np.arange(0, 16, 4) & 15
            words[:, -4:] = words[:, -4:] & 0xFFF | nibbles << 12
            return
        scale_at, *minimum = _SCALES[kind]
        blocks.view(np.float16)[:, scale_at // 2] = scales
        if minimum:
            blocks.view(np.float16)[:, minimum[0] // 2] = scales * minimum[1]

    scales = rng.uniform(0.5, 1.5, len(blocks)) * rng.choice([-1, 1], len(blocks))
    set_scales(scales)
    set_scales(scales * values.std() / gguf.dequantize(blocks[:16], Type[kind]).std())
    return blocks.reshape(*values.shape[:-1], -1)


@dataclass
class Contents:
    """What a file will hold. A test may change it before it is written."""

    architecture: str
    keys: dict  # In full.
    tensors: dict  # name -> (array, type)

    def write(self, path, tensors_per_part=0):
        """Returns the path of the file, or of its first part."""
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=tensors_per_part)
        for key, value in self.keys.items():
            _add_key(writer, key, value)
        for name, (array, kind) in self.tensors.items():
            writer.add_tensor(name, array, raw_dtype=Type[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(Path(path))[0]


def _add_key(writer, key, value):
    types = gguf.GGUFValueType
    if isinstance(value, np.ndarray):
        writer.add_key_value(key, value.tolist(), types.ARRAY, types.UINT64)
    else:
        writer.add_key_value(key, value, types.UINT32 if type(value) is int else types.get_type(value))


def convert(model, type_of=mixed_types, *, fused=False, old=False):
    """Returns a model's contents as GGUF, and gives the model the values that its quantised matrices have."""
    config = model.config.get_text_config().to_dict()
    state = {
        re.sub(r"^model\.(language_model\.)?", "", name): tensor.numpy()
        for name, tensor in model.state_dict().items()
        if not re.search("visual|vision", name)
    }
    # The layout is applied to each value's index, so that a value can be traced back from the file.
    values = np.concatenate([tensor.ravel() for tensor in state.values()], dtype=np.float32, casting="unsafe")
    starts = np.cumsum([0, *(tensor.size for tensor in state.values())])
    indices = {
        name: np.arange(start, start + tensor.size, dtype=np.int32).reshape(tensor.shape)
        for (name, tensor), start in zip(state.items(), starts, strict=False)
    }
    places = gguf_layout.tensors_of(config, indices, old)
    if fused:
        gguf_layout.fuse(places)

    rng = np.random.default_rng(0)
    tensors = {name: (array, "F32") for name, array in gguf_layout.added_tensors(config).items()}
    for name, place in places.items():
        kind = "I32" if "tid2eid" in name else type_of(name, place.shape)
        stored = np.ascontiguousarray(gguf_layout.stored_values(config, name, values[place]))
        if kind in ("I32", "F32"):
            tensors[name] = stored.astype(np.int32 if kind == "I32" else np.float32), kind
            continue
        stored = _random_blocks(kind, stored, rng) if kind in _SCALES else gguf.quantize(stored, Type[kind])
        tensors[name] = stored, kind
        values[place] = gguf.dequantize(stored, Type[kind])
    for name, tensor in state.items():
        if tensor.dtype == np.float32 and not (name == "lm_head.weight" and config["tie_word_embeddings"]):
            torch.from_numpy(tensor).copy_(torch.from_numpy(values[indices[name]]))

    architecture = gguf_layout.architecture(config)
    keys = {f"{architecture}.{key}": value for key, value in gguf_layout.keys_of(config, state).items()}
    return Contents(architecture, keys | {"tokenizer.ggml.model": "no_vocab"}, tensors)
