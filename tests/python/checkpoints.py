"""Small seeded checkpoints, written by transformers, and transformers as the reference for them."""

import json
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from moiety import LLM, InvalidArgumentError

# No width is a multiple of a vector, a panel or a quantisation group.
VOCAB = 211
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 84,
    "num_hidden_layers": 3,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_MLA = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 44,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 10,
    "v_head_dim": 18,
    "intermediate_size": 150,
    "moe_intermediate_size": 37,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "q_lora_rank": 70,
}
_GQA = {"num_attention_heads": 6, "num_key_value_heads": 2, "intermediate_size": 75, "num_experts_per_tok": 2}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 128}

_DELTA = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 22,
    "linear_value_head_dim": 37,  # More than one strip of the state.
    "num_experts": 7,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 37,
    "shared_expert_intermediate_size": 51,
}
_MROPE = {"rope_theta": 10000.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}
_QWEN4 = {
    **_DELTA,
    "rope_parameters": {"rope_type": "default", **_MROPE},
    "hc_lowrank": 19,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 14,
    "indexer_budget": 28,
    "indexer_compress_ratio": 4,
}
_KDA = {"linear_num_heads": 3, "linear_head_dim": 35, "n_group": 1, "topk_group": 1}
# Enough heads that no two positions tie at a score of zero.
_INDEXER = {"index_n_heads": 24, "index_head_dim": 14}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 84}


def _multimodal(model_type, text, vision=_VISION):
    return {"model_type": model_type, "text_config": _COMMON | text, "vision_config": vision}


_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}

MODELS = {
    "deepseek_v2_lite": {
        **_MLA,
        "model_type": "deepseek_v2",
        "q_lora_rank": None,
        "n_shared_experts": 2,
        "rope_parameters": {**_YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek_v2": {
        **_MLA,
        "model_type": "deepseek_v2",
        "topk_method": "group_limited_greedy",
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 4.0,
        "attention_bias": True,
    },
    "deepseek_v3": {
        **_MLA,
        "model_type": "deepseek_v3",
        "n_group": 3,
        "topk_group": 2,
        "rms_norm_eps": 1e-2,  # Shows if the latents' norms wrongly use it.
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.6},
    },
    "kimi_k2": {
        **_MLA,
        "model_type": "kimi_k2",
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.827,
        "rope_parameters": {
            **_YARN,
            "beta_fast": 1.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "granitemoe": {
        **_GQA,
        "model_type": "granitemoe",
        "num_local_experts": 7,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 5.0,
    },
    "mixtral": {
        **_GQA,
        "model_type": "mixtral",
        "num_local_experts": 5,
        "head_dim": 22,
        "rope_parameters": _YARN,
    },
    "mixtral_windowed": {**_GQA, "model_type": "mixtral", "num_local_experts": 2, "sliding_window": 37},
    "deepseek_v32": {
        **_MLA,
        **_INDEXER,
        "model_type": "deepseek_v32",
        "n_group": 3,
        "topk_group": 2,
        "index_topk": 29,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "kimi_k25": {
        "model_type": "kimi_k25",
        "text_config": {**_COMMON, **_MLA, "model_type": "kimi_k2", "n_group": 1, "topk_group": 1},
        "vision_config": {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        },
        "tie_word_embeddings": False,
    },
    "glm4_moe": {
        **_GQA,
        "model_type": "glm4_moe",
        "head_dim": 20,
        "n_routed_experts": 6,
        "n_group": 3,
        "topk_group": 2,
        "moe_intermediate_size": 37,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "qwen2_moe": {
        **_GQA,
        "model_type": "qwen2_moe",
        "num_experts": 7,
        "moe_intermediate_size": 37,
        "shared_expert_intermediate_size": 51,
        "mlp_only_layers": [1],
        "use_sliding_window": True,
        "sliding_window": 23,
        "max_window_layers": 2,
    },
    "qwen3_moe": {
        **_GQA,
        "model_type": "qwen3_moe",
        "head_dim": 22,
        "num_experts": 7,
        "moe_intermediate_size": 37,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
        "rope_parameters": _YARN,
    },
    "olmoe": {**_GQA, "model_type": "olmoe", "num_experts": 7, "clip_qkv": 1.5, "pad_token_id": None},
    "gpt_oss": {
        **_GQA,
        "model_type": "gpt_oss",
        "head_dim": 22,
        "num_local_experts": 5,
        "sliding_window": 19,
        "rope_parameters": {**_YARN, "truncate": False},
    },
    "glm4_moe_lite": {**_MLA, "model_type": "glm4_moe_lite"},
    "glm_moe_dsa": {
        **_MLA,
        **_INDEXER,
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 4,
        "indexer_types": ["full", "shared", "shared", "full"],
        "index_topk": 29,
    },
    "minimax_m2": {
        **_GQA,
        "model_type": "minimax_m2",
        "num_local_experts": 7,
        "head_dim": 24,
        "rotary_dim": 12,
    },
    "qwen3_next": {**_DELTA, "model_type": "qwen3_next"},
    "qwen3_5_moe": _multimodal("qwen3_5_moe", {**_DELTA, "rope_parameters": _YARN | _MROPE}),
    "kimi_linear": {
        **_MLA,
        **_KDA,
        "model_type": "kimi_linear",
        "num_local_experts": 12,
        "q_lora_rank": None,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "pad_token_id": None,
    },
    "qwen4_exp": _multimodal(
        "qwen4_exp",
        {
            **_QWEN4,
            "output_gate_type": "sigmoid",
            "ple_layer_ids": [2, 4],
            "ple_embed_dim": 42,
            "heads_per_ngram": 3,
            "ngram_vocab_size_base": 100,
            "split_ngram_parts": 12,  # Shard 10 sorts before shard 2.
        },
    ),
    "qwen4_moe": {**_QWEN4, "model_type": "qwen4_moe_text"},
    "glm5_next": _multimodal(
        "glm5_next",
        {
            **_MLA,
            **_KDA,
            **_INDEXER,
            "qk_rope_head_dim": 0,
            "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
            "mlp_layer_types": ["dense", "sparse", "sparse"],
            "index_topk": 28,
            "index_kpool": 4,
            "swiglu_limit": 2.0,
            "rms_norm_eps": 1e-2,  # Shows if a norm wrongly does without it.
            "pad_token_id": None,
        },
    ),
    "deepseek_v4": {
        **_INDEXER,
        "model_type": "deepseek_v4",
        "num_hidden_layers": 4,
        "compress_ratios": [0, 4, 128, 4],
        "mlp_layer_types": ["hash_moe", "moe", "moe", "hash_moe"],
        "num_attention_heads": 6,
        "head_dim": 40,
        "qk_rope_head_dim": 10,
        "q_lora_rank": 70,
        "o_groups": 3,
        "o_lora_rank": 19,
        "sliding_window": 19,
        "index_topk": 7,
        "moe_intermediate_size": 37,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "rope_parameters": _YARN,
    },
    "gemma4": _multimodal(
        "gemma4",
        {
            "enable_moe_block": True,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "sliding_window": 19,
            "num_attention_heads": 6,
            "num_key_value_heads": 3,
            "head_dim": 10,
            "num_global_key_value_heads": 2,
            "global_head_dim": 16,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 3.0,
            "intermediate_size": 75,
            "moe_intermediate_size": 37,
            "num_experts": 7,
            "top_k_experts": 2,
        },
        vision=None,
    ),
}
# One model for each mix of caches beyond plain pages: windows, states, and compressed entries with both.
HYBRIDS = ["gemma4", "qwen3_5_moe", "qwen4_exp", "glm5_next", "deepseek_v4"]
_REMEMBERED = WeakKeyDictionary()


def build(settings):
    settings = json.loads(json.dumps(settings if "text_config" in settings else _COMMON | settings))
    # transformers has no class for Kimi K2, which is DeepSeek-V3 under another name.
    model_type = settings.pop("model_type")
    config = AutoConfig.for_model("deepseek_v3" if model_type == "kimi_k2" else model_type, **settings)
    kind = AutoModelForImageTextToText if "text_config" in settings else AutoModelForCausalLM
    model = kind.from_config(config, **_PLAIN)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if "correction_bias" in key:
            tensor.copy_(0.3 * noise - 1.5)  # Negative even after the score is added.
        elif "tid2eid" in key:
            tensor.copy_(torch.randint(config.n_routed_experts, tensor.shape, generator=generator))
        elif not tensor.is_floating_point():
            continue  # The constants of a hash.
        elif key.endswith("dt_bias"):
            tensor.copy_(noise - 6)  # A slow decay, so that a lost state shows.
        elif key.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.copy_(0.2 * noise + 1)
        elif key.endswith("gate_up_proj_bias"):
            tensor.copy_(4 * noise)  # Often past the clamp.
        elif tensor.ndim == 1:
            tensor.copy_(0.3 * noise + ("norm" in key))
        else:
            tensor.copy_(1.5 * noise / tensor.shape[-1] ** 0.5)
    return model.eval()


def write(name, folder, dtype=torch.float32, changes=None, **save_options):
    """Returns the reference, in float32, with the weights as they were stored."""
    settings, changes = MODELS[name], changes or {}
    if "text_config" in settings:
        changes = {"text_config": settings["text_config"] | changes}
    model = build(settings | changes)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder, **save_options)
    edit_config(folder, model_type=MODELS[name]["model_type"])
    return model.float()


def edit_config(folder, remove=(), **changes):
    path = Path(folder, "config.json")
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(config | changes, indent=2))


def edit_tensors(folder, edit):
    path = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


def load_reference(folder):
    is_multimodal = "text_config" in json.loads(Path(folder, "config.json").read_text())
    kind = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, use_kernels=False, **_PLAIN).eval()


def remember_logits(model):
    """Returns the model, whose logits for a text are now computed only once. It must not change."""
    _REMEMBERED[model] = {}
    return model


def reference_logits(model, tokens):
    known, key = _REMEMBERED.get(model, {}), tuple(tokens)
    if key not in known:
        with torch.no_grad():
            known[key] = model(torch.tensor([tokens])).logits[0].numpy()
    return known[key].copy()


def block_output(block, x, *token_ids):
    with torch.no_grad():
        out = block(x, *token_ids)
    return out[0] if isinstance(out, tuple) else out


def moe_output(layer, x):
    if not hasattr(layer, "router"):
        return block_output(getattr(layer, "mlp", None) or layer.block_sparse_moe, x)
    with torch.no_grad():  # Gemma's experts are no block of their own.
        rows = x.flatten(0, -2)
        _, weights, experts = layer.router(rows)
        return layer.experts(layer.pre_feedforward_layernorm_2(rows), experts, weights).view_as(x)


def least_cache_bytes(**options):
    """The `kv_cache_memory_bytes` that one sequence needs, as the refusal of a smaller cache says."""
    with pytest.raises(InvalidArgumentError, match=r"max_model_len = \d+ needs \d+$") as refusal:
        LLM(**options, kv_cache_memory_bytes=1)
    return int(str(refusal.value).split()[-1])


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=count).tolist()


def position_errors(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def assert_matches(llm, model, length=40):
    """At every position, through prefill and through decode."""
    tokens = random_tokens(length)
    expected = reference_logits(model, tokens)
    worst = max(
        position_errors(llm.logits(tokens, prompt_len=n), expected).max() for n in (length, 1, length // 3)
    )
    assert worst < 1e-4
    return worst
