"""Structured outputs: constraining a completion to a grammar, with llguidance."""

import functools
import json
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

from llguidance import LLMatcher, LLTokenizer

from moiety._core import InvalidArgumentError
from moiety.engine.convert import json_object
from moiety.text import budget
from moiety.text.schema import simplified

# Whitespace in JSON is a space or one indented line. A model that may not break its line goes astray, and one
# with no bound can pad for ever.
JSON_LAYOUT: Any = {"whitespace_pattern": r" |\n[ \t]{0,32}", "item_separator": ",", "key_separator": ":"}
_MAX_GRAMMAR_LENGTH = 2 << 20
_CACHED_GRAMMARS = 16
_STACK_SIZE_LOCK = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The constraint on a completion's text. Give exactly one field."""

    json: Mapping[str, Any] | str | None = None
    """A JSON schema."""
    regex: str | None = None
    grammar: str | None = None
    """A grammar in llguidance's Lark syntax."""
    choice: Sequence[str] | None = None
    """Texts of which the completion is one."""
    json_object: bool | None = None
    """True asks for any JSON object."""

    def schema_or_regex(self) -> Mapping[str, Any] | str | None:
        """The JSON schema, or the regular expression, that the fields amount to. None for a `grammar`."""
        fields = (self.json, self.regex, self.grammar, self.choice, self.json_object or None)
        if sum(field is not None for field in fields) != 1:
            raise InvalidArgumentError(
                "structured_outputs needs exactly one of json, regex, grammar, choice and json_object"
            )
        if self.choice is not None:
            return _one_of(self.choice)
        if self.json is not None:
            return json_object("structured_outputs.json", self.json)
        return {"type": "object"} if self.json_object else self.regex

    def as_grammar(self) -> str:
        wanted = self.schema_or_regex()
        try:
            if isinstance(wanted, Mapping):
                return LLMatcher.grammar_from_json_schema(
                    json.dumps(simplified(wanted)), overrides=JSON_LAYOUT
                )
            if wanted is not None:
                return LLMatcher.grammar_from_regex(wanted)
            return LLMatcher.grammar_from_lark(self.grammar or "")
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"structured_outputs cannot be read: {error}") from None


def _one_of(texts: Sequence[str]) -> str:
    if not isinstance(texts, list | tuple) or not texts or not all(isinstance(text, str) for text in texts):
        raise InvalidArgumentError("structured_outputs.choice must be a list of strings, not empty")
    check_length(sum(map(len, texts)))
    return "|".join(re.sub(r"\W", lambda found: f"\\x{{{ord(found[0]):x}}}", text) for text in texts)


def check_length(characters: int) -> None:
    if characters > _MAX_GRAMMAR_LENGTH:
        raise InvalidArgumentError(f"the schema or grammar is longer than {_MAX_GRAMMAR_LENGTH} characters")


def _compile(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """Compile a grammar on a thread whose stack grows with the grammar.

    llguidance recurses along a chain of references, with up to some 400 bytes of stack for each character,
    and an overflow would end the process.
    """
    check_length(len(grammar))
    stack_bytes = (16 << 20) + 1024 * len(grammar)
    budget.try_grammar(grammar, stack_bytes)
    with ThreadPoolExecutor(1) as pool:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(stack_bytes)
            try:
                matcher = pool.submit(LLMatcher, vocabulary, grammar, log_level=0)
            finally:
                threading.stack_size(usual)
        return matcher.result()


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


class GrammarMatcher:
    """One completion's state in its grammar, which gives the token mask for each step."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self.allowed = self._next_mask()
        """The tokens that may come next, a bit each."""

    @classmethod
    def start(cls, vocabulary: LLTokenizer, params: StructuredOutputsParams) -> Self:
        return cls(_compile(vocabulary, params.as_grammar()))

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy())

    def after(self, tokens: list[int]) -> Self:
        """A copy that has taken these tokens."""
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(tokens)
        return type(self)(matcher)

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.allowed = self._next_mask()

    def draft(
        self, guess: Sequence[int], limit: int, end_tokens: Collection[int]
    ) -> tuple[list[int], list[bytes]]:
        """Up to `limit` tokens that may come next, and the mask after each. This matcher does not advance.

        Each token is the one that the grammar forces, or else that of `guess` while the draft has followed
        it. The draft stops short of the grammar's end, since the engine samples after every draft token.
        """
        tokens: list[int] = []
        masks: list[bytes] = []
        matcher, mask = self._matcher, self.allowed
        while len(tokens) < limit:
            token = next(iter(matcher.compute_ff_tokens() or guess), None)
            if token is None or token in end_tokens or not _allows(mask, token):
                break
            if not tokens:
                matcher = matcher.deep_copy()
            matcher.consume_token(token)
            mask = matcher.compute_bitmask()
            # An error stops a matcher too. `advance` reports it, if the model does choose this token.
            if matcher.is_stopped():
                break
            tokens.append(token)
            masks.append(mask)
            guess = guess[1:] if guess and guess[0] == token else ()
        return tokens, masks

    def _next_mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            # The rest of llguidance's message quotes the grammar and the parser's state.
            reason = " ".join(self._matcher.get_error().split("\n")[:2])[:300]
            raise InvalidArgumentError(f"the schema or grammar cannot be followed: {reason}")
        return mask


def caching_compiler(vocabulary: LLTokenizer) -> Callable[[str], GrammarMatcher]:
    """A function from a grammar to a matcher at its start. The matchers are shared, and must be copied."""
    return functools.lru_cache(_CACHED_GRAMMARS)(
        lambda grammar: GrammarMatcher(_compile(vocabulary, grammar))
    )
