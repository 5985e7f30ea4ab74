"""Readers of tool calls whose arguments the model writes as JSON."""

import re
from collections.abc import Callable

from moiety.text.parsers.events import EventBuffer
from moiety.text.parsers.json_text import Nesting, unquote
from moiety.text.parsers.scanner import Next, Reader

_CALL_START = re.compile(r'\{\s*("|$)')


class _Arguments:
    """A call's arguments. A JSON object streams through; anything else is held and interpreted at the end."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit = emit
        self.nesting = Nesting()
        self._is_object = False
        self._other: list[str] = []

    def add(self, text: str) -> str:
        """Take more of the arguments, and return the text that comes after the object."""
        if not self._is_object and not self._other:
            text = text.lstrip()
            self._is_object = text.startswith("{")
        elif self._is_object and self.nesting.is_outside:
            return text
        rest = ""
        for at, character in enumerate(text, 1):
            self.nesting.step(character)
            if self._is_object and self.nesting.is_outside:
                text, rest = text[:at], text[at:]
                break
        if text:
            (self._emit if self._is_object else self._other.append)(text)
        return rest

    def close(self) -> None:
        if not self._is_object:
            text = "".join(self._other).strip()
            inner = unquote(text)  # Models have seen OpenAI's API, which has the object inside a string.
            text = text if inner is None else inner
            self._emit("{}" if text in ("", "null") else text)

    def cut(self) -> bool:
        if not self._is_object:
            # Never an empty text, which clients take for a call with no arguments.
            self._emit("".join(self._other).strip() or "{")
        return not (self._is_object and self.nesting.is_outside)


class JsonArguments(Reader):
    """The reader of a call's arguments, once its name has been read."""

    def __init__(self, output: EventBuffer, markers: tuple[str, ...], following: Next) -> None:
        super().__init__(output, markers, following)
        self._arguments = _Arguments(output.arguments)

    def add(self, text: str) -> None:
        self.output.content.add(self._arguments.add(text))

    def quotes(self, marker: str) -> bool:
        return self._arguments.nesting.in_string

    def close(self) -> None:
        self._arguments.close()

    def cut(self, stop: str) -> bool:
        return self._arguments.cut()


class _Call:
    """One call as {"name": ..., "arguments": ...}, with its members in any order."""

    def __init__(self, output: EventBuffer) -> None:
        self._output = output
        self.nesting = Nesting()
        self.is_named = False
        self._text: list[str] = []
        self._key: str | None = None
        self._piece: list[str] = []
        self._early: list[str] = []  # Arguments that came before the name.
        self._arguments = _Arguments(self._emit)

    def step(self, character: str) -> None:
        is_between = self.nesting.depth <= 1 and not self.nesting.in_string
        self.nesting.step(character)
        if not self.is_named:
            self._text.append(character)
        if is_between and character == ":":
            self._key, self._piece = unquote("".join(self._piece)), []
        elif is_between and (character in ",]}" or (character == "{" and self.nesting.depth == 1)):
            self._end_member()
        elif self._key in ("arguments", "parameters"):
            self._arguments.add(character)
        else:
            self._piece.append(character)

    def close(self) -> None:
        self._end_member()
        if self.is_named:
            self._arguments.close()

    def cut(self) -> bool:
        return not self.is_named or self._arguments.cut()

    def unnamed_text(self) -> str:
        return "" if self.is_named else "".join(self._text)

    def _emit(self, text: str) -> None:
        (self._output.arguments if self.is_named else self._early.append)(text)

    def _end_member(self) -> None:
        if self._key == "name" and not self.is_named and (name := unquote("".join(self._piece))):
            self.is_named = True
            self._output.call(name)
            self._emit("".join(self._early))
        self._key, self._piece = None, []


class JsonCalls(Reader):
    """The reader of calls as JSON objects, alone or in a list. From the first non-call on, all is content."""

    def __init__(self, output: EventBuffer, markers: tuple[str, ...], following: Next) -> None:
        super().__init__(output, markers, following)
        self._call: _Call | None = None
        self._lead: list[str] = []  # The punctuation before the current call.
        self._has_called = False
        self._is_over = False

    def add(self, text: str) -> None:
        for at, character in enumerate(text):
            if self._is_over or not self._step(character):
                self.output.content.add(text[at:])
                return

    def _step(self, character: str) -> bool:
        if not self._call and character == "{":
            self._call = _Call(self.output)
        if self._call:
            self._call.step(character)
            if self._call.nesting.is_outside:
                self.close()
        elif character.isspace() or character == ("," if self._has_called else "["):
            self._lead.append(character)
        else:
            self.close()
            self._is_over = True
            return character == "]" and self._has_called
        return True

    def quotes(self, marker: str) -> bool:
        return bool(self._call and self._call.nesting.in_string)

    def cut(self, stop: str) -> bool:
        if not (call := self._call):
            return not self._has_called and not self._is_over and self.output.content.is_in_doubt
        if call.is_named or _CALL_START.match(call.unnamed_text()):
            return call.cut()
        return super().cut(stop)

    def close(self) -> None:
        call, self._call = self._call, None
        lead, self._lead = "".join(self._lead), []
        if call:
            call.close()
            self._has_called |= call.is_named
        self.output.content.add(("" if self._has_called else lead) + (call.unnamed_text() if call else ""))
