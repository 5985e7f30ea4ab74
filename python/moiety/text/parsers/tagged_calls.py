"""Readers that turn arguments written one by one between tags into a JSON object."""

import re

from moiety.text.parsers.events import EventBuffer
from moiety.text.parsers.formats import Tags
from moiety.text.parsers.json_text import MaybeJson, quote
from moiety.text.parsers.literals import as_json
from moiety.text.parsers.parameters import ALL_TYPES, Signature
from moiety.text.parsers.scanner import Next, Reader

_TYPE_BY_START = {
    '"': "string",
    "[": "array",
    "{": "object",
    **dict.fromkeys("-0123456789", "number"),
    **dict.fromkeys("tfTF", "boolean"),
    **dict.fromkeys("nN", "null"),
}
_MAX_KEY_LENGTH = 256


class TaggedCall(Reader):
    """The reader of a tagged call, between its arguments."""

    def __init__(
        self, output: EventBuffer, bounds: tuple[str, ...], following: Next, tags: Tags, signature: Signature
    ) -> None:
        super().__init__(output, (tags.key, *bounds), following)
        self.tags = tags
        self.bounds = bounds
        self._signature = signature
        self._keys: set[str] = set()

    def after(self, marker: str) -> Reader:
        return _Key(self) if marker == self.tags.key else super().after(marker)

    def close(self) -> None:
        self.output.arguments("}" if self._keys else "{}")

    def cut(self, stop: str) -> bool:
        if stop.strip() in self.bounds:  # Clients stop at the closing marker to get a single call.
            return super().cut(stop)
        if not self._keys:
            self.output.arguments("{")
        return True

    def expects(self, key: str) -> bool:
        return key not in self._keys and self._signature.has(key)

    def start_value(self, key: str, is_string: bool | None) -> Reader:
        self.output.arguments(f"{', ' if self._keys else '{'}{quote(key)}: ")
        self._keys.add(key)
        if is_string is not None:
            return _Value(self, frozenset() if is_string else ALL_TYPES)
        parameter = self._signature.parameter(key)
        if "string" not in parameter.types:
            return _Value(self, ALL_TYPES)
        return _Value(self, parameter.types - {"string"} if parameter.bare else parameter.types)


def _key_of(text: str, tags: Tags) -> str:
    return text.strip().removesuffix(tags.key_end).strip()


class _Key(Reader):
    """The reader of an argument's name."""

    def __init__(self, call: TaggedCall) -> None:
        super().__init__(call.output, (*call.tags.value_starts, *call.markers), call.after)
        self._call = call
        self._text: list[str] = []

    def add(self, text: str) -> None:
        self._text.append(text)

    def _key(self) -> str:
        return _key_of("".join(self._text), self._call.tags)

    def after(self, marker: str) -> Reader:
        if marker in self._call.tags.value_starts:
            return self._call.start_value(self._key(), self._call.tags.value_starts[marker])
        self.output.content.add(self._key())
        return self.following(marker)

    def close(self) -> None:
        self._call.close()

    def cut(self, stop: str) -> bool:
        return self._call.cut("")


class _Value(Reader):
    """The reader of an argument's value.

    The value is JSON if it is of one of `json_types`, and otherwise a string, which streams once that is
    certain. The model may leave out its end tag. It then ends at the tag of an argument that the call still
    lacks, or at the call's closing markers if nothing follows those.
    """

    def __init__(self, call: TaggedCall, json_types: frozenset[str]) -> None:
        others = [gap + marker for marker in call.markers for gap in ("", "\n")]
        super().__init__(call.output, (*call.tags.value_ends, *others), call.after)
        self._call = call
        self._json_types = json_types
        self._json = MaybeJson()
        self._held: list[str] = []
        self._is_string: bool | None = None

    def add(self, text: str) -> None:
        if self._is_string:
            self.output.arguments(quote(text)[1:-1])
            return
        self._held.append(text)
        self._json.add(text)
        if self._is_string is None and (start := text.lstrip()[:1]):
            self._is_string = _TYPE_BY_START.get(start) not in self._json_types
            if self._is_string:
                self.output.arguments(quote("".join(self._held))[:-1])

    def quotes(self, marker: str) -> bool:
        return not self._is_string and self._json.quotes(marker)

    def is_text(self, marker: str, text: str, at: int, is_whole: bool) -> bool | None:
        is_quoted = super().is_text(marker, text, at, is_whole)
        if is_quoted is not False or marker in self._call.tags.value_ends:
            return is_quoted
        rest = text[at + len(marker) : at + len(marker) + _MAX_KEY_LENGTH]
        can_grow = not is_whole and len(rest) < _MAX_KEY_LENGTH
        if marker.endswith(self._call.tags.key):
            # Where each argument starts a line, a tag in the middle of a string's line is part of it.
            is_within_line = self._call.tags.end.endswith("\n") and not marker.startswith("\n")
            return bool(self._is_string and is_within_line) or self._is_key_text(rest, can_grow)
        rest = re.sub(rf"^(\s|{'|'.join(map(re.escape, self._call.bounds))})*", "", rest)
        if can_grow and any(bound.startswith(rest) for bound in self._call.bounds):
            return None
        return bool(rest) or not is_whole or len(text) - at > _MAX_KEY_LENGTH

    def _is_key_text(self, rest: str, can_grow: bool) -> bool | None:
        """Whether the tag of a key, with `rest` after it, is only text."""
        tags = self._call.tags
        if not (start := re.search("|".join(map(re.escape, tags.value_starts)), rest)):
            return None if can_grow else True
        return not self._call.expects(_key_of(rest[: start.start()], tags))

    def _end(self) -> None:
        if self._is_string:
            self.output.arguments('"')
            return
        text = "".join(self._held)
        self.output.arguments(as_json(text) or quote(text))

    def after(self, marker: str) -> Reader:
        self._end()
        return self._call.after(marker.lstrip()) if marker.endswith(self._call.markers) else self._call

    def close(self) -> None:
        self._end()
        self._call.close()

    def cut(self, stop: str) -> bool:
        if not self._is_string:
            self.output.arguments(quote("".join(self._held))[:-1])
        return True
