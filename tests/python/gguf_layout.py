"""The keys and tensors that llama.cpp's converter makes of a transformers model."""

import re

import numpy as np

ARCHITECTURES = {
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "deepseek_v32": "deepseek32",
    "deepseek_v4": "deepseek4",
    "gemma4": "gemma4",
    "glm4_moe": "glm4moe",
    "glm4_moe_lite": "deepseek2",
    "glm5_next": "glm5-next",
    "glm_moe_dsa": "glm-dsa",
    "gpt_oss": "gpt-oss",
    "granitemoe": "granitemoe",
    "kimi_linear": "kimi-linear",
    "minimax_m2": "minimax-m2",
    "mixtral": "llama",
    "olmoe": "olmoe",
    "qwen2_moe": "qwen2moe",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen4_exp": "qwen4exp",
}
_DELTA_NET = ("qwen3next", "qwen35moe", "qwen4exp")

# GGUF's key, and the settings that may hold its value.
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings model_max_length",
    "embedding_length": "hidden_size",
    "vocab_size": "vocab_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_count": "n_routed_experts num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok num_experts_per_token top_k_experts",
    "expert_shared_count": "n_shared_experts num_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.clamp_kqv": "clip_qkv",
    "attention.scale": "attention_multiplier",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.indexer.head_count": "index_n_heads indexer_n_heads",
    "attention.indexer.key_length": "index_head_dim indexer_head_dim",
    "attention.indexer.top_k": "index_topk indexer_budget",
    "attention.indexer.kpool": "index_kpool",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.compress_rope_freq_base": "compress_rope_theta",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "hyper_connection.count": "hc_mult hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "hyper_connection.epsilon": "hc_eps",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "kda.head_dim": "linear_head_dim",
    "kda.gate_lower_bound": "linear_lower_bound",
    "rope.dimension_count": "qk_rope_head_dim",
}
_YARN_KEYS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}

# A pattern for the end of a module's name, and GGUF's name. The first that matches counts.
_NAMES = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "^norm": "output_norm",
    r"hc_head.hc_(\w+)": r"output_hc_\1",
    r"hyper_connection_mixer.(?:hc|input_mix_weight)_(\w+)": r"output_hc_\1",
    r"(attn|ffn)_hc.(\w+)": r"hc_\1_\2",
    r"attn_hyper_connection.(?:hc|input_mix_weight|block)_([a-z]+)\w*": r"hc_attn_\1",
    r"mlp_hyper_connection.(?:hc|input_mix_weight|block)_([a-z]+)\w*": r"hc_ffn_\1",
    "ngram_embedding": "per_layer_token_embd",
    "ple.(key|value)_proj": r"ple_\1",
    r"ple.(\w+)": r"ple_\1",
    "indexer.(?:wq_b|q_b_proj)": "indexer.attn_q_b",
    "indexer.wk": "indexer.attn_k",
    "weights_proj": "indexer.proj",
    "indexer.([qk])_(?:layer)?norm": r"indexer.\1_norm",
    "indexer.([qk])_only": r"indexer.\1_proj",
    "indexer.(kv|gate)_proj": r"indexer_compressor_\1",
    "indexer.kv_norm": "indexer_compressor_norm",
    "indexer.position_bias": "indexer_compressor_ape",
    r"index_kpool_compress_(\w+)": r"indexer_compressor_\1",
    "compressor.(kv|gate)_proj": r"attn_compressor_\1",
    "compressor.kv_norm": "attn_compressor_norm",
    "position_bias": "attn_compressor_ape",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    r"(pre|post)_feedforward_layernorm(_\d)?": r"\1_ffw_norm\2",
    "layer_scalar": "layer_output_scale",
    "(q_a|kv_a)_(?:layer)?norm": r"attn_\1_norm",
    "kv_norm": "attn_kv_a_norm",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.([qkv]|q_a|[qkv]_b|kv|kv_b)_proj": r"attn_\1",
    "([qk])_norm": r"attn_\1_norm",
    "o(_[ab])?_proj": r"attn_output\1",
    "sinks": "attn_sinks",
    "in_proj_qkvz": "ssm_in",
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "in_proj_ba": "ssm_ba",
    "in_proj_a": "ssm_alpha",
    "(?:in_proj_b|b_proj)": "ssm_beta",
    "([fg]_[ab])_proj": r"ssm_\1",
    r"(conv1d\w*)": r"ssm_\1",
    "(?:linear_attn.|o_)norm": "ssm_norm",
    "out_proj": "ssm_out",
    r"shared_experts?.(\w+)_proj": r"ffn_\1_shexp",
    "shared_expert_gate": "ffn_gate_inp_shexp",
    "tid2eid": "ffn_gate_tid2eid",
    r"experts.(\w+)_proj": r"ffn_\1_exps",
    r"mlp.(\w+)_proj": r"ffn_\1",
    "(?:gate|router|router.proj)": "ffn_gate_inp",
}
_WHOLE_NAMES = {
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "e_score_correction_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
}


def architecture(config):
    return ARCHITECTURES[config["model_type"].removesuffix("_text")]


def keys_of(c, state):
    """The keys of the config `c`, without the architecture in front."""
    arch, layers = architecture(c), c["num_hidden_layers"]
    found = ((key, c.get(setting)) for key, settings in _KEYS.items() for setting in settings.split())
    keys = {key: value for key, value in found if value is not None}
    linear = [kind == "linear_attention" for kind in c.get("layer_types") or []]

    rope = c.get("rope_parameters") or {}
    rope = rope.get("full_attention") or rope.get("compress") or rope
    keys["rope.freq_base"] = c["rope_theta"] if arch == "deepseek4" else rope.get("rope_theta", 1e4)
    if rope.get("rope_type") in ("yarn", "linear"):
        keys |= {f"rope.scaling.{key}": rope[name] for key, name in _YARN_KEYS.items() if name in rope}
    if "mscale_all_dim" in rope:
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]
    if "partial_rotary_factor" in rope:
        keys.setdefault("rope.dimension_count", int(c["head_dim"] * rope["partial_rotary_factor"]))
    if "expert_weights_scale" in keys and c.get("norm_topk_prob"):
        keys["expert_weights_norm"] = True
    if "indexer_types" in c:
        keys["attention.indexer.types"] = [kind == "full" for kind in c["indexer_types"]]
    if arch in ("deepseek4", "glm5-next"):
        keys["swiglu_clamp_exp"] = keys["swiglu_clamp_shexp"] = [c["swiglu_limit"]] * layers
    if "kv_lora_rank" in c:
        keys |= {
            "attention.head_count_kv": [int(not each) for each in linear] if any(linear) else 1,
            "attention.key_length": c["kv_lora_rank"] + c["qk_rope_head_dim"],
            "attention.value_length": c["kv_lora_rank"],
            "attention.key_length_mla": c["qk_nope_head_dim"] + c["qk_rope_head_dim"],
            "attention.value_length_mla": c["v_head_dim"],
        }
    if arch == "qwen2moe":
        keys.pop("attention.sliding_window", None)
    if arch in _DELTA_NET:
        keys["ssm.inner_size"] = c["linear_num_value_heads"] * c["linear_value_head_dim"]
        keys["attention.recurrent_layers"] = linear
    if arch == "qwen4exp":
        keys["attention.compress_ratios"] = [0 if each else c["indexer_compress_ratio"] for each in linear]
        keys |= _ngram_keys(c, state) if c["ple_layer_ids"] else {}
    if arch == "deepseek4":
        keys["attention.compress_ratios"] = [c["compress_rates"].get(kind, 0) for kind in c["layer_types"]]
        keys |= {"hash_layer_count": c["mlp_layer_types"].count("hash_moe"), "expert_gating_func": 4}
    if arch == "gemma4":
        slides = [kind == "sliding_attention" for kind in c["layer_types"]]
        full = next(iter(c["per_layer_config"].values()))
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key: full["head_dim"], f"{key}_swa": c["head_dim"]}
        keys["attention.head_count_kv"] = [(c if s else c | full)["num_key_value_heads"] for s in slides]
        keys["attention.sliding_window_pattern"] = slides
        keys["rope.freq_base_swa"] = c["rope_parameters"]["sliding_attention"]["rope_theta"]
    return keys


def _ngram_keys(c, state):
    def constants(name):
        return next(value for key, value in state.items() if key.endswith(name)).astype(np.uint64)

    return {
        "ple.layers": [layer - 1 for layer in c["ple_layer_ids"]],
        "ple.ngram_size": c["ngram_size"],
        "ple.heads_per_ngram": c["heads_per_ngram"],
        "ple.conv_kernel": c["ple_conv_kernel_size"],
        "ple.eos_token_id": c["eos_token_id"],
        "ple.layer_multipliers": constants("layer_multipliers"),
        "ple.head_offsets": constants("ngram_heads_offsets"),
        "ple.head_vocab_sizes": constants("ngram_heads_vocab_sizes"),
        "embedding_length_per_layer_input": c["ple_embed_dim"]
        // c["heads_per_ngram"]
        // (c["ngram_size"] - 1),
    }


def _gguf_name(arch, name):
    layer = re.match(r"layers\.(\d+)\.", name)
    prefix = f"blk.{layer[1]}." if layer and "ngram_embedding" not in name else ""
    for end, whole in _WHOLE_NAMES.items():
        if name.endswith(end):
            return prefix + whole
    module, kind = re.fullmatch(r"(.*?)(?:[._](bias)|\.weight)?", name).groups()
    if name.endswith("position_bias"):
        module, kind = name, None
    for pattern, new in _NAMES.items():
        if match := re.search(rf"\b{pattern}$", module):
            new = match.expand(new)
            if new == "post_attention_norm" and arch not in (*_DELTA_NET, "glm4moe", "gpt-oss", "gemma4"):
                new = "ffn_norm"
            return f"{prefix}{new}.{kind or 'weight'}"
    raise KeyError(name)


def _cycled(c, tensor, axis, first=0):
    """Reorders the value heads, which start at `first`, so that they take the key heads in turn."""
    heads = c["linear_num_value_heads"]
    order = np.arange(first, tensor.shape[axis]).reshape(c["linear_num_key_heads"], -1)
    order = order.reshape(len(order), heads // len(order), -1).swapaxes(0, 1)
    return tensor.take(np.r_[:first, order.ravel()], axis)


def _rearranged(c, name, tensor, old):
    """The tensors that one becomes, under names like transformers'. Values only move."""
    arch, heads = architecture(c), c["num_attention_heads"]

    def parts(text, **pieces):
        return {name.replace(text, new): piece for new, piece in pieces.items()}

    if arch in ("llama", "granitemoe") and (match := re.search(r"\.([qk])_proj", name)):
        count = heads if match[1] == "q" else c["num_key_value_heads"]
        return {name: tensor[np.arange(len(tensor)).reshape(count, 2, -1).swapaxes(1, 2).ravel()]}
    if arch == "gpt-oss" and "experts" in name:
        tensor = tensor.swapaxes(1, -1)
        if "gate_up" in name:
            return parts("gate_up", gate=tensor[:, ::2], up=tensor[:, 1::2])
    elif "gate_up" in name and arch != "gemma4":
        gate, up = np.split(tensor, 2, axis=1)
        return parts("gate_up", gate=gate, up=up)
    if "kv_b_proj" in name and not old:
        keys, values = np.split(tensor.reshape(heads, -1, c["kv_lora_rank"]), [c["qk_nope_head_dim"]], axis=1)
        return parts("kv_b", k_b=keys.swapaxes(1, 2), v_b=values)
    if "index_qk_proj" in name:
        queries, keys = np.split(tensor, [-c["indexer_head_dim"]])
        return parts("index_qk_proj", q_only=queries, k_only=keys)
    if "self_attn.conv1d" in name:
        q, k, v = np.split(tensor[None], 3, axis=1)
        return parts("conv1d", conv1d_q=q, conv1d_k=k, conv1d_v=v)
    if "conv1d" in name:
        tensor = tensor[:, 0]
    if "in_proj_qkvz" in name and not old:
        by_head = tensor.reshape(c["linear_num_key_heads"], -1, tensor.shape[1])
        cols = c["linear_key_head_dim"]
        cuts = np.split(by_head, [cols, 2 * cols, by_head.shape[1] // 2 + cols], axis=1)
        q, k, v, z = (cut.reshape(-1, tensor.shape[1]) for cut in cuts)
        return parts("qkvz", qkv=np.concatenate([q, k, v]), z=z)
    if "linear_attn" in name and "norm" not in name and arch != "qwen3next":
        keys = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"]
        tensor = _cycled(c, tensor, int("out_proj" in name), keys if re.search("qkv|conv1d", name) else 0)
    return {name: tensor}


def tensors_of(c, state, old=False):
    """Moves the entries of `state` to their places. `old` picks the layouts of a family's first files."""
    tensors = {}
    for name, tensor in state.items():
        if not re.search("layer_multipliers|ngram_heads_", name):
            tensors |= _rearranged(c, name, tensor, old)
    tensors = {_gguf_name(architecture(c), name): tensor for name, tensor in tensors.items()}
    if c["tie_word_embeddings"]:
        del tensors["output.weight"]
    if old and architecture(c) == "llama":
        for name in [name for name in tensors if "_exps" in name]:
            tensors |= {name.replace("_exps", f".{e}"): rows for e, rows in enumerate(tensors.pop(name))}
    return tensors


def stored_values(c, name, values):
    """What the converter stores for the values of the GGUF tensor `name`."""
    if name.endswith("ssm_a"):
        return -np.exp(values)
    return values + 1 if architecture(c) in _DELTA_NET and "norm" in name and "ssm" not in name else values


def added_tensors(c):
    if architecture(c) != "gemma4":
        return {}
    pairs = next(iter(c["per_layer_config"].values()))["head_dim"] // 2
    turned = int(pairs * c["rope_parameters"]["full_attention"]["partial_rotary_factor"])
    return {"rope_freqs.weight": np.where(np.arange(pairs) < turned, 1, 1e30).astype(np.float32)}


def fuse(tensors):
    """Joins every group of tensors that a converter may join."""
    for whole, modules, axis in [
        ("attn_qkv_gate", ("attn_qkv", "attn_gate"), 0),
        ("attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
        ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), 0),
        ("hc_attn_down_inject", ("hc_attn_down", "hc_attn_inject"), 0),
        ("hc_ffn_down_inject", ("hc_ffn_down", "hc_ffn_inject"), 0),
        ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
    ]:
        for name in [name for name in tensors if f".{modules[0]}." in name]:
            names = [name.replace(modules[0], module) for module in modules]
            if all(each in tensors for each in names):
                joined = np.concatenate([tensors.pop(each) for each in names], axis)
                tensors[name.replace(modules[0], whole)] = joined
