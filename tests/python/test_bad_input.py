"""Bad input gets one line that names the file, key or value."""

import json
import os
import struct

import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import moiety
from checkpoints import HYBRIDS, VOCAB, edit_config, edit_tensors, write
from moiety import LLM, CheckpointError, InvalidArgumentError, SamplingParams

EXPERT = "model.layers.2.mlp.experts.11.up_proj.weight"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def assert_refused(call, kind, *words):
    with pytest.raises(kind) as caught:
        call()
    message = str(caught.value)
    assert "\n" not in message
    assert all(word in message for word in words), message


def assert_load_refused(folder, *words, kind=CheckpointError, **options):
    before = psutil.Process().children()
    assert_refused(lambda: LLM(folder, **{"data_parallel_size": 2} | options), kind, *words)
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "truncated"),
        (lambda path: os.truncate(path, 40), "truncated"),
        (lambda path: os.truncate(path, 0), "truncated"),
        (lambda path: path.write_bytes(b"<!DOCTYPE html>"), "not a safetensors file"),
        (lambda path: path.write_bytes(b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: path.write_bytes(struct.pack("<Q", 8) + b'{"a": 1}'), "malformed"),
        (lambda path: path.write_bytes(struct.pack("<Q", 2) + b"{}"), "the index puts it in this shard"),
        (lambda path: (path.unlink(), path.symlink_to("nowhere")), "link to a missing file"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
    ],
)
def test_damaged_shard(damage, word, tmp_path):
    write("deepseek_v3", tmp_path, max_shard_size="400KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    damage(shard)
    assert_load_refused(tmp_path, shard.name, word)


def test_index_cannot_point_outside_the_folder(copy_of):
    folder = copy_of("mixtral")
    (folder / "model.safetensors").rename(folder.parent / "elsewhere")
    assert_load_refused(folder, "no model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "../elsewhere"}}))
    assert_load_refused(folder, "index.json", "../elsewhere")


def fp8_expert(scale, code=1.0):
    weights = torch.full((37, 84), code).to(torch.float8_e4m3fn)
    return lambda tensors: tensors.update(
        {EXPERT: weights} | ({} if scale is None else {EXPERT + "_scale_inv": scale})
    )


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda t: t.pop(EXPERT), [EXPERT, "missing"]),
        (lambda t: t.pop("lm_head.weight"), ["lm_head.weight", "missing"]),
        (lambda t: t.pop("model.layers.1.mlp.experts.0.gate_proj.weight"), ["experts.0.gate_proj.weight"]),
        (lambda t: t.pop("model.layers.1.mlp.gate.e_score_correction_bias"), ["e_score_correction_bias"]),
        (lambda t: t.update({EXPERT: t[EXPERT].T.contiguous()}), [EXPERT, "[84, 37]", "[37, 84]"]),
        (lambda t: t.update({EXPERT: t[EXPERT].int()}), [EXPERT, "I32"]),
        (lambda t: t.update({EXPERT + "_scale_2": torch.ones(1)}), [EXPERT + "_scale_2", "NVFP4"]),
        (fp8_expert(None), [EXPERT + "_scale_inv", "missing"]),
        (fp8_expert(torch.ones(2, 1)), [EXPERT + "_scale_inv", "[2, 1]"]),
        (fp8_expert(torch.full((1, 1), torch.inf)), [EXPERT + "_scale_inv", "not finite"]),
        (fp8_expert(torch.ones(1, 1), code=torch.nan), [EXPERT, "NaN"]),
    ],
)
def test_bad_tensor(edit, words, copy_of):
    folder = copy_of("deepseek_v3")
    edit_config(folder, quantization_config=FP8)
    edit_tensors(folder, edit)
    assert_load_refused(folder, *words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "llama"}, ["model_type", "'llama'", "mixtral"]),
        ({"model_type": None}, ["model_type", "missing"]),
        ({"quantization_config": {"quant_method": "hqq"}}, ["quantization_config.quant_method", "'hqq'"]),
        ({"quantization_config": {**FP8, "weight_block_size": [128]}}, ["weight_block_size"]),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, ["version is 'gemv'"]),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, ["bits is 3"]),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}}, ["'NVFP4_AWQ'"]),
        ({"mlp_layer_types": ["dense"]}, ["mlp_layer_types", "3 layers"]),
        ({"n_group": 5}, ["n_group is 5", "12 experts"]),
        ({"n_group": 12, "topk_group": 6}, ["n_group is 12", "two best"]),
        ({"topk_group": 4}, ["topk_group is 4"]),
        ({"topk_group": 1, "num_experts_per_tok": 5}, ["num_experts_per_tok is 5", "4 experts"]),
        ({"num_experts_per_tok": 13}, ["num_experts_per_tok is 13"]),
        ({"num_experts_per_tok": 0}, ["num_experts_per_tok is 0"]),
        ({"scoring_func": "tanh"}, ["scoring_func", "'tanh'"]),
        ({"hidden_size": "84"}, ["hidden_size is '84'"]),
        ({"hidden_act": "gelu"}, ["hidden_act", "'gelu'"]),
        ({"rms_norm_eps": float("inf")}, ["rms_norm_eps", "Infinity"]),
        ({"rope_scaling": {"type": "longrope"}}, ["rope_scaling.type", "'longrope'"]),
        ({"qk_rope_head_dim": 9}, ["qk_rope_head_dim is 9"]),
    ],
)
def test_bad_config(changes, words, copy_of):
    folder = copy_of("deepseek_v3")
    edit_config(folder, **changes)
    assert_load_refused(folder, "config.json", *words)


@pytest.mark.parametrize(
    "text", [b"", b"[]", b'{"a": 1,}', b"[" * 100_000, b'{"\xff": 1}'], ids=lambda text: text[:9]
)
def test_config_that_is_no_json_object(text, tmp_path):
    (tmp_path / "config.json").write_bytes(text)
    assert_load_refused(tmp_path, "config.json")


@settings(max_examples=250, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_config_value_runs_or_is_refused(data, written, tmp_path):
    source, _ = written(data.draw(st.sampled_from(["deepseek_v3", "granitemoe", *HYBRIDS])))
    config = json.loads((source / "config.json").read_text())
    text = config.get("text_config", config)
    section = data.draw(st.sampled_from([text, text, text.get("rope_parameters") or config]))
    values = st.sampled_from([None, -1, 0, 1, 2, 7, 2**31, 1e300, 0.5, True, "x", [], [1], {}, float("nan")])
    section[data.draw(st.sampled_from(sorted(section)))] = data.draw(values)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").unlink(missing_ok=True)
    (tmp_path / "model.safetensors").symlink_to(source / "model.safetensors")
    try:
        with LLM(tmp_path) as llm:
            assert llm.logits([1]).shape == (1, VOCAB)
    except CheckpointError as error:
        assert str(tmp_path) in str(error)


def test_model_that_cannot_fit_is_refused_from_its_config(copy_of):
    folder = copy_of("deepseek_v3")
    (folder / "model.safetensors").unlink()
    edit_config(folder, hidden_size=65536, moe_intermediate_size=65536, n_routed_experts=1536)
    assert_load_refused(folder, "does not fit", "TiB", "available", kind=moiety.OutOfMemoryError)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantization": "int2"}, ["quantization", "'int2'"]),
        ({"kv_cache_dtype": "int8"}, ["kv_cache_dtype", "'int8'"]),
        ({"dispatch_dtype": "fp4"}, ["dispatch_dtype", "'fp4'"]),
        ({"dtype": "half"}, ["dtype", "'half'"]),
        ({"data_parallel_size": 0}, ["data_parallel_size is 0"]),
        ({"data_parallel_size": "two"}, ["data_parallel_size is 'two'"]),
        ({"threads": -1}, ["threads is -1"]),
        ({"max_model_len": 1025}, ["max_model_len is 1025", "1024"]),
        ({"max_model_len": 100, "kv_cache_memory_bytes": 10_000}, ["kv_cache_memory_bytes is 10000", "100"]),
        ({"max_num_batched_tokens": 2**70}, ["max_num_batched_tokens"]),
        ({"device": "tpu"}, ["device is 'tpu'"]),
    ],
)
def test_bad_option(options, words, written):
    assert_load_refused(written("mixtral")[0], *words, kind=InvalidArgumentError, **options)


def test_bad_environment_and_paths(written, tmp_path, monkeypatch):
    assert_load_refused(tmp_path / "absent", "absent", "neither a folder")
    assert_load_refused(tmp_path, "config.json", "missing")
    monkeypatch.setenv("MOIETY_ISA", "mmx")
    assert_load_refused(written("mixtral")[0], "MOIETY_ISA", "'mmx'", kind=InvalidArgumentError)


def ids(*tokens):
    return {"prompt_token_ids": list(tokens)}


@pytest.fixture(scope="module")
def llm(text_model):
    with LLM(text_model, max_model_len=32) as llm:
        yield llm


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda llm: llm.generate([ids(1), ids(1, 258)]), ["258", "vocabulary"]),
        (lambda llm: llm.generate(ids(-1)), ["-1", "vocabulary"]),
        (lambda llm: llm.generate(ids(2**40)), [str(2**40)]),
        (lambda llm: llm.generate(ids(1.5)), ["1.5", "integers"]),
        (lambda llm: llm.generate(ids()), ["empty"]),
        (lambda llm: llm.generate(""), ["empty"]),
        (lambda llm: llm.generate([1, 2]), ["prompt_token_ids"]),
        (lambda llm: llm.generate("\ud800"), ["Unicode"]),
        (lambda llm: llm.generate(ids(*[5] * 32)), ["32 tokens", "max_model_len"]),
        (lambda llm: llm.generate("x" * 50_000_000), ["50000000 bytes", "max_model_len"]),
        (lambda llm: llm.generate(["a", "b"], [SamplingParams()]), ["list of 2"]),
        (lambda llm: llm.logits([]), ["empty"]),
        (lambda llm: llm.logits([5] * 33), ["33 tokens"]),
        (lambda llm: llm.logits([1], prompt_len=2), ["prompt_len is 2"]),
        (lambda llm: llm.chat([]), ["conversation"]),
        (lambda llm: llm.chat("hello"), ["conversation"]),
    ],
)
def test_bad_request_leaves_the_engine_usable(llm, call, words):
    steps = llm.stats().steps
    assert_refused(lambda: call(llm), InvalidArgumentError, *words)
    assert len(llm.generate("ok", SamplingParams(max_tokens=2, ignore_eos=True))[0].outputs[0].token_ids) == 2
    assert llm.stats().steps == steps + 2


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_p": 0},
        {"top_k": -2},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"presence_penalty": 3},
        {"max_tokens": 0},
        {"logprobs": -1},
        {"n": 0},
        {"stop": [""]},
        {"stop_token_ids": [999]},
        {"logit_bias": {999: 1.0}},
    ],
    ids=str,
)
def test_bad_sampling_params(llm, params):
    assert_refused(lambda: llm.generate("ok", SamplingParams(**params)), InvalidArgumentError, *params)


def test_text_needs_a_tokenizer(written):
    with LLM(written("mixtral")[0]) as llm:
        assert_refused(lambda: llm.generate("text"), InvalidArgumentError, "tokenizer")
        assert_refused(
            lambda: llm.generate(ids(1), SamplingParams(stop="x")), InvalidArgumentError, "tokenizer"
        )


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_nan_weights_fail_only_the_request_that_meets_them(quantization, copy_of):
    folder = copy_of("mixtral")
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(torch.nan))
    with LLM(folder, quantization=quantization) as llm:
        assert_refused(lambda: llm.generate(ids(3, 9, 4)), moiety.Error, "not finite")
        assert llm.generate(ids(3), SamplingParams(max_tokens=1))[0].outputs[0].token_ids
