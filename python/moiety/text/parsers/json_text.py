"""JSON scanning that builds no values: the json module cannot stream, and recurses on nested values."""

import json
import re

_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"'
_SCALAR = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|true|false|null"
_TOKEN = re.compile(rf"[ \t\r\n]*+(?:(?P<string>{_STRING})|(?P<scalar>{_SCALAR})|(?P<mark>[][{{}}:,]))")
_REST_OF_STRING = re.compile(r'(?:[^"\\\n]|\\.)*+(?:(?P<quote>")\s*+|\\\Z)?')
_AFTER_STRING = ",:]}"
_LOOKAHEAD = 4096  # Bounds what a stream holds back, and the work of looking again with each token.
_VALUE = frozenset({"string", "scalar", "[", "{"})


def is_json(text: str) -> bool:
    """Whether the text is one JSON value, with nothing after it."""
    closers: list[str] = []
    expected, is_key, at = set(_VALUE), False, 0
    while token := _TOKEN.match(text, at):
        kind, at = token["mark"] or token.lastgroup, token.end()
        if kind not in expected:
            return False
        if kind in ("[", "{"):
            closers.append("]" if kind == "[" else "}")
        if kind in ("[", "{", ",", ":"):
            is_key = kind != ":" and closers[-1] == "}"
            expected = {"string"} if is_key else set(_VALUE)
            if kind in ("[", "{"):
                expected.add(closers[-1])
        elif is_key and kind == "string":
            expected = {":"}
        else:
            is_key = False
            if kind in ("]", "}"):
                closers.pop()
            expected = {",", closers[-1]} if closers else set()
    return not expected and at == len(text)


def unquote(text: str) -> str | None:
    """The value of a JSON string, or None for anything else."""
    text = text.strip()
    if not re.fullmatch(_STRING, text):
        return None
    return str(json.loads(text)).encode(errors="replace").decode()  # A lone surrogate cannot be sent.


def string_ends_well(text: str, at: int, is_whole: bool) -> bool | None:
    """Whether the string that is open at `at` ends as JSON's do. None if only more text can tell."""
    rest = _REST_OF_STRING.match(text, at, at + _LOOKAHEAD)
    assert rest
    if rest.end() == at + _LOOKAHEAD:
        return True
    if rest.end() == len(text):
        return bool(rest["quote"]) if is_whole else None
    return bool(rest["quote"]) and text[rest.end()] in _AFTER_STRING


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Nesting:
    """A tracker of how deep in brackets a text is, and of whether it is in a string.

    A quote that is not followed by punctuation is one that the model failed to escape, and ends no string.
    """

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self._escaped = False
        self._after_string = False

    def step(self, character: str) -> None:
        if self._after_string and not character.isspace():
            self._after_string = False
            self.in_string = character not in _AFTER_STRING
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._after_string = self.in_string and self.depth > 0
            self.in_string = not self.in_string
        elif self.in_string:
            self._escaped = character == "\\"
        else:
            self.depth += (character in "[{") - (character in "]}")

    @property
    def is_outside(self) -> bool:
        return not self.depth and not self.in_string


class MaybeJson:
    """A tracker of the JSON strings in a text that may also be prose, whose quotes need not pair up."""

    def __init__(self) -> None:
        self._nesting: Nesting | None = Nesting()

    def add(self, text: str) -> None:
        for character in text:
            if not (nesting := self._nesting):
                return
            if nesting.in_string or not character.isspace():
                nesting.step(character)
                if nesting.is_outside or character == "\n":
                    self._nesting = None

    def quotes(self, marker: str) -> bool:
        return bool(self._nesting and self._nesting.in_string) and not marker.startswith("\n")
