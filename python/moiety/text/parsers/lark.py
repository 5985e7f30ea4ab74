"""Writing grammars in llguidance's variant of Lark."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from llguidance import regex_to_lark

from moiety._core import InvalidArgumentError
from moiety.text import budget
from moiety.text.grammar import JSON_LAYOUT, check_length
from moiety.text.parsers.json_text import quote
from moiety.text.parsers.parameters import Schema, choices
from moiety.text.schema import simplified

if TYPE_CHECKING:
    from llguidance import LLTokenizer

ANY_TEXT = "/(?s:.*)/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _without(allowed: str, forbidden: Sequence[str]) -> str:
    return f"({allowed} & ~({ANY_TEXT} {either(map(quote, forbidden))} {ANY_TEXT}))"


def bare_string(schema: Schema) -> str:
    """The text of a string that has no escapes, by the schema's lengths and choices."""
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    if not isinstance(least, int) or not isinstance(most, int | None):
        raise InvalidArgumentError(f"minLength and maxLength must be integers, not {least!r} and {most!r}")
    length = f"/(?s:.{{{least},{'' if most is None else most}}})/"
    if values := choices(schema):
        return f"({either(quote(value) for value in values if isinstance(value, str))} & {length})"
    return length


class Lark:
    """A grammar builder. Its methods return expressions, and define the rules and terminals those need."""

    def __init__(self, vocabulary: "LLTokenizer", markers: Sequence[str]) -> None:
        self._names: dict[str, str] = {}
        self._length = 0
        self._special = {
            marker: token
            for marker in markers
            for token in vocabulary.tokenize_str(marker, parse_special=True)
            if vocabulary.is_special_token(token) and vocabulary.decode_bytes([token]) == marker.encode()
        }
        self._splitter = re.compile(f"({'|'.join(map(re.escape, self._special)) or '(?!)'})")

    def _define(self, prefix: str, expression: str) -> str:
        # Checked as the grammar grows, since each parameter with a reference repeats its tool's whole schema.
        budget.check()
        self._length += 0 if expression in self._names else len(expression)
        check_length(self._length)
        return self._names.setdefault(expression, f"{prefix}{len(self._names)}")

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def text(self, text: str) -> str:
        """Text in which the markers are special tokens, if the vocabulary has them as such."""
        pieces = filter(None, self._splitter.split(text))
        return " ".join(f"<[{self._special[p]}]>" if p in self._special else quote(p) for p in pieces)

    def without(self, forbidden: Sequence[str]) -> str:
        """Any text that has none of `forbidden`."""
        return self._define("TEXT", _without(ANY_TEXT, forbidden))

    def until(self, end: str, forbidden: Sequence[str], allowed: str = ANY_TEXT) -> str:
        """Text that is `allowed` and has none of `forbidden`, and then `end`.

        Markers are forbidden as text, since the parser sees one even if it is spelled out of ordinary tokens.
        """
        plain = self._splitter.split(end)[0]
        free = _without(allowed, forbidden)
        # The text and the start of `end` are one terminal: the lexer is greedy, and would not give it back.
        terminal = self._define("TEXT", f"{free} {quote(plain)}" if plain else free)
        return f"{terminal} {self.text(end[len(plain) :])}"

    def json(self, schema: Schema) -> str:
        return self.rule("%json " + json.dumps({**simplified(schema), "x-guidance": JSON_LAYOUT}))

    def regex(self, pattern: str) -> str:
        return self._define("TEXT", f"/{regex_to_lark(pattern, '')}/") if pattern else '""'

    def grammar(self, start: str) -> str:
        lines = [f"{name}: {expression}" for expression, name in self._names.items()]
        return "\n".join(["%llguidance {}", f"start: {start}", *lines, ""])
