"""Conversion of Python values to C++ ones, with errors that name the value at fault."""

import json
import operator
import re
import reprlib
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, TypeVar

from moiety._core import InvalidArgumentError

Struct = TypeVar("Struct")

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?([kmgtKMGT])(i?B)?")


def fill(struct: Struct, **fields: Any) -> Struct:
    """Set the fields of a C++ struct, naming a value that does not convert. The engine checks ranges."""
    for name, value in fields.items():
        try:
            setattr(struct, name, value)
        except TypeError:
            raise InvalidArgumentError(
                f"{name} is {reprlib.repr(value)}, which has the wrong type or is far out of range"
            ) from None
    return struct


def token_ids(tokens: Iterable[Any]) -> list[int]:
    """Token ids from any sequence of integers, numpy's and torch's included."""
    try:
        ids = [operator.index(token) for token in tokens]
    except TypeError:
        raise InvalidArgumentError(
            f"token ids must be a list of integers, not {reprlib.repr(tokens)}"
        ) from None
    if abs(extreme := max(ids, key=abs, default=0)) >= 2**31:
        raise InvalidArgumentError(f"token id {extreme} is outside the vocabulary")
    return ids


def size(name: str, text: str) -> int:
    """A count with a suffix as vLLM reads it, where 32k is 32,000 and 32K is 32,768. GB and GiB work too."""
    if not (found := _SIZE.fullmatch(text.strip())):
        try:
            return int(text)
        except ValueError:
            raise InvalidArgumentError(
                f"{name} is {reprlib.repr(text)}, but it must be an integer or a size such as 32k or 4G"
            ) from None
    number, prefix, unit = found.groups()
    base = 1024 if unit == "iB" or (prefix.isupper() and not unit) else 1000
    return int(Decimal(number) * base ** (1 + "kmgt".index(prefix.lower())))


def json_object(name: str, value: object, advice: str = "") -> dict[str, Any]:
    """An option that is a mapping, or the JSON of one. `advice` ends any error."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"{name} is not valid JSON: {error}{advice}") from None
    if not isinstance(value, Mapping):
        raise InvalidArgumentError(
            f"{name} is {reprlib.repr(value)}, but it must be a dict or a JSON object{advice}"
        )
    return dict(value)
