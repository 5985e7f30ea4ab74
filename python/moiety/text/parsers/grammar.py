"""Grammars for whole replies, in the model's own format."""

from collections.abc import Sequence
from typing import Any

from moiety._core import InvalidArgumentError
from moiety.text.parsers.formats import (
    HARMONY_FINAL,
    HARMONY_REASONING,
    HARMONY_TOKENS,
    CallFormat,
    Phase,
    ReasoningFormat,
    Tags,
)
from moiety.text.parsers.json_text import quote
from moiety.text.parsers.lark import Lark, bare_string, either
from moiety.text.parsers.parameters import Parameter, Schema, Signature, Tool
from moiety.text.parsers.quoted_grammar import QuotedArguments

_GAP = r"/[ \n]{1,3}/?"
_NO_ARGUMENTS = {"additionalProperties": False}
_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}


def reply(
    lark: Lark, reasoning: ReasoningFormat | None, prompt: str, content: str | None, calls: str | None
) -> str:
    """A reply's expression: reasoning where the prompt allows it, and then the content or the calls."""
    if reasoning is HARMONY_REASONING:
        return _harmony_reply(lark, prompt, content, calls)
    body = either(filter(None, [content, calls]))
    if not reasoning:
        return body
    phase = reasoning.phase(prompt)
    if phase is Phase.AFTER_REASONING or (phase is Phase.BEFORE_REASONING and reasoning.cue not in prompt):
        return f"{_GAP} {body}"
    thoughts = either(lark.until(end, reasoning.closes + reasoning.call_starts) for end in reasoning.closes)
    if phase is Phase.IN_REASONING:
        return f"{thoughts} {_GAP} {body}"
    return f"{_GAP} ({either(map(lark.text, reasoning.opens))} {thoughts} {_GAP})? {body}"


def _harmony_reply(lark: Lark, prompt: str, content: str | None, calls: str | None) -> str:
    (analysis,), (next_message,) = HARMONY_REASONING.opens, HARMONY_REASONING.closes
    if prompt.endswith(HARMONY_FINAL):
        return either(filter(None, [content, calls and f"{lark.text(next_message)} {calls}"]))
    body = either(filter(None, [content and f"{lark.text(HARMONY_FINAL)} {content}", calls]))
    thoughts = lark.until(next_message, HARMONY_TOKENS)
    return (
        f"{thoughts} {body}" if prompt.endswith(analysis) else f"({lark.text(analysis)} {thoughts})? {body}"
    )


def free_text(lark: Lark, calls: CallFormat) -> str:
    """Any content in which the parser finds no call."""
    return lark.without(calls.opens or calls.tokens)


def _start_after_text(lark: Lark, calls: CallFormat) -> str:
    """Content, and then the start of the first call, from any marker at which the parser would see one."""
    rest = calls.first.partition(calls.opens[0])[2]
    starts = dict.fromkeys([calls.first, *(marker + rest for marker in calls.opens)])
    return either(lark.until(start, calls.opens) for start in starts)


def _arguments(lark: Lark, calls: CallFormat, tool: Tool) -> str:
    if tags := calls.tags:
        return _TaggedArguments(lark, tags, tool).expression() if tool.is_strict else _any_tagged(lark, tags)
    if not tool.is_strict:
        tool = Tool(tool.name, _ANY_ARGUMENTS)
    if calls.quote:
        return QuotedArguments(lark, calls.quote, tool).expression()
    return lark.json({**(tool.parameters or _NO_ARGUMENTS), "type": "object"})


def _any_tagged(lark: Lark, tags: Tags) -> str:
    """Any arguments between tags. The parser tells a value's type, so here each is any text."""
    starts = either(map(lark.text, dict.fromkeys([tags.before_text, tags.before_json])))
    value = lark.until(tags.end, (*tags.value_ends, tags.key))
    key = r'/[^<>"\n]{1,128}/'
    return f"({lark.text(tags.key)} {key} {starts} {value})*"


def tool_calls(
    lark: Lark, calls: CallFormat, tools: Sequence[Tool], parallel: bool, after_text: bool = False
) -> str:
    options = []
    for tool in tools:
        number = '":" /[0-9]{1,4}/' if calls.numbered else ""
        arguments = _arguments(lark, calls, tool)
        options.append(f"{quote(tool.name)} {number} {lark.text(calls.after_name)} {arguments}")
    call = lark.rule(either(options))
    more = f"({lark.text(calls.between)} {call})*" if parallel and calls.between else ""
    first = _start_after_text(lark, calls) if after_text and calls.opens else lark.text(calls.first)
    return f"{first} {call} {more} {lark.text(calls.last)}"


class _TaggedArguments:
    """The grammar of a tool's arguments, in a format that writes them between tags."""

    def __init__(self, lark: Lark, tags: Tags, tool: Tool) -> None:
        self._lark = lark
        self._tags = tags
        self._tool = tool
        self._signature = Signature(tool.parameters)

    def _refusal(self, reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"the parameters of tool {self._tool.name!r} cannot be enforced in this model's format: {reason}"
        )

    def expression(self) -> str:
        if not (shapes := self._signature.shapes()):
            raise self._refusal("the top level may have only properties, required and additionalProperties")
        return either(map(self._shape, shapes))

    def _shape(self, shape: Schema) -> str:
        properties, required = shape.get("properties", {}), shape.get("required", [])
        others = shape.get("additionalProperties", True)
        members = []
        for key, schema in {
            **properties,
            **{key: others for key in required if key not in properties},
        }.items():
            ends = (*self._tags.value_starts, self._tags.key_end or self._tags.key)
            if key != key.strip() or any(end in key for end in ends):
                raise self._refusal(f"the name {key!r} does not fit between its tags")
            if schema is not False or key in required:
                member = self._member(quote(key), schema, self._signature.parameter(key))
                members.append(member if key in required else f"{member}?")
        if not members and shape.get("additionalProperties"):
            return self._member("/[A-Za-z0-9_-]{1,64}/", others, self._signature.parameter("")) + "*"
        return " ".join(members) or '""'

    def _member(self, key: str, schema: Any, read_as: Parameter) -> str:
        lark, tags = self._lark, self._tags
        parameter = Parameter.of([schema], self._signature.root)
        says_type = tags.before_text != tags.before_json
        values = []
        is_bare = bool(parameter.bare and (says_type or read_as.bare))
        if is_bare:
            texts = [bare_string(each) for each in parameter.bare]
            if "null" in parameter.types and not says_type:
                texts.append('"null"')
            bare = lark.until(tags.end, (*tags.value_ends, tags.key), either(texts))
            values.append(f"{lark.text(tags.before_text)} {bare}")
        if not is_bare or (says_type and "null" in parameter.types):
            value = '"null"' if is_bare else lark.json(self._signature.standalone(schema))
            values.append(f"{lark.text(tags.before_json)} {value} {lark.text(tags.end)}")
        return lark.rule(f"{lark.text(tags.key)} {key} {either(values)}")
