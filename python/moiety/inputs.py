"""The forms of a prompt. The names are vLLM's."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NotRequired, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from moiety import _core
from moiety._core import InvalidArgumentError
from moiety.engine import convert


class TextPrompt(TypedDict):
    """A prompt of text. Requests share cached prefixes and drafts only if their `cache_salt` is equal."""

    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """A prompt of token ids. Those from `prompt_len` on count as generated."""

    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]
    prompt_len: NotRequired[int]
    cache_salt: NotRequired[str]


class EmbedsPrompt(TypedDict):
    """A prompt of rows, `[tokens, hidden]`, as the model's embedding table would give them."""

    prompt_embeds: Any
    cache_salt: NotRequired[str]


Prompt = str | Mapping[str, Any]
"""Text, or one of the three dicts above."""


@dataclass(frozen=True)
class CheckedPrompt:
    """A prompt as the engine takes it: token ids or embeddings, and its text if known."""

    text: str | None
    token_ids: list[int]
    embeddings: NDArray[np.float32] | None = None
    prompt_len: int | None = None
    cache_salt: str = ""

    def __post_init__(self) -> None:
        length, given = len(self.token_ids), self.prompt_len
        if given is not None and self.embeddings is not None:
            raise InvalidArgumentError("prompt_len needs a prompt of token ids")
        if given is not None and not (isinstance(given, Integral) and 0 <= given <= length):
            raise InvalidArgumentError(
                f"prompt_len is {reprlib.repr(given)}, but it must be from 0 to {length}"
            )

    @property
    def resumed(self) -> list[int]:
        """The tokens that count as generated."""
        return [] if self.prompt_len is None else self.token_ids[self.prompt_len :]

    def truncated(self, tokens: int | None) -> Self:
        """This prompt's last `tokens`, or all of it for None."""
        if tokens is None:
            return self
        if self.prompt_len is not None:
            raise InvalidArgumentError("truncate_prompt_tokens cannot be used with prompt_len")
        rows = None if self.embeddings is None else self.embeddings[-tokens:]
        return replace(self, token_ids=self.token_ids[-tokens:], embeddings=rows)

    def request(self, params: _core.SamplingParams) -> _core.Request:
        if self.embeddings is None:
            request = _core.Request(self.token_ids, params)
        else:
            request = _core.Request.of_embeddings(self.embeddings, params)
        return convert.fill(request, prompt_len=self.prompt_len, cache_salt=self.cache_salt)
