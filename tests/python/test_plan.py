"""`moiety plan`."""

import json
import re
from collections import Counter

import psutil
import pytest
from typer.testing import CliRunner

from moiety import LLM, CheckpointError
from moiety.cli import app

# The published sizes, which give 671 B parameters.
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "max_position_embeddings": 163840,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def run(folder, flags):
    return CliRunner().invoke(app, ["plan", str(folder), *flags.split()], catch_exceptions=False).stdout


def plan(folder, flags=""):
    return json.loads(run(folder, flags + " --json"))


def test_a_config_file_can_stand_for_its_model(tmp_path):
    for name in ("v3.json", "V3-NVFP4.json"):
        (tmp_path / name).write_text(json.dumps(DEEPSEEK_V3))
    assert round(plan(tmp_path / "v3.json")["parameters"] / 1e9) == 671
    with pytest.raises(CheckpointError, match="NVFP4 by its name"):
        run(tmp_path / "V3-NVFP4.json", "")


def test_a_dense_model_is_refused_as_such(tmp_path):
    dense = {key: value for key, value in DEEPSEEK_V3.items() if "expert" not in key} | {
        "model_type": "qwen3"
    }
    (tmp_path / "config.json").write_text(json.dumps(dense))
    with pytest.raises(CheckpointError, match=r"'qwen3'.*is dense"):
        run(tmp_path, "")


def test_a_config_is_enough(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3))
    result = plan(tmp_path, "--dp 8 --tp 8")
    assert round(result["parameters"] / 1e9) == 671
    assert round(result["active_parameters"] / 1e9) in (37, 38)
    assert [rank["expert_slices"] for rank in result["ranks"]] == [58 * 256 * 8 // 64] * 64
    assert {rank["kv_cache_bytes"] for rank in result["ranks"]} == {163840 * 61 * 576 * 2}


@pytest.mark.parametrize("name", ["deepseek_v3", "granitemoe", "qwen3_next", "qwen4_moe", "kimi_linear"])
def test_it_agrees_with_transformers_and_the_engine(written, name):
    folder, model = written(name)
    result = plan(folder, "--pp 2 --tp 2 --expert-only-ranks 1 --quantization int8 --max-model-len 100")
    buffers = sum(tensor.numel() for key, tensor in model.named_buffers() if "correction_bias" in key)
    assert result["parameters"] == model.num_parameters() + buffers
    sizes = {"pipeline_parallel_size": 2, "tensor_parallel_size": 2, "expert_only_ranks": 1}
    with LLM(folder, **sizes, quantization="int8", max_model_len=100) as llm:
        for planned, rank in zip(result["ranks"], llm.ranks(), strict=True):
            assert (planned["weight_bytes"], planned["kv_cache_bytes"]) == (
                rank.weight_bytes,
                rank.kv_cache_bytes,
            )


def test_a_mapped_table_is_counted_apart(written):
    folder, model = written("qwen4_exp")
    table = sum(tensor.numel() for key, tensor in model.named_parameters() if "ngram_embedding" in key)
    assert plan(folder)["mapped_parameters"] == table > 0
    assert "Read from the files" in run(folder, "")


def test_bytes_on_the_wire(written):
    folder, _ = written("mixtral_windowed")  # Three layers of 84 columns, and each token visits both experts.
    assert plan(folder)["wire_bytes_per_token"]["total"] == 0
    wire = plan(folder, "--dp 2 --pp 3")["wire_bytes_per_token"]
    assert [wire[part] for part in ("dispatch", "combine", "all_reduce", "pipeline")] == [
        3 * 84 * 2,
        3 * 84 * 2,
        0,
        2 * 84 * 4,
    ]


@pytest.mark.parametrize(
    ("flags", "survives"),
    [
        ("--dp 2", "no rank"),
        ("--dp 2 --expert-copies 2", "any one rank"),
        ("--dp 2 --tp 2 --expert-copies 2 --hosts 2", "any one rank, any one host"),
        ("--dp 2 --pp 2 --expert-copies 2 --hosts 2", "any one rank, no host"),
        ("--expert-only-ranks 2 --expert-copies 2", "rank 1 or 2"),
    ],
)
def test_the_failures_that_a_layout_survives(written, flags, survives):
    assert run(written("mixtral")[0], flags).endswith(f"after the loss of: {survives}\n")


@pytest.fixture
def v3(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3))
    return tmp_path


def host_totals(result):
    totals = Counter()
    for rank in result["ranks"]:
        totals[rank["host"]] += rank["weight_bytes"] + rank["kv_cache_bytes"] + rank["working_bytes"]
    return totals.values()


def test_it_chooses_a_layout_and_a_cache_that_fit_the_hosts(v3):
    flags = "--hosts 8 --host-memory 128G --memory-bandwidth 80GB --max-model-len 32K"
    result = plan(v3, flags)
    assert result["fits"] and max(host_totals(result)) < 128 << 30
    assert result["context"] == 32768 and 1 < result["sequences"] <= 64
    # A token reads its 37 B parameters at a byte each and at 85% of the bandwidth. The hosts take turns.
    assert result["decode_tokens_per_s"] == pytest.approx(0.85 * 80 / 37, rel=0.1)
    serve, worker = result["commands"]
    assert serve == (
        f"moiety serve {v3} --pipeline-parallel-size 8 --max-model-len 32768 "
        "--master-addr FIRST_HOST --local-ranks 1"
    )
    assert worker == f"moiety worker {v3} --master-addr FIRST_HOST"
    assert f"with {result['sequences']} sequences of 32,768 tokens.\n    {serve}\n" in run(v3, flags)


def test_a_model_that_does_not_fit_gets_remedies(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3 | {"quantization_config": None}))
    result = plan(tmp_path, "--host-memory 512GB --memory-bandwidth 400GB --max-model-len 32K")
    assert (result["fits"], result["sequences"]) == (False, 1)
    smaller, on_disk = (each["commands"][0].split(maxsplit=3)[3] for each in result["remedies"])
    assert "--quantization int4" in smaller and "--expert-memory-bytes" in on_disk
    for flags in (smaller, on_disk):
        assert plan(tmp_path, f"--host-memory 512GB --memory-bandwidth 400GB {flags}")["fits"]
    assert "rank 1 has" in run(tmp_path, "--host-memory 1GB --hosts 2 --memory-bandwidth 1G")


def test_a_cache_that_is_too_large_is_cut_and_a_servers_line_is_taken(v3):
    flags = "--host-memory 705GB --memory-bandwidth 1G --max-model-len 160K --port 1 -a x y --temp 0"
    found = re.search(r"\nIt fits with a smaller KV cache: .* of ([\d,]+) tokens.\n +(.*)", run(v3, flags))
    assert 0 < int(found[1].replace(",", "")) < 160 << 10
    assert found[2] == f"moiety serve {v3}"


def test_the_commands_start_the_expert_only_ranks_too(v3):
    def commands(hosts):
        return plan(v3, f"--expert-only-ranks 1 --hosts {hosts} --memory-bandwidth 1G")["commands"]

    assert commands(1) == [f"moiety serve {v3} --expert-only-ranks 1"]
    assert commands(2)[1:] == [f"moiety worker {v3} --master-addr FIRST_HOST --expert-only"]


def test_this_machine_is_the_default(written):
    result = plan(written("mixtral")[0])
    assert result["fits"] and result["decode_tokens_per_s"] > 0
    assert 0 < result["host_memory_bytes"] <= psutil.virtual_memory().total
