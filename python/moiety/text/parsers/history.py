"""Conversion of OpenAI's messages and tools to those that a chat template expects."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any

from pydantic_core import from_json

from moiety.text import budget
from moiety.text.parsers.formats import CALL_FORMATS, HARMONY_CALLS, CallFormat

Message = dict[str, Any]

# Templates that accept the arguments as a string, or that join them to one.
_TAKES_STRINGS = re.compile(r"""arguments['"\]]*\s*(\+|is (not )?string)""")
# DeepSeek-V3's first template drops calls that come with content, and leaves a single call unclosed.
_DROPS_CALLS = "== 'assistant' and message['content'] is none"


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _object(call: Message) -> dict[str, Any]:
    """An earlier call's arguments. A cut call keeps what it has, since a refusal would end the chat."""
    return arguments_object(call["function"]["arguments"], allow_partial=True)


def arguments_object(text: str, allow_partial: bool) -> dict[str, Any]:
    """A call's arguments as an object, whatever the model wrote."""
    text = text.strip() or "{}"
    try:
        arguments = from_json(
            text, allow_inf_nan=False, allow_partial="trailing-strings" if allow_partial else False
        )
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": text}


def _quoted(value: Any, quote: str) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_quoted(each, quote)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_quoted(each, quote) for each in value) + "]"
    return quote + value + quote if isinstance(value, str) else _dumps(value)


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
            text += _quoted(arguments, form.quote) if form.quote else _dumps(arguments)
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


def _with_ordered_results(messages: list[Message]) -> list[Message]:
    """Sort each run of results by their calls. A run with an unknown id stays as it is."""
    result: list[Message] = []
    places: dict[str, int] = {}
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and all(each.get("tool_call_id") in places for each in run):
            run.sort(key=lambda each: places[each["tool_call_id"]])
        for calls in (each["tool_calls"] for each in run if "tool_calls" in each):
            places = {call["id"]: place for place, call in enumerate(calls)}
        result += run
    return result


def _keep_turn_open(messages: list[Message]) -> None:
    """Move the text beside the present turn's calls to their reasoning.

    Gemma's template puts that text after the results, and then ends the turn without opening another.
    """
    for message in takewhile(lambda each: each["role"] != "user", reversed(messages)):
        if "tool_calls" in message and message["content"]:
            thoughts = [message.get("reasoning_content"), message["content"]]
            message.update(reasoning_content="\n".join(filter(None, thoughts)), content="")


def _name_results(messages: list[Message]) -> None:
    """Give results the names of the calls in their order, for a template that finds no call by its id."""
    names: Iterator[str] = iter(())
    for message in messages:
        if message["role"] == "tool":
            message.setdefault("name", next(names, "unknown"))
        else:
            names = (call["function"]["name"] for call in message.get("tool_calls", ()))


def _for_harmony(messages: list[Message]) -> list[Message]:
    """Rearrange messages for gpt-oss's template.

    The template shows only a leading system message and a message's first call, and names each result after
    the latest call.
    """
    instructions = [each["content"] for each in messages if each["role"] in ("system", "developer")]
    result: list[Message] = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    waiting: list[Message] = []
    thoughts: Message = {}

    def show(calls: list[Message]) -> None:
        for call in calls:
            waiting.remove(call)
            result.append({"role": "assistant", "tool_calls": [call], **thoughts})
            thoughts.clear()

    for message in messages:
        if message["role"] == "tool":
            budget.check()
            show(([call for call in waiting if call["id"] == message.get("tool_call_id")] or waiting)[:1])
            result.append(message)
        elif message["role"] not in ("system", "developer"):
            show(list(waiting))
            reasoning = message.pop("reasoning_content", "")
            if "tool_calls" in message:
                waiting = list(message["tool_calls"])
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


def prepare_tool(tool: Mapping[str, Any], form: CallFormat | None) -> dict[str, Any]:
    """A tool with all of its keys, since templates add them to strings, and with no others."""
    given = tool.get("function", tool)
    parameters = given.get("parameters") or {}
    if form is HARMONY_CALLS and isinstance(properties := parameters.get("properties"), Mapping):
        parameters = {
            **parameters,
            "properties": {key: _harmony_default(each) for key, each in properties.items()},
        }
    function = {
        "name": given["name"],
        "description": given.get("description") or "",
        "parameters": parameters,
    }
    return {"type": "function", "function": function}


def _harmony_default(schema: Any) -> Any:
    """gpt-oss's template adds the default of an enum or a union to a string, whatever its type."""
    if not isinstance(schema, Mapping) or isinstance(schema.get("default", ""), str):
        return schema
    return (
        {**schema, "default": _dumps(schema["default"])}
        if schema.get("enum") or schema.get("oneOf")
        else schema
    )


def prepare(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], template: str, form: CallFormat | None
) -> list[Message]:
    is_harmony = form is HARMONY_CALLS
    shows_calls = is_harmony or ("tool_calls" in template and _DROPS_CALLS not in template)
    keeps_strings = not (form and (form.tags or form.quote)) and _TAKES_STRINGS.search(template)
    result = []
    for original in messages:
        # Templates ask whether a key is there, and add content to strings.
        message = {key: value for key, value in original.items() if value is not None and value != []}
        message.setdefault("content", "")
        if message["role"] == "developer" and "developer" not in template:
            message["role"] = "system"
        calls = message.pop("tool_calls", [])
        if calls and not shows_calls:
            # A model with no format of its own writes a forced call as Hermes does.
            spelled = [(call["function"]["name"], _object(call)) for call in calls]
            message["content"] += _spell(form or CALL_FORMATS["hermes"], spelled)
        elif calls:
            message["tool_calls"] = [{**call, "function": {**call["function"]}} for call in calls]
            for call in message["tool_calls"]:
                text = call["function"]["arguments"]
                call["function"]["arguments"] = (text or "{}") if keeps_strings else _object(call)
        result.append(message)
    if form and form.history_id:
        _renumber(result, form.history_id)
    if form and form.orders_results:
        result = _with_ordered_results(result)
    if form and form.results_in_turn:
        _keep_turn_open(result)
        _name_results(result)
    if is_harmony:
        return _for_harmony(result)
    if form and tools and not re.search(r"\btools\b", template):
        _introduce(result, form, tools)
    return result
