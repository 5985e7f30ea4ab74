"""Quantised checkpoints, and rounding at load, on the wire and in the cache."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch

import formats
import moiety
from checkpoints import (
    assert_matches,
    block_output,
    edit_config,
    edit_tensors,
    load_reference,
    position_errors,
    random_tokens,
    reference_logits,
    write,
)
from disks import least_expert_bytes, same_bits
from formats import FORMATS, by_module, by_writer, quantise_copy
from moiety import LLM

# Widths that groups of 128 divide. With three ranks, heads end within the groups of o_proj.
_WIDE = {
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "moe_intermediate_size": 256,
}
_MLA = {
    "kv_lora_rank": 128,
    "q_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
}
SHAPES = {
    "qwen3_moe": {**_WIDE, "head_dim": 48, "num_experts": 4, "mlp_only_layers": []},
    "deepseek_v3": {
        **_WIDE,
        **_MLA,
        "intermediate_size": 384,
        "n_routed_experts": 12,
        "n_group": 1,
        "topk_group": 1,
    },
    "gpt_oss": {"hidden_size": 160, "intermediate_size": 160},
}
# Of the default precision, at the median position: rounding flips a near tie between two experts at a few.
# Random models amplify any error, so the logits' is several times a layer's.
LAYER_BOUND, LOGITS_BOUND = 0.02, 0.1
TOKENS = random_tokens(40)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp(name)
        write(name, folder, torch.bfloat16, SHAPES[name])
        return folder

    return folder_of


def logits_of(folder, **options):
    with LLM(folder, **options) as llm:
        return llm.logits(TOKENS, prompt_len=25)


def median_error(actual, expected):
    return np.median(position_errors(actual, expected))


_ALSO_WITH_MLA = [
    "modelopt_nvfp4",
    "fp8_block",
    "ct_fp8_channel",
    "awq",
    "gptq_activation_order",
    "smoothquant_per_token",
]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("qwen3_moe", kind) for kind in FORMATS),
        *(("deepseek_v3", kind) for kind in _ALSO_WITH_MLA),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_a_format_matches_its_floats(name, kind, wide, tmp_path):
    packed, plain = quantise_copy(wide(name), FORMATS.get(kind, formats.gpt_oss_mxfp4), tmp_path)
    reference = load_reference(plain)
    with LLM(packed, dtype="float32", tensor_parallel_size=3) as llm:
        exact = assert_matches(llm, reference, length=12)

    with LLM(packed, threads=2) as llm:
        logits = llm.logits(TOKENS, prompt_len=25)
        resident = llm.ranks()[0].weight_bytes / (packed / "model.safetensors").stat().st_size
    rounded = median_error(logits, reference_logits(reference, TOKENS))
    x = torch.randn(30, reference.config.hidden_size)
    layer = median_error(
        moiety.MoE.from_checkpoint(packed, 1)(x).numpy(),
        block_output(reference.model.layers[1].mlp, x[None])[0].numpy(),
    )
    print(f"float32 {exact:.1e}, a layer {layer:.4f}, logits {rounded:.4f}, resident {resident:.3f}")
    assert layer < LAYER_BOUND
    assert rounded < LOGITS_BOUND
    assert resident <= 1.1
    assert np.array_equal(
        logits_of(packed, data_parallel_size=2, threads=1, max_num_batched_tokens=7), logits
    )
    # With room for one or two experts: from the checkpoint, and then all weights from their cache.
    budget = least_expert_bytes(model=packed) * 2
    for _ in range(2):
        assert same_bits(
            logits_of(packed, expert_memory_bytes=budget, weight_cache_dir=tmp_path / "cache"), logits
        )


def _with_sides_of_eight(writer):
    """Packed formats cannot hold a matrix of another shape, so quantisers leave it alone."""
    return lambda module, weight: (
        writer(module, weight)
        if weight.shape[0] % 8 == weight.shape[1] % 32 == 0
        else ({"weight": weight}, weight)
    )


_DELTA = {"hidden_size": 128, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "head_dim": 32}
_KDA = {"hidden_size": 128, "linear_head_dim": 32, "q_lora_rank": 64, "index_head_dim": 32}


@pytest.mark.parametrize(
    "quantise",
    [
        by_writer(
            formats.fp8((32, 32), scale_type=torch.bfloat16),
            {"quant_method": "fp8", "weight_block_size": [32, 32]},
        ),
        by_writer(
            _with_sides_of_eight(formats.gptq(4, 32, shuffled=True)),
            {"quant_method": "gptq", "bits": 4, "group_size": 32},
        ),
    ],
    ids=["fp8", "gptq"],
)
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("qwen3_next", _DELTA),
        ("qwen4_exp", {**_DELTA, "hc_lowrank": 32, "indexer_head_dim": 32, "rope_parameters": None}),
        ("glm5_next", _KDA),
        ("deepseek_v4", {"hidden_size": 128, "head_dim": 48, "q_lora_rank": 64, "o_lora_rank": 32}),
        ("gemma4", {"hidden_size": 128, "head_dim": 16}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_kind_of_block_can_be_quantised(name, shape, quantise, tmp_path):
    write(name, tmp_path / "source", changes=shape)
    packed, plain = quantise_copy(tmp_path / "source", quantise, tmp_path)
    reference = load_reference(plain)
    with LLM(packed, dtype="float32", tensor_parallel_size=2) as llm:
        assert_matches(llm, reference)
    assert (
        median_error(logits_of(plain, quantization="int8"), reference_logits(reference, TOKENS))
        < LOGITS_BOUND
    )


@pytest.mark.parametrize("stored_zero", [7, 8])
def test_a_symmetric_gptq_zero_point_is_the_middle_code_however_it_is_stored(stored_zero, wide, tmp_path):
    def symmetric(module, weight):
        parts, _ = formats.gptq(4, 128)(module, weight)
        codes = (parts["qweight"].T[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
        parts["qzeros"] = torch.full_like(
            parts["qzeros"], 0x11111111 * stored_zero - (stored_zero // 8 << 32)
        )
        return parts, (codes - 8) * parts["scales"].T.float().repeat_interleave(128, 1)

    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
    packed, plain = quantise_copy(wide("qwen3_moe"), by_writer(symmetric, settings), tmp_path)
    with LLM(packed, dtype="float32") as llm:
        assert_matches(llm, load_reference(plain), length=12)


@pytest.mark.parametrize(
    ("name", "block", "left_alone"),
    [
        ("deepseek_v3", (128, 128), "nothing"),
        ("deepseek_v3", (16, 32), "kv_a_proj"),  # It would share one product with q_a_proj.
        ("deepseek_v3", (64, 24), "nothing"),
        ("mixtral", (32, 32), "w3"),
    ],
)
def test_fp8_with_ragged_blocks(name, block, left_alone, tmp_path):
    write(name, tmp_path / "source", torch.bfloat16)
    writer = by_module((left_alone, None), ("", formats.fp8(block, scale_type=torch.bfloat16)))
    quantise = by_writer(writer, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block})
    packed, plain = quantise_copy(tmp_path / "source", quantise, tmp_path)
    for slices in (1, 3):
        with LLM(packed, dtype="float32", tensor_parallel_size=slices) as llm:
            assert_matches(llm, load_reference(plain))
    options = {"quantization": "int8", "dtype": "float32"}
    assert np.array_equal(logits_of(packed, **options), logits_of(plain, **options))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bits": 2}, "bits is 2"),
        ({"extra_config": {"up_proj": {"bits": 3}}}, "extra_config.up_proj.bits is 3"),
        ({"packing_format": None}, "packing_format is missing"),
        ({"packing_format": "auto_round:llm_compressor", "data_type": "nv_fp"}, "data_type is 'nv_fp'"),
        ({"rotation_config": {"block_size": 32}}, "no transforms"),
    ],
    ids=str,
)
def test_what_auto_round_can_write_and_moiety_cannot_read_is_named(settings, words, copy_of):
    folder = copy_of("mixtral")
    usual = {"quant_method": "auto-round", "packing_format": "auto_round", "bits": 4}
    edit_config(folder, quantization_config=usual | settings)
    with pytest.raises(moiety.CheckpointError, match=words):
        LLM(folder)


def test_fp8_in_fused_experts(tmp_path):
    def quantise(folder):
        floats = {}

        def edit(tensors):
            for key in [key for key, value in tensors.items() if value.ndim == 3]:
                parts, floats[key] = formats.fp8((32, 32))(key, tensors[key])
                tensors[key], tensors[f"{key}_scale_inv"] = parts.values()

        edit_tensors(folder, edit)
        edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
        return floats

    write("deepseek_v2_lite", tmp_path / "source", save_original_format=False)
    packed, plain = quantise_copy(tmp_path / "source", quantise, tmp_path)
    with LLM(packed, dtype="float32", tensor_parallel_size=2) as llm:
        assert_matches(llm, load_reference(plain))


def _bf16_at_least(scale, steps_up=0):
    return ((scale.view(torch.int32) + 0xFFFF + (steps_up << 16)) & ~0xFFFF).view(torch.float32)


def _as_int8(key, weight):
    """Rotated, then rounded with the best of four or eight scales."""
    hadamard = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]], dtype=torch.float64)] * 6) / 8
    rotated = (weight.double().unflatten(1, (-1, 64)) @ hadamard).float()
    groups = rotated.reshape(-1, 1, 64 if "mlp" in key else 32)
    scales = _bf16_at_least(
        groups.abs().amax(2, keepdim=True) / 127,
        torch.arange(256 // groups.shape[2], dtype=torch.int32)[:, None],
    )
    scaled = groups * (1 / scales)
    best = ((scaled.round() - scaled).norm(dim=2) * scales[..., 0]).argmin(1)
    rounded = (scaled.round() * scales)[torch.arange(len(best)), best]
    return (rounded.view_as(rotated).double() @ hadamard).flatten(1).float()


def _as_fp8(_, weight):
    groups = weight.float().unflatten(1, (-1, 128))
    scale = _bf16_at_least(groups.abs().amax(2, keepdim=True) / 448)
    return ((groups * (1 / scale)).to(torch.float8_e4m3fn).float() * scale).flatten(1)


@pytest.mark.parametrize(("quantization", "rounded"), [("int8", _as_int8), ("fp8", _as_fp8)])
def test_rounding_at_load_matches_its_definition(quantization, rounded, wide, tmp_path):
    def round_weights(tensors):
        for key, weight in tensors.items():
            if weight.ndim == 2 and "embed" not in key and "gate.weight" not in key:
                tensors[key] = rounded(key, weight)

    edit_tensors(shutil.copytree(wide("qwen3_moe"), tmp_path, dirs_exist_ok=True), round_weights)
    with LLM(wide("qwen3_moe"), dtype="float32", quantization=quantization) as llm:
        assert_matches(llm, load_reference(tmp_path))


def test_int4_at_load_is_as_near_as_plain_rounding_with_twice_the_scales():
    """Plain: the extreme value of each 32 goes to -8. An identity input reads the weights back."""
    torch.manual_seed(0)
    weight = torch.distributions.StudentT(10).sample((256, 256))  # Tails like a real model's.
    groups = weight.unflatten(1, (-1, 32))
    scale = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
    plain = ((groups / scale).round().clamp(-8, 7) * scale).flatten(1)

    # Rounding keeps a multiple of the identity, up to its scale, and GELU passes large values unchanged.
    layer = moiety.MoE(
        up=16 * torch.eye(256)[None],
        down=weight[None],
        top_k=1,
        activation="gelu",
        quantization="int4",
        dtype="float32",
    )
    ours = layer(torch.eye(256), routing=(torch.ones(256, 1), torch.zeros(256, 1, dtype=torch.int64))).T
    assert 0.9 < (ours / 16 - weight).norm() / (plain - weight).norm() < 1.0
    assert layer.weight_bytes == 2 * 256 * 256 * 4.25 / 8


def test_modules_that_modelopt_excludes_keep_the_publishers_format(wide, tmp_path):
    folder = shutil.copytree(wide("qwen3_moe"), tmp_path / "packed")
    FORMATS["nvfp4_experts_in_fp8"](folder)
    expected = logits_of(folder)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    settings = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*.self_attn.*"]}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    assert np.array_equal(logits_of(folder), expected)


@pytest.mark.parametrize(("bits", "dense_bits"), [(3, 5), (4, 6), (5, 8)])
def test_dense_weights_get_more_bits_than_routed_experts(bits, dense_bits):
    """One expert, routed or shared. The error halves with each bit, and a normal weight's is known."""
    torch.manual_seed(0)
    # Rotated, each group of these rows is constant, so `up` is exact with any levels.
    x = torch.eye(4096)[::64]
    up, down = 16 * x, torch.randn(4096, 64)
    options = {"top_k": 1, "activation": "gelu", "quantization": f"int{bits}", "dtype": "float32"}
    layer = moiety.MoE(up=up[None], down=down[None], shared_up=up, shared_down=down, **options)
    first = torch.zeros(64, 1, dtype=torch.int64)
    shared, both = (layer(x, routing=(torch.full((64, 1), w), first)).T / 16 for w in (0.0, 1.0))
    for actual, width in [(both - shared, bits), (shared, dense_bits)]:
        assert 1.2 < (actual - down).norm() / down.norm() * 2**width < 1.55
    assert layer.weight_bytes == 2 * 4096 * 64 * (bits + dense_bits + 0.5) / 8


@pytest.mark.parametrize(
    ("name", "options", "bound"),
    [
        ("deepseek_v3", {"quantization": "int8"}, 0.08),
        ("deepseek_v3", {"quantization": "fp8", "activation_dtype": "fp8"}, 0.5),
        ("qwen3_moe", {"quantization": "int5"}, 0.2),
        ("qwen3_moe", {"quantization": "int4"}, 0.4),
        ("qwen3_moe", {"quantization": "int3"}, 0.7),
        ("qwen3_moe", {"dispatch_dtype": "int8"}, 0.04),
        ("qwen3_moe", {"dispatch_dtype": "fp8"}, 0.1),
        ("qwen3_moe", {"kv_cache_dtype": "fp8"}, 0.2),
        ("deepseek_v3", {"kv_cache_dtype": "fp8"}, 0.2),
    ],
    ids=str,
)
def test_a_rounding_option_stays_close_and_keeps_the_same_bits(name, options, bound, wide, monkeypatch):
    logits = logits_of(wide(name), **options, threads=2)
    without_the_last = logits_of(wide(name), **dict(list(options.items())[:-1]))
    error = median_error(logits, reference_logits(load_reference(wide(name)), TOKENS))
    print(f"{error:.4f}")
    assert error < bound
    assert not np.array_equal(logits, without_the_last)
    monkeypatch.setenv("MOIETY_TRANSPORT", "ucx")
    assert np.array_equal(
        logits_of(wide(name), **options, data_parallel_size=2, max_num_batched_tokens=7), logits
    )


@pytest.mark.parametrize(
    ("name", "norm", "scale"),
    [("qwen3_moe", "v_proj", "v_scale"), ("deepseek_v3", "kv_a_layernorm", "k_scale")],
)
def test_an_fp8_cache_takes_the_checkpoints_scales(name, norm, scale, wide, tmp_path):
    """What is cached grows beyond FP8's range, and the next product shrinks it again."""
    folder = shutil.copytree(wide(name), tmp_path / "model")

    def grow(tensors):
        for key in tensors:
            tensors[key] *= (
                1024
                if norm in key
                else 1 / 1024
                if ("kv_b_proj" if "kv_a" in norm else "o_proj") in key
                else 1
            )

    edit_tensors(folder, grow)
    expected = logits_of(folder)
    assert median_error(logits_of(folder, kv_cache_dtype="fp8"), expected) > 0.3
    names = [f"model.layers.{layer}.self_attn.{scale}" for layer in range(2)]
    edit_tensors(
        folder,
        lambda tensors: tensors.update(
            {names[0]: torch.tensor(32.0), names[1]: 4 * torch.arange(1.0, 9)[:, None, None]}
        ),
    )
    with LLM(folder, kv_cache_dtype="fp8", max_model_len=64) as half, LLM(folder, max_model_len=64) as whole:
        assert median_error(half.logits(TOKENS, prompt_len=25), expected) < 0.2
        assert 2 * half.ranks()[0].kv_cache_bytes == whole.ranks()[0].kv_cache_bytes
    edit_tensors(folder, lambda tensors: tensors[names[1]].fill_(torch.inf))
    with pytest.raises(moiety.CheckpointError, match=f"{names[1]} holds a scale that is not finite"):
        LLM(folder, kv_cache_dtype="fp8")
    assert np.array_equal(logits_of(folder), expected)


@pytest.mark.parametrize(
    ("kind", "part", "bad_value"),
    [
        ("fp8_block_e8m0", "weight_scale_inv", 255),
        ("fp8_tensor", "weight_scale", torch.nan),
        ("ct_w4a16", "weight_scale", torch.inf),
        ("ct_mxfp4", "weight_scale", 255),
        ("ct_nvfp4", "weight_global_scale", 0),
        ("modelopt_nvfp4", "weight_scale", 127),
        ("awq", "scales", torch.nan),
        ("awq", "qzeros", None),
        ("gptq_activation_order", "g_idx", 4),
        ("smoothquant_per_token", "per_channel_scale", -torch.inf),
        ("smoothquant_per_token", "smooth", torch.nan),
    ],
)
def test_a_bad_scale_names_its_tensor(kind, part, bad_value, wide, tmp_path):
    folder, _ = quantise_copy(wide("qwen3_moe"), FORMATS[kind], tmp_path)
    name = f"model.layers.1.mlp.experts.3.down_proj.{part}"

    def spoil(tensors):
        values = tensors[name].view(-1)
        (values.view(torch.uint8) if values.itemsize == 1 else values)[-1] = bad_value

    if bad_value is not None:
        edit_tensors(folder, spoil)
        with pytest.raises(moiety.CheckpointError, match=f"{name} holds"):
            moiety.MoE.from_checkpoint(folder, 1)
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name].new_empty(3, 5)}))
    with pytest.raises(moiety.CheckpointError, match=rf"{name} has shape \[3, 5\]"):
        LLM(folder)


@pytest.mark.parametrize(
    "kind",
    [
        "fp8_block",
        "ct_w4a16",
        "ct_mixed",
        "modelopt_nvfp4",
        "modelopt_mixed",
        "nvfp4_experts_in_fp8",
        "awq",
        "gptq_mixed",
        "auto_round_mixed",
        "smoothquant_int4_experts",
    ],
)
def test_dummy_weights_have_the_size_of_the_real_ones(kind, wide, tmp_path):
    folder, _ = quantise_copy(wide("qwen3_moe"), FORMATS[kind], tmp_path)
    with LLM(folder) as real, LLM(folder, load_format="dummy") as dummy:
        # Only a file says how wide its scales are.
        assert dummy.ranks()[0].weight_bytes == pytest.approx(real.ranks()[0].weight_bytes, rel=0.04)
        assert np.isfinite(dummy.logits(TOKENS)).all()
