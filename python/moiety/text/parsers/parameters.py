"""The types of a tool's arguments, from its schema, for the formats that write strings without quotes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from moiety.text.schema import simplified

Schema = Mapping[str, Any]

ALL_TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
_TYPE_OF = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_COMBINERS = {"$ref", "anyOf", "oneOf", "allOf", "not", "if"}
_STRING_RULES = {"pattern", "format", "minLength", "maxLength"}
_OBJECT_RULES = {"minProperties", "maxProperties", "patternProperties", "propertyNames"}
_OBJECT_RULES |= {"dependencies", "dependentRequired", "dependentSchemas"}
_PLAIN_RULES = {"type", "enum", "const", "properties", "required", "additionalProperties"}
_RULES = _COMBINERS | _STRING_RULES | _OBJECT_RULES | _PLAIN_RULES


def _mapping(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def follow(reference: Any, root: Schema) -> Any:
    """What a `$ref` points at, or None."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        target = _mapping(target).get(step.replace("~1", "/").replace("~0", "~"))
    return target


def _alternatives(schema: Any, root: Schema) -> tuple[list[Schema], bool]:
    """The schemas that references and unions lead to, and whether a value need only fit one of them."""
    found, is_exact, seen, waiting = [], True, set(), [schema]
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        is_exact &= each is True or isinstance(each, Mapping)
        each = _mapping(each)
        if "type" in each or "properties" in each or not (unions := _unions(each, root)):
            found.append(each)
            is_exact &= not each.keys() & _COMBINERS
        else:
            waiting += reversed(unions)
            is_exact &= len(each.keys() & _RULES) == 1 and "oneOf" not in each
            is_exact &= len(_list(each.get("allOf"))) < 2
    return found, is_exact


def _unions(schema: Schema, root: Schema) -> list[Any]:
    if "$ref" in schema:
        return [follow(schema["$ref"], root)]
    return _list(schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"))


def choices(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else _list(schema.get("enum")) or None


def _types(schema: Schema) -> frozenset[str]:
    named = _list(schema.get("type")) or [schema.get("type")]
    types = ALL_TYPES & {"number" if name == "integer" else str(name) for name in named} or ALL_TYPES
    if values := choices(schema):
        types &= {_TYPE_OF.get(type(value), "null") for value in values}
    return types


@dataclass(frozen=True)
class Parameter:
    """The JSON types that one argument of a tool may have."""

    types: frozenset[str]
    # The schemas of a string value, if a grammar can enforce them on unquoted text. Empty: JSON's quotes.
    bare: tuple[Schema, ...]

    @classmethod
    def of(cls, schemas: list[Any], root: Schema) -> "Parameter":
        found, is_exact = _alternatives({"anyOf": schemas}, root)
        types = frozenset[str]().union(*map(_types, found)) or ALL_TYPES
        strings = tuple(each for each in found if "string" in _types(each))
        is_simple = not any(each.keys() & {"pattern", "format"} for each in strings)
        # Bare text cannot tell "1" from 1.
        return cls(types, strings if is_exact and is_simple and types <= {"string", "null"} else ())


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    parameters: Mapping[str, Any]  # A JSON schema, or {} for no arguments.
    is_strict: bool = True  # Whether a grammar holds the arguments to the schema.


class Signature:
    """The parameters of a tool, by name.

    No schema makes it raise: the parser must also work with schemas that no grammar was made from.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._parameters: dict[str, Parameter] = {}

    @cached_property
    def root(self) -> Schema:
        return _mapping(simplified(self._schema))

    @cached_property
    def _shapes(self) -> tuple[list[Schema], bool]:
        return _alternatives(self.root, self.root)

    def shapes(self) -> list[Schema] | None:
        """The objects that the arguments may be, or None if it takes more than their properties to say."""
        shapes, is_exact = self._shapes
        is_plain = all(
            not shape.keys() & {*_OBJECT_RULES, "enum", "const"}
            and isinstance(shape.get("properties", {}), Mapping)
            and isinstance(required := shape.get("required", []), list)
            and all(isinstance(key, str) for key in required)
            for shape in shapes
        )
        return shapes if shapes and is_exact and is_plain else None

    def standalone(self, schema: Any) -> Schema:
        """A part of the schema, together with all that its references may point at."""
        whole = json.dumps({"allOf": [schema]})
        if '"$ref": "#' in whole:
            root = {key: value for key, value in self.root.items() if key != "$id"}
            whole = json.dumps({"allOf": [schema], "$defs": {"tool": root}})
        return dict(json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/tool')))

    def has(self, key: str) -> bool:
        """Whether this is the name of a parameter. Where the schema names none, any plain name is."""
        named = [_mapping(shape.get("properties")) for shape in self._shapes[0]]
        return any(key in each for each in named) if any(named) else key.isidentifier()

    def parameter(self, key: str) -> Parameter:
        if key not in self._parameters:
            shapes = self._shapes[0]
            named = [known[key] for shape in shapes if key in (known := _mapping(shape.get("properties")))]
            others = [shape.get("additionalProperties", True) for shape in shapes]
            self._parameters[key] = Parameter.of(named or others, self.root)
        return self._parameters[key]
