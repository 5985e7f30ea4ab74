"""The messages that templates are given: earlier calls, their results and the tools."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import copy
import json

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moiety.text.parsers import choose_output_parser
from moiety.text.parsers.formats import CALL_FORMATS
from reply_reading import output_parser_of, read
from reply_samples import SAMPLES, TOOLS

CALLS = SAMPLES["hermes"][3]


def conversation():
    calls = [
        {
            "id": f"call_{name}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(values)},
        }
        for name, values in CALLS
    ]
    return [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in calls),
    ]


@pytest.mark.parametrize(
    ("template", "kind"),
    [
        ("tool_calls {{ call.arguments | tojson }}", dict),
        ("tool_calls {% if call.arguments is string %}", str),
        ("tool_calls {{ call['arguments'] + '\n' }}", str),
    ],
)
def test_arguments_are_what_the_template_takes(template, kind):
    messages = conversation()
    original = copy.deepcopy(messages)
    prepared = choose_output_parser("kimi_k2", template).prepare(messages)
    assert messages == original
    assert (prepared[0]["role"], prepared[2]["content"]) == ("system", "")
    call = prepared[2]["tool_calls"][1]
    assert isinstance(call["function"]["arguments"], kind)
    assert call["id"] == prepared[4]["tool_call_id"] == "functions.save_note:1"


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("{", {}),
        ('{"a": 1, "b": "Zü', {"a": 1, "b": "Zü"}),
        ('{a: "b', None),
        ("[1]", None),
        ("[" * 100_000, None),
    ],
    ids=range(5),
)
def test_arguments_that_are_no_whole_object_go_back_into_the_history(arguments, shown):
    messages = conversation()
    messages[2]["tool_calls"][0]["function"]["arguments"] = arguments
    call = choose_output_parser("", "tool_calls", "glm45").prepare(messages)[2]["tool_calls"][0]
    assert call["function"]["arguments"] == ({"arguments": arguments} if shown is None else shown)


@pytest.mark.parametrize("name", sorted(set(CALL_FORMATS) - {"openai"}))
def test_tools_and_calls_become_content_for_a_template_that_ignores_them(name):
    output_parser = choose_output_parser("", "{{ messages }}", name)
    system, _, assistant, *_ = output_parser.prepare(conversation(), TOOLS)
    assert system["content"].startswith("Be brief.") and "The forecast for a city" in system["content"]
    assert read(output_parser, assistant["content"]) == ("", "", CALLS)


def test_harmony_gets_each_call_just_before_its_result():
    messages = conversation()
    prepared = output_parser_of("openai").prepare([*messages[:3], messages[4], messages[3]])
    assert [each["role"] for each in prepared] == ["system", "user", "assistant", "tool", "assistant", "tool"]
    assert [each.get("thinking") for each in prepared[2::2]] == ["Hm.", None]
    for call, result in (prepared[2:4], prepared[4:]):
        assert [each["id"] for each in call["tool_calls"]] == [result["tool_call_id"]]


def test_harmony_keeps_calls_that_have_no_ids():
    messages = conversation()
    for call, result in zip(messages[2]["tool_calls"], messages[3:], strict=True):
        call["id"] = result["tool_call_id"] = ""
    prepared = output_parser_of("openai").prepare(messages)
    assert [each["tool_calls"][0]["function"]["name"] for each in prepared[2::2]] == [
        name for name, _ in CALLS
    ]


def test_the_template_for_deepseek_v32_writes_what_the_parser_reads():
    output_parser = choose_output_parser("deepseek_v32", "")
    template = ImmutableSandboxedEnvironment().from_string(output_parser.chat_template)
    messages = output_parser.prepare(conversation(), TOOLS)
    options = {"tools": TOOLS, "thinking": True, "add_generation_prompt": True}
    prompt, whole = (template.render(messages=each, **options) for each in (messages[:2], messages))
    assert prompt.endswith("</functions>\n<｜User｜>Weather?<｜Assistant｜><think>")
    reply, results = whole.removeprefix(prompt).split("<｜end▁of▁sentence｜>")
    assert read(output_parser, reply, prompt=prompt) == ("Hm.", "", CALLS)
    assert (
        results == "\n\n<function_results>" + "\n<result>ok</result>" * 2 + "\n</function_results>\n\n<think>"
    )


def test_gemmas_turn_stays_open_after_results_and_they_have_names():
    messages = conversation()
    messages[2]["content"] = "Let me look."
    output_parser = choose_output_parser("gemma4", "tool_calls {% if call.arguments is string %}")
    _, _, assistant, *results = output_parser.prepare(messages)
    assert (assistant["content"], assistant["reasoning_content"]) == ("", "Hm.\nLet me look.")
    assert assistant["tool_calls"][0]["function"]["arguments"] == CALLS[0][1]
    assert [each["name"] for each in results] == [name for name, _ in CALLS]
    assert output_parser.prepare([*messages, messages[1]])[2]["content"] == "Let me look."
