"""Every family against transformers."""

import os
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

import moiety
from checkpoints import (
    MODELS,
    assert_matches,
    edit_config,
    load_reference,
    position_errors,
    random_tokens,
    reference_logits,
    write,
)
from moiety import LLM, SamplingParams

REAL_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.parametrize(
    ("isa", "sizes"), [("", (1, 1, 1)), ("", (2, 2, 1)), ("", (1, 2, 2)), ("portable", (1, 1, 1))], ids=str
)
@pytest.mark.parametrize("name", MODELS)
def test_float32_logits_match(name, isa, sizes, written, monkeypatch):
    monkeypatch.setenv("MOIETY_ISA", isa)
    folder, model = written(name)
    layout = {
        f"{kind}_parallel_size": n for kind, n in zip(("data", "tensor", "pipeline"), sizes, strict=True)
    }
    # Long enough for two attention spans, for YaRN's slow frequencies to matter, and to pass every window,
    # index budget and compression group.
    with LLM(folder, dtype="float32", **layout, max_num_batched_tokens=200) as llm:
        assert not isa or llm.ranks()[0].kernels == isa
        print(f"worst relative error: {assert_matches(llm, model, length=60 if isa else 300):.1e}")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "first_k_dense_replace": 0}),
        ("deepseek_v3", {"first_k_dense_replace": 3}),
        ("deepseek_v3", {"num_experts_per_tok": 1}),
        ("mixtral", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
        ("mixtral", {"num_key_value_heads": 1, "num_local_experts": 1, "num_experts_per_tok": 1}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 9, "attention_bias": True}),
        ("qwen2_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [], "qkv_bias": False}),
        ("gemma4", {"attention_k_eq_v": False, "final_logit_softcapping": None}),
        ("glm5_next", {"index_kpool": 7, "hc_mult": 2, "hc_sinkhorn_iters": 1}),
        ("qwen3_next", {"linear_num_value_heads": 3, "linear_conv_kernel_dim": 2, "mlp_only_layers": [1]}),
        ("qwen4_exp", {"ngram_size": 2, "hc_count": 3, "eos_token_id": [random_tokens(40)[9], 1]}),
        ("deepseek_v32", {"mlp_layer_types": ["sparse", "dense", "sparse"]}),
    ],
)
def test_variations_match(name, changes, tmp_path):
    model = write(name, tmp_path, changes=changes)
    with LLM(tmp_path, dtype="float32") as llm:
        assert_matches(llm, model)


def test_deepseek_v2_renormalises_or_scales_but_not_both(tmp_path):
    # transformers ignores norm_topk_prob for V2, so the publisher's rule is applied by a hook.
    model = write("deepseek_v2", tmp_path)
    edit_config(tmp_path, norm_topk_prob=True)
    for layer in model.model.layers[1:]:
        layer.mlp.gate.register_forward_hook(
            lambda _m, _in, out: (out[0], out[1] / out[1].sum(-1, True), out[2])
        )
    with LLM(tmp_path, dtype="float32") as llm:
        assert_matches(llm, model)


@pytest.mark.parametrize("name", ["deepseek_v3", "granitemoe"])
def test_greedy_tokens_match(name, written):
    folder, model = written(name)
    prompt = random_tokens(20)
    with LLM(folder, dtype="float32") as llm:
        (result,) = llm.generate({"prompt_token_ids": prompt}, SamplingParams(temperature=0, ignore_eos=True))
    tokens = result.outputs[0].token_ids
    assert len(tokens) == 16
    assert reference_logits(model, prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist() == tokens


@pytest.mark.parametrize(
    "layout", [{}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "overlap": "on"}]
)
@pytest.mark.parametrize("name", ["granitemoe", "gemma4", "glm5_next"])
def test_a_prompt_of_embeddings_matches(name, layout, written, monkeypatch):
    folder, model = written(name)
    rows = torch.randn(23, 84, generator=torch.Generator().manual_seed(0)) / 6
    params = SamplingParams(
        temperature=0, max_tokens=6, ignore_eos=True, repetition_penalty=1.001, logprobs=0
    )
    with LLM(folder, dtype="float32", max_num_batched_tokens=10, **layout) as llm:
        output = llm.generate([{"prompt_token_ids": [5]}, {"prompt_embeds": rows}], params)[1].outputs[0]
        for bad, words in [(rows[:, 1:], "shape"), (rows[:0], "empty"), (rows / 0, "finite")]:
            with pytest.raises(moiety.InvalidArgumentError, match=words):
                llm.generate({"prompt_embeds": bad.numpy()})
    tokens = torch.tensor(output.token_ids)
    with torch.no_grad():
        embeds = torch.cat([rows, model.get_input_embeddings()(tokens)])[None]
        if name == "gemma4":  # Its wrapper looks these up, and they are beyond a small vocabulary.
            for kind in ("image", "video", "audio"):
                monkeypatch.setattr(model.config, f"{kind}_token_id", 0)
        logits = model(inputs_embeds=embeds).logits[0, 22:-1]
    reported = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
    np.testing.assert_allclose(reported, logits.log_softmax(1)[range(6), tokens], atol=1e-5)


@pytest.mark.parametrize(("quantization", "bound"), [(None, 0.02), ("int8", 0.06)])
@pytest.mark.parametrize("name", ["deepseek_v2_lite", "mixtral"])
def test_rounded_modes_stay_close(name, quantization, bound, written):
    folder, model = written(name)
    tokens = random_tokens(60)
    with LLM(folder, quantization=quantization) as llm:
        errors = position_errors(llm.logits(tokens, prompt_len=30), reference_logits(model, tokens))
    # Medians, since rounding flips a near tie between two experts at a few positions.
    assert 1e-4 < np.median(errors[:30]) < bound
    assert 1e-4 < np.median(errors[30:]) < bound


@pytest.fixture
def all_cores():
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    yield
    torch.set_num_threads(1)


def test_the_real_model_agrees_with_transformers(all_cores):
    try:
        llm = LLM(REAL_MODEL, data_parallel_size=2)
    except moiety.CheckpointError as error:
        if "cannot be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    with llm:
        tokens = llm.tokenizer.encode(" ".join(topics["execmodel"].split()), 10_000)[:500]
        assert len(tokens) == 500
        ours = {"default": llm.logits(tokens, prompt_len=250)}
    with LLM(llm.folder, quantization="int8") as quantised:
        ours["int8"] = quantised.logits(tokens, prompt_len=250)
    expected = reference_logits(load_reference(llm.folder), tokens)
    most_divergence = {"default": 0.002, "int8": 0.008}
    for mode, logits in ours.items():
        agreement = np.mean(logits.argmax(1) == expected.argmax(1))
        logprobs = [torch.from_numpy(x).log_softmax(1) for x in (logits, expected)]
        divergence = torch.nn.functional.kl_div(*logprobs, log_target=True, reduction="batchmean")
        print(f"{mode}: top token agrees at {agreement:.1%}, KL divergence {divergence:.5f}")
        assert agreement >= 0.95
        assert divergence < most_divergence[mode]
