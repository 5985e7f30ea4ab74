"""The forms in which checkpoints are published and saved."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open

from checkpoints import assert_matches, edit_config, edit_tensors, load_reference, random_tokens, write
from moiety import LLM, InvalidArgumentError, SamplingParams


def logits_of(folder, **options):
    with LLM(folder, **options) as llm:
        return llm.logits(random_tokens(12))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["deepseek_v3", "granitemoe"])
def test_16_bit_weights_stay_as_stored(name, dtype, written, tmp_path):
    model = write(name, tmp_path, dtype)
    with LLM(tmp_path, dtype="float32") as llm, LLM(written(name)[0]) as wide:
        assert_matches(llm, model)
        assert llm.ranks()[0].weight_bytes < 0.55 * wide.ranks()[0].weight_bytes


@pytest.mark.parametrize("name", ["deepseek_v2", "granitemoe", "mixtral"])
def test_fused_experts(name, tmp_path):
    model = write(name, tmp_path, save_original_format=False)
    names = safe_open(tmp_path / "model.safetensors", "pt").keys()
    assert any(key.endswith("experts.gate_up_proj") for key in names)
    with LLM(tmp_path, dtype="float32", data_parallel_size=2) as llm:
        assert_matches(llm, model)


@pytest.mark.parametrize("keep_index", [True, False])
def test_shards_behind_the_hub_caches_links(keep_index, written, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc"
    write("deepseek_v3", blobs, max_shard_size="200KB")
    assert len(list(blobs.glob("*.safetensors"))) > 3
    snapshot.mkdir(parents=True)
    for number, path in enumerate(sorted(blobs.iterdir())):
        if keep_index or "index" not in path.name:
            path.rename(blobs / str(number))
            (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    assert np.array_equal(logits_of(snapshot), logits_of(written("deepseek_v3")[0]))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_names_of_a_text_model_within_a_larger_one(prefix, written, copy_of):
    def rename(tensors):
        for key in [key for key in tensors if key.startswith("language_model.model.")]:
            tensors[key.replace("language_model.model.", prefix).replace("blocks", "layers")] = tensors.pop(
                key
            )

    folder = copy_of("kimi_k25")
    edit_tensors(folder, rename)
    assert np.array_equal(logits_of(folder), logits_of(written("kimi_k25")[0]))


def test_multi_token_prediction_layer_is_skipped(written, copy_of):
    folder = copy_of("deepseek_v3")
    extra = {
        "model.layers.3.eh_proj.weight": torch.ones(84, 168),
        "model.layers.3.other": torch.ones(2).long(),
    }
    edit_tensors(folder, lambda tensors: tensors.update(extra))
    edit_config(folder, num_nextn_predict_layers=1)
    with LLM(folder, dtype="float32") as llm:
        assert_matches(llm, written("deepseek_v3")[1])


def test_a_tokenizer_loads_beside_a_model_that_transformers_does_not_know(copy_of, text_model):
    folder = copy_of("kimi_k2")
    for path in text_model.glob("tokenizer*"):
        shutil.copy(path, folder)
    with LLM(folder) as llm:
        assert llm.tokenizer.decode(llm.generate("abc")[0].prompt_token_ids) == "abc"


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
@pytest.mark.parametrize("name", ["deepseek_v3", "mixtral"])
def test_old_config_spellings(name, type_key, written, copy_of):
    folder = copy_of(name)
    config = json.loads((folder / "config.json").read_text())
    scaling = config["rope_parameters"]
    scaling[type_key] = scaling.pop("rope_type")
    experts = config.get("n_routed_experts") or config["num_local_experts"]
    edit_config(
        folder,
        remove=["rope_parameters", "dtype", "n_routed_experts", "num_local_experts"],
        rope_theta=int(scaling.pop("rope_theta")),
        rope_scaling=scaling,
        torch_dtype="float32",
        num_experts=experts,
        hidden_size=84.0,
    )
    assert np.array_equal(logits_of(folder), logits_of(written(name)[0]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(encoding, text_model, tmp_path):
    folder = shutil.copytree(text_model, tmp_path / "model")
    edit_config(folder, limits=[0.0, float("inf"), float("-inf"), float("nan")], note='"Infinity\\')
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    messages, params = [{"role": "user", "content": "hé"}], SamplingParams(temperature=0)
    with LLM(folder) as resaved, LLM(text_model) as clean:
        assert resaved.chat(messages, params) == clean.chat(messages, params)


def test_every_end_token_of_the_generation_config_stops(copy_of):
    folder = copy_of("mixtral")
    prompt = {"prompt_token_ids": random_tokens(5)}

    def complete(**params):
        with LLM(folder) as llm:
            return llm.generate(prompt, SamplingParams(seed=3, **params))[0].outputs[0]

    tokens = complete(ignore_eos=True).token_ids
    assert tokens[4] not in tokens[:4]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokens[9], tokens[4]]}))
    stopped = complete()
    assert (stopped.token_ids, stopped.finish_reason) == (tokens[:5], "stop")
    assert complete(ignore_eos=True).token_ids == tokens


@pytest.mark.parametrize("differs", [False, True])
def test_a_stored_head_wins_over_the_tie_if_it_differs(differs, written, copy_of, capfd):
    def store_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][-1, -1] += differs

    folder = copy_of("granitemoe")
    edit_tensors(folder, store_head)
    with LLM(folder, dtype="float32", tensor_parallel_size=2) as llm:
        assert_matches(llm, load_reference(folder))
    assert ("the stored lm_head differs" in capfd.readouterr().err) == differs
    if not differs:
        tied = logits_of(written("granitemoe")[0], quantization="int8")
        assert np.array_equal(logits_of(folder, quantization="int8"), tied)


@pytest.mark.parametrize(
    ("scaling", "longest"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
        ({"type": "yarn", "factor": 4.0}, 160),
        ({"rope_type": "linear", "factor": 2.0}, 80),
    ],
    ids=str,
)
def test_rope_scaling_alone_lengthens_the_context(scaling, longest, copy_of):
    folder = copy_of("qwen3_moe")
    edit_config(folder, ["rope_parameters"], max_position_embeddings=40, rope_theta=1e4, rope_scaling=scaling)
    with LLM(folder, dtype="float32", max_model_len=longest) as llm:
        assert_matches(llm, load_reference(folder), length=longest)
    with pytest.raises(InvalidArgumentError, match=f"is {longest}$"):
        LLM(folder, max_model_len=longest + 1)


@pytest.mark.parametrize(
    ("name", "block", "parts"),
    [
        ("mixtral", "block_sparse_moe", ("gate_proj", "up_proj", "down_proj")),
        ("granitemoe", "block_sparse_moe", ("gate_proj", "up_proj", "down_proj")),
        ("granitemoe", "block_sparse_moe", ("input_linear", "output_linear")),
        ("gpt_oss", "mlp", ("gate_proj", "up_proj", "down_proj")),
    ],
    ids=str,
)
def test_experts_as_quantisers_name_them(name, block, parts, written, copy_of):
    """llm-compressor stores every family's experts one by one, and auto-round does so with Granite's."""
    model = written(name)[1]

    def split_experts(tensors):
        for key in [key for key in tensors if re.search(r"\.experts\.|put_linear", key)]:
            del tensors[key]
        for key, stacked in model.state_dict().items():
            if not (found := re.fullmatch(r"(model.layers.\d+)\..*experts.(gate_up|down)_proj(_bias)?", key)):
                continue
            is_interleaved = name == "gpt_oss"
            for expert, whole in enumerate(stacked.mT if is_interleaved and not found[3] else stacked):
                pieces = (whole[::2], whole[1::2]) if is_interleaved else whole.chunk(len(parts) - 1)
                named = zip(parts, pieces, strict=False) if found[2] == "gate_up" else [(parts[-1], whole)]
                for part, piece in named:
                    kind = "bias" if found[3] else "weight"
                    tensors[f"{found[1]}.{block}.experts.{expert}.{part}.{kind}"] = piece.contiguous().clone()

    folder = copy_of(name)
    edit_tensors(folder, split_experts)
    # The settings are judged before the tensors are seen. The tensors then win, so the floats stay.
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"a": group},
    }
    edit_config(folder, quantization_config=settings)
    assert np.array_equal(logits_of(folder), logits_of(written(name)[0]))


def test_a_rank_holds_only_its_share(tmp_path):
    write("mixtral", tmp_path, changes={"num_local_experts": 32, "intermediate_size": 256})
    with LLM(tmp_path) as one, LLM(tmp_path, data_parallel_size=4) as four:
        whole = one.ranks()[0].weight_bytes
        assert all(0.25 * whole < rank.weight_bytes < 0.28 * whole for rank in four.ranks())
