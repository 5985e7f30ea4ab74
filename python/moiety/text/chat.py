"""From a conversation to its prompt: the one path that `LLM.chat` and the server share."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moiety._core import InvalidArgumentError
from moiety.text.media import TEXT_ONLY, refuse_media
from moiety.text.parsers import OutputParser
from moiety.text.tokenizer import TemplateRefusal, Tokenizer

Message = dict[str, Any]

# The variables with which templates turn reasoning on and off.
THINKING_SWITCHES = ("enable_thinking", "thinking")
# Roles that few templates know, and the ones that mean the same.
_COMMON_ROLES = {"developer": "system", "function": "tool"}
# The stand-in for a message's text in a probe. Digits survive trimming, escaping and changes of case.
_TAG = "9040871{:06}"
_TAGS = re.compile(r"9040871(\d{6})")


def part_text(part: Any) -> str:
    """The text of one part of a message's content."""
    fields = part if isinstance(part, Mapping) else {"type": "text", "text": part}
    if (kind := fields.get("type", "text")) not in ("text", "input_text", "output_text", "refusal"):
        raise InvalidArgumentError(f"parts of type {reprlib.repr(kind)} are not supported; {TEXT_ONLY}")
    refuse_media(fields)
    texts = [text for key in ("text", "refusal") if isinstance(text := fields.get(key), str)]
    if not texts:
        raise InvalidArgumentError("the part has no text")
    return next(filter(None, texts), "")


def plain_message(message: Mapping[str, Any]) -> Message:
    """A message in one spelling: its content as a string or None, and each call's arguments as JSON text."""
    refuse_media(message)
    plain = {key: value for key, value in message.items() if key != "reasoning"}
    content = plain.get("content")
    parts = content if isinstance(content, list | tuple) else [content]
    plain["content"] = None if content is None else "\n".join(map(part_text, parts))
    plain["reasoning_content"] = message.get("reasoning_content") or message.get("reasoning") or None
    plain["tool_calls"] = list(map(_plain_call, message.get("tool_calls") or ()))
    return {key: value for key, value in plain.items() if key == "content" or value not in (None, [])}


def _plain_call(call: Mapping[str, Any]) -> Message:
    function = call.get("function", call)
    arguments = function.get("arguments")
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments or {}, ensure_ascii=False)
    function = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id") or "", "type": "function", "function": function}


def ending_options(add_generation_prompt: bool | None, continue_final_message: bool) -> dict[str, Any]:
    """The options by which a prompt ends. By default it opens an answer, unless it continues a message."""
    opens_answer = not continue_final_message if add_generation_prompt is None else add_generation_prompt
    return {"add_generation_prompt": opens_answer, "continue_final_message": continue_final_message}


def with_thinking_switch(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options in which `reasoning_effort` also sets the thinking switch, unless they set that themselves."""
    if (effort := options.get("reasoning_effort")) is None:
        return dict(options)
    thinks = next((options[switch] for switch in THINKING_SWITCHES if switch in options), effort != "none")
    return {**dict.fromkeys(THINKING_SWITCHES, thinks), **options}


def render(
    tokenizer: Tokenizer,
    output_parser: OutputParser,
    messages: Sequence[Mapping[str, Any]],
    options: Mapping[str, Any],
) -> str:
    """A conversation's prompt. Raises rather than leave a message out.

    `options` are the keywords of transformers' `apply_chat_template`: `tools`, and the template's variables.
    """
    options = with_thinking_switch(options)
    try:
        if not messages or not all(isinstance(message["role"], str) for message in messages):
            raise TypeError
        plain = list(map(plain_message, messages))
        if options.get("tools"):
            options["tools"] = output_parser.prepare_tools(list(map(_tool_schema, options["tools"])))
    except (AttributeError, KeyError, TypeError):
        raise InvalidArgumentError(
            'a conversation must be a list of {"role": ..., "content": ...}, not empty, '
            "and each of its calls and tools needs a function with a name"
        ) from None

    refusals = []
    for arranged in _arrangements(plain):
        prepared = output_parser.prepare(arranged, options.get("tools") or ())
        try:
            prompt = tokenizer.render_chat(prepared, options)
            _check_all_are_shown(tokenizer, prepared, options)
            return prompt
        except TemplateRefusal as refusal:
            refusals.append(refusal)
    raise refusals[-1]


def _tool_schema(tool: Any) -> Any:
    """transformers also takes a Python function for a tool."""
    from transformers.utils import get_json_schema

    return get_json_schema(tool) if callable(tool) else tool


def _arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """The conversation as it is, and then in forms that more and more templates show whole."""
    yield messages
    if any(message["role"] in _COMMON_ROLES for message in messages):
        messages = [{**each, "role": _COMMON_ROLES.get(each["role"], each["role"])} for each in messages]
        yield messages
    instructions = [each["content"] for each in messages if each["role"] == "system"]
    others = [each for each in messages if each["role"] != "system"]
    if any(message["role"] == "system" for message in messages[1:]):
        yield [{"role": "system", "content": _joined(instructions)}, *others]
    # Mistral's templates show the system message only while a user has the last word.
    if instructions and others and (first := others[0])["role"] == "user":
        yield [{**first, "content": _joined([*instructions, first["content"]])}, *others[1:]]


def _joined(texts: list[str | None]) -> str:
    return "\n\n".join(filter(None, texts))


def _check_all_are_shown(tokenizer: Tokenizer, messages: list[Message], options: Mapping[str, Any]) -> None:
    """Render a probe, with a tag for each message's text or calls, and look for the tags.

    The prompt itself cannot tell: templates trim and escape text, and a short message may occur in another.
    """
    probe, tagged = [], []
    for index, message in enumerate(messages):
        tag = _TAG.format(index)
        if calls := message.get("tool_calls"):
            calls = [{**call, "function": {**call["function"], "name": tag}} for call in calls]
            probe.append({**message, "tool_calls": calls})
        else:
            probe.append({**message, "content": tag})
        if calls or message["content"]:
            tagged.append(index)
    shown = set(
        map(int, _TAGS.findall(tokenizer.render_chat(probe, {**options, "continue_final_message": False})))
    )
    for message in (messages[index] for index in tagged if index not in shown):
        text = message.get("content") or message["tool_calls"][0]["function"]["name"]
        raise TemplateRefusal(
            f"the chat template would leave out a message with the role {reprlib.repr(message['role'])}: "
            f"{reprlib.repr(text)}"
        )
