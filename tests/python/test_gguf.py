"""GGUF files: every family and block type against transformers, and the engine's promises on them."""

import copy
import functools
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch

import hosts
from checkpoints import VOCAB, assert_matches, moe_output, position_errors, random_tokens, reference_logits
from gguf_files import BLOCK_TYPES, convert, small_model
from moiety import LLM, CheckpointError, RankError, SamplingParams
from moiety.moe import MoE
from ranks import free_address
from soak import all_up, wait_until
from test_hosts import complaint
from test_plan import plan

FAMILIES = """deepseek_v2_lite deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 gemma4 glm4_moe glm4_moe_lite
    glm5_next glm_moe_dsa gpt_oss granitemoe kimi_k2 kimi_linear minimax_m2 mixtral mixtral_windowed olmoe
    qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen4_exp""".split()  # noqa: SIM905
PROMPTS = [{"prompt_token_ids": random_tokens(5 + 13 * n, seed=n)} for n in range(3)]
PARAMS = SamplingParams(seed=1, max_tokens=4, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """name -> (file, reference model, contents). All are shared: do not change them."""

    @functools.cache
    def write(name):
        model = small_model(name)
        contents = convert(model)
        return contents.write(tmp_path_factory.mktemp(name) / "model.gguf"), model, contents

    return write


def assert_matches_with_tp(path, model, length=40):
    tokens = random_tokens(length)
    expected = reference_logits(model, tokens)
    for tp in (1, 2):
        with LLM(path, dtype="float32", tensor_parallel_size=tp) as llm:
            # Through prefill, then through decode.
            assert position_errors(llm.logits(tokens, prompt_len=length - 12), expected).max() < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches(name, converted):
    # DeepSeek-V4's longest group has 128 positions.
    assert_matches_with_tp(*converted(name)[:2], length=140 if name == "deepseek_v4" else 50)


@pytest.mark.parametrize("name", ["glm4_moe", "kimi_linear", "qwen3_5_moe", "qwen4_exp"])
def test_fused_tensors_match(name, tmp_path):
    model = small_model(name)
    contents = convert(model, fused=True)
    assert any("attn_qkv." in tensor for tensor in contents.tensors)
    assert_matches_with_tp(contents.write(tmp_path / "model.gguf"), model)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("deepseek_v3", "attn_kv_b"), ("mixtral", "ffn_up.4"), ("qwen3_next", "ssm_in")],
)
def test_the_first_files_of_a_family_match(name, tensor, tmp_path):
    model = small_model(name)
    contents = convert(model, old=True)
    assert f"blk.0.{tensor}.weight" in contents.tensors
    for key in [key for key in contents.keys if key.endswith("_mla")]:
        contents.keys[key.removesuffix("_mla")] = contents.keys.pop(key)
    with LLM(contents.write(tmp_path / "model.gguf"), dtype="float32") as llm:
        assert_matches(llm, model, length=20)


def test_layers_for_multi_token_prediction_are_left_alone(converted, tmp_path):
    _, model, contents = converted("glm4_moe")
    contents = copy.deepcopy(contents)
    contents.keys |= {"glm4moe.block_count": 4, "glm4moe.nextn_predict_layers": 1}
    contents.tensors["blk.3.nextn.eh_proj.weight"] = np.zeros((1, 66), np.uint8), "TQ2_0"
    with LLM(contents.write(tmp_path / "model.gguf"), dtype="float32") as llm:
        assert_matches(llm, model, length=20)


@pytest.fixture(scope="module")
def every_type(tmp_path_factory):
    """A file in which each block type has each role, and its reference. Two slices cut its blocks in half."""
    roles = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_down_exps", "ffn_gate_exps", "ffn_up_exps"]

    def type_of(name, _shape):
        parts = name.split(".")
        if parts[0] != "blk" or parts[2] not in roles:
            return {"token_embd": "Q4_K", "output": "Q6_K"}.get(parts[0], "F32")
        # Gate and up have one type in most files, and here in every other layer.
        role = min(roles.index(parts[2]), len(roles) - 1 - int(parts[1]) % 2)
        return BLOCK_TYPES[(int(parts[1]) + role) % len(BLOCK_TYPES)]

    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 32, "num_attention_heads": 8}
    model = small_model(
        "qwen3_moe", num_hidden_layers=len(BLOCK_TYPES), num_experts=2, mlp_only_layers=[], **sizes
    )
    return convert(model, type_of).write(tmp_path_factory.mktemp("types") / "model.gguf"), model


def test_every_block_type_matches(every_type):
    assert_matches_with_tp(*every_type, length=24)


def test_every_block_type_is_close_with_rounded_activations(every_type):
    path, model = every_type
    x = torch.randn(1, 9, 256, generator=torch.Generator().manual_seed(0))
    for number, layer in enumerate(model.model.layers):
        actual = MoE.from_checkpoint(path, number)(x)
        assert position_errors(actual[0].numpy(), moe_output(layer, x)[0].numpy()).max() < 0.03
    # Twenty layers of random weights magnify those errors.
    tokens = random_tokens(24)
    with LLM(path, tensor_parallel_size=2) as llm:
        assert (
            position_errors(llm.logits(tokens, prompt_len=12), reference_logits(model, tokens)).mean() < 0.15
        )


def test_the_bits_do_not_depend_on_the_layout(every_type, tmp_path):
    results = []
    for layout in (
        {"threads": 1},
        {"expert_memory_bytes": 500_000},
        *[{"expert_memory_bytes": 500_000, "weight_cache_dir": tmp_path, "data_parallel_size": 2}] * 2,
        {"data_parallel_size": 2, "max_num_batched_tokens": 7},
        {"pipeline_parallel_size": 2, "overlap": "on"},
    ):
        with LLM(every_type[0], **layout) as llm:
            results.append(llm.generate(PROMPTS, PARAMS))
    assert results[1:] == results[:-1]


def test_a_killed_rank_costs_no_token(converted):
    params = SamplingParams(seed=1, max_tokens=100, ignore_eos=True, logprobs=2)
    with LLM(converted("qwen3_5_moe")[0], data_parallel_size=2) as llm, ThreadPoolExecutor() as pool:
        expected = [result.outputs for result in llm.generate(PROMPTS, params)]
        steps, victim = llm.stats().steps, llm.ranks()[1].pid
        running = pool.submit(llm.generate, PROMPTS, params)
        wait_until(lambda: llm.stats().steps > steps)
        os.kill(victim, signal.SIGKILL)
        assert [result.outputs for result in running.result()] == expected
        wait_until(lambda: all_up(llm) and victim not in [rank.pid for rank in llm.ranks()])
        assert [result.outputs for result in llm.generate(PROMPTS, params)] == expected


def test_a_worker_needs_the_same_model_under_any_name(converted, tmp_path, monkeypatch):
    monkeypatch.setenv("MOIETY_CLUSTER_KEY", hosts.KEY)
    path, _, contents = converted("deepseek_v3")
    with LLM(path) as llm:
        expected = llm.generate(PROMPTS, PARAMS)
    port = int(free_address().split(":")[1])
    flags = ("--master-addr", "127.0.0.1", "--master-port", port)
    other = convert(small_model("deepseek_v3"), lambda *_: "F32").write(tmp_path / "other.gguf")
    with (
        hosts.worker(*flags, contents.write(tmp_path / "copy.gguf", tensors_per_part=20)),
        LLM(path, data_parallel_size=2, master_addr="127.0.0.1", master_port=port, local_ranks=1) as llm,
    ):
        assert llm.generate(PROMPTS, PARAMS) == expected
        assert "other.gguf: tensor" in complaint(*flags, other)
        assert "model.gguf differs from the coordinator's" in complaint(*flags, converted("kimi_k2")[0])


def test_a_copy_that_differs_in_one_value_is_refused(converted, tmp_path, monkeypatch):
    monkeypatch.setenv("MOIETY_CLUSTER_KEY", hosts.KEY)
    path, _, contents = converted("olmoe")
    contents = copy.deepcopy(contents)
    contents.tensors["blk.1.ffn_gate_inp.weight"][0][0, 0] += 1  # Outside the fingerprint's samples.
    port = int(free_address().split(":")[1])
    with (
        hosts.worker("--master-port", port, contents.write(tmp_path / "copy.gguf")),
        pytest.raises(RankError, match=r"tensor blk\.1\.ffn_gate_inp\.weight differs"),
    ):
        LLM(path, data_parallel_size=2, master_addr="127.0.0.1", master_port=port, local_ranks=1)


def test_any_part_of_a_split_file_stands_for_all(converted, tmp_path):
    _, model, contents = converted("olmoe")
    contents.write(tmp_path / "m.gguf", tensors_per_part=15)
    with LLM(tmp_path / "m-00002-of-00003.gguf", dtype="float32") as llm:
        assert_matches(llm, model, length=20)


def test_a_plan_and_dummy_weights_need_only_the_header(every_type, tmp_path):
    path, model = every_type
    header = shutil.copy(path, tmp_path / "header.gguf")
    os.truncate(header, gguf.GGUFReader(path).data_offset)
    planned = plan(header)
    assert planned["parameters"] == model.num_parameters()
    # The types of fewer than four bits may be widened.
    assert 1 <= planned["ranks"][0]["weight_bytes"] / path.stat().st_size < 1.5
    with LLM(header, load_format="dummy") as llm:
        logits = llm.logits(random_tokens(8))
    assert 0.1 < logits.std() < 10


def test_quantization_says_that_it_leaves_blocks_alone(every_type, capfd):
    LLM(every_type[0], quantization="int3").close()
    assert "the experts are quantised already" in capfd.readouterr().err


def test_one_layer_loads(converted, tmp_path):
    path, model, contents = converted("deepseek_v3")
    x = torch.randn(1, 9, 96, generator=torch.Generator().manual_seed(0))
    actual = MoE.from_checkpoint(path, 2, dtype="float32")(x)
    torch.testing.assert_close(actual, moe_output(model.model.layers[2], x), atol=1e-4, rtol=0)
    contents = copy.deepcopy(contents)
    contents.tensors["blk.2.ffn_up_exps.shift"] = np.ones(12, np.float32), "F32"
    with pytest.raises(CheckpointError, match=r"has the tensor 'blk\.2\.ffn_up_exps\.shift'"):
        MoE.from_checkpoint(contents.write(tmp_path / "model.gguf"), 2)


@pytest.mark.parametrize("marked_by", ["eos", "eot", "eom", "<|im_end|>", "</s>"])
def test_an_answer_ends_at_a_key_or_a_known_text(marked_by, converted, tmp_path):
    _, model, contents = converted("olmoe")
    first = int(reference_logits(model, PROMPTS[0]["prompt_token_ids"])[-1].argmax())
    contents = copy.deepcopy(contents)
    if marked_by.startswith("<"):
        contents.keys["tokenizer.ggml.tokens"] = [marked_by if i == first else str(i) for i in range(VOCAB)]
    else:
        contents.keys[f"tokenizer.ggml.{marked_by}_token_id"] = first
    with LLM(contents.write(tmp_path / "model.gguf"), dtype="float32") as llm:
        [result] = llm.generate(PROMPTS[:1], SamplingParams(temperature=0, max_tokens=2))
    assert result.outputs[0].finish_reason == ("length" if marked_by == "</s>" else "stop")
