"""Reading replies, and the choice of an output parser."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import re
from itertools import pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moiety import InvalidArgumentError
from moiety.text.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS, Content, Tool, choose_output_parser
from moiety.text.parsers.formats import CALL_FORMATS
from moiety.text.parsers.json_text import is_json
from reply_reading import (
    SAMPLE_TOOLS,
    after_reasoning,
    join,
    output_parser_of,
    read,
    read_pieces,
    strict_json,
)
from reply_samples import SAMPLES

TAGGED = ("deepseek_v32", "deepseek_v4", "glm45", "glm47", "minimax_m2", "qwen3_coder")
every_format = pytest.mark.parametrize("name", CALL_FORMATS)


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


@every_format
def test_the_sample_is_read(name):
    text, *expected = SAMPLES[name]
    assert list(read(output_parser_of(name), text)) == expected


@every_format
def test_a_reply_cut_short_gives_a_start_of_the_whole(name):
    text, reasoning, _, calls = SAMPLES[name]
    output_parser = output_parser_of(name)
    for length in range(len(text)):
        parser = output_parser.parser("", SAMPLE_TOOLS)
        reply = join(parser.add(text[:length]) + parser.cut())
        assert reasoning.startswith(re.sub(r"\s*(<.?)?$", "", reply.reasoning))
        assert not any(marker in reply.content for marker in output_parser.markers)
        assert [call[0] for call in reply.calls] == [call[0] for call in calls[: len(reply.calls)]]
        for (_, arguments), (_, whole) in zip(reply.calls, calls, strict=False):
            assert arguments.startswith("{")
            assert strict_json(arguments) == whole if is_json(arguments) else parser.is_cut_in_call
    parser = output_parser.parser("", SAMPLE_TOOLS)
    parser.add(text)
    assert (parser.cut(), parser.is_cut_in_call) == ([], False)


@pytest.mark.parametrize(
    ("name", "stop", "is_whole"),
    [
        ("hermes", "</tool_call>", True),
        ("glm45", "</tool_call>", True),
        ("qwen3_coder", "</function>", True),
        ("gemma4", "<tool_call|>", True),
        ("gemma4", "days", False),
        ("glm45", "</arg_value>", False),
        ("glm45", "<arg_key>", False),
        ("hermes", '"arguments"', False),
    ],
)
def test_a_stop_string_completes_a_call_only_if_it_is_the_calls_end(name, stop, is_whole):
    parser = output_parser_of(name).parser("", SAMPLE_TOOLS)
    calls = join(parser.add(SAMPLES[name][0].partition(stop)[0]) + parser.cut(stop)).calls
    assert (any(is_json(arguments) for _, arguments in calls), parser.is_cut_in_call) == (
        is_whole,
        not is_whole,
    )


@pytest.mark.parametrize("name", sorted(set(CALL_FORMATS) - {"gemma4", "openai", *TAGGED}))
@pytest.mark.parametrize("city", ['5" wide', '5"', 'the "big" one', "C:\\"])
def test_a_stray_quote_spoils_only_its_own_call(name, city):
    if city == "C:\\" and name in ("granite", "mistral"):
        return  # In a list, no marker shows where the next call starts.
    text, _, content, calls = SAMPLES[name]
    text = text.replace('"Zürich", "days": 3', f'"{city}"')
    reply = read_pieces(output_parser_of(name), [text])
    assert reply == read_pieces(output_parser_of(name), text)
    (_, broken), (second, arguments) = reply.calls
    assert broken.startswith(f'{{"city": "{city}"}}') and "<" not in broken
    assert (reply.content, (second, strict_json(arguments))) == (content, calls[1])


@pytest.mark.parametrize("name", sorted(set(CALL_FORMATS) - {"openai"}))
def test_prose_about_markers_comes_back_whole(name):
    output_parser, form = output_parser_of(name), CALL_FORMATS[name]
    markers = {*form.opens, *form.closes, *form.tokens, *form.name_ends}
    shapes = [
        "Use {} and {} here.",
        "A `{}` or\n\n{}",
        "So {}{} [1] x",
        'Say {}{{"a": 1}} {} ',
        "See {}\n{}\n",
    ]
    for shape, first, second in product(shapes, markers, markers):
        text = shape.format(first, second)
        assert read(output_parser, text) == ("", text, [])
    prose = f"Write {form.opens[0]} like so."
    assert join(output_parser.parser("", SAMPLE_TOOLS).add(prose)).content == prose
    text, _, content, calls = SAMPLES[name]
    assert read(output_parser, prose + after_reasoning(text).lstrip()) == ("", prose + content, calls)


@every_format
def test_strings_stream(name):
    text = SAMPLES[name][0]
    reply = join(output_parser_of(name).parser("", SAMPLE_TOOLS).add(text[: text.index("rich")]))
    assert reply.calls == [("get_weather", '{"city": "Zü')]


@every_format
@examples(25)
@given(data=st.data())
def test_garbage_is_read_the_same_wherever_it_is_cut(name, data):
    output_parser = output_parser_of(name)
    parts = re.findall(r"<[^<>]*>|\w+|.", SAMPLES[name][0], re.DOTALL)
    noise = [*parts, *output_parser.markers, "\\", "NaN", "\\ud800", "<", " ", "]", "{", '"']
    random = data.draw(st.randoms(use_true_random=True))
    for damage in (0.02, 0.1, 1):
        text = "".join(
            "".join(random.choices(noise, k=random.randrange(3))) if random.random() < damage else part
            for part in parts
        )
        cuts = sorted(random.choices(range(len(text) + 1), k=random.randrange(40)))
        prompt, tools = random.choice(["", "<think>", "</think>"]), random.choice([SAMPLE_TOOLS] * 5 + [[]])
        reply = read_pieces(output_parser, [text], tools, prompt)
        pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        assert read_pieces(output_parser, pieces, tools, prompt) == reply
        cut_short = [
            read_pieces(output_parser, each, tools, prompt, is_cut=True) for each in (pieces, [text])
        ]
        assert cut_short[0] == cut_short[1]
        if name in ("gemma4", *TAGGED):
            assert all(isinstance(strict_json(call[1]), dict) for call in reply.calls)


@examples(200)
@given(st.lists(st.sampled_from([*'[]{}:, "\\-', '"a"', '"a":', "1", "0.5e3", "null", "NaN"]), max_size=7))
def test_json_is_what_the_json_module_says_it_is(tokens):
    for text in ("".join(tokens), '{"k": [' + "".join(tokens) + "]}", "{" + "".join(tokens) + "}"):
        try:
            strict_json(text)
        except ValueError:
            assert not is_json(text)
        else:
            assert is_json(text.rstrip())


@pytest.mark.parametrize("name", sorted(set(CALL_FORMATS) - {"openai"}))
def test_without_tools_the_markers_of_calls_are_content(name):
    text = after_reasoning(SAMPLES[name][0]).strip()
    assert read(output_parser_of(name), text, tools=[]) == ("", text, [])


@every_format
def test_a_marker_in_a_json_string_is_text(name):
    output_parser = output_parser_of(name)
    unquoted = [marker for marker in output_parser.markers if '"' not in marker]
    markers = " ".join([*unquoted, "</parameter>", "</｜DSML｜parameter>", "```"])
    text = SAMPLES[name][0].replace('["x"]', f'["{markers}"]').replace('"Zürich"', f'"{markers}"')
    text = text.replace('<|"|>x<|"|>', f'"{markers}"')
    assert markers in str(read(output_parser, text).calls)
    answer = f'{{"a": "\\"{markers}"}}'
    assert read(output_parser, answer) == ("", answer, [])


TIME = '{"name": "time", "arguments": {}}'
GLM_TIME = "<tool_call>time<arg_key>a</arg_key><arg_value>"


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", f"A \n<tool_call>{TIME}</tool_call>\nB<tool_call>{TIME}", "A\nB", [("time", {})] * 2),
        ("hermes", f'"Odd quote\n<tool_call>{TIME}</tool_call>', '"Odd quote', [("time", {})]),
        ("hermes", '<tool_call>{"arguments": {"name": "x"}, "name": "f"}', "", [("f", {"name": "x"})]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", {"a": 1})]),
        ("hermes", '<tool_call>{"name": "f", "parameters": {"a": 1}</tool_call>', "", [("f", {"a": 1})]),
        ("hermes", '<tool_call>{"name": "f"}</tool_call>', "", [("f", {})]),
        ("hermes", '<tool_call>{"nam": "f"}</tool_call>', None, []),
        ("hermes", "<tool_call>not JSON</tool_call>", None, []),
        ("hermes", "  1 < 2 <", "  1 < 2 <", []),
        ("hermes", "Wait.\n<tool_c", None, []),
        ("granite", f"<tool_call>[{TIME}]\n\n[1] Done.", "[1] Done.", [("time", {})]),
        ("granite", "<|tool_call|>[1, 2]", None, []),
        ("deepseek_v3", "```json\n{}\n```", "```json\n{}\n```", []),
        ("deepseek_v31", "<｜tool▁call▁begin｜>save_note<｜tool▁call▁end｜>", "", [("save_note", {})]),
        ("deepseek_v31", "<｜tool▁call▁begin｜>no name<｜tool▁sep｜>{}", None, []),
        ("glm45", "<tool_call>save_note</tool_call>", "", [("save_note", {})]),
        ("glm45", "<tool_call>name</tool_call>", None, []),
        ("glm45", f"{GLM_TIME} b </arg_value></tool_call>", "", [("time", {"a": " b "})]),
        ("glm45", "<tool_call>get_wea", None, []),
        (
            "qwen3_coder",
            "<function=f><parameter=a>\n\nb\n\n</parameter></function>",
            "",
            [("f", {"a": "\nb\n"})],
        ),
        ("qwen3_coder", "<function=f><parameter=a>\n1\n</function>\n</tool_call>", "", [("f", {"a": 1})]),
        ("openai", " to=functions.f<|channel|>commentary json<|message|>{}<|call|>", "", [("f", {})]),
        ("openai", "<|channel|>final<|message|>Hello.<|return|>", "Hello.", []),
        ("openai", "<|channel|>commentary to=functions.get_w", "to=functions.get_w", []),
        ("openai", "<|channel|>fin", "", []),
        ("openai", "No header at all", "No header at all", []),
    ],
)
def test_unusual_replies(name, text, content, calls):
    assert read(output_parser_of(name), text) == ("", text if content is None else content, calls)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{}", {}),
        (
            "{a:«»,b:[],c:{},d:-1.5e3,e:true,f:null}",
            {"a": "", "b": [], "c": {}, "d": -1500, "e": True, "f": None},
        ),
        ("{a:[[1,2],{b:«1»,c:[«x»,«y»]}],d:1}", {"a": [[1, 2], {"b": "1", "c": ["x", "y"]}], "d": 1}),
        ('{a:« {b:[",\\n\n}<tool_call|>»}', {"a": ' {b:[",\\n\n}<tool_call|>'}),
        ("{ a b : 1 ,\n«c:d»: «e», }", {"a b": 1, "c:d": "e"}),
        ('{"a": "b, \\"}", c: ["d"]}', {"a": 'b, "}', "c": ["d"]}),
        ("{a:None,b:12:30,c:NaN,d:}", {"a": None, "b": "12:30", "c": "NaN", "d": ""}),
        ("{a«b»c:d»}", {"a": "b", "c": "d"}),
        ("{a:[1,{b:2}", {"a": [1, {"b": 2}]}),
        ("{a:[1}", {"a": [1]}),
        ("{a:«b}", {"a": "b"}),
    ],
)
def test_gemmas_arguments_become_json(written, arguments):
    text = "<|tool_call>call:f" + re.sub("[«»]", '<|"|>', written) + "<tool_call|>"
    assert read(output_parser_of("gemma4"), text) == ("", "", [("f", arguments)])


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("left_open", range(4))
def test_a_parameter_may_be_left_open(name, left_open):
    text, *expected = SAMPLES[name]
    end = CALL_FORMATS[name].tags.end.strip()
    pieces = text.split(end)
    if left_open == 1:  # The end of a call that another follows could as well be a value's text.
        text = end.join(pieces[:2]) + text[text.rindex(end) + len(end) :]
        expected[2] = expected[2][:1]
    else:
        text = end.join(pieces[: left_open + 1]) + end.join(pieces[left_open + 1 :])
    # Qwen's end tag has a line of its own.
    text = text.replace("\n\n<parameter", "\n<parameter").replace("\n\n</function", "\n</function")
    assert list(read(output_parser_of(name), text)) == expected


@pytest.mark.parametrize("name", TAGGED)
def test_tags_that_start_no_missing_parameter_are_a_values_text(name):
    form = CALL_FORMATS[name]
    tags = " ".join(f"{form.tags.key}{key}{form.tags.before_text}" for key in ("city", "other"))
    city = f"a\n{tags}{form.closes[-1]} b {form.tags.key}"
    text = SAMPLES[name][0].replace("Zürich", city)
    assert read(output_parser_of(name), text).calls[0] == ("get_weather", {"city": city, "days": 3})


@pytest.mark.parametrize("name", [name for name in TAGGED if CALL_FORMATS[name].tags.end.endswith("\n")])
def test_a_missing_parameters_tag_within_a_line_is_a_values_text(name):
    tags = CALL_FORMATS[name].tags
    city = f"OPEN = '{tags.key}days{tags.before_text}'"
    text = SAMPLES[name][0].replace("Zürich", city)
    assert read(output_parser_of(name), text).calls[0] == ("get_weather", {"city": city, "days": 3})


@pytest.mark.parametrize("name", sorted(set(CALL_FORMATS) - {"openai", "kimi_k2"}))
def test_calls_end_an_unclosed_reasoning_only_if_they_end_the_reply(name):
    output_parser = choose_output_parser("", "", name, "qwen3")
    text, _, _, calls = SAMPLES[name]
    written = text[text.index(CALL_FORMATS[name].first[:8]) :]
    draft = f"Say {CALL_FORMATS[name].opens[0]}, as in\n{written}\nYes."
    for thought in ("Hm.", draft):
        assert read(output_parser, f"<think>{thought}\n{written}\n") == (thought, "", calls)
        assert read(output_parser, f"{thought}\n{written}", prompt="<think>") == (thought, "", calls)
    assert read(output_parser, f"<think>{draft}") == (draft, "", [])
    assert read(output_parser, f"<think>{written}</think>No.") == (written, "No.", [])
    assert read_pieces(output_parser, f"<think>{written}", is_cut=True).calls == []
    assert join(output_parser.parser("<think>", SAMPLE_TOOLS).add(draft)).reasoning == draft


def test_a_stop_at_a_calls_end_also_ends_an_unclosed_reasoning():
    parser = output_parser_of("hermes").parser("<think>", SAMPLE_TOOLS)
    events = parser.add('Hm.<tool_call>{"name": "save_note", "arguments": {}}') + parser.cut("</tool_call>")
    assert join(events) == ("Hm.", "", [("save_note", "{}")])


@pytest.mark.parametrize(
    ("parser", "prompt", "before", "answer"),
    [
        ("qwen3", "", "\n<think>a\n\nb</think>\n\n", "c\n\n<think>d"),
        ("qwen3", "", "", "\n\n<b>"),
        ("qwen3", "<think>", "a\n\n<tool_call>", '{"name": "save_note"}</tool_call>'),
        ("qwen3", "<think>", "a <tool_call> b\n", ""),
        ("qwen3", "</think>", "\n\n", "c"),
        ("granite", "", "", "Here is"),
        ("openai_gptoss", "", "<|channel|>analysis<|message|>a<|end|><|channel|>final<|message|>", "c"),
    ],
)
def test_the_answer_is_found_wherever_the_reply_is_cut(parser, prompt, before, answer):
    output_parser = choose_output_parser("qwen2_moe", "", reasoning_parser=parser)
    for pieces in ([before + answer], before + answer):
        finder = output_parser.answer_finder(prompt, SAMPLE_TOOLS)
        parts = [*(finder.split(piece, False) for piece in pieces), finder.split("", True)]
        assert ["".join(part) for part in zip(*parts, strict=True)] == [before, answer]


def test_broken_json_reaches_the_client_as_it_was_written():
    text = '<tool_call>{"name": "f", "arguments": {a: "b'
    assert read_pieces(output_parser_of("hermes"), text).calls == [("f", '{a: "b')]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"null"', '"null"'),
        ({"$ref": "#/$defs/word"}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "nullify", "nullify"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, " 1.5 ", 1.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "-Infinity", "-Infinity"),
        ({"type": "array"}, "[1,", "[1,"),
        ({"type": "array"}, "['north', 'east']", ["north", "east"]),
        (
            {"type": "object"},
            """{'a': [True, null, -1.5], 'b': "it's"}""",
            {"a": [True, None, -1.5], "b": "it's"},
        ),
        ({"type": "string"}, "['north']", "['north']"),
        ({"type": "array"}, "[north]", "[north]"),
        ({"type": "array"}, "[1e999, 'a']", "[1e999, 'a']"),
        ({"type": "array"}, "[print('a')]", "[print('a')]"),
        ({"type": "integer"}, "", ""),
        ({}, '{"b": [1]}', {"b": [1]}),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"type": [{}], "anyOf": 3, "enum": 4}, "b", "b"),
    ],
)
def test_the_schema_decides_what_bare_text_is(schema, text, value):
    tool = Tool("time", {"properties": {"a": schema}, "$defs": {"word": {"type": "string"}}})
    assert read(output_parser_of("glm45"), f"{GLM_TIME}{text}</arg_value>", [tool]).calls == [
        ("time", {"a": value})
    ]


@pytest.mark.parametrize("name", ["hermes", "glm45"])
def test_nesting_has_no_limit(name):
    deep = "[" * 5000 + "]" * 5000
    assert deep in read_pieces(output_parser_of(name), [SAMPLES[name][0].replace('["x"]', deep)]).calls[1][1]


@pytest.mark.parametrize(
    ("parser", "prompt", "text", "reasoning", "content"),
    [
        ("qwen3", "assistant\n", "<think>\na\n</think>\n\nb\n", "a", "b\n"),
        ("qwen3", "a user's <think> assistant\n", " b <think>c</think>", "", " b <think>c</think>"),
        ("qwen3", "<think>\n\n</think>\n\n", "<think>b", "", "<think>b"),
        ("qwen3", "", f"<think><tool_call>{TIME}", f"<tool_call>{TIME}", ""),
        ("deepseek_r1", "<think>\n", "a</think>b</think>", "a", "b</think>"),
        ("deepseek_r1", "<think>\n", "<think>\na", "a", ""),
        ("glm45", "<think></think>", "\nb", "", "b"),
        ("gemma4", "<|turn>model\n", "<|channel>thought\n<channel|>b", "", "b"),
        ("gemma4", "<tool_response|><|channel>thought\n", "a\n<channel|>b", "a", "b"),
        ("gemma4", "<|channel>thought\n<channel|>", "thought", "", "thought"),
        ("kimi_k2", "", "<think>a<|tool_calls_section_begin|>", "a", ""),
        ("granite", "", "Here is my thought process:\na\nHere's my response: b", "a", "b"),
        ("granite", "", "Here is my", "", "Here is my"),
        ("openai_gptoss", "<|channel|>analysis<|message|>", "a<|end|><|channel|>final<|message|>b", "a", "b"),
        ("openai_gptoss", "", "<|channel|>analysis to=python<|message|>a", "a", ""),
    ],
)
def test_reasoning(parser, prompt, text, reasoning, content):
    output_parser = choose_output_parser("qwen2_moe", "", reasoning_parser=parser)
    assert read(output_parser, text, prompt=prompt) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("parser", "head", "begun", "text", "reasoning", "content"),
    [
        ("qwen3", "assistant\n", "<think>\nSo", " a</think>b", " a", "b"),
        ("deepseek_r1", "<think>\n", "So", " a</think>b", " a", "b"),
        ("qwen3", "", "<think>a</think>So", " b", "", " b"),
        ("qwen3", "a user's <think> assistant\n", "So", " b", "", " b"),
        ("openai_gptoss", "<|channel|>analysis<|message|>", "So", " a", " a", ""),
    ],
)
def test_a_continued_message_goes_on_where_it_stands(parser, head, begun, text, reasoning, content):
    output_parser = choose_output_parser("qwen2_moe", "", reasoning_parser=parser)
    assert read_pieces(output_parser, text, prompt=head + begun, begun=begun) == (reasoning, content, [])


def test_an_unknown_model_passes_text_through_at_once():
    output_parser = choose_output_parser("olmoe", "{{ messages }}")
    assert (output_parser.has_tools, output_parser.markers, output_parser.chat_template) == (False, (), None)
    parser = output_parser.parser("", SAMPLE_TOOLS)
    assert all(parser.add(text) == [Content(text)] for text in [" ", "<think>", "<", "a\n"])
    assert parser.finish() == []


@every_format
def test_the_markers_in_the_template_choose_the_output_parser(name):
    text, *expected = SAMPLES[name]
    assert list(read(choose_output_parser("granitemoe", text), text)) == expected


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("deepseek_v3", "deepseek_v3"),
        ("deepseek_v32", "deepseek_v32"),
        ("deepseek_v4", "deepseek_v4"),
        ("gemma4", "gemma4"),
        ("gemma4_text", "gemma4"),
        ("glm4_moe", "glm45"),
        ("glm4_moe_lite", "glm47"),
        ("glm5_next", "glm47"),
        ("glm_moe_dsa", "glm47"),
        ("gpt_oss", "openai"),
        ("granitemoe", "granite"),
        ("kimi_k25", "kimi_k2"),
        ("minimax_m2", "minimax_m2"),
        ("qwen3_5_moe_text", "qwen3_coder"),
        ("qwen3_moe", "hermes"),
        ("qwen3_next", "hermes"),
        ("qwen4_exp", "qwen3_coder"),
        ("qwen4_moe", "qwen3_coder"),
    ],
)
def test_the_model_type_chooses_where_the_template_does_not(model_type, name):
    text, *expected = SAMPLES[name]
    assert list(read(choose_output_parser(model_type, ""), text)) == expected


@pytest.mark.parametrize("alias", ["qwen3_xml", "qwen4"])
def test_a_format_has_vllms_other_names(alias):
    text, *expected = SAMPLES["qwen3_coder"]
    assert list(read(choose_output_parser("", "", alias), text)) == expected


def test_bad_names_of_parsers_are_refused():
    with pytest.raises(InvalidArgumentError, match=f"'x'.*{', '.join(TOOL_CALL_PARSERS)}"):
        choose_output_parser("", "", tool_call_parser="x")
    with pytest.raises(InvalidArgumentError, match=f"'x'.*{', '.join(REASONING_PARSERS)}"):
        choose_output_parser("", "", reasoning_parser="x")
    with pytest.raises(InvalidArgumentError, match="only with each other"):
        choose_output_parser("", "", "hermes", "openai_gptoss")
