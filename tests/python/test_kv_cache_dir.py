"""`kv_cache_dir`: pages and snapshots that outlive a rank and the engine, and never change a bit."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import hosts
from checkpoints import HYBRIDS, edit_config, edit_tensors, least_cache_bytes, random_tokens, write
from disks import DAMAGE, another_build, files_in, small_disk
from moiety import LLM, InvalidArgumentError, SamplingParams
from ranks import free_address
from soak import wait_until
from test_integrity import flip_a_weight_of, overwrite

PROMPT = random_tokens(300)
CACHED = 288  # The whole pages before its last token.
PARAMS = SamplingParams(seed=3, max_tokens=20, ignore_eos=True, logprobs=3)
NO_DRAFTS = {"num_speculative_tokens": 0}


def complete(llm, prompt=PROMPT, params=PARAMS):
    return llm.generate({"prompt_token_ids": prompt}, params)[0]


def run(model, cache=None, prompt=PROMPT, **options):
    """Returns the result on a new engine, and the tokens that came from disk."""
    with LLM(model, kv_cache_dir=cache, **options) as llm:
        result = complete(llm, prompt)
        assert result.num_cached_tokens == llm.stats().restored_tokens
        return result, result.num_cached_tokens


@pytest.fixture(scope="module")
def mixtral(written):
    """A folder, and its result without a cache."""
    return written("mixtral")[0], run(written("mixtral")[0])[0]


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss", "deepseek_v32", *HYBRIDS])
def test_a_prefix_outlives_the_engine(name, written, tmp_path):
    options = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    expected, restored = run(written(name)[0], tmp_path, **options, max_num_batched_tokens=70)
    assert restored == 0
    # What cannot change a bit may differ.
    assert run(written(name)[0], tmp_path, **options, expert_memory_bytes=1 << 20) == (expected, CACHED)


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss", "deepseek_v3", "glm5_next"])
def test_a_request_whose_replica_dies_resumes_from_disk(name, written, tmp_path):
    params = SamplingParams(seed=3, max_tokens=300, ignore_eos=True, logprobs=1)
    with LLM(written(name)[0]) as llm:
        expected = complete(llm, params=params).outputs[0]
    options = {"data_parallel_size": 2, "expert_copies": 2, "speculative_config": NO_DRAFTS}
    with LLM(written(name)[0], kv_cache_dir=tmp_path, **options) as llm, ThreadPoolExecutor() as pool:
        result = pool.submit(complete, llm, PROMPT, params)
        wait_until(lambda: llm.stats().generated_tokens > 60)
        os.kill(llm.ranks()[0].pid, signal.SIGKILL)
        assert result.result().outputs[0] == expected
        stats = llm.stats()
    assert stats.replayed_requests == 1
    # A state goes back to its last snapshot. Pages reach into the generated positions, with MLA too.
    if name == "glm5_next":
        assert stats.restored_tokens == CACHED
    else:
        assert stats.restored_tokens >= 300 + 48
        assert stats.computed_tokens <= 300 + 300 + 2 * 16


def test_generated_mla_positions_serve_only_the_same_prompt_length(written, tmp_path):
    folder, params = written("deepseek_v3")[0], SamplingParams(seed=3, max_tokens=60, ignore_eos=True)
    with LLM(folder, kv_cache_dir=tmp_path) as llm:
        next_turn = PROMPT + complete(llm, params=params).outputs[0].token_ids
    assert len(files_in(tmp_path)) == 359 // 16
    assert run(folder, tmp_path, next_turn) == (run(folder, None, next_turn)[0], CACHED)


def test_a_preempted_request_resumes_from_disk(written, tmp_path):
    options = {"model": written("deepseek_v3")[0], "speculative_config": NO_DRAFTS}
    prompts = [{"prompt_token_ids": random_tokens(100, seed=seed)} for seed in range(3)]
    params = SamplingParams(seed=3, max_tokens=150, ignore_eos=True, logprobs=1)
    options["kv_cache_memory_bytes"] = least_cache_bytes(**options, max_model_len=400)
    with LLM(**options) as plain, LLM(**options, kv_cache_dir=tmp_path) as llm:
        assert llm.generate(prompts, params) == plain.generate(prompts, params)
        assert llm.stats().preemptions > 0
        assert (
            llm.stats().computed_tokens
            <= 3 * 250 + 32 * llm.stats().preemptions
            < plain.stats().computed_tokens
        )


def test_another_replica_does_not_compute_the_prefix(mixtral, tmp_path):
    folder, expected = mixtral
    with LLM(folder, kv_cache_dir=tmp_path, data_parallel_size=2) as llm:
        complete(llm)
        before = llm.stats().computed_tokens
        assert llm.generate([{"prompt_token_ids": PROMPT}] * 8, PARAMS) == [expected] * 8
        assert llm.stats().restored_tokens == CACHED
        assert llm.stats().computed_tokens - before == 8 * (300 - CACHED + 19)


def test_a_long_prompt_keeps_few_of_a_windows_pages(tmp_path):
    write("gpt_oss", folder := tmp_path / "model", changes={"max_position_embeddings": 32768})
    prompt, cache = random_tokens(5000), tmp_path / "cache"
    expected, _ = run(folder, cache, prompt)
    assert len(files_in(cache)) < (5020 + 1024) / 16 + 16
    assert run(folder, cache, prompt) == (expected, 4992)
    assert run(folder, cache, [*prompt[:4500], 1])[1] == 4096


def test_the_limit_holds_and_the_oldest_tails_go_first(mixtral, tmp_path):
    folder, expected = mixtral
    run(folder, tmp_path)
    page = files_in(tmp_path)[0].stat().st_size
    pages = len(files_in(tmp_path))
    foreign = [
        files_in(tmp_path)[0].with_name(name) for name in ("notes.kv", "notes.kv.part", "F" * 32 + ".kv")
    ]
    for path in foreign:
        path.write_bytes(bytes(page))
        os.utime(path, (0, 0))
    limit = {"kv_cache_dir_bytes": (pages + 5) * page}
    other = random_tokens(300, seed=1)
    run(folder, tmp_path, other, **limit)
    assert len(files_in(tmp_path)) == pages + 5 + len(foreign)
    assert run(folder, tmp_path, other, **limit)[1] == CACHED
    assert run(folder, tmp_path, **limit) == (expected, 5 * 16)
    # A prompt that is larger than the limit keeps its start.
    assert run(folder, tmp_path, kv_cache_dir_bytes=3 * page) == (expected, 3 * 16)
    assert run(folder, tmp_path, kv_cache_dir_bytes=1) == (expected, 0)
    assert files_in(tmp_path) == sorted(foreign)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_page_is_computed_again(damage, mixtral, tmp_path):
    folder, expected = mixtral
    run(folder, tmp_path)
    by_page = sorted(files_in(tmp_path), key=lambda path: -path.stat().st_mtime_ns)
    times = {path: path.stat().st_mtime_ns for path in by_page}
    DAMAGE[damage](by_page[7])
    first = min(
        i for i, path in enumerate(by_page) if not path.exists() or path.stat().st_mtime_ns != times[path]
    )
    assert run(folder, tmp_path) == (expected, 16 * first)
    assert run(folder, tmp_path) == (expected, CACHED)
    assert files_in(tmp_path) == sorted(by_page)


def test_an_engine_that_is_killed_while_it_writes_leaves_nothing_wrong(mixtral, tmp_path):
    folder, _ = mixtral
    program = """
import itertools, sys, moiety
llm = moiety.LLM(sys.argv[1], kv_cache_dir=sys.argv[2])
for first in itertools.cycle(range(200)):
    llm.generate({"prompt_token_ids": [first] * 900}, moiety.SamplingParams(max_tokens=1))
"""
    with subprocess.Popen([sys.executable, "-c", program, folder, tmp_path]) as engine:
        wait_until(lambda: len(files_in(tmp_path)) > 70)
        engine.kill()
    prompts = [{"prompt_token_ids": [first] * 900} for first in range(4)]
    with LLM(folder, kv_cache_dir=tmp_path) as llm, LLM(folder) as plain:
        assert llm.generate(prompts, PARAMS) == plain.generate(prompts, PARAMS)
        assert llm.stats().restored_tokens >= 896
    assert not any(tmp_path.glob("*/*.part"))


def test_a_full_or_read_only_disk_costs_one_warning(mixtral, tmp_path, capfd):
    folder, expected = mixtral
    with small_disk(cache := tmp_path / "disk", 100_000) as make_read_only:
        assert run(folder, cache) == (expected, 0)
        assert capfd.readouterr().err.count("No space left") == 1
        kept = len(files_in(cache))
        assert 0 < 16 * kept < CACHED
        make_read_only()
        assert run(folder, cache) == (expected, 16 * kept)
        assert capfd.readouterr().err.count("Read-only file system") == 1


def test_a_folder_that_is_deleted_is_made_again_and_is_private(mixtral, tmp_path):
    folder, expected = mixtral
    run(folder, cache := tmp_path / "cache")
    with LLM(folder, kv_cache_dir=cache) as llm:
        shutil.rmtree(cache)
        assert (complete(llm), llm.stats().restored_tokens) == (expected, 0)
    assert run(folder, cache) == (expected, CACHED)
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache.rglob("*")} == {0o700, 0o600}


def test_engines_share_a_folder_and_its_limit(mixtral, tmp_path):
    folder, _ = mixtral
    prompts = [{"prompt_token_ids": random_tokens(300, seed=seed % 6)} for seed in range(12)]

    def answer(**options):
        with LLM(folder, **options, max_num_seqs=1) as llm:
            return llm.generate(prompts, PARAMS)

    limit = 1_000_000
    with ThreadPoolExecutor() as pool:
        results = [pool.submit(answer, kv_cache_dir=tmp_path, kv_cache_dir_bytes=limit) for _ in range(2)]
    assert results[0].result() == results[1].result() == answer()
    assert limit / 2 < sum(path.stat().st_size for path in files_in(tmp_path)) < 1.2 * limit


def test_nothing_is_taken_from_another_checkpoint_quantisation_layout_or_build(
    copy_of, tmp_path, monkeypatch
):
    folder, cache = copy_of("mixtral"), tmp_path / "cache"
    assert [run(folder, cache)[1] for _ in range(2)] == [0, CACHED]
    for options in (
        {"quantization": "int8"},
        {"dtype": "float32"},
        {"kv_cache_dtype": "fp8"},
        {"dispatch_dtype": "int8"},
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        {"data_parallel_size": 2, "expert_parallel_size": 1},
        {"num_layers": 1},
        {"load_format": "dummy"},
    ):
        assert run(folder, cache, **options)[1] == 0, options
    with another_build(tmp_path, monkeypatch):
        assert run(folder, cache)[1] == 0
    with monkeypatch.context() as patch:
        patch.setenv("MOIETY_ISA", "portable")
        assert run(folder, cache)[1] == 0
    assert run(folder, cache, data_parallel_size=3)[1] == CACHED

    before = (folder / "model.safetensors").stat()
    overwrite(folder, flip_a_weight_of("w2.weight"))
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(folder, cache)[1] == 0
    edit_config(folder, rms_norm_eps=0.1)
    assert run(folder, cache)[1] == 0


def test_nothing_is_taken_from_a_worker_that_had_a_damaged_copy(mixtral, copy_of, tmp_path, monkeypatch):
    monkeypatch.setenv("MOIETY_CLUSTER_KEY", hosts.KEY)
    (folder, expected), damaged = mixtral, copy_of("mixtral")
    edit_tensors(damaged, flip_a_weight_of("w2.weight"))
    results = []
    for copy in (damaged, folder):
        port = int(free_address().split(":")[1])
        with hosts.worker(copy, "--master-port", port):
            results.append(run(folder, tmp_path / "cache", master_port=port, local_ranks=0))
    assert results[0][0] != expected
    assert results[1] == (expected, 0)


def test_a_step_with_more_pages_than_may_be_on_their_way_loses_none(written, tmp_path):
    shutil.copy(written("mixtral")[0] / "config.json", tmp_path)
    edit_config(tmp_path, num_attention_heads=48, num_key_value_heads=48, head_dim=256, num_hidden_layers=2)
    prompts = [{"prompt_token_ids": random_tokens(33, seed=seed)} for seed in range(60)]
    options = {"load_format": "dummy", "kv_cache_dir": tmp_path / "cache", "max_num_batched_tokens": 2048}
    with LLM(tmp_path, **options) as llm:
        llm.generate(prompts, SamplingParams(max_tokens=1))
    files = files_in(tmp_path / "cache")
    assert len(files) == 2 * len(prompts)
    assert sum(path.stat().st_size for path in files) > 128 << 20


def test_a_replacement_of_another_build_adds_no_pages(mixtral, tmp_path, monkeypatch, capfd):
    folder, expected = mixtral
    with another_build(tmp_path, monkeypatch), LLM(folder, kv_cache_dir=tmp_path / "cache") as llm:
        upgraded = shutil.copy(tmp_path / "moiety-worker", tmp_path / "upgraded")
        os.truncate(upgraded, upgraded.stat().st_size + 1)
        upgraded.replace(tmp_path / "moiety-worker")
        os.kill(llm.ranks()[0].pid, signal.SIGKILL)
        assert complete(llm) == expected
    assert "another build" in capfd.readouterr().err
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kv_cache_dir": ""}, "kv_cache_dir is empty"),
        ({"weight_cache_dir": ""}, "weight_cache_dir is empty"),
        ({"kv_cache_dir": "cache", "enable_prefix_caching": False}, "needs enable_prefix_caching"),
        ({"kv_cache_dir_bytes": 0}, "kv_cache_dir_bytes is 0"),
        ({"kv_cache_dir_bytes": 1 << 30}, "kv_cache_dir is not"),
        ({"expert_memory_bytes": -1}, "expert_memory_bytes is -1"),
        ({"expert_memory_bytes": 1 << 30, "device": "cuda"}, "needs cpu_moe"),
    ],
    ids=str,
)
def test_bad_options_are_refused(options, words, mixtral):
    with pytest.raises(InvalidArgumentError, match=words):
        LLM(mixtral[0], **options)
