"""Writers of the quantised formats, made from their definitions. compressed-tensors writes its own.

A writer takes a module's name and its float weight. It returns the module's tensors, and the floats that they
stand for.
"""

import json
import re
import shutil
from pathlib import Path

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from checkpoints import edit_config, edit_tensors

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _spread(values, block, shape):
    return values.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[
        ..., : shape[-2], : shape[-1]
    ]


def _largest(weight, block):
    """The largest magnitude of each block. The last ones may be short."""
    pooled = torch.nn.functional.max_pool2d(
        weight.abs().reshape(-1, *weight.shape[-2:]), block, ceil_mode=True
    )
    return pooled.reshape(*weight.shape[:-2], *pooled.shape[-2:])


def _pack(codes, bits, dtype):
    """Along the last axis, the lowest bits first."""
    count = dtype.itemsize * 8 // bits
    fields = (codes.long() & (1 << bits) - 1).unflatten(-1, (-1, count)) << bits * torch.arange(count)
    return fields.sum(-1).to(dtype)


def _as_exponents(scales):
    return (scales.log2() + 127).to(torch.uint8)


def fp8(block=None, scale_name="weight_scale_inv", scale_type=torch.float32):
    """`block` is (rows, columns), where None is all."""

    def write(_, weight):
        size = [step or whole for step, whole in zip(block or (None, None), weight.shape[-2:], strict=True)]
        scales = _largest(weight, size) / 448
        if scale_type.itemsize == 1:
            scales = scales.log2().ceil().exp2()
            stored = _as_exponents(scales).view(scale_type)
        else:
            scales = stored = scales.to(scale_type)
        spread = _spread(scales.float(), size, weight.shape)
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, scale_name: stored if block else stored.reshape(())}, codes.float() * spread

    return write


def _e2m1_codes(values):
    return torch.bucketize(values.abs(), (E2M1[:7] + E2M1[1:8]) / 2) + 8 * (values < 0)


def to_fp4(weight):
    """Returns the packed codes, the exponents and the floats."""
    scales = (_largest(weight, (1, 32)) / 6).log2().ceil().exp2()
    spread = _spread(scales, (1, 32), weight.shape)
    codes = _e2m1_codes(weight / spread)
    return _pack(codes, 4, torch.uint8), _as_exponents(scales), E2M1[codes] * spread


def deepseek_fp4(_, weight):
    codes, exponents, floats = to_fp4(weight)
    return {"weight": codes.view(torch.int8), "scale": exponents.view(torch.float8_e8m0fnu)}, floats


def nvfp4(_, weight):
    """As ModelOpt stores it."""
    whole = weight.abs().max() / (6 * 448)
    scales = (_largest(weight, (1, 16)) / 6 / whole).clamp(max=448).to(torch.float8_e4m3fn)
    spread = _spread(scales.float() * whole, (1, 16), weight.shape)
    codes = _e2m1_codes(weight / spread)
    tensors = {"weight": _pack(codes, 4, torch.uint8), "weight_scale": scales, "weight_scale_2": whole}
    return tensors | {"input_scale": torch.tensor(0.1)}, E2M1[codes] * spread


def _asymmetric(weight, bits, groups):
    """Returns codes [out, in], zeros and scales [groups, out], and the floats."""
    top = (1 << bits) - 1
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (torch.stack([getattr(part, end)(1) for part in members]) for end in ("amin", "amax"))
    scales = ((high - low) / top).half()
    zeros = (-low / scales).round().clamp(0, top)
    zeros[0, :2] = torch.tensor([0, top])  # GPTQ stores 0 as its largest code.
    codes = (weight / scales[groups].T + zeros[groups].T).round().clamp(0, top)
    return codes, zeros, scales, (codes - zeros[groups].T) * scales[groups].T


def awq(_, weight):
    codes, zeros, scales, floats = _asymmetric(weight, 4, torch.arange(weight.shape[1]) // 128)

    def pack(table):
        return _pack(table.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4, torch.int32)

    return {"qweight": pack(codes.T), "qzeros": pack(zeros), "scales": scales}, floats


def gptq(bits, group, shuffled=False, zero_offset=1):
    def write(_, weight):
        cols = weight.shape[1]
        groups = (torch.randperm(cols) if shuffled else torch.arange(cols)) // (group or cols)
        codes, zeros, scales, floats = _asymmetric(weight, bits, groups)
        return {
            "qweight": _pack(codes, bits, torch.int32).T,
            "qzeros": _pack(zeros - zero_offset, bits, torch.int32),
            "scales": scales,
            "g_idx": groups.int(),
        }, floats

    return write


def signed(bits, group=None, scale_name="scales", vector=None):
    """Weight-only integers, or with the name of a smoothing vector, SmoothQuant."""

    def write(_, weight):
        smooth = 0.5 + torch.rand(weight.shape[1]) if vector else torch.ones(1)
        block = (1, group or weight.shape[1])
        scales = _largest(weight / smooth, block) / ((1 << bits - 1) - 1)
        spread = _spread(scales, block, weight.shape)
        codes = (weight / smooth / spread).round()
        tensors = {"qweight": _pack(codes, bits, torch.int8), scale_name: scales.squeeze(1)}
        return tensors | ({vector: smooth} if vector else {}), codes * spread * smooth

    return write


def by_module(*choices):
    """The writer after the first pattern that the module's name has. None leaves it alone."""

    def write(module, weight):
        writer = next(writer for pattern, writer in choices if re.search(pattern, module))
        return writer(module, weight) if writer else ({"weight": weight.bfloat16()}, weight)

    return write


def _linear_modules(tensors):
    """Those of the text model that quantisers take."""
    kept = r"(embed_tokens|head|gate|router\.proj|shard_\d+)\.weight|visual"
    matrices = [key for key, value in tensors.items() if value.ndim == 2 and key.endswith(".weight")]
    return [key.removesuffix(".weight") for key in matrices if not re.search(kept, key)]


def by_writer(writer, settings, file=None, only=""):
    """A format: it quantises a folder in place, and returns the floats of the weights that it changed."""

    def quantise(folder):
        floats = {}

        def edit(tensors):
            for module in filter(re.compile(only).search, _linear_modules(tensors)):
                parts, floats[f"{module}.weight"] = writer(module, tensors.pop(f"{module}.weight").float())
                tensors.update({f"{module}.{part}": value.contiguous() for part, value in parts.items()})

        edit_tensors(folder, edit)
        if file:
            Path(folder, file).write_text(json.dumps(settings))
        else:
            edit_config(folder, quantization_config=settings)
        return floats

    return quantise


def compressed_tensors(groups, ignore=(), verbatim=False):
    """The package spells out its targets. Older versions wrote them verbatim."""

    def calibrate(linear):
        settings, weight = linear.quantization_scheme.weights, linear.weight.data
        shape = linear.weight_scale.shape if linear.weight_scale.ndim == 2 else (1, 1)
        block = settings.block_structure or (weight.shape[0] // shape[0], weight.shape[1] // shape[1])
        high = torch.nn.functional.max_pool2d(weight[None], block, ceil_mode=True)[0]
        low = -torch.nn.functional.max_pool2d(-weight[None], block, ceil_mode=True)[0]
        whole = None
        if hasattr(linear, "weight_global_scale"):
            whole = linear.weight_global_scale.data = generate_gparam(low.min(), high.max())
        scale, zero = (
            value.reshape(linear.weight_scale.shape)
            for value in calculate_qparams(low, high, settings, whole)
        )
        linear.weight_scale.data = scale.bfloat16().float()
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.data = zero
        return fake_quantize(weight, linear.weight_scale.data, zero, settings, global_scale=whole)

    def quantise(folder):
        floats = {}

        def edit(tensors):
            model = torch.nn.Module()
            for name in _linear_modules(tensors):
                parent = model
                for part in name.split(".")[:-1]:
                    if not hasattr(parent, part):
                        parent.add_module(part, torch.nn.Module())
                    parent = getattr(parent, part)
                weight = tensors[f"{name}.weight"]
                model.set_submodule(name, torch.nn.Linear(*reversed(weight.shape), bias=False))
                model.get_submodule(name).weight.data = weight.float()
            apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
            for name, module in model.named_modules():
                if hasattr(module, "weight_scale"):
                    floats[f"{name}.weight"] = calibrate(module)
                    del tensors[f"{name}.weight"]
            compressor = ModelCompressor.from_pretrained_model(model)
            compressor.compress_model(model)
            compressor.update_config(folder)
            for key, value in model.state_dict().items():
                narrows = value.dtype == torch.float32 and "global" not in key
                tensors[key] = (value.bfloat16() if narrows else value).contiguous()

        edit_tensors(folder, edit)
        if verbatim:
            settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
            first, second = sorted(
                settings["config_groups"].values(), key=lambda group: group["weights"]["symmetric"]
            )
            settings["config_groups"] = {
                "a": first | {"targets": _ALL},
                "b": second | {"targets": ["re:.*self_attn.*"]},
            }
            edit_config(folder, quantization_config=settings)
        return floats

    return quantise


def _int4(targets, **settings):
    return {"targets": targets, "weights": {"num_bits": 4, "strategy": "group", **settings}}


def _gptq_settings(bits, group, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": group, **more}


def _auto_round(writer, packing, **settings):
    usual = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 128}
    return by_writer(writer, usual | settings)


def _mxfp4(_, weight):
    codes, exponents, floats = to_fp4(weight)
    return {"weight_packed": codes, "weight_scale": exponents}, floats


def _smooth_quant(writer, **settings):
    return by_writer(writer, {"quant_mode": "SmoothQuant", **settings}, "quantize_config.json")


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_BLOCKS = {**_FP8, "weight_block_size": [128, 128]}
_ALL = ["Linear"]
_EXPERTS = r"\.experts\."

FORMATS = {
    "fp8_block": by_writer(fp8((128, 128)), _BLOCKS),
    "fp8_block_e8m0": by_writer(fp8((128, 128), scale_type=torch.float8_e8m0fnu), _BLOCKS),
    "fp8_tensor": by_writer(fp8(scale_name="weight_scale"), _FP8),
    "ct_fp8_channel": compressed_tensors({"FP8_DYNAMIC": _ALL}),
    "ct_fp8_block": compressed_tensors({"FP8_BLOCK": _ALL}),
    "ct_w8a8": compressed_tensors({"W8A8": _ALL}),
    "ct_w4a16": compressed_tensors({"all": _int4(_ALL, group_size=32)}, ignore=["re:.*self_attn.*"]),
    "ct_w4a16_asymmetric": compressed_tensors({"W4A16_ASYM": _ALL}),
    "ct_mxfp4": compressed_tensors({"MXFP4A16": _ALL}),
    "ct_nvfp4": compressed_tensors({"NVFP4A16": _ALL}),
    "ct_mxfp8": compressed_tensors({"MXFP8A16": _ALL}),
    "modelopt_nvfp4": by_writer(
        by_module(("self_attn.o_proj", None), ("", nvfp4)),
        {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["*.o_proj*"]}},
        "hf_quant_config.json",
    ),
    "modelopt_mixed": by_writer(
        by_module(
            (_EXPERTS, nvfp4),
            (r"0\.self_attn", fp8(scale_name="weight_scale")),
            ("", fp8((1, 32), "weight_scale", torch.uint8)),
        ),
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                **{f"model.layers.{layer}.mlp.experts": {"quant_algo": "W4A16_NVFP4"} for layer in range(2)},
                "model.layers.0.self_attn": {"quant_algo": "FP8"},
                "model.layers.1.self_attn": {"quant_algo": "MXFP8"},
            },
        },
    ),
    "nvfp4_experts_in_fp8": by_writer(
        by_module((_EXPERTS, nvfp4), ("", fp8((128, 128)))),
        _BLOCKS
        | {
            "quant_algo": "MIXED_PRECISION",
            "ignore": ["*.self_attn.*"],
            "quantized_layers": {
                f"model.layers.{layer}.mlp.experts": {"quant_algo": "NVFP4"} for layer in range(2)
            },
        },
    ),
    "mxfp8": by_writer(fp8((1, 32), scale_type=torch.uint8), {"quant_method": "mxfp8"}),
    "ct_mixed": compressed_tensors(
        {
            "W8A16": [r"re:.*layers\.0\."],
            "second": _int4([r"re:.*layers\.1\.mlp"], group_size=64),
            "FP8_DYNAMIC": [r"re:.*layers\.1\.self_attn"],
        }
    ),
    "ct_partly_symmetric": compressed_tensors(
        {"W4A16_ASYM": _ALL, "W4A16": ["re:.*self_attn.*"]}, verbatim=True
    ),
    "awq": by_writer(awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}),
    "gptq_int4": by_writer(gptq(4, 128), _gptq_settings(4, 128)),
    "gptq_int8_v2": by_writer(
        gptq(8, None, zero_offset=0), _gptq_settings(8, -1, checkpoint_format="gptq_v2")
    ),
    "gptq_activation_order": by_writer(
        gptq(4, 64, shuffled=True), {"bits": 4, "group_size": 64, "desc_act": True}, "quantize_config.json"
    ),
    "gptq_mixed": by_writer(
        by_module((r"layers\.0\.mlp", gptq(8, 32)), ("o_proj", None), ("", gptq(4, 128))),
        _gptq_settings(
            4, 128, dynamic={r"+:.*layers\.0\.mlp": {"bits": 8, "group_size": 32}, "-:.*o_proj": {}}
        ),
    ),
    "auto_round_mixed": _auto_round(
        by_module(
            (r"layers\.0\.self_attn\.q_proj", gptq(8, 32)),
            ("o_proj", None),
            ("down", gptq(8, 128)),
            ("", gptq(4, 128)),
        ),
        "auto_round:auto_gptq",
        extra_config={
            "model.layers.0.self_attn.q_proj": {"bits": 8, "group_size": 32},
            "o_proj": {"bits": 16, "data_type": "float"},
            ".*down_proj": {"bits": 8},
            **{f"model.layers.9.mlp.experts.{expert}.up_proj": {"bits": 8} for expert in range(2000)},
        },
    ),
    "auto_round_asymmetric": _auto_round(gptq(4, 128, zero_offset=0), "auto_round", sym=False),
    "auto_round_awq": _auto_round(awq, "auto_round:auto_awq"),
    "auto_round_mxfp4": _auto_round(_mxfp4, "auto_round:llm_compressor", data_type="mx_fp", group_size=32),
    "smoothquant_per_token": _smooth_quant(signed(8, None, "per_channel_scale", "smooth")),
    "smoothquant_static": _smooth_quant(
        signed(8, None, "per_channel_scale", "scale_to_int"), input_quant_method="per_tensor"
    ),
    "smoothquant_int4_experts": _smooth_quant(
        by_module((_EXPERTS, signed(4, 64, "per_channel_scale", "smooth")), ("", signed(8))),
        group_size=64,
        only_expert_per_group=True,
        expert_weight_precision="int4",
        force_use_weightonly_except_expert=True,
    ),
    "weight_only_int8": by_writer(signed(8), {"quant_mode": "WeightOnly", "bits": 8}, "quantize_config.json"),
    "weight_only_int4": by_writer(signed(4), {"quant_mode": "WeightOnly", "bits": 4}, "quantize_config.json"),
}


def gpt_oss_mxfp4(folder):
    floats = {}

    def edit(tensors):
        for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            codes, exponents, widened = to_fp4(tensors.pop(key).float().mT.contiguous())
            tensors[f"{key}_blocks"], tensors[f"{key}_scales"] = codes.unflatten(-1, (-1, 16)), exponents
            floats[key] = widened.mT.contiguous()

    edit_tensors(folder, edit)
    edit_config(
        folder,
        quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    )
    return floats


def quantise_copy(source, quantise, parent):
    """Returns two folders: the quantised checkpoint, and the floats that it stands for."""
    torch.manual_seed(0)
    packed, plain = (shutil.copytree(source, parent / name) for name in ("packed", "plain"))
    floats = quantise(packed)
    assert floats
    edit_tensors(
        plain, lambda tensors: tensors.update({key: value.contiguous() for key, value in floats.items()})
    )
    return packed, plain
