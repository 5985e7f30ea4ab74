"""Whatever a grammar lets the model write, the parser reads back as valid."""

import random
import re
from functools import cache

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from moiety import InvalidArgumentError
from moiety.text.parsers import Tool, choose_output_parser
from moiety.text.parsers.formats import CALL_FORMATS
from reply_reading import SAMPLE_TOOLS, output_parser_of, read_pieces, strict_json
from reply_samples import SAMPLES

END = 256
ANSWER = {
    "type": "object",
    "properties": {"said": {"$ref": "#/$defs/text"}},
    "required": ["said"],
    "additionalProperties": False,
    "$defs": {"text": {"type": "string"}},
}
PROPERTIES = {
    "text": {"type": "string"},
    "short": {"type": "string", "minLength": 2, "maxLength": 3},
    "unit": {"$ref": "#/$defs/unit"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "mixed": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 500, "maximum": 600}]},
    "tree": {"$ref": "#/$defs/tree"},
    "same": {"$ref": "#/properties/mixed"},
    "flag": {"type": "boolean"},
}
DEFINITIONS = {
    "unit": {"enum": ["1", "true", " °C\n"]},
    "tree": {
        "type": "array",
        "items": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "string"}]},
        "maxItems": 2,
    },
}
TOOLS = [
    Tool("get", {}),
    Tool("get_all", {"properties": PROPERTIES, "required": ["text", "unit"], "$defs": DEFINITIONS}),
    Tool("answer", {"$ref": "#/$defs/top", "$defs": {"top": ANSWER, **ANSWER["$defs"]}}),
    Tool("map", {"type": "object", "additionalProperties": {"type": "boolean"}}),
]
both_tokenizers = pytest.mark.parametrize("special", [True, False], ids=["special", "plain"])


@cache
def vocabulary_of(markers):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", *markers])
    return LLTokenizer(tokenizer.to_str(), eos_token=END, slices=[])


def matcher_of(output_parser, special, prompt="", **wanted):
    vocabulary = vocabulary_of(output_parser.markers if special else ())
    matcher = LLMatcher(vocabulary, output_parser.grammar(prompt, vocabulary, **wanted), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher, vocabulary


def admits(output_parser, text, special=True, prompt="", **wanted):
    matcher, vocabulary = matcher_of(output_parser, special, prompt, **wanted)
    return matcher.consume_tokens(vocabulary.tokenize_str(text)) and matcher.is_accepting()


def walk(matcher, vocabulary, phrases, rng):
    """Random tokens, and as much of random phrases as the grammar takes: markers too, spelled out."""
    matcher, tokens = matcher.deep_copy(), []
    for _ in range(5000):
        phrase = rng.choice(phrases)
        step = rng.choice(
            [vocabulary.tokenize_str(phrase), [t for c in phrase for t in vocabulary.tokenize_str(c)]]
        )
        step = step[: matcher.validate_tokens(step)] if rng.random() < 0.7 else []
        if not step:
            step = [rng.choice([token for token, bias in enumerate(matcher.compute_logit_bias()) if bias])]
        assert not matcher.is_error(), matcher.get_error()
        if step == [END]:
            return vocabulary.decode_str(tokens)
        matcher.consume_tokens(step)
        tokens += step
    raise AssertionError(f"no end to {vocabulary.decode_str(tokens)!r}")


@both_tokenizers
@pytest.mark.parametrize("name", CALL_FORMATS)
def test_random_walks_are_read_back_as_valid(name, special, walks=4):
    output_parser, rng = output_parser_of(name), random.Random(name)
    ends = ["\n</parameter>\n", "</｜DSML｜parameter>\n", "</arg_value>\n", "<|end|><|start|>assistant"]  # noqa: RUF001
    phrases = [*output_parser.markers, *ends, *'""]}>', '":', "null", "12", "\n"]
    phrases += ["</parameter>\n"] if name == "minimax_m2" else []
    opened, closed = {
        "gemma4": ("<|channel>thought\n", "<channel|>"),
        "openai": ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    }.get(name, ("<think>\n", "</think>"))
    schemas = {tool.name: tool.parameters for tool in TOOLS}
    for prompt, wanted in [
        ("", {"tools": TOOLS}),
        (opened, {"tools": TOOLS[1:2], "parallel": False}),
        (closed, {"tools": TOOLS, "answer": ANSWER}),
        ("", {"answer": ANSWER}),
    ]:
        matcher, vocabulary = matcher_of(output_parser, special, prompt, **wanted)
        for _ in range(walks):
            text = walk(matcher, vocabulary, phrases, rng)
            reply = read_pieces(output_parser, [text], TOOLS, prompt)
            if reply.calls:
                assert "tools" in wanted and not reply.content, text
                assert wanted.get("parallel", True) or len(reply.calls) == 1
                for tool, arguments in reply.calls:
                    jsonschema.Draft202012Validator(schemas[tool]).validate(strict_json(arguments))
            else:
                jsonschema.Draft202012Validator(wanted["answer"]).validate(strict_json(reply.content))


@both_tokenizers
@pytest.mark.parametrize("name", CALL_FORMATS)
def test_the_grammar_admits_the_models_own_spelling(name, special):
    output_parser = output_parser_of(name)
    preamble = "<|start|>assistant<|channel|>commentary<|message|>Let me look.<|end|>"
    text = SAMPLES[name][0].replace(preamble, "").replace("\n\nLet me look.", "").replace("Let me look.", "")
    wanted = {"prompt": "<|think|>", "tools": SAMPLE_TOOLS}  # The cue with which Gemma reasons.
    assert admits(output_parser, text.lstrip(), special, **wanted)
    assert not admits(output_parser, text.lstrip().replace("city", "town"), special, **wanted)
    assert admits(output_parser, text.lstrip(), special, **wanted, parallel=False) == (name == "openai")


@both_tokenizers
@pytest.mark.parametrize("name", CALL_FORMATS)
def test_free_text_holds_only_the_calls_to_their_schemas(name, special):
    output_parser, rng = output_parser_of(name), random.Random(name)
    preamble = "<|start|>assistant<|channel|>commentary<|message|>Let me look.<|end|>"
    text = SAMPLES[name][0].replace(preamble, "").lstrip()
    wanted = {"prompt": "<|think|>", "tools": SAMPLE_TOOLS, "free_text": True}
    assert admits(output_parser, text, special, **wanted)
    assert not admits(output_parser, text.replace("city", "town"), special, **wanted)
    key = "town" if CALL_FORMATS[name].quote else "@名[0]"
    loose = [Tool(tool.name, tool.parameters, is_strict=False) for tool in SAMPLE_TOOLS]
    assert admits(output_parser, text.replace("city", key), special, **wanted | {"tools": loose})
    plain = "<|channel|>final<|message|>" * (name == "openai") + 'No <call> is {"due"}.\n'
    assert admits(output_parser, plain, special, **wanted)

    calls = CALL_FORMATS[name]
    phrases = [*output_parser.markers, *calls.opens, *calls.closes, calls.first, *'""]}>', '":', "\n"]
    phrases += calls.tags.value_ends if calls.tags else ()
    matcher, vocabulary = matcher_of(output_parser, special, tools=TOOLS[:1], free_text=True)
    for _ in range(4):
        for call in read_pieces(output_parser, [walk(matcher, vocabulary, phrases, rng)], TOOLS).calls:
            assert (call[0], strict_json(call[1])) == ("get", {})


def test_glm_47_writes_no_newlines():
    text = "</think><tool_call>get_weather<arg_key>city</arg_key><arg_value>Bern</arg_value></tool_call>"
    for name in (None, "glm45", "glm47"):
        output_parser = choose_output_parser("", "<think><arg_key></arg_key><arg_value>", name)
        assert admits(output_parser, text, prompt="<think>", tools=SAMPLE_TOOLS)


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({}, ["«a»", "[1,{b:[«c»]}]", "null"], ["a", '"a"']),
        ({"type": "string", "maxLength": 1}, ["«»", "«a»"], ["«ab»", "1"]),
        ({"enum": ["a", None]}, ["«a»", "null"], ["«b»"]),
        ({"type": ["string", "null"], "const": "a"}, ["«a»"], ["null"]),
        ({"enum": [1, "a"]}, ["1", '"a"'], ["2", "«a»"]),
        ({"type": "integer", "minimum": 2}, ["2"], ["1", "2.5"]),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}], "minimum": 2}, ["2", "null"], ["1"]),
        ({"type": "array", "minItems": 1, "maxItems": 2}, ["[1]", "[1,«a»]"], ["[]", "[1,2,3]"]),
        ({"type": "array", "maxItems": 1}, ["[]", "[1]"], ["[1,2]"]),
        ({"type": "string", "pattern": "^a+$"}, ['"aa"'], ['"b"', "«a»"]),
        (
            {"type": "object", "properties": {"c": {}, "B": {}, "a:": {}}, "required": ["B"]},
            ["{B:1}", '{"a:":1,B:1,c:1}'],
            ["{}", "{c:1}", "{,B:1}", "{B:1,}"],
        ),
        ({"$ref": "#"}, ["{a:{a:{}}}"], ["{b:1}", "1"]),
    ],
)
def test_gemma_writes_its_own_spelling_where_that_can_be_enforced(schema, right, wrong):
    tools = [Tool("f", {"type": "object", "properties": {"a": schema}})]
    for value in right + wrong:
        text = "<|tool_call>call:f{a:" + re.sub("[«»]", '<|"|>', value) + "}<tool_call|>"
        assert admits(output_parser_of("gemma4"), text, tools=tools) == (value in right), value


def test_whitespace_is_bounded_whatever_the_schema_asks():
    output_parser, schema = (
        choose_output_parser("olmoe", ""),
        {**ANSWER, "x-guidance": {"whitespace_flexible": True}},
    )
    assert admits(output_parser, '{"said": "a"}', answer=schema)
    for text in [' {"said": "a"}', '{"said":  "a"}', '{"said": "a"} ']:
        assert not admits(output_parser, text, answer=schema)


def test_reasoning_is_admitted_only_where_the_model_reasons():
    thought = "<think>a</think>1"
    assert admits(choose_output_parser("qwen3_moe", "</think>"), thought, answer={})
    assert not admits(
        choose_output_parser("qwen3_moe", "</think>"), thought, prompt="</think>\n\n", answer={}
    )
    assert not admits(choose_output_parser("qwen3_moe", "<tool_call>"), thought, answer={})
    cue = "Here is my thought process:"
    granite, thought = choose_output_parser("granitemoe", cue), f"{cue} a\nHere's my response: 1"
    assert admits(granite, thought, prompt=f"Start with '{cue}'.", answer={})
    assert not admits(granite, thought, answer={})


@pytest.mark.parametrize(
    ("output_parser", "parameters", "message"),
    [
        (choose_output_parser("olmoe", ""), {}, "no known format"),
        (output_parser_of("glm45"), {"minProperties": 1}, "'f' cannot be enforced"),
        (output_parser_of("qwen3_coder"), {"properties": {"a>b": {}}}, "'a>b'"),
    ],
)
def test_what_cannot_be_enforced_is_refused(output_parser, parameters, message):
    with pytest.raises(InvalidArgumentError, match=message):
        output_parser.grammar("", vocabulary_of(()), tools=[Tool("f", parameters)])
