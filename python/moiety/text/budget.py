"""The points at which work on a request's text can be paused or ended.

The server gives the preparation of each request a budget. Without one, these functions do nothing.
"""

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Protocol

# A template's budget is checked at one in this many calls, since reading the CPU clock is a system call.
_CALLS_PER_CHECK = 64


class Budget(Protocol):
    """A limit on the work for one request. Its methods may wait, and raise if the work is to end."""

    def check(self) -> None: ...

    def try_grammar(self, grammar: str, stack_bytes: int) -> None:
        """Raise unless the grammar compiles quickly. The real compilation cannot be interrupted."""


current: ContextVar[Budget | None] = ContextVar("budget", default=None)


def check() -> None:
    if budget := current.get():
        budget.check()


def try_grammar(grammar: str, stack_bytes: int) -> None:
    if budget := current.get():
        budget.try_grammar(grammar, stack_bytes)


@contextmanager
def checking_templates() -> Iterator[None]:
    """Check the budget while Jinja templates run. Some take quadratic time, and Jinja has no hook for that.

    A template calls its sandbox for each attribute, item and function. No lock is held there, so it is a safe
    place to raise.
    """
    calls = itertools.count(1)

    def on_call(frame: FrameType, _event: str, _argument: object) -> None:
        if frame.f_globals.get("__name__") == "jinja2.sandbox" and next(calls) % _CALLS_PER_CHECK == 0:
            check()

    before = sys.gettrace()
    sys.settrace(on_call if current.get() else before)
    try:
        yield
    finally:
        sys.settrace(before)
