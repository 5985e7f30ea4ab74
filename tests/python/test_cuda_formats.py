"""The engine with `device="cuda"` on quantised weights."""

import pytest

from checkpoints import load_reference, position_errors, random_tokens, reference_logits
from formats import FORMATS, quantise_copy
from gguf_files import convert, small_model
from moiety import LLM

SMALL = {"device": "cuda", "max_num_batched_tokens": 24, "max_model_len": 32, "max_num_seqs": 1, "threads": 1}
TOKENS = random_tokens(7)


def logits_of(path, **options):
    """The logits of a prompt, and of one generated position."""
    with LLM(path, **SMALL | options) as llm:
        return llm.logits(TOKENS, prompt_len=len(TOKENS) - 1)


def one_layer(width):
    return small_model(
        "qwen3_moe",
        hidden_size=width,
        moe_intermediate_size=width,
        head_dim=width // 8,
        num_attention_heads=8,
        num_hidden_layers=1,
        num_experts=2,
        mlp_only_layers=[],
    )


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("floats")
    one_layer(128).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("quantization", ["int3", "int5"])
def test_quantising_at_load_gives_the_logits_of_the_cpu(quantization, floats, gpu):
    expected = logits_of(floats, quantization=quantization, dtype="float32", device="cpu")
    assert (
        position_errors(logits_of(floats, quantization=quantization, dtype="float32"), expected).max() < 1e-4
    )


def test_nvfp4_matches_transformers(floats, gpu, tmp_path):
    packed, plain = quantise_copy(floats, FORMATS["modelopt_nvfp4"], tmp_path)
    expected = reference_logits(load_reference(plain), TOKENS)
    assert position_errors(logits_of(packed, dtype="float32"), expected).max() < 1e-4


def test_a_gguf_file_of_mixed_types_matches_transformers(gpu, tmp_path):
    types = {
        "token_embd": "Q3_K",
        "attn_q": "Q4_K",
        "attn_k": "Q5_1",
        "attn_v": "Q5_K",
        "attn_output": "IQ4_XS",
        "ffn_gate_exps": "Q2_K",
        "ffn_up_exps": "IQ2_XS",
        "ffn_down_exps": "Q5_0",
        "output": "Q6_K",
    }
    model = one_layer(256)
    contents = convert(model, lambda name, _: types.get(name.split(".")[-2], "F32"))
    assert {kind for _, kind in contents.tensors.values()} == {"F32", *types.values()}
    path, expected = contents.write(tmp_path / "model.gguf"), reference_logits(model, TOKENS)
    assert position_errors(logits_of(path, dtype="float32"), expected).max() < 1e-4
    assert position_errors(logits_of(path), expected).max() < 0.03
