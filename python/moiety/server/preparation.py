"""Preparing requests (parsing, templates, tokenizers, grammars) so that none can hold up the others.

A preparation runs in a slot, and there are a few each for short work of each size, for long work and for
grammars. It starts as short work, and gives that slot up as soon as it proves to be anything else. It ends
when its job is aborted, or when it has used up its budget.
"""

import asyncio
import bisect
import contextlib
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from moiety._core import Error, InvalidArgumentError
from moiety.server import body
from moiety.server.jobs import Job
from moiety.server.options import MAX_GRAMMAR_SECONDS, MAX_PREPARATION_SECONDS
from moiety.server.protocol import Object
from moiety.text import budget

Result = TypeVar("Result")

# A preparation is long if its body is larger than this, or once it has taken this much CPU time.
_SHORT_BYTES = 256 << 10
_SHORT_SECONDS = 0.1
# A tokenizer cannot be interrupted, so short work waits only for bodies of about its own size.
_SIZE_CLASSES = (4 << 10, 16 << 10, 64 << 10, _SHORT_BYTES)
_SLOTS = 2
_POLL_SECONDS = 0.02
_TRIAL = Path(__file__).with_name("grammar_trial.py")


class _Budget:
    """The budget of one preparation, and the slot that it holds. Only the preparation's thread uses it."""

    def __init__(self, job: Job, long_slots: threading.Semaphore, grammar_slots: threading.Semaphore) -> None:
        self.left_short_slot: Future[None] = Future()
        self._job = job
        self._long_slots = long_slots
        self._grammar_slots = grammar_slots
        self._held: threading.Semaphore | None = None
        self._start = 0.0

    def run(self, data: bytes, prepare: Callable[[Object], Result]) -> Result:
        self._start = time.thread_time()
        token = budget.current.set(self)
        try:
            if len(data) > _SHORT_BYTES:
                self._take_slot(self._long_slots)
            self.check()
            return prepare(body.parse(data))
        finally:
            budget.current.reset(token)
            self._release_slot()

    def check(self) -> None:
        self._job.raise_if_aborted()
        seconds = time.thread_time() - self._start
        if seconds > MAX_PREPARATION_SECONDS:
            raise InvalidArgumentError(f"the request takes more than {MAX_PREPARATION_SECONDS} s to prepare")
        if seconds > _SHORT_SECONDS and not self._held:
            self._take_slot(self._long_slots)

    def _take_slot(self, slots: threading.Semaphore) -> None:
        if not self.left_short_slot.done():
            self.left_short_slot.set_result(None)
        self._release_slot()
        while not slots.acquire(timeout=5 * _POLL_SECONDS):
            self._job.raise_if_aborted()
        self._held = slots
        self._job.raise_if_aborted()

    def _release_slot(self) -> None:
        if self._held:
            self._held.release()
        self._held = None

    def try_grammar(self, grammar: str, stack_bytes: int) -> None:
        self._take_slot(self._grammar_slots)
        command = [sys.executable, "-P", str(_TRIAL), str(MAX_GRAMMAR_SECONDS), str(stack_bytes)]
        with tempfile.TemporaryFile() as text:
            text.write(grammar.encode())
            text.seek(0)
            # In a session of its own, since a Ctrl-C lets requests finish.
            trial = subprocess.Popen(command, stdin=text, start_new_session=True)
        try:
            while trial.returncode is None:
                self._job.raise_if_aborted()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    trial.wait(_POLL_SECONDS)
        finally:
            trial.kill()
            trial.wait()
        if trial.returncode < 0:
            raise InvalidArgumentError(
                f"the schema or grammar takes more than {MAX_GRAMMAR_SECONDS} s to compile, or all memory"
            )
        if trial.returncode:
            raise Error("the grammar could not be tried; the server's log says why")


class Preparer:
    """The threads and the slots in which a server's requests are prepared."""

    def __init__(self, most_jobs: int) -> None:
        self._threads = ThreadPoolExecutor(most_jobs, "moiety-preparer")
        self._short_slots = [asyncio.Semaphore(_SLOTS) for _ in range(len(_SIZE_CLASSES) + 1)]
        self._long_slots = threading.Semaphore(_SLOTS)
        self._grammar_slots = threading.Semaphore(_SLOTS)

    async def run(self, job: Job, data: bytes, prepare: Callable[[Object], Result]) -> Result:
        """Parse a body, and return what `prepare` makes of it."""
        own = _Budget(job, self._long_slots, self._grammar_slots)
        async with self._short_slots[bisect.bisect_left(_SIZE_CLASSES, len(data))]:
            result = asyncio.wrap_future(self._threads.submit(own.run, data, prepare))
            either: list[asyncio.Future[Any]] = [result, asyncio.wrap_future(own.left_short_slot)]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return await result
