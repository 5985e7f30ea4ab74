"""Readers that turn Gemma's arguments, such as {city:<|"|>Bern<|"|>,days:3}, into a JSON object."""

from moiety.text.parsers.events import EventBuffer
from moiety.text.parsers.json_text import quote, unquote
from moiety.text.parsers.literals import as_json
from moiety.text.parsers.scanner import Next, Reader

_CLOSERS = {"{": "}", "[": "]"}


class QuotedCall(Reader):
    """The reader of a call's arguments from just after their first brace, but for the strings between marks.

    A word is a key or a value that has no marks. It may be a JSON string, so plain JSON is read too.
    """

    def __init__(self, output: EventBuffer, bounds: tuple[str, ...], following: Next, mark: str) -> None:
        super().__init__(output, (mark, *bounds), following)
        self.mark = mark
        self.bounds = bounds
        self._closers: list[str] = []  # Those of the open brackets.
        self._is_first = True  # The innermost bracket has no member yet.
        self._has_key = False  # A key has been written, and its value has not.
        self._word: list[str] = []
        self._in_json_string = False
        self._is_escaped = False
        self._open("{")

    @property
    def _wants_key(self) -> bool:
        return self._closers[-1] == "}" and not self._has_key

    def add(self, text: str) -> None:
        for at, character in enumerate(text):
            if not self._closers:
                self.output.content.add(text[at:])
                return
            self._step(character)

    def _step(self, character: str) -> None:
        if self._in_json_string:
            self._word.append(character)
            self._in_json_string = self._is_escaped or character != '"'
            self._is_escaped = not self._is_escaped and character == "\\"
        elif character == ":" and self._wants_key:
            self._write_key()
        elif character == ",":
            self._end_word()
        elif character in "]}" and character in reversed(self._closers):
            while self._close_innermost() != character:
                pass
        elif character in _CLOSERS and not self._word and not self._wants_key:
            self._write_value("")
            self._open(character)
        elif self._word or not character.isspace():
            self._in_json_string = character == '"' and not self._word
            self._word.append(character)

    def _open(self, bracket: str) -> None:
        self.output.arguments(bracket)
        self._closers.append(_CLOSERS[bracket])
        self._is_first = True

    def _close_innermost(self) -> str:
        self._end_word()
        self.output.arguments(closer := self._closers.pop())
        self._is_first = False
        return closer

    def _take_word(self) -> str:
        word, self._word, self._in_json_string = "".join(self._word).rstrip(), [], False
        return word

    def _write_key(self) -> None:
        word = self._take_word()
        key = unquote(word)
        self.output.arguments(f"{'' if self._is_first else ', '}{quote(word if key is None else key)}: ")
        self._is_first, self._has_key = False, True

    def _write_value(self, start: str) -> None:
        self.output.arguments(start if self._is_first or self._has_key else f", {start}")
        self._is_first = self._has_key = False

    def _end_word(self) -> None:
        word = self._take_word()
        if self._wants_key:
            self.output.content.add(word)
        elif word or self._has_key:
            self._write_value(as_json(word) or quote(word))

    def quotes(self, marker: str) -> bool:
        return self._in_json_string

    def after(self, marker: str) -> Reader:
        if marker != self.mark or not self._closers:
            return super().after(marker)
        if self._wants_key and not self._word:
            return _String(self, is_key=True)
        if self._wants_key:  # The colon is missing.
            self._write_key()
        elif self._word:  # The string's first mark is missing.
            self._write_value(quote(self._take_word()))
            return self
        self._write_value('"')
        return _String(self, is_key=False)

    def add_key(self, key: str) -> None:
        self._word = [quote(key)]

    def close(self) -> None:
        while self._closers:
            self._close_innermost()

    def cut(self, stop: str) -> bool:
        # Clients stop at the closing marker to get a single call.
        return super().cut(stop) if stop.strip() in self.bounds else bool(self._closers)


class _String(Reader):
    """The reader of a string between marks. One with no second mark ends with the reply's last call."""

    def __init__(self, call: QuotedCall, is_key: bool) -> None:
        super().__init__(call.output, (call.mark, *("}" + bound for bound in call.bounds)), call.after)
        self._call = call
        self._key: list[str] | None = [] if is_key else None

    def add(self, text: str) -> None:
        if self._key is None:
            self.output.arguments(quote(text)[1:-1])
        else:
            self._key.append(text)

    def is_text(self, marker: str, text: str, at: int, is_whole: bool) -> bool | None:
        if marker == self._call.mark:
            return False
        return at + len(marker) < len(text) or (False if is_whole else None)

    def after(self, marker: str) -> Reader:
        if self._key is None:
            self.output.arguments('"')
        else:
            self._call.add_key("".join(self._key))
        return self._call

    def close(self) -> None:
        self.after(self._call.mark).close()

    def cut(self, stop: str) -> bool:
        return True
