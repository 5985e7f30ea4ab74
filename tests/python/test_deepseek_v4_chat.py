"""moiety's chat template for DeepSeek-V4. The expected prompts are those of DeepSeek's encoder, in vLLM."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import hashlib
import json

import pytest

from moiety import InvalidArgumentError
from moiety.text import chat
from moiety.text.parsers import choose_output_parser
from moiety.text.tokenizer import Tokenizer
from reply_samples import SAMPLES, TOOLS

START, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def render(text_model):
    tokenizer, output_parser = Tokenizer(text_model, False), choose_output_parser("deepseek_v4", "")
    tokenizer.chat_template = output_parser.chat_template
    return lambda messages, **options: chat.render(tokenizer, output_parser, messages, options)


@pytest.mark.parametrize(
    ("options", "earlier", "last"),
    [
        ({}, "</think>", "<think>"),
        ({"drop_thinking": False}, "<think>Hm.</think>", "<think>"),
        ({"enable_thinking": False}, "</think>", "</think>"),
        ({"reasoning_effort": "none"}, "</think>", "</think>"),
    ],
)
def test_earlier_reasoning_is_dropped(render, options, earlier, last):
    answer = {"role": "assistant", "content": "Yes?", "reasoning": "Hm."}
    assert render([{"role": "system", "content": "Be brief."}, USER, answer, USER], **options) == (
        f"{START}Be brief.<｜User｜>Hi<｜Assistant｜>{earlier}Yes?{END}<｜User｜>Hi<｜Assistant｜>{last}"
    )


def test_with_tools_reasoning_stays_and_results_follow_the_order_of_the_calls(render):
    reply, reasoning, content, called = SAMPLES["deepseek_v4"]
    calls = [{"id": name, "function": {"name": name, "arguments": json.dumps(each)}} for name, each in called]
    answer = {"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name, _ in reversed(called)]
    assert render([USER, answer, *results, USER], tools=TOOLS).endswith(
        f"tool calls.\n<｜User｜>Hi<｜Assistant｜>{reply}{END}<｜User｜>"
        "<tool_result>get_weather</tool_result>\n\n<tool_result>save_note</tool_result>\n\n"
        "Hi<｜Assistant｜><think>"
    )


@pytest.mark.parametrize(
    ("options", "start", "digest"),
    [
        ({"tools": TOOLS}, "\n\n## Tools\n", "fe81e32e84bb"),
        ({"reasoning_effort": "high"}, "Reasoning Effort: Absolute", "1bcdbbd0c9b6"),
        ({"reasoning_effort": "max"}, "Reasoning Effort: Beyond", "c373b4e8c82c"),
    ],
)
def test_the_fixed_texts_are_those_that_the_model_was_trained_on(render, options, start, digest):
    prompt = render([USER], **options)
    assert prompt.startswith(START + start)
    assert hashlib.sha256(prompt.encode()).hexdigest().startswith(digest)


def test_an_unknown_effort_or_role_is_refused(render):
    with pytest.raises(InvalidArgumentError, match="reasoning_effort must be"):
        render([USER], reasoning_effort="great")
    with pytest.raises(InvalidArgumentError, match="'critic'"):
        render([{"role": "critic", "content": "No."}, USER])
