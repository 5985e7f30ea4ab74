"""The names and settings of published checkpoints, where they differ from what `save_pretrained` writes."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import moiety
from checkpoints import (
    MODELS,
    assert_matches,
    edit_config,
    edit_tensors,
    random_tokens,
    write,
)
from moiety import LLM


def rename(folder, *rules):
    """Returns the new names."""
    names = set()

    def edit(tensors):
        for old in list(tensors):
            new = old
            for pattern, replacement in rules:
                new = re.sub(pattern, replacement, new)
            tensors[new] = tensors.pop(old)
        names.update(tensors)

    edit_tensors(folder, edit)
    return names


def edit_text_config(folder, remove=(), **changes):
    text = json.loads(Path(folder, "config.json").read_text()).get("text_config")
    assert set(remove) <= (text or json.loads(Path(folder, "config.json").read_text())).keys()
    if text is None:
        return edit_config(folder, remove, **changes)
    return edit_config(folder, text_config={key: text[key] for key in text.keys() - set(remove)} | changes)


def deepseek_v4(folder):
    names = rename(
        folder,
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    )
    edit_config(
        folder,
        remove=["layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor"],
        compress_ratios=[0, 4, 128, 4, 0],
        qk_rope_head_dim=10,
        rope_scaling={"type": "yarn", "factor": 8, "original_max_position_embeddings": 128},
    )
    attention = [
        "wq_a.weight",
        "wo_a.weight",
        "kv_norm.weight",
        "q_norm.weight",
        "attn_sink",
        "compressor.ape",
    ]
    attention += ["compressor.wgate.weight", "indexer.compressor.norm.weight", "indexer.weights_proj.weight"]
    return names, ["embed.weight", "head.weight", "hc_head_fn", "layers.0.hc_ffn_scale"] + [
        f"layers.1.attn.{name}" for name in attention
    ]


def kimi_linear(folder):
    names = rename(folder, (r"layers\.0\.block_sparse_moe\.", "layers.0.mlp."))
    saved = json.loads(Path(folder, "config.json").read_text())
    spellings = {
        "num_local_experts": "num_experts",
        "num_experts_per_tok": "num_experts_per_token",
        "norm_topk_prob": "moe_renormalize",
        "n_group": "num_expert_group",
        "n_shared_experts": "num_shared_experts",
        "max_position_embeddings": "model_max_length",
    }
    kda = {"kda_layers": [1, 3], "full_attn_layers": [2], "num_heads": 3, "head_dim": 35}
    edit_config(
        folder,
        remove=[*spellings, "layer_types", "mlp_layer_types", *(key for key in saved if "linear_" in key)],
        **{new: saved.get(old, saved.get(new)) for old, new in spellings.items()},
        linear_attn_config=kda | {"short_conv_kernel_size": 4},
        moe_router_activation_func="sigmoid",
        head_dim=72,
    )
    layer = ["self_attn.q_conv1d.weight", "self_attn.A_log", "block_sparse_moe.experts.0.w3.weight"]
    return names, [f"model.layers.2.{name}" for name in layer] + ["model.layers.0.mlp.up_proj.weight"]


def glm5_next(folder):
    edit_text_config(
        folder,
        remove=["linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim", "linear_lower_bound"],
        linear_attn_config={
            "num_heads": 3,
            "head_dim": 35,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5,
        },
        layer_types=["linear_attention", "deepseek_sparse_attention", "linear_attention"],
    )
    layer = ["0.hc_attn_fn", "0.self_attn.f_b_proj.weight", "1.self_attn.indexer.index_kpool_compress_gate"]
    return rename(folder), [f"model.language_model.layers.{name}" for name in layer]


def glm_moe_dsa(folder):
    edit_config(folder, remove=["indexer_types"], index_topk_freq=3, index_skip_topk_offset=1, head_dim=192)
    return rename(folder), ["model.layers.3.self_attn.indexer.k_norm.bias"]


def minimax_m2(folder):
    edit_config(folder, remove=["rope_parameters", "partial_rotary_factor"], rope_theta=5e6, rotary_dim=12)
    return rename(folder), ["model.layers.0.block_sparse_moe.e_score_correction_bias"]


def gemma4(folder):
    edit_text_config(folder, remove=["per_layer_config"], global_head_dim=16, num_global_key_value_heads=2)
    layer = ["experts.gate_up_proj", "router.scale", "layer_scalar"]
    return rename(folder), [f"model.language_model.layers.0.{name}" for name in layer]


def qwen4_exp(folder):
    edit_text_config(folder, remove=["norm_topk_prob"], layer_types=MODELS["qwen3_next"]["layer_types"])
    layer = [
        "ple.ple_embedding.ngram_embedding.shard_10.weight",
        "mlp_hyper_connection.block_inject_weight.weight",
    ]
    return rename(folder), [f"model.language_model.layers.1.{name}" for name in layer]


@pytest.mark.parametrize(
    "publish", [deepseek_v4, kimi_linear, glm5_next, glm_moe_dsa, minimax_m2, gemma4, qwen4_exp]
)
def test_a_checkpoint_as_published(publish, written, copy_of):
    folder = copy_of(publish.__name__)
    names, published = publish(folder)
    assert set(published) <= names
    with LLM(folder, dtype="float32") as llm:
        assert_matches(llm, written(publish.__name__)[1], length=140)


@pytest.mark.parametrize(
    "name", ["deepseek_v4", "kimi_linear", "glm5_next", "minimax_m2", "qwen3_5_moe", "qwen4_exp"]
)
def test_the_names_that_transformers_keeps_in_memory(name, tmp_path):
    model = write(name, tmp_path, save_original_format=False)
    with LLM(tmp_path, dtype="float32") as llm:
        assert_matches(llm, model)


def test_qwens_attention_interval_stands_for_its_list_of_layers(written, copy_of):
    folder = copy_of("qwen3_next")
    edit_config(folder, remove=["layer_types"], full_attention_interval=3)
    with LLM(folder, dtype="float32") as llm:
        assert_matches(llm, written("qwen3_next")[1])


def test_an_ngram_table_in_fp8(tmp_path):
    model = write("qwen4_exp", tmp_path)
    scale = torch.tensor([2.0**-9], dtype=torch.bfloat16)

    def edit(tensors):
        for name in [name for name in tensors if ".shard_" in name]:
            tensors[name] = (tensors[name] / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[name.split("shard_")[0] + "weight_scale"] = scale.clone()

    edit_tensors(tmp_path, edit)
    for name, table in model.named_parameters():
        if "ngram_embedding" in name:
            table.data = (table.data / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    with LLM(tmp_path, dtype="float32") as llm:
        assert_matches(llm, model)


def test_an_ngram_table_stays_in_its_file(written, tmp_path):
    write("qwen4_exp", tmp_path, changes={"ngram_vocab_size_base": 200_000})
    file = tmp_path / "model.safetensors"
    assert file.stat().st_size > 60e6
    with (
        LLM(tmp_path, tensor_parallel_size=2) as llm,
        LLM(written("qwen4_exp")[0], tensor_parallel_size=2) as small,
    ):
        for rank, other in zip(llm.ranks(), small.ranks(), strict=True):
            assert rank.weight_bytes == other.weight_bytes
            assert str(file) in Path(f"/proc/{rank.pid}/maps").read_text()


def test_an_ngram_table_cannot_change_under_the_engine(copy_of, tmp_path):
    folder, tokens = copy_of("qwen4_exp"), random_tokens(30)
    file = folder / "model.safetensors"
    other = shutil.copytree(folder, tmp_path / "other")
    edit_tensors(other, lambda tensors: [value.neg_() for key, value in tensors.items() if ".shard_" in key])
    with LLM(folder, recovery_timeout=2) as llm:
        expected = llm.logits(tokens)
        os.utime(file, (0, 0))  # The rank is replaced, and finds the same weights.
        assert np.array_equal(llm.logits(tokens), expected)
        shutil.copyfile(other / "model.safetensors", file)
        with pytest.raises(moiety.Error):
            llm.logits(tokens)


@pytest.mark.parametrize("name", ["qwen4_exp", "deepseek_v4"])
def test_embeddings_cannot_stand_in_for_token_ids_that_a_layer_reads(name, written):
    with LLM(written(name)[0]) as llm, pytest.raises(moiety.InvalidArgumentError, match="read the token ids"):
        llm.generate({"prompt_embeds": np.zeros((3, 84), np.float32)})


@pytest.mark.parametrize("model_type", ["deepseek_v41", "kimi_k3", "nemotron_h"])
def test_another_family_is_refused_with_the_list_of_those_that_run(model_type, copy_of):
    folder = copy_of("deepseek_v4")
    edit_config(folder, model_type=model_type)
    with pytest.raises(moiety.CheckpointError, match=f"'{model_type}', but moiety supports only") as refusal:
        LLM(folder)
    listed = {name.removesuffix("_text") for name in str(refusal.value).split(" only ")[1].split(", ")}
    assert listed == {settings["model_type"].removesuffix("_text") for settings in MODELS.values()}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemma4", {"enable_moe_block": False}, "is dense"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers is 1"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ("glm5_next", {"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail is false"),
        ("glm5_next", {"index_kpool": 5}, "must divide index_topk"),
        ("glm5_next", {"linear_lower_bound": None}, "linear_lower_bound is missing"),
        ("qwen3_next", {"linear_num_key_heads": 4}, "must divide linear_num_value_heads"),
        ("qwen3_next", {"layer_types": ["mamba"] * 4}, "must have linear_attention or"),
        ("qwen4_exp", {"ple_layer_ids": [1]}, r"layers\.0\.ple\..* is missing"),
        ("deepseek_v4", {"layer_types": None, "compress_ratios": [0, 2, 4, 4]}, "must have 0, 4 or 128"),
        ("deepseek_v4", {"o_groups": 4}, "must divide num_attention_heads"),
    ],
    ids=str,
)
def test_settings_that_would_change_the_result_are_refused(name, changes, words, copy_of):
    folder = copy_of(name)
    edit_text_config(folder, **changes)
    with pytest.raises(moiety.CheckpointError, match=words):
        LLM(folder)
