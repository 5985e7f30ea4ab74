"""Drafts as Python sees them: their settings, a grammar's drafts, and what is reported of them."""

import dataclasses
import inspect
import json

import pytest
from typer.testing import CliRunner

from moiety import LLM, InvalidArgumentError, SamplingParams, StructuredOutputsParams
from moiety.cli import app, benchmark
from moiety.engine.args import engine_options
from moiety.text.grammar import GrammarMatcher
from server_process import Server

EVERY_DRAFT = {"num_speculative_tokens": 7, "adaptive": False}
SCHEMA = {
    "type": "object",
    "properties": {"description": {"type": "string", "maxLength": 6}, "quantity": {"enum": [1, 22, None]}},
    "required": ["description", "quantity"],
    "additionalProperties": False,
}
STRUCTURES = {
    "schema": StructuredOutputsParams(json=SCHEMA),
    "forced to its end": StructuredOutputsParams(regex="[ab]{2} déjà vu [cd] and so to the end"),
    "endless": StructuredOutputsParams(regex="([ab], and then )+"),
}


@pytest.fixture(scope="module")
def plain(text_model):
    with LLM(text_model, threads=1, speculative_config=benchmark.NO_DRAFTS) as llm:
        yield llm


@pytest.fixture(scope="module")
def drafting(text_model):
    with LLM(text_model, threads=1, speculative_config=EVERY_DRAFT) as llm:
        yield llm


def settings(value):
    config = engine_options({"speculative_config": value}).speculative_config
    return config.method, config.num_speculative_tokens, config.adaptive


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, ("auto", None, True)),
        ({"method": None, "model": None}, ("auto", None, True)),
        ({"method": "suffix", "num_speculative_tokens": 5, "adaptive": False}, ("suffix", 5, False)),
        ('{"num_speculative_tokens": 0}', ("auto", 0, True)),
        ({"method": "qwen3_next_mtp"}, ("mtp", None, True)),
        ({"model": "ngram"}, ("ngram", None, True)),
        ({"model": "[ngram]", "method": "ngram"}, ("ngram", None, True)),
        ({"method": "suffix", "suffix_decoding_max_cached_requests": 0}, ("ngram", None, True)),
        ({"method": "suffix", "suffix_decoding_max_cached_requests": 9}, ("suffix", None, True)),
        ({"method": "mtp", "suffix_decoding_max_cached_requests": 0}, ("mtp", None, True)),
    ],
    ids=str,
)
def test_vllms_settings_are_read(value, expected):
    assert settings(value) == expected


def test_tuning_keys_cost_one_line_of_the_log(capsys, monkeypatch):
    tuning = {"prompt_lookup_max": 4, "suffix_decoding_max_tree_depth": 24, "disable_by_batch_size": 8}
    monkeypatch.delenv("MOIETY_LOG_LEVEL", raising=False)
    assert settings(tuning) == settings({})
    (line,) = capsys.readouterr().err.splitlines()
    assert all(word in line for word in [*tuning, "by measurement"])
    monkeypatch.setenv("MOIETY_LOG_LEVEL", "warning")
    settings(tuning)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"model": "owner/small"}, "no separate draft model"),
        ({"model": "ngram", "method": "mtp"}, "its method is 'mtp'"),
        ({"method": "eagle"}, "eagle"),
        ({"tokens": 3}, "unknown key 'tokens'"),
        ({3: 3}, "unknown key 3"),
        ("{method: ngram}", "not valid JSON"),
        ("[3]", "a JSON object"),
        (3, "a dict"),
        ({"method": 3}, "method is 3"),
        ({"adaptive": "no"}, "adaptive is 'no'"),
        *(({"num_speculative_tokens": n}, "num_speculative_tokens") for n in ("3", 2.5, True, -1, 64, 2**70)),
    ],
    ids=str,
)
def test_bad_settings_are_refused_with_their_cause(text_model, value, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        LLM(text_model, speculative_config=value)


def test_drafts_are_on_by_default(text_model, plain, drafting):
    assert inspect.signature(LLM).parameters["speculative_config"].default is None
    with LLM(text_model, threads=1, skip_tokenizer_init=True) as llm:
        assert llm.engine.max_draft_tokens > 0
    assert (plain.engine.max_draft_tokens, drafting.engine.max_draft_tokens) == (0, 7)


def test_plan_reads_the_flag(text_model):
    assert json.loads(run("plan", text_model, "--json", "--speculative-config", '{"model": "ngram"}').stdout)
    with pytest.raises(InvalidArgumentError, match="not valid JSON"):
        run("plan", text_model, "--speculative-config", "ngram")


@pytest.mark.parametrize(("flags", "expected"), [([], False), (["--speculative-config", "{}"], True)])
def test_bench_drafts_only_if_asked(text_model, monkeypatch, flags, expected):
    limits = []

    def measure(engine, _):
        limits.append(engine.max_draft_tokens)
        return benchmark.Speeds(1, 1, 1)

    monkeypatch.setattr(benchmark, "measure", measure)
    run("bench", text_model, "--threads", 1, *flags)
    assert [limit > 0 for limit in limits] == [expected]


def test_generate_reports_acceptance_if_there_were_drafts(text_model):
    words = ["generate", text_model, "--prompt", "ab" * 20, "--temperature", 0, "--max-tokens", 100]
    drafted, undrafted = (
        run(*words, "--ignore-eos", "--threads", 1, "--speculative-config", json.dumps(config))
        for config in (EVERY_DRAFT, benchmark.NO_DRAFTS)
    )
    assert drafted.stdout == undrafted.stdout
    assert "draft tokens accepted]" in drafted.stderr
    assert "draft" not in undrafted.stderr


@pytest.mark.parametrize(
    ("pattern", "guess", "expected"),
    [
        ("abc[xy]+", "", "abc"),
        ("abc[xy]+", "abcxy", "abcxy"),
        ("abc[xy]+", "aZcxy", "abc"),  # The draft has left the guess.
        ("[xy]+", "xyZx", "xy"),
        ("[xy]--[xy]+", "y", "y--"),
        ("[xy]+", "", ""),
        ("abc", "", "ab"),  # The last token would complete the grammar.
        ("[xy]+", "x</s>x", "x"),
        ("abcdefghij", "", "abcdef"),
    ],
)
def test_a_grammars_draft_is_forced_or_guessed(plain, pattern, guess, expected):
    def encode(text):
        return plain.tokenizer.encode(text, 100, add_special=False) if text else []

    matcher = GrammarMatcher.start(plain.vocabulary, StructuredOutputsParams(regex=pattern))
    tokens, masks = matcher.draft(encode(guess), 6, plain.engine.end_tokens)
    assert tokens == encode(expected)
    for token, mask in zip(tokens, masks, strict=True):
        matcher.advance(token)
        assert matcher.allowed == mask


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_drafts_change_nothing_under_a_grammar(plain, drafting, structure, temperature):
    params = SamplingParams(
        n=3,
        seed=1,
        temperature=temperature,
        frequency_penalty=0.3,
        max_tokens=90,
        logprobs=2,
        structured_outputs=STRUCTURES[structure],
    )
    before = drafting.stats().accepted_tokens
    assert drafting.generate("Hi", params) == plain.generate("Hi", params)
    assert drafting.stats().accepted_tokens > before


def test_a_completion_may_end_anywhere_in_a_draft(plain, drafting):
    base = SamplingParams(seed=1, max_tokens=40, logprobs=1, structured_outputs=STRUCTURES["endless"])
    endings = [
        *({"max_tokens": count} for count in range(1, 12)),
        *({"stop": stop} for stop in (",", "nd t", "then")),
        {"stop": "nd", "include_stop_str_in_output": True},
        {"stop_token_ids": plain.tokenizer.encode("d", 100, add_special=False)},
    ]
    params = [dataclasses.replace(base, **ending) for ending in endings]
    assert drafting.generate(["Hi"] * len(params), params) == plain.generate(["Hi"] * len(params), params)

    chunks = list(drafting.stream("Hi", base))
    assert max(len(chunk.token_ids) for chunk in chunks) > 1
    assert "".join(chunk.text for chunk in chunks) == plain.generate("Hi", base)[0].outputs[0].text


def test_the_server_counts_tokens_and_drafts(text_model, plain):
    draws = {"seed": 1, "max_tokens": 90, "temperature": 1}
    params = SamplingParams(**draws, structured_outputs=STRUCTURES["schema"])
    expected = plain.generate("Hi", params)[0].outputs[0]
    response_format = {"type": "json_schema", "json_schema": {"name": "item", "schema": SCHEMA}}
    with Server(text_model, "--threads", 1, "--speculative-config", json.dumps(EVERY_DRAFT)) as server:
        answer = server.json("/v1/completions", {"prompt": "Hi", "response_format": response_format} | draws)
        assert answer["choices"][0]["text"] == expected.text
        assert answer["usage"]["completion_tokens"] == len(expected.token_ids)
        assert server.metric("vllm:generation_tokens_total") == len(expected.token_ids)
        assert server.metric("vllm:request_time_per_output_token_seconds_count") == 1

        stats = server.json("/status")["stats"]
        assert 0 < stats["drafts"] < stats["accepted_tokens"] <= stats["draft_tokens"]
        for name in ("drafts", "draft_tokens", "accepted_tokens"):
            assert server.metric(f"vllm:spec_decode_num_{name}_total") == stats[name]
        by_position = [
            server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position=str(position))
            for position in range(7)
        ]
        assert sum(by_position) == stats["accepted_tokens"]
        assert by_position == sorted(by_position, reverse=True)
