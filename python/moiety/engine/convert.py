"""Conversion of Python values to C++ ones, with errors that name the value at fault."""

import operator
import reprlib
from collections.abc import Iterable
from typing import Any, TypeVar

from moiety._core import InvalidArgumentError

Struct = TypeVar("Struct")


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
