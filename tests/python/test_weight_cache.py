"""`weight_cache_dir`: packed weights that are kept between starts, and never trusted."""

import os
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import moiety
from checkpoints import HYBRIDS, edit_config, random_tokens
from disks import DAMAGE, another_build, files_in, same_bits, small_disk
from moiety import LLM
from soak import all_up, wait_until
from test_integrity import flip_a_weight_of, overwrite

TOKENS = random_tokens(40)


def run(model, cache=None, **options):
    """Returns the logits, and the parts that the cache had and lacked."""
    with LLM(model, weight_cache_dir=cache, **options) as llm:
        logits = llm.logits(TOKENS, prompt_len=30)
        return logits, llm.stats().weight_cache_hits, llm.stats().weight_cache_misses


@pytest.fixture(scope="module")
def mixtral(written):
    """A folder, and its logits without a cache."""
    return written("mixtral")[0], run(written("mixtral")[0])[0]


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss", *HYBRIDS])
def test_a_second_start_packs_nothing_and_has_the_same_bits(name, written, tmp_path):
    options = {"quantization": "int4", "tensor_parallel_size": 2}
    cold, hits, parts = run(written(name)[0], tmp_path, **options)
    assert (hits, parts) == (0, len(files_in(tmp_path)))
    warm, hits, misses = run(written(name)[0], tmp_path, **options)
    assert (hits, misses) == (parts, 0)
    assert same_bits(warm, cold)


def test_misses_fill_the_cache_and_then_come_from_it(mixtral, tmp_path):
    folder, expected = mixtral
    with LLM(folder, weight_cache_dir=tmp_path, expert_memory_bytes=200_000) as llm:
        for _ in range(2):
            before = llm.stats()
            assert same_bits(llm.logits(TOKENS, prompt_len=30), expected)
        after = llm.stats()
    assert (
        after.weight_cache_hits - before.weight_cache_hits == after.expert_misses - before.expert_misses > 0
    )
    assert after.weight_cache_misses == before.weight_cache_misses


def test_a_survivor_and_a_replacement_load_from_it(mixtral, tmp_path):
    folder, expected = mixtral
    with LLM(folder, weight_cache_dir=tmp_path, data_parallel_size=2) as llm:
        before = llm.stats()
        os.kill(llm.ranks()[1].pid, signal.SIGKILL)
        assert same_bits(llm.logits(TOKENS, prompt_len=30), expected)
        wait_until(lambda: llm.stats().failovers == 1 and all_up(llm))
        assert same_bits(llm.logits(TOKENS, prompt_len=30), expected)
        assert llm.stats().weight_cache_misses == before.weight_cache_misses
        assert llm.stats().weight_cache_hits > before.weight_cache_hits


@pytest.mark.parametrize("on_demand", [{}, {"expert_memory_bytes": 1 << 30}], ids=["at start", "on demand"])
def test_damaged_files_are_packed_again(on_demand, mixtral, tmp_path, capfd):
    folder, expected = mixtral
    run(folder, tmp_path)
    files = files_in(tmp_path)
    foreign = files[0].with_name("notes.part")
    foreign.write_text("not moiety's")
    for path, damage in zip(reversed(files), DAMAGE.values(), strict=False):
        damage(path)
    with LLM(folder, weight_cache_dir=tmp_path, **on_demand) as llm:
        assert same_bits(llm.logits(TOKENS, prompt_len=30), expected)
        assert llm.stats().weight_cache_misses >= len(DAMAGE) - 1
    assert "is not used, and is computed again" in capfd.readouterr().err
    run(folder, tmp_path)
    assert run(folder, tmp_path)[1:] == (len(files), 0)
    assert files_in(tmp_path) == sorted([*files, foreign])


def test_a_worker_that_is_killed_while_it_writes_leaves_nothing_wrong(written, tmp_path):
    shutil.copy(written("mixtral")[0] / "config.json", tmp_path)
    edit_config(tmp_path, hidden_size=384, intermediate_size=2048)
    cache, options = tmp_path / "cache", {"load_format": "dummy"}
    with ThreadPoolExecutor() as pool:
        doomed = pool.submit(run, tmp_path, cache, **options)
        wait_until(lambda: doomed.done() or any(cache.glob("*/*.part")))
        for worker in psutil.Process().children():
            if worker.name() == "moiety-worker":
                worker.kill()
        with pytest.raises(moiety.RankError):
            doomed.result()
    assert same_bits(run(tmp_path, cache, **options)[0], run(tmp_path, **options)[0])
    assert not any(cache.glob("*/*.part"))


def test_a_full_or_read_only_disk_costs_one_warning(mixtral, tmp_path, capfd):
    folder, expected = mixtral
    with small_disk(cache := tmp_path / "disk", 600_000) as make_read_only:
        assert same_bits(run(folder, cache)[0], expected)
        assert capfd.readouterr().err.count("No space left") == 1
        kept = len(files_in(cache))
        make_read_only()
        logits, hits, misses = run(folder, cache)
        assert same_bits(logits, expected)
        assert hits == kept > 0 and misses > 0
        assert capfd.readouterr().err.count("Read-only file system") == 1


def test_a_folder_that_is_deleted_is_made_again(mixtral, tmp_path):
    folder, expected = mixtral
    with LLM(folder, weight_cache_dir=(cache := tmp_path / "a" / "b"), expert_memory_bytes=200_000) as llm:
        shutil.rmtree(tmp_path / "a")
        assert same_bits(llm.logits(TOKENS, prompt_len=30), expected)
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache.rglob("*")} == {0o700, 0o600}


def test_engines_share_a_folder(mixtral, tmp_path):
    folder, expected = mixtral
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda dp: run(folder, tmp_path, data_parallel_size=dp), [1, 2, 1]))
    assert all(same_bits(logits, expected) for logits, _, _ in results)
    assert run(folder, tmp_path)[2] == 0


def test_nothing_is_taken_from_another_checkpoint_quantisation_layout_or_build(
    copy_of, tmp_path, monkeypatch
):
    folder, cache = copy_of("mixtral"), tmp_path / "cache"

    def assert_starts_cold(**options):
        logits, hits, _ = run(folder, cache, **options)
        assert hits == 0
        assert same_bits(logits, run(folder, **options)[0])

    assert_starts_cold()
    files = files_in(cache)
    # The same size, and even the same time.
    before = (folder / "model.safetensors").stat()
    overwrite(folder, flip_a_weight_of("w2.weight"))
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_starts_cold()
    edit_config(folder, rms_norm_eps=0.1)
    assert_starts_cold()
    with another_build(tmp_path, monkeypatch):
        assert_starts_cold()
    assert files_in(cache) == files  # Each took the place of the last.
    for options in ({"quantization": "int8"}, {"quantization": "int4"}, {"tensor_parallel_size": 2}):
        assert_starts_cold(**options)
    monkeypatch.setenv("MOIETY_ISA", "portable")
    assert_starts_cold(quantization="int4")
