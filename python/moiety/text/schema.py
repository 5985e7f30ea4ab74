"""Removing the keywords of a JSON schema that constrain nothing, some of which llguidance would refuse."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

# The keywords whose value is data, and those whose value maps names to schemas. Any other keyword may hold
# schemas, since `$ref` can point anywhere.
_DATA = frozenset({"const", "default", "dependencies", "dependentRequired", "enum", "examples"})
_NAMED_SUBSCHEMAS = frozenset({"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"})
_ANNOTATIONS = frozenset({"$comment", "default", "description", "examples", "title"})


def simplified(schema: Any) -> Any:
    """A schema that allows the same values. An unknown `format` is an annotation, as the standard says."""
    if isinstance(schema, list):
        return list(map(simplified, schema))
    if not isinstance(schema, Mapping):
        return schema
    result = {}
    for key, value in schema.items():
        if key in _NAMED_SUBSCHEMAS and isinstance(value, Mapping):
            value = {name: simplified(each) for name, each in value.items()}
        elif key not in _DATA:
            value = simplified(value)
        # zod writes "optional" with a branch that nothing fits.
        if key == "anyOf" and isinstance(value, list):
            value = [branch for branch in value if branch != {"not": {}}] or value
        if not _constrains_nothing(key, value, schema):
            result[key] = value
    return result


def _constrains_nothing(key: str, value: Any, schema: Mapping[str, Any]) -> bool:
    match key:
        case "uniqueItems" | "not":
            return value is False
        case "propertyNames":
            return _rules(value) in ({}, {"type": "string"})
        case "unevaluatedItems" | "unevaluatedProperties":
            return bool(_rules(value) == {})
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return bool(value == {})
        case "minContains" | "maxContains":
            return "contains" not in schema
        case "then" | "else":
            return "if" not in schema
        case "if":
            return "then" not in schema and "else" not in schema
        case "format":
            return isinstance(value, str) and not _is_known_format(value[:64])
    return False


def _rules(schema: Any) -> Any:
    """A schema without its annotations."""
    if isinstance(schema, Mapping):
        return {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
    return {} if schema is True else schema


@functools.lru_cache(256)
def _is_known_format(name: str) -> bool:
    schema = json.dumps({"type": "string", "format": name})
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))
