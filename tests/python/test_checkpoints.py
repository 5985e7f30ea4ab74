"""The forms in which checkpoints are published and saved."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open

from checkpoints import assert_matches, edit_config, edit_tensors, random_tokens, write
from moiety import LLM, SamplingParams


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


def test_a_rank_holds_only_its_share(tmp_path):
    write("mixtral", tmp_path, changes={"num_local_experts": 32, "intermediate_size": 256})
    with LLM(tmp_path) as one, LLM(tmp_path, data_parallel_size=4) as four:
        whole = one.ranks()[0].weight_bytes
        assert all(0.25 * whole < rank.weight_bytes < 0.28 * whole for rank in four.ranks())
