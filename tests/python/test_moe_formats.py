"""`moiety.MoE` from quantised tensors, against the same tensors in a folder and against plain torch."""

import pytest
import torch
from transformers import FineGrainedFP8Config

import formats
import moiety
from moiety import MoE
from plain_moe import EXPERTS, TOP_K, error, noise, plain_layer, tensors
from quantised_layers import HIDDEN, WIDTH, arguments, kinds

X = noise(1, 9, HIDDEN)


@pytest.mark.parametrize("kind", kinds())
def test_tensors_have_the_bits_of_their_folder(kind, quantised_layer):
    folder, floats = quantised_layer(kind)
    given = arguments(folder)
    layer, loaded = MoE(**given), MoE.from_checkpoint(folder, 0)
    assert torch.equal(layer(X), loaded(X))
    assert layer.weight_bytes == loaded.weight_bytes
    assert error(MoE(**given, dtype="float32")(X), plain_layer(X, floats)) < 1e-5


@pytest.mark.parametrize(
    ("kind", "block_shape"),
    [("fp8_block", [128, 128]), ("fp8_tensor", None), ("ct_fp8_channel", None), ("ct_w8a8", None)],
)
def test_fp8_and_int8_need_no_config(kind, block_shape, quantised_layer):
    folder, _ = quantised_layer(kind)
    given = {name.removesuffix("_inv"): value for name, value in arguments(folder).items()}
    layer = MoE(**given | {"quantization_config": None}, block_shape=block_shape)
    assert torch.equal(layer(X), MoE.from_checkpoint(folder, 0)(X))


def test_the_config_may_be_transformers_own(quantised_layer):
    given = arguments(quantised_layer("fp8_block")[0])
    assert torch.equal(MoE(**given | {"quantization_config": FineGrainedFP8Config()})(X), MoE(**given)(X))


def test_int8_groups_with_zero_points_on_numpy():
    floats = tensors(shared=False, biases=False, hidden=HIDDEN, width=WIDTH)
    given, generator = {"router": floats["router"]}, torch.Generator().manual_seed(0)
    for name in ("gate", "up", "down"):
        codes = torch.randint(-128, 128, floats[name].shape, generator=generator, dtype=torch.int8)
        zeros, scales = codes[..., 5::32] // 4, floats[name][..., ::32].abs() / 64
        given |= {name: codes, f"{name}_scale": scales.double(), f"{name}_zero_point": zeros}
        floats[name] = ((codes.unflatten(-1, (-1, 32)).int() - zeros[..., None]) * scales[..., None]).flatten(
            -2
        )
    on_numpy = {name: value.numpy() for name, value in given.items()}
    layer = MoE(**on_numpy, block_shape=(1, 32), top_k=TOP_K, dtype="float32")
    assert error(torch.from_numpy(layer(X.numpy())), plain_layer(X, floats)) < 1e-5


def fused(given, axis):
    given = dict(given)
    for name in [name for name in given if name.startswith("gate")]:
        gate, up = given.pop(name), given.pop(name.replace("gate", "up"))
        given[name.replace("gate", "gate_up")] = gate if "g_idx" in name else torch.cat([gate, up], axis)
    return given


@pytest.mark.parametrize(
    ("kind", "axis"), [("fp8_block", 1), ("ct_w4a16_asymmetric", 1), ("gptq_int4", 2), ("awq", 2)]
)
def test_gate_and_up_may_be_fused(kind, axis, quantised_layer):
    folder, _ = quantised_layer(kind)
    assert torch.equal(MoE(**fused(arguments(folder), axis))(X), MoE.from_checkpoint(folder, 0)(X))


def test_mxfp4_blocks_match_plain_torch():
    floats = tensors(shared=False, hidden=64, width=96)
    given = dict(floats)
    for name in ("gate", "up", "down"):
        codes, given[f"{name}_scales"], floats[name] = formats.to_fp4(given.pop(name))
        given[f"{name}_blocks"] = codes.unflatten(-1, (-1, 16))
    layer = MoE(**given, quantization_config='{"quant_method": "mxfp4"}', top_k=TOP_K, dtype="float32")
    assert error(layer(X[:, :64]), plain_layer(X[:, :64], floats)) < 1e-5


def test_symmetric_gptq_takes_its_zero_points_or_none(quantised_layer):
    given = arguments(quantised_layer("gptq_int4")[0])
    given["quantization_config"]["sym"] = True
    without = {name: value for name, value in given.items() if not name.endswith("qzeros")}
    assert torch.equal(MoE(**given)(X), MoE(**without)(X))


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
_NO_CONFIG = {"quantization_config": None}


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("gptq_int4", _NO_CONFIG, "down_qweight is I32, whose packing a quantization_config must state"),
        ("ct_w8a8", _NO_CONFIG | {"up": lambda up: up.view(torch.uint8)}, "up is U8, whose packing"),
        (
            "ct_w8a8",
            _NO_CONFIG | {"down": lambda down: down[..., ::2]},
            "down has shape.*a weight takes a byte",
        ),
        ("fp8_block", _NO_CONFIG, r"up_scale_inv has shape \[6, 2, 1\].*without block_shape"),
        ("fp8_block", _NO_CONFIG | {"block_shape": [0, 128]}, r"block_shape is \[0, 128\]"),
        ("fp8_block", _NO_CONFIG | {"block_shape": 128}, "block_shape is 128"),
        ("fp8_block", {"block_shape": [128, 128]}, "block_shape is .* unset beside a quantization_config"),
        ("fp8_block", {"up_scale_inv": None}, "up_scale is missing"),
        (
            "fp8_block",
            {"up_scale_inv": torch.Tensor.int},
            "up_scale_inv has the type I32, but the other arguments",
        ),
        (
            "fp8_block",
            {"down_scale_inv": lambda scales: scales / 0},
            "down_scale_inv holds a scale that is not finite",
        ),
        ("fp8_block", {"up": torch.Tensor.float}, "'up_scale_inv' has no place"),
        ("fp8_block", {"up_smooth": torch.ones(EXPERTS, HIDDEN)}, "'up_smooth' has no place"),
        ("fp8_block", {"quantization_config": 4}, "quantization_config is 4"),
        ("gptq_int4", {"quantization_config": _GPTQ | {"bits": 3}}, "quantization_config: bits is 3"),
        ("gptq_int4", {"quantization_config": _GPTQ | {"bits": 8}}, "up_qweight has shape"),
        ("gptq_int4", {"quantization_config": _GPTQ | {"quant_method": "awq"}}, "up_qweight has shape"),
        (
            "gptq_int4",
            {"quantization_config": _GPTQ | {"dynamic": {"+:.*1.mlp": {"sym": True}}}},
            "up_qweight fits several formats",
        ),
        (
            "ct_w4a16",
            {"down_packed": lambda codes: codes.mT},
            "hidden size is 32, by the shape of down_packed",
        ),
        ("gptq_int4", {"down_qzeros": None}, "down_qzeros is missing"),
        ("gptq_int4", {"down_qweight": lambda codes: codes[0]}, r"down_qweight has shape \[32, 128\]"),
        (
            "gptq_int4",
            {"up_g_idx": lambda groups: groups + torch.arange(EXPERTS).int()[:, None]},
            "up_g_idx holds the group",
        ),
        ("smoothquant_per_token", {"up_smooth": lambda vectors: vectors[0]}, r"up_smooth has shape \[128\]"),
    ],
)
def test_tensors_that_do_not_fit_are_named(kind, changes, words, quantised_layer):
    given = arguments(quantised_layer(kind)[0])
    given |= {name: change(given[name]) if callable(change) else change for name, change in changes.items()}
    with pytest.raises(moiety.InvalidArgumentError, match=words):
        MoE(**given)


def test_blocks_that_may_straddle_gate_and_up_are_refused():
    codes = torch.zeros(1, 200, 8, dtype=torch.int8)
    with pytest.raises(moiety.InvalidArgumentError, match="pass gate and up apart"):
        MoE(
            gate_up=codes,
            gate_up_scale=torch.ones(1, 2, 1),
            down=torch.ones(1, 8, 100),
            block_shape=[128, 128],
            top_k=1,
        )
