"""Copying the header of a GGUF file without its data.

The format does not state a header's length, so the copy walks over its fields. It checks nothing: it stops at
a field that makes no sense, and the engine's reader then reports the damage.
"""

import contextlib
from typing import BinaryIO

_MOST_BYTES = 256 << 20  # The reader's limit, gguf_limits::kHeaderBytes.
_STRING, _ARRAY = 8, 9
_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}  # Of the other value types.


class _Damaged(Exception):
    pass


class _Walk:
    """A pass over a header that writes what it reads."""

    def __init__(self, source: BinaryIO, copy: BinaryIO) -> None:
        self._source, self._copy = source, copy
        self._room = _MOST_BYTES

    def take(self, size: int) -> bytes:
        self._room -= size
        if self._room < 0:
            raise _Damaged
        data = self._source.read(size)
        self._copy.write(data)
        if len(data) < size:
            raise _Damaged
        return data

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def values(self, kind: int, count: int = 1) -> None:
        if kind in _SIZES:
            self.take(_SIZES[kind] * count)
        elif kind == _STRING:
            for _ in range(count):
                self.take(self.number(8))
        else:
            raise _Damaged


def copy_header(source: BinaryIO, copy: BinaryIO) -> None:
    walk = _Walk(source, copy)
    with contextlib.suppress(_Damaged):
        if walk.take(8) not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
            return
        tensors, keys = walk.number(8), walk.number(8)
        for _ in range(keys):
            walk.values(_STRING)
            if (kind := walk.number(4)) == _ARRAY:
                walk.values(walk.number(4), walk.number(8))
            else:
                walk.values(kind)
        for _ in range(tensors):
            walk.values(_STRING)
            walk.take(8 * walk.number(4) + 4 + 8)  # The sizes, the type and the offset.
