"""Readers that turn arguments written one by one between tags into a JSON object."""

from moiety.text.parsers.events import EventBuffer
from moiety.text.parsers.formats import Tags
from moiety.text.parsers.json_text import MaybeJson, is_json, quote
from moiety.text.parsers.parameters import ALL_TYPES, Signature
from moiety.text.parsers.scanner import Next, Reader

# Qwen3-Coder's template shows the model its earlier values as Python prints them.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPE_BY_START = {
    '"': "string",
    "[": "array",
    "{": "object",
    **dict.fromkeys("-0123456789", "number"),
    **dict.fromkeys("tfTF", "boolean"),
    **dict.fromkeys("nN", "null"),
}


class TaggedCall(Reader):
    """The reader of a tagged call, between its arguments."""

    def __init__(
        self, output: EventBuffer, bounds: tuple[str, ...], following: Next, tags: Tags, signature: Signature
    ) -> None:
        super().__init__(output, (tags.key, *bounds), following)
        self.tags = tags
        self._bounds = bounds
        self._signature = signature
        self._has_members = False

    def after(self, marker: str) -> Reader:
        return _Key(self) if marker == self.tags.key else super().after(marker)

    def close(self) -> None:
        self.output.arguments("}" if self._has_members else "{}")

    def cut(self, stop: str) -> bool:
        if stop.strip() in self._bounds:  # Clients stop at the closing marker to get a single call.
            return super().cut(stop)
        if not self._has_members:
            self.output.arguments("{")
        return True

    def start_value(self, key: str, is_string: bool | None) -> Reader:
        self.output.arguments(f"{', ' if self._has_members else '{'}{quote(key)}: ")
        self._has_members = True
        if is_string is not None:
            return _Value(self, frozenset() if is_string else ALL_TYPES)
        parameter = self._signature.parameter(key)
        if "string" not in parameter.types:
            return _Value(self, ALL_TYPES)
        return _Value(self, parameter.types - {"string"} if parameter.bare else parameter.types)


class _Key(Reader):
    """The reader of an argument's name."""

    def __init__(self, call: TaggedCall) -> None:
        super().__init__(call.output, (*call.tags.value_starts, *call.markers), call.after)
        self._call = call
        self._text: list[str] = []

    def add(self, text: str) -> None:
        self._text.append(text)

    def _key(self) -> str:
        return "".join(self._text).strip().removesuffix(self._call.tags.key_end).strip()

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
    certain.
    """

    def __init__(self, call: TaggedCall, json_types: frozenset[str]) -> None:
        super().__init__(call.output, call.tags.value_ends, call.after)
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

    def _end(self) -> None:
        if self._is_string:
            self.output.arguments('"')
            return
        text = "".join(self._held)
        value = _PYTHON_WORDS.get(text.strip(), text.strip())
        self.output.arguments(value if is_json(value) else quote(text))

    def after(self, marker: str) -> Reader:
        self._end()
        # The model may leave out the last end tag, and close the call at once.
        return self._call.after(marker) if marker.endswith(self._call.markers) else self._call

    def close(self) -> None:
        self._end()
        self._call.close()

    def cut(self, stop: str) -> bool:
        if not self._is_string:
            self.output.arguments(quote("".join(self._held))[:-1])
        return True
