"""vLLM's keywords, prompts and sampling fields, and scoring or resuming a reply with `prompt_len`."""

import io
import os
import signal
from dataclasses import replace

import numpy as np
import pytest
from tqdm import tqdm

import drafting
import moiety
from checkpoints import MODELS, assert_matches, edit_config, load_reference, random_tokens
from moiety import LLM, InvalidArgumentError, SamplingParams, StructuredOutputsParams, TokensPrompt

PROMPT = random_tokens(21)
DRAWS = SamplingParams(
    seed=5, max_tokens=50, ignore_eos=True, logprobs=2, frequency_penalty=0.7, repetition_penalty=1.1
)
HELLO = [{"role": "user", "content": "Hello"}]


def reply(llm, prompt=PROMPT, params=DRAWS, **fields):
    return llm.generate(TokensPrompt(prompt_token_ids=prompt, **fields), params)[0].outputs[0]


@pytest.fixture(scope="module")
def llm(text_model):
    with LLM(text_model) as opened:
        yield opened


@pytest.mark.parametrize("name", MODELS)
def test_a_reply_is_scored_and_resumed_with_the_bits_that_it_was_drawn_with(name, written):
    with LLM(written(name)[0], max_num_batched_tokens=33) as llm:
        drawn = reply(llm)
        whole = TokensPrompt(prompt_token_ids=PROMPT + drawn.token_ids, prompt_len=len(PROMPT))
        (scored,) = llm.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=2))
        assert scored.prompt_logprobs[len(PROMPT) :] == drawn.logprobs
        llm.reset_prefix_cache()
        rest = reply(
            llm, PROMPT + drawn.token_ids[:30], replace(DRAWS, max_tokens=20), prompt_len=len(PROMPT)
        )
        assert (rest.token_ids, rest.logprobs) == (drawn.token_ids[30:], drawn.logprobs[30:])


def test_a_resumed_stream_goes_on_in_its_grammar_its_character_and_its_stop_string(llm):
    structure = StructuredOutputsParams(regex="[a-z]{3}€€€ STO[a-z]€ STOP!")
    params = SamplingParams(seed=1, max_tokens=40, structured_outputs=structure, stop="STOP")
    whole = reply(llm, params=params)
    assert (whole.text[-2:], whole.stop_reason) == ("€ ", "STOP")
    ids = whole.token_ids
    for cut in range(1, len(ids)):
        rest = reply(llm, PROMPT + ids[:cut], params, prompt_len=len(PROMPT))
        said = llm.tokenizer.decode(ids[:cut]).rstrip("\ufffd")
        said = (
            said.removesuffix("STO").removesuffix("ST").removesuffix("S")
            if said.endswith((" S", " ST", " STO"))
            else said
        )
        assert (said + rest.text, rest.token_ids) == (whole.text, ids[cut:])


def test_a_reply_is_resumed_within_a_run_of_wide_characters(llm):
    params = SamplingParams(max_tokens=40, structured_outputs=StructuredOutputsParams(regex="€{4}"))
    ids = reply(llm, params=params).token_ids
    for cut in range(1, 12):
        assert reply(llm, PROMPT + ids[:cut], params, prompt_len=len(PROMPT)).text == "€" * (4 - cut // 3)


def plain_greedy(llm, count, is_allowed):
    tokens = []
    for _ in range(count):
        logits = llm.logits(PROMPT + tokens, len(PROMPT))[-1]
        tokens.append(next(int(t) for t in np.argsort(-logits, kind="stable") if is_allowed(tokens, t)))
    return tokens


def test_restrictions_agree_with_a_plain_loop_also_with_drafts_and_a_kill(text_model):
    with LLM(text_model, data_parallel_size=2, speculative_config=drafting.fixed(5)) as llm:
        a, b, c, d = llm.tokenizer.encode("abcd", 4, add_special=False)
        words = ["aa", "bb", "cc", "abc", "cba", "d"]

        def is_allowed(tokens, token):
            text = llm.tokenizer.decode([*tokens, token])
            return token in (a, b, c, d) and not text.endswith(tuple(words))

        expected = plain_greedy(llm, 60, is_allowed)
        params = SamplingParams(temperature=0, max_tokens=60, allowed_token_ids=[d, c, b, a], bad_words=words)
        assert reply(llm, params=params).token_ids == expected
        assert llm.stats().accepted_tokens > 0
        long = replace(params, max_tokens=900)
        tokens = []
        for chunk in llm.stream({"prompt_token_ids": PROMPT}, long):
            if not tokens:
                os.kill(llm.ranks()[0].pid, signal.SIGKILL)
            tokens += chunk.token_ids
        assert tokens == reply(llm, params=long).token_ids
        assert tokens[:60] == expected


def test_min_tokens_holds_off_every_kind_of_stop(llm):
    (x,) = llm.tokenizer.encode("x", 1, add_special=False)
    for stop, eager in (({}, llm.engine.end_tokens[0]), ({"stop_token_ids": [x]}, x), ({"stop": "x"}, x)):
        for least in (0, 7):
            output = reply(llm, params=SamplingParams(min_tokens=least, logit_bias={eager: 100}, **stop))
            assert (len(output.token_ids), output.finish_reason) == (least + 1, "stop")


@pytest.mark.parametrize(("least", "text"), [(3, "a"), (4, "aENDb")])
def test_a_stop_string_counts_if_it_ends_after_min_tokens(llm, least, text):
    structure = StructuredOutputsParams(choice=["aENDbENDc"])
    assert (
        reply(llm, params=SamplingParams(min_tokens=least, stop="END", structured_outputs=structure)).text
        == text
    )


def test_the_default_parameters_come_as_a_copy(llm):
    llm.get_default_sampling_params().max_tokens = 3
    assert llm.get_default_sampling_params() == SamplingParams()


def test_a_choice_is_one_of_its_texts(llm):
    texts = ["a.b", "a|b", "", "é/\n\\", "a.b and more"]
    params = SamplingParams(
        n=60, seed=0, max_tokens=30, structured_outputs=StructuredOutputsParams(choice=texts)
    )
    assert {output.text for output in llm.generate("x", params)[0].outputs} == set(texts)


def test_truncation_keeps_a_prompts_end(llm):
    (short,) = llm.generate("tail", DRAWS)
    (cut,) = llm.generate("x" * 100_000 + "tail", replace(DRAWS, truncate_prompt_tokens=4))
    assert (cut.prompt_token_ids, cut.outputs) == (short.prompt_token_ids, short.outputs)
    long = [{"role": "user", "content": "x" * 100_000}]
    (filled,) = llm.chat(long, replace(DRAWS, truncate_prompt_tokens=-1))
    assert len(filled.prompt_token_ids) + len(filled.outputs[0].token_ids) == llm.engine.max_model_len


@pytest.mark.parametrize(
    ("fields", "params", "words"),
    [
        ({"prompt_len": 22}, {}, "prompt_len is 22"),
        ({"prompt_len": "1"}, {}, "prompt_len is '1'"),
        ({"prompt_len": 1}, {"truncate_prompt_tokens": 5}, "cannot be used with prompt_len"),
        ({"prompt_len": 1}, {"structured_outputs": StructuredOutputsParams(regex="a")}, "cannot be followed"),
        ({"cache_salt": 5}, {}, "cache_salt is 5"),
        ({}, {"min_tokens": 17}, "min_tokens is 17"),
        ({}, {"allowed_token_ids": []}, "allowed_token_ids is empty"),
        ({}, {"allowed_token_ids": [258]}, "258 in allowed_token_ids"),
        ({}, {"bad_words": [""]}, "bad_words"),
        ({}, {"bad_words": ["x" * 200]}, "tokens in a bad word"),
        ({}, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens is 0"),
        ({}, {"structured_outputs": StructuredOutputsParams(choice=[])}, "choice must be"),
        ({}, {"allowed_token_ids": [7], "stop_token_ids": [7], "min_tokens": 1}, "no token is allowed"),
    ],
)
def test_a_field_that_cannot_work_is_named(llm, fields, params, words):
    with pytest.raises(InvalidArgumentError, match=words):
        reply(llm, params=SamplingParams(**params), **fields)


def test_a_salt_or_a_reset_keeps_prefixes_and_drafts_apart(written, tmp_path):
    def found(llm, **fields):
        before = llm.stats().accepted_tokens
        (result,) = llm.generate({"prompt_token_ids": random_tokens(70), **fields}, DRAWS)
        return result.num_cached_tokens, llm.stats().accepted_tokens - before > 20

    options = {"model": written("mixtral")[0], "speculative_config": drafting.fixed(5)}
    with LLM(**options) as llm:
        for salt in ("", "ours", "theirs"):
            assert [found(llm, cache_salt=salt) for _ in range(2)] == [(0, False), (64, True)]
        assert llm.reset_prefix_cache()
        assert [found(llm), found(llm)] == [(0, False), (64, True)]
    for salt, cached in (("ours", 0), ("ours", 64), ("theirs", 0), ("", 0)):
        with LLM(**options, kv_cache_dir=tmp_path) as llm:
            assert found(llm, cache_salt=salt)[0] == cached


def test_a_vllm_script_runs(text_model, capfd):
    keywords = {"dtype": "bfloat16", "max_model_len": "0.5K", "load_format": "safetensors", "seed": 3}
    ignored = {"gpu_memory_utilization": 0.9, "enforce_eager": True, "tokenizer_mode": "auto"}
    runs = []
    for _ in range(2):
        with LLM(text_model, **keywords, **ignored, override_generation_config={"max_new_tokens": 5}) as llm:
            shown = io.StringIO()
            runs.append(llm.generate(["a", "a"], use_tqdm=lambda **options: tqdm(**options, file=shown)))  # noqa: B023
            assert "2/2" in shown.getvalue()
            assert llm.engine.max_model_len == 512
            text = llm.get_tokenizer().apply_chat_template(HELLO, tokenize=False)
            assert llm.chat(HELLO, add_generation_prompt=False)[0].prompt == text
            begun = [*HELLO, {"role": "assistant", "content": "Hi th"}]
            assert llm.chat(begun, continue_final_message=True)[0].prompt.endswith("assistant: Hi th")
    first, second = runs[0]
    assert runs[0] == runs[1] and first != second
    assert [first.request_id, second.request_id, len(first.outputs[0].token_ids)] == ["0", "1", 5]
    assert capfd.readouterr().err.count("gpu_memory_utilization, enforce_eager, tokenizer_mode\n") == 2
    assert moiety.__version__.count(".") == 2


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"enable_lora": True}, "enable_lora is not supported"),
        ({"enable_return_routed_experts": True}, "routed_experts is not supported"),
        ({"tokenizer_mode": "mistral"}, "tokenizer_mode is 'mistral'"),
        ({"dtype": "float16"}, "dtype is 'float16'"),
        ({"quantization": "awq"}, "not stored in that format"),
        ({"max_model_len": "4 apples"}, "a size such as 32k"),
        ({"hf_overrides": "[1]"}, "hf_overrides"),
        ({"override_generation_config": {"num_beams": 2}}, "'num_beams'"),
    ],
)
def test_a_keyword_that_would_change_a_result_is_refused(text_model, keywords, words):
    with pytest.raises(InvalidArgumentError, match=words):
        LLM(text_model, **keywords)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_scaling": YARN}, YARN),
        ({"rope_parameters": YARN}, YARN),
        ({"rope_theta": 50.0}, {"rope_theta": 50.0}),
    ],
)
def test_overrides_are_as_if_the_config_had_them(overrides, rope, written, copy_of):
    original, model = written("qwen3_moe")
    edited = copy_of("qwen3_moe")
    edit_config(edited, rope_parameters=model.config.rope_parameters | rope, num_experts_per_tok=1)
    options = {"dtype": "float32", "data_parallel_size": 2}
    with LLM(original, **options, hf_overrides=overrides | {"num_experts_per_tok": 1}) as llm:
        assert_matches(llm, load_reference(edited))


def test_overrides_reach_the_text_model_of_a_multimodal_one(written):
    for overrides in ({"max_position_embeddings": 77}, {"text_config": {"max_position_embeddings": 77}}):
        with LLM(written("gemma4")[0], hf_overrides=overrides) as llm:
            assert llm.engine.max_model_len == 77
    with pytest.raises(InvalidArgumentError, match="for each type of layer"):
        LLM(written("gemma4")[0], hf_overrides={"rope_scaling": YARN})
