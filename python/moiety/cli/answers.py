"""Printing a model's answer as it comes, and then its speed."""

import re
import sys
import time
from typing import TextIO

from moiety.llm import LLM
from moiety.outputs import CompletionOutput

# A model's text must not be able to steer the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str, file: TextIO, is_dim: bool = False) -> None:
    if file.isatty():
        text = _CONTROL_CHARACTERS.sub("", text)
        text = f"\x1b[2m{text}\x1b[0m" if is_dim else text
    print(text, end="", file=file, flush=True)


def note(text: str) -> None:
    """A remark of the program's own, which is no part of an answer."""
    write(f"[{text}]\n", sys.stderr)


class Stopwatch:
    """The speed of one answer, from this object's creation on."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._before = llm.stats()
        self._start = self._first = time.perf_counter()
        self._first_tokens = 0
        self.tokens = 0

    def count(self, chunk: CompletionOutput) -> None:
        if not self.tokens:
            self._first, self._first_tokens = time.perf_counter(), len(chunk.token_ids)
        self.tokens += len(chunk.token_ids)

    def report(self) -> str:
        report = f"{self.tokens} tokens, the first after {self._first - self._start:.2f} s"
        if later := self.tokens - self._first_tokens:
            report += f", then {later / (time.perf_counter() - self._first):.1f} tokens/s"
        after = self._llm.stats()
        if drafted := after.draft_tokens - self._before.draft_tokens:
            report += (
                f"; {after.accepted_tokens - self._before.accepted_tokens} of {drafted} draft tokens accepted"
            )
        return report
