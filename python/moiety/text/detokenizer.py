"""Incremental detokenization, and the search for stop strings in streamed text."""

from collections.abc import Callable, Sequence

_CONTEXT_TOKENS = 4
MOST_PENDING_TOKENS = 32


def ends_within_character(decode: Callable[[list[int]], str], tokens: Sequence[int]) -> bool:
    return decode(list(tokens[-_CONTEXT_TOKENS:])).endswith("\ufffd")


class Detokenizer:
    """An incremental detokenizer, which never splits a character.

    A token's text depends on its neighbours (leading spaces, bytes of one character), so each is decoded
    after the tokens before it, and only the difference is returned.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        # A character that the prompt left open would swallow the next one.
        self._context = [] if ends_within_character(decode, prompt) else list(prompt[-_CONTEXT_TOKENS:])
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.pending_text()
        if text and not text.endswith("\ufffd"):
            self._context, self._pending = self._pending, []
            return text
        return self._release_early(text) if len(self._pending) > MOST_PENDING_TOKENS else ""

    def _release_early(self, text: str) -> str:
        """Release all but the last few of a long run of bytes that form no character."""
        for cut in range(len(self._pending) - 4, len(self._pending) - 8, -1):
            rest = self._decode(self._pending[cut:])
            settled = self._decode(self._context + self._pending[:cut])[len(self._decode(self._context)) :]
            if settled + rest == text:
                self._context, self._pending = [], self._pending[cut:]
                return settled
        return ""

    def pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]


class StopChecker:
    """A filter that passes text up to the first stop string, holding back what might be the start of one."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self.held = ""
        self.match: str | None = None

    def add(self, text: str, only: Callable[[str], bool] | None = None, may_stop: bool = True) -> str:
        """Return the text that passes. `only` selects the stop strings that apply to it.

        Unless it `may_stop`, a stop string can begin in this text, but not end in it.
        """
        text, self.held = self.held + text, ""
        stops = list(filter(only, self._stops))
        # The stop string that ends first wins, so that the result does not depend on how the text was cut.
        ends = [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]
        if ends and may_stop:
            end, start, self.match = min(ends)
            return text[: end if self._include_stop else start]
        for start in range(len(text)):
            if any(len(stop) > len(text) - start and stop.startswith(text[start:]) for stop in stops):
                text, self.held = text[:start], text[start:]
                break
        return text
