"""The grammar of arguments in Gemma's spelling: bare keys, and strings between marks."""

import re
from collections.abc import Mapping
from typing import Any

from moiety.text.parsers.json_text import quote
from moiety.text.parsers.lark import Lark, bare_string, either
from moiety.text.parsers.parameters import Schema, Signature, Tool, choices, follow

_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_NUMBER_RULES = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# The keywords that are enforced in the model's own spelling, with the type of value that each must have.
_SPELLED_RULES: dict[str, Any] = {
    **dict.fromkeys(_NUMBER_RULES, object),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], int),
    **dict.fromkeys(["items", "additionalProperties"], Mapping | bool),
    "type": str | list,
    "enum": list,
    "const": str,
    "properties": Mapping,
    "required": list,
}
_OTHER_RULES = frozenset(
    """
    $dynamicRef $recursiveRef $ref additionalItems allOf anyOf contains dependencies dependentRequired
    dependentSchemas format if maxProperties minProperties not oneOf pattern patternProperties prefixItems
    propertyNames unevaluatedItems unevaluatedProperties uniqueItems
    """.split()  # noqa: SIM905
)
_BARE_KEY = re.compile(r"[\w$@.-]+( [\w$@.-]+)*")
_ANY_KEY = "/[A-Za-z0-9_-]{1,64}:/"
_MAX_DEPTH = 16  # Ends the descent into a recursive schema.


class QuotedArguments:
    """The grammar of one tool's arguments.

    A value whose schema this spelling cannot enforce is written as JSON, which the parser reads as well.
    """

    def __init__(self, lark: Lark, mark: str, tool: Tool) -> None:
        self._lark = lark
        self._mark = mark
        self._signature = Signature(tool.parameters)
        self._rules: dict[tuple[int, int], str] = {}  # By a schema's identity and its depth.

    def expression(self) -> str:
        root = self._signature.root
        shapes = self._signature.shapes()
        if shapes and all(_is_spelled(shape) and "object" in _types(shape) for shape in shapes):
            return either(self._object(shape, 0) for shape in shapes)
        return self._lark.json({**root, "type": "object"})

    def _value(self, schema: Any, depth: int) -> str:
        if (key := (id(schema), depth)) not in self._rules:
            options = self._options({} if schema is True else schema, depth + 1)
            self._rules[key] = (
                self._lark.rule(either(options))
                if options
                else self._lark.json(self._signature.standalone(schema))
            )
        return self._rules[key]

    def _options(self, schema: Any, depth: int) -> list[str]:
        """The expressions of the values that a schema allows, or none if they must be JSON."""
        if depth > _MAX_DEPTH or not isinstance(schema, Mapping):
            return []
        match [(key, value) for key, value in schema.items() if key in _SPELLED_RULES or key in _OTHER_RULES]:
            case [("$ref", reference)] if (target := follow(reference, self._signature.root)) is not None:
                return [self._value(target, depth)]
            case [("anyOf", [*branches])] | [("allOf", [_] as branches)]:
                return [self._value(each, depth) for each in branches if each is not False]
        if not _is_spelled(schema):
            return []
        if (values := choices(schema)) is None:
            return [self._of_type(name, schema, depth) for name in _types(schema)]
        if not all(each is None or (isinstance(each, str) and self._mark not in each) for each in values):
            return []
        present = {"null" if each is None else "string" for each in values}
        return [self._of_type(name, schema, depth) for name in _types(schema) if name in present]

    def _of_type(self, name: str, schema: Schema, depth: int) -> str:
        lark, mark = self._lark, self._mark
        if name == "string":
            return f"{lark.text(mark)} {lark.until(mark, [mark], bare_string(schema))}"
        if name == "array":
            return self._array(schema, depth)
        if name == "object":
            return self._object(schema, depth)
        return lark.json({"type": name, **{key: schema[key] for key in schema if key in _NUMBER_RULES}})

    def _array(self, schema: Schema, depth: int) -> str:
        least, most, items = schema.get("minItems", 0), schema.get("maxItems"), schema.get("items", True)
        if most == 0 or items is False:
            return '"[" "]"'
        item = self._value(items, depth)
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f'("," {item}){count}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Schema, depth: int) -> str:
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        named = {**dict.fromkeys(required, others), **schema.get("properties", {})}
        # A tool that names no parameters has none, but an inner object that names no keys may have any.
        if not named and schema.get("additionalProperties", depth > 0) is not False:
            member = f"{_ANY_KEY} {self._value(others, depth)}"
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # The members from some key on: if none stands before them, and if one does.
        alone = after = '"}"'
        # The template shows the model its parameters and its earlier calls with the keys sorted.
        for key in sorted(named, key=str.lower)[::-1]:
            if named[key] is False and key not in required:
                continue
            written = key if _BARE_KEY.fullmatch(key) else quote(key)
            member = f"{quote(written + ':')} {self._value(named[key], depth)}"
            if key in required:
                alone, after = f"{member} {after}", f'"," {member} {after}'
            else:
                alone, after = f"{member} {after} | {alone}", f'("," {member})? {after}'
            alone, after = self._lark.rule(alone), self._lark.rule(after)
        return f'"{{" {alone}'


def _types(schema: Schema) -> list[Any]:
    named = schema.get("type", [name for name in _TYPES if name != "integer"])
    return named if isinstance(named, list) else [named]


def _is_spelled(schema: Schema) -> bool:
    """Whether a schema's own keywords can be enforced here. llguidance reports those that are broken."""
    if not _OTHER_RULES.isdisjoint(schema) or {"enum", "const"} <= schema.keys() or schema.get("enum") == []:
        return False
    if not all(isinstance(schema[key], kind) for key, kind in _SPELLED_RULES.items() if key in schema):
        return False
    least = schema.get("minItems", 0)
    return (
        0 <= least <= (0 if schema.get("items") is False else schema.get("maxItems", least))
        and all(name in _TYPES for name in _types(schema))
        and all(isinstance(key, str) for key in schema.get("required", []))
    )
