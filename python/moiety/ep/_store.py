"""The handshake of two ranks through a key-value store, such as torch's TCPStore."""

import itertools
import os
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from moiety import _core
from moiety._core import RankError

Value = TypeVar("Value")

_PREFIX = "moiety/ep"


class StorePair:
    """An all-gather between this rank and one peer.

    It polls, since a store's own wait would hold up the other threads that use the store.
    """

    def __init__(
        self, store: Any, rank: int, peer: int, size: int, seconds: float, cancelled: threading.Event
    ) -> None:
        self._store, self._rank, self._peer, self._size = store, rank, peer, size
        self._seconds, self._deadline, self._cancelled = seconds, time.monotonic() + seconds, cancelled
        self._own = secrets.token_hex(8)
        self._theirs = ""
        self._rounds = itertools.count()

    def group(self) -> _core.Group:
        """Wait for the peer, and return the group for a handshake with it."""
        self._store.set(f"{_PREFIX}/{self._rank}/{self._peer}", f"{self._own} ")
        self._poll(f"{_PREFIX}/{self._peer}/{self._rank}", self._greet)
        host = getattr(getattr(self._store, "_underlying_non_prefix_store", self._store), "host", None)
        return _core.Group.from_all_gather(
            self._rank, self._size, self._all_gather, host or os.environ.get("MASTER_ADDR", "")
        )

    def _greet(self, greeting: bytes) -> bool | None:
        """Each rank echoes the other's random name, so nothing that an earlier process has left can fit."""
        theirs, _, echo = greeting.decode().partition(" ")
        if theirs != self._theirs:
            self._theirs = theirs
            self._store.set(f"{_PREFIX}/{self._rank}/{self._peer}", f"{self._own} {theirs}")
        return echo == self._own or None

    def _all_gather(self, message: bytes) -> list[bytes]:
        number, messages = next(self._rounds), [b""] * self._size
        self._store.set(f"{_PREFIX}/{self._own}/{number}", message)
        key = f"{_PREFIX}/{self._theirs}/{number}"
        messages[self._rank], messages[self._peer] = message, self._poll(key, bytes)
        self._store.delete_key(key)
        return messages

    def _poll(self, key: str, read: Callable[[bytes], Value | None]) -> Value:
        pause = 0.001
        while not self._store.check([key]) or (value := read(self._store.get(key))) is None:
            if time.monotonic() > self._deadline or self._cancelled.wait(pause):
                raise RankError(
                    f"rank {self._peer} did not connect to rank {self._rank} within {self._seconds} s"
                )
            pause = min(1.2 * pause, 0.05)
        return value
