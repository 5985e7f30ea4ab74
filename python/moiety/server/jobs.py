"""Multiplexing HTTP requests onto one engine."""

import asyncio
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from starlette.types import Receive

from moiety import _core
from moiety.engine import client
from moiety.engine.completion import Completion
from moiety.outputs import CompletionOutput, PromptReport
from moiety.server.errors import ApiError, log
from moiety.server.metrics import Metrics

Sample = tuple[_core.Request, Completion]


@dataclass
class Update:
    """The new output of one choice."""

    choice: int
    chunk: CompletionOutput
    report: PromptReport | None


class Job:
    """The choices of one HTTP request. Output that its client has not taken yet is merged, not queued."""

    def __init__(self) -> None:
        self.arrival = time.monotonic()
        self.size = 1
        self.unfinished: set[int] = set()
        self.is_slow = False
        self.backlog: list[tuple[_Choice, _core.Output]] = []
        self.reader: asyncio.Task[None] | None = None
        self._updates: dict[int, Update] = {}
        self._error: ApiError | None = None
        self._aborted: ApiError | None = None
        self._changed = asyncio.Event()

    def raise_if_aborted(self) -> None:
        """Ends a preparation that nobody waits for any more. May be called from any thread."""
        if self._aborted:
            raise self._aborted

    async def take(self, until_finished: bool) -> list[Update]:
        """Wait for updates. The list is empty at the end. A stream gets its output before any failure."""
        while self.unfinished and (until_finished or not self._updates):
            self._changed.clear()
            await self._changed.wait()
        if self._error and (until_finished or not self._updates):
            raise self._error
        updates, self._updates = self._updates, {}
        return [updates[choice] for choice in sorted(updates)]

    def add(self, update: Update) -> None:
        if earlier := self._updates.get(update.choice):
            earlier.chunk.extend(update.chunk)
        else:
            self._updates[update.choice] = update
        self._changed.set()

    def end(self, error: ApiError | None) -> None:
        if self.unfinished:
            self._error = error
        self._aborted = self._aborted or error
        self.unfinished = set()
        self._changed.set()


@dataclass
class _Choice:
    """One completion of a job, while the engine runs it."""

    job: Job
    index: int
    completion: Completion
    last_token_time: float | None = None
    decode_seconds: float = 0
    decode_tokens: int = 0
    """Tokens after the first output. With drafts, an output may have several."""
    has_ended: bool = False


class Dispatcher:
    """The server's one reader of the engine, which hands each output to its job.

    Plain output is read on the event loop, which is cheapest. A slow job's, with token masks or logprobs, is
    read in one thread at a time: that keeps its order, and leaves the other threads to other jobs.
    """

    def __init__(self, engine: _core.Engine, metrics: Metrics, capacity: int) -> None:
        self._engine = engine
        self._metrics = metrics
        self._capacity = capacity
        self._load = 0
        self._jobs: set[Job] = set()
        self._choices: dict[int, _Choice] = {}
        self._readers = ThreadPoolExecutor(8, "moiety-reader")
        self._refusal: str | None = None
        self._stopping = threading.Event()
        self._poller: threading.Thread | None = None

    def start(self) -> None:
        self._poller = threading.Thread(target=self._poll, args=(asyncio.get_running_loop(),), daemon=True)
        self._poller.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._poller:
            self._poller.join()
        self._readers.shutdown(cancel_futures=True)

    def open(self) -> Job:
        """Start a job.

        A job counts against the queue from before its body is read until it is closed, which bounds the
        server's memory.
        """
        self._reserve(1)
        self._jobs.add(job := Job())
        return job

    def submit(self, job: Job, samples: Sequence[Sample], is_slow: bool) -> None:
        if self._refusal:
            raise ApiError(self._refusal, status=503)
        job.raise_if_aborted()
        self._reserve(len(samples) - job.size)
        job.size, job.is_slow = len(samples), is_slow
        ids = self._engine.submit([request for request, _ in samples])
        job.unfinished = set(ids)
        for index, (request, (_, completion)) in enumerate(zip(ids, samples, strict=True)):
            self._choices[request] = _Choice(job, index, completion)

    def abort(self, job: Job, error: ApiError | None = None) -> None:
        """Cancel a job's unfinished choices. No `error` means that the client has disconnected."""
        for request in job.unfinished:
            self._engine.cancel(request)
            self._choices.pop(request).has_ended = True
            self._metrics.count_end("error" if error else "abort", None)
        job.end(error or ApiError("the client has gone", status=499))

    async def abort_on_disconnect(self, job: Job, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.abort(job)

    def give_up(self, reason: str) -> None:
        """Abort all jobs, also those that are still being received or prepared."""
        self._refusal = reason
        for job in self._jobs:
            self.abort(job, ApiError(reason, status=503))

    def close(self, job: Job) -> None:
        self.abort(job)
        self._jobs.discard(job)
        self._load -= job.size

    def _reserve(self, count: int) -> None:
        if self._load + count > self._capacity:
            message = f"the queue is full: it takes {self._capacity} completions (max_num_queued_reqs)"
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self._load += count

    def _poll(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while not self._stopping.is_set():
                if outputs := self._engine.poll_all(client.POLL_MS):
                    loop.call_soon_threadsafe(self._deliver, outputs)
        except _core.Error as error:
            log.error("the engine has stopped: %s", error)
            loop.call_soon_threadsafe(self.give_up, str(error))

    def _deliver(self, outputs: list[_core.Output]) -> None:
        for output in outputs:
            if not (choice := self._choices.get(output.id)):
                continue
            job = choice.job
            if job.is_slow:
                job.backlog.append((choice, output))
                job.reader = job.reader or asyncio.create_task(self._read_backlog(job))
            else:
                self._hand_over(output.id, self._read(choice, output))

    async def _read_backlog(self, job: Job) -> None:
        def read(batch: list[tuple[_Choice, _core.Output]]) -> list[tuple[int, Update | ApiError]]:
            return [
                (output.id, self._read(choice, output)) for choice, output in batch if not choice.has_ended
            ]

        while job.backlog and not self._stopping.is_set():
            batch, job.backlog = job.backlog, []
            for request, result in await asyncio.wrap_future(self._readers.submit(read, batch)):
                self._hand_over(request, result)
        job.reader = None

    def _read(self, choice: _Choice, output: _core.Output) -> Update | ApiError:
        try:
            client.raise_if_failed(output)
            chunk = choice.completion.advance(self._engine, output)
            if chunk.finish_reason:
                choice.has_ended = True
            return Update(choice.index, chunk, choice.completion.report(output))
        except Exception as error:  # An error fails only this job.
            choice.has_ended = True
            return ApiError.of(error)

    def _hand_over(self, request: int, result: Update | ApiError) -> None:
        if not (choice := self._choices.get(request)):
            return
        job, now = choice.job, time.monotonic()
        if isinstance(result, ApiError):
            self.abort(job, result)
            return
        chunk = result.chunk
        if result.report:
            self._metrics.count_start(now - job.arrival, result.report.queue_seconds)
        gap = None if choice.last_token_time is None else now - choice.last_token_time
        self._metrics.count_tokens(len(chunk.token_ids), gap)
        choice.last_token_time = now
        if gap is not None:
            choice.decode_seconds += gap
            choice.decode_tokens += len(chunk.token_ids)
        if chunk.finish_reason:
            if choice.decode_tokens:
                self._metrics.count_pace(choice.decode_seconds / choice.decode_tokens)
            self._metrics.count_end(chunk.finish_reason, now - job.arrival)
            job.unfinished.remove(request)
            del self._choices[request]
        job.add(result)
