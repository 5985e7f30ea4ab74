"""Conversion of OpenAI's messages to those that a chat template expects."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from moiety._core import InvalidArgumentError
from moiety.text.parsers.formats import HARMONY_CALLS, CallFormat

Message = dict[str, Any]

# Templates that accept the arguments as a string, or that join them to one.
_TAKES_STRINGS = re.compile(r"""arguments['"\]]*\s*(\+|is (not )?string)""")
# DeepSeek-V3's first template drops calls that come with content, and leaves a single call unclosed.
_DROPS_CALLS = "== 'assistant' and message['content'] is none"


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _object(call: Message, index: int) -> dict[str, Any]:
    try:
        arguments = json.loads(call["function"]["arguments"].strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InvalidArgumentError(
            f"messages[{index}]: the arguments of the call to {call['function']['name']!r} "
            "are not a JSON object"
        )
    return arguments


def _spell(form: CallFormat, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """Tool calls as the model would write them."""
    texts = []
    for number, (name, arguments) in enumerate(calls):
        text = name + (f":{number}" if form.numbered else "") + form.after_name
        if tags := form.tags:
            for key, value in arguments.items():
                shown = (
                    tags.before_text + value if isinstance(value, str) else tags.before_json + _dumps(value)
                )
                text += tags.key + key + shown + tags.end
        else:
            text += _dumps(arguments)
        texts.append(text)
    return form.first + (form.between or form.first).join(texts) + form.last


def _renumber(messages: list[Message], pattern: str) -> None:
    ids, count = {}, 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            new = pattern.format(name=call["function"]["name"], index=count)
            ids[call["id"]], call["id"], count = new, new, count + 1
        if message.get("tool_call_id") in ids:
            message["tool_call_id"] = ids[message["tool_call_id"]]


def _for_harmony(messages: list[Message]) -> list[Message]:
    """Rearrange messages for gpt-oss's template.

    The template shows only a leading system message and a message's first call, and names each result after
    the latest call.
    """
    instructions = [each["content"] for each in messages if each["role"] in ("system", "developer")]
    result: list[Message] = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    waiting: dict[str, Message] = {}
    thoughts: Message = {}

    def show(call_ids: list[str]) -> None:
        for call_id in call_ids:
            result.append({"role": "assistant", "tool_calls": [waiting.pop(call_id)], **thoughts})
            thoughts.clear()

    for message in messages:
        if message["role"] == "tool":
            show([message["tool_call_id"]] if message.get("tool_call_id") in waiting else list(waiting)[:1])
            result.append(message)
        elif message["role"] in ("user", "assistant"):
            show(list(waiting))
            reasoning = message.pop("reasoning_content", "")
            if "tool_calls" in message:
                waiting = {call["id"]: call for call in message["tool_calls"]}
                # The template refuses reasoning and content together, and shows either as analysis.
                thoughts = {"thinking": "\n".join(filter(None, [reasoning, message["content"]]))}
            else:
                result.append({**message, "thinking": reasoning} if reasoning else message)
    show(list(waiting))
    return result


def _introduce(messages: list[Message], form: CallFormat, tools: Sequence[Mapping[str, Any]]) -> None:
    listing = "\n".join(_dumps(tool.get("function", tool)) for tool in tools)
    example = _spell(form, [("tool_name", {"parameter_name": "value"})])
    text = f"## Tools\n\nYou can call these tools:\n\n{listing}\n\nWrite a call in this form:\n\n{example}"
    if messages and messages[0]["role"] == "system":
        messages[0]["content"] += f"\n\n{text}"
    else:
        messages.insert(0, {"role": "system", "content": text})


def prepare(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], template: str, form: CallFormat | None
) -> list[Message]:
    is_harmony = form is HARMONY_CALLS
    shows_calls = is_harmony or ("tool_calls" in template and _DROPS_CALLS not in template)
    keeps_strings = not (form and form.tags) and _TAKES_STRINGS.search(template)
    result = []
    for index, original in enumerate(messages):
        # Templates ask whether a key is there, and add content to strings.
        message = {key: value for key, value in original.items() if value is not None and value != []}
        message.setdefault("content", "")
        if message["role"] == "developer" and "developer" not in template:
            message["role"] = "system"
        calls = message.pop("tool_calls", [])
        if calls and form and not shows_calls:
            message["content"] += _spell(form, [(c["function"]["name"], _object(c, index)) for c in calls])
        elif calls:
            message["tool_calls"] = [{**call, "function": {**call["function"]}} for call in calls]
            for call in message["tool_calls"]:
                text = call["function"]["arguments"]
                call["function"]["arguments"] = (text or "{}") if keeps_strings else _object(call, index)
        result.append(message)
    if form and form.history_id:
        _renumber(result, form.history_id)
    if is_harmony:
        return _for_harmony(result)
    if form and tools and not re.search(r"\btools\b", template):
        _introduce(result, form, tools)
    return result
