"""Preparing requests (parsing, templates, tokenizers, grammars) so that none can hold up the others.

Each preparation starts at once, on a thread of its own. One that proves long, or needs a grammar, then waits
for one of a few slots. It ends when its job is aborted, or when it has used up its budget.
"""

import asyncio
import contextlib
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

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
_SLOTS = 2
_POLL_SECONDS = 0.02
_TRIAL = Path(__file__).with_name("grammar_trial.py")


class _Budget:
    """The budget of one preparation, and the slot that it holds. Belongs to the preparation's thread."""

    def __init__(self, job: Job, long_slots: threading.Semaphore, grammar_slots: threading.Semaphore) -> None:
        self._job = job
        self._long_slots = long_slots
        self._grammar_slots = grammar_slots
        self._held: threading.Semaphore | None = None
        self._start = time.thread_time()

    def check(self) -> None:
        self._job.raise_if_aborted()
        seconds = time.thread_time() - self._start
        if seconds > MAX_PREPARATION_SECONDS:
            raise InvalidArgumentError(f"the request takes more than {MAX_PREPARATION_SECONDS} s to prepare")
        if seconds > _SHORT_SECONDS and not self._held:
            self.take_slot(self._long_slots)

    def take_slot(self, slots: threading.Semaphore) -> None:
        self.release_slot()
        while not slots.acquire(timeout=5 * _POLL_SECONDS):
            self._job.raise_if_aborted()
        self._held = slots
        self._job.raise_if_aborted()

    def release_slot(self) -> None:
        if self._held:
            self._held.release()
        self._held = None

    def try_grammar(self, grammar: str, stack_bytes: int) -> None:
        self.take_slot(self._grammar_slots)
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
                f"the schema or grammar takes more than {MAX_GRAMMAR_SECONDS} s to compile"
            )
        if trial.returncode:
            raise Error("the grammar could not be tried; the server's log says why")


class Preparer:
    """The threads and the slots in which a server's requests are prepared."""

    def __init__(self, most_jobs: int) -> None:
        self._threads = ThreadPoolExecutor(most_jobs, "moiety-preparer")
        self._long_slots = threading.Semaphore(_SLOTS)
        self._grammar_slots = threading.Semaphore(_SLOTS)

    async def run(self, job: Job, data: bytes, prepare: Callable[[Object], Result]) -> Result:
        """Parse a body, and return what `prepare` makes of it."""
        return await asyncio.wrap_future(self._threads.submit(self._run, job, data, prepare))

    def _run(self, job: Job, data: bytes, prepare: Callable[[Object], Result]) -> Result:
        own = _Budget(job, self._long_slots, self._grammar_slots)
        token = budget.current.set(own)
        try:
            if len(data) > _SHORT_BYTES:
                own.take_slot(self._long_slots)
            return prepare(body.parse(data))
        finally:
            budget.current.reset(token)
            own.release_slot()
