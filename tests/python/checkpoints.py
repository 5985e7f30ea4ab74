"""Small seeded checkpoints, written by transformers, and transformers as the reference for them."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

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
        "model_type": "deepseek_v32",
        "n_group": 3,
        "topk_group": 2,
        "index_topk": 29,
        "index_n_heads": 24,  # Enough that no two positions tie at a score of zero.
        "index_head_dim": 14,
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
}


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
        elif key.endswith("gate_up_proj_bias"):
            tensor.copy_(4 * noise)  # Often past the clamp.
        elif tensor.ndim == 1:
            tensor.copy_(0.3 * noise + ("norm" in key))
        else:
            tensor.copy_(1.5 * noise / tensor.shape[-1] ** 0.5)
    return model.eval()


def write(name, folder, dtype=torch.float32, changes=None, **save_options):
    """Returns the reference, in float32, with the weights as they were stored."""
    model = build(MODELS[name] | (changes or {}))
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
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **_PLAIN).eval()


def reference_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def block_output(block, x, *token_ids):
    with torch.no_grad():
        out = block(x, *token_ids)
    return out[0] if isinstance(out, tuple) else out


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
