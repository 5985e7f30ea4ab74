"""The receive half of a dispatch or combine, and the events and hooks through which callers wait for it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

from moiety import _cuda
from moiety._core import InvalidArgumentError

Wait = Callable[[], None] | None
"""A function that makes the current stream wait for work on a GPU."""


class Pending:
    """The receive half of an operation, which runs once. A failure drops the operation, to free its channel.

    `receive` and `conclude` hold the operation's arrays, so they are kept until it has been waited for.
    """

    def __init__(
        self, receive: Callable[[], Wait], conclude: Callable[[], None], drop: Callable[[], None]
    ) -> None:
        self._calls: tuple[Callable[[], Wait], Callable[[], None], Callable[[], None]] | None
        self._calls = receive, conclude, drop
        self._wait: Wait = None

    def start(self) -> None:
        """Queue the receive on a GPU, before anybody waits for it."""
        if self._calls is not None:
            self._wait = self._calls[0]()

    def __call__(self) -> None:
        if self._calls is None:
            return
        (receive, conclude, drop), self._calls = self._calls, None
        try:
            if wait := self._wait or receive():
                wait()
            conclude()
        except BaseException:
            drop()
            raise


class EventHandle:
    """An event for an operation that may not have finished, or else for the current stream's work so far."""

    def __init__(self, pending: Pending | None = None) -> None:
        self._pending = pending
        self._mark = None if pending else _cuda.mark()

    def current_stream_wait(self) -> None:
        if (pending := self._pending) is not None:
            self._pending = None
            pending()
            self._mark = _cuda.mark()  # Other streams may wait for the event too.
        elif self._mark is not None:
            self._mark()

    def __del__(self) -> None:
        # The results arrive even if nobody waits for the event.
        if self._pending is not None and not sys.is_finalizing():
            self._pending()


class EventOverlap:
    """An event as a context manager. Leaving the block waits, so the block's body overlaps the transfer."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: Sequence[Any] | None = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self.hook_after_wait: Callable[[], None] | None = None
        self._releases_on_exit = False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is None:
            raise AssertionError("there is no event to wait for: the call was made without async_finish")
        self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        if hook is not None:
            hook()
        if release_handle:
            self.event = None

    def register_hook_after_wait(self, hook_after_wait: Callable[[], None]) -> None:
        if self.hook_after_wait is not None:
            raise InvalidArgumentError("the event has a hook already")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> Self:
        """For `with event(release_handle=True)`, which drops the event at the end of the block."""
        self._releases_on_exit = release_handle
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        release_handle, self._releases_on_exit = self._releases_on_exit, False
        if self.event is not None:
            self.current_stream_wait(release_handle)


def wait_for(event: EventHandle | EventOverlap | None) -> None:
    """Wait for a `previous_event`, if it is one."""
    handle = event.event if isinstance(event, EventOverlap) else event
    if handle is not None:
        handle.current_stream_wait()


class Finish:
    """The choice of when a call's receive half runs: at once, at its event, or at its hook."""

    def __init__(self, async_finish: bool, return_recv_hook: bool = False) -> None:
        if async_finish and return_recv_hook:
            raise InvalidArgumentError("async_finish and return_recv_hook cannot both be set")
        self._async_finish = async_finish
        self._return_hook = return_recv_hook
        self.can_start_early = False
        self.at_once = not (async_finish or return_recv_hook)

    def __call__(self, pending: Pending, *tensors: Any) -> tuple[EventOverlap, Pending | None]:
        if self._async_finish:
            if self.can_start_early:
                pending.start()
            return EventOverlap(EventHandle(pending), tensors), None
        if self.at_once:
            pending()
        return EventOverlap(), pending if self._return_hook else None
