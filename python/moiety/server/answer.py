"""Sending a job's output, whole or as server-sent events."""

import asyncio
import io
import json
import secrets
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moiety.outputs import PromptReport
from moiety.server.errors import ApiError
from moiety.server.jobs import Dispatcher, Job, Sample, Update
from moiety.server.model import ServedModel
from moiety.server.options import MAX_ECHOED_LOGPROBS, MAX_SCORED_LOGPROBS
from moiety.server.protocol import Generation, Object

# JSON is written in ASCII, since some clients take U+2028 and its kin for the end of an event's line.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_DONE = "data: [DONE]\n\n"
_KEEP_ALIVE_SECONDS = 10
_WRITERS = ThreadPoolExecutor(8, "moiety-writer")
LEAST_LOGPROB = -9999.0
"""The logprob that stands for minus infinity, which JSON lacks."""


class Answer(ABC):
    """The base of all generating routes' responses: a checked request, and the format of its output."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    streamed_object: ClassVar[str]
    keep_alive: ClassVar[str] = ""
    """What a stream sends while it has nothing else, as during a long prefill."""

    def __init__(self, model: ServedModel, body: Generation) -> None:
        self.model = model
        self.stream = body.stream
        self.samples: list[Sample] = []
        self.prompt_tokens = 0
        # Whether reading the engine's output, or writing events, could hold up the event loop.
        self.is_slow_to_read = False
        self.is_slow_to_write = False
        self._options = body.stream_options
        self._n = body.n
        self._with_token_ids = body.return_token_ids or model.llm.tokenizer is None
        self._once: Object = {}
        """Fields that a whole response has, or the first event of a stream."""
        self._cached_tokens = 0
        self._completion_tokens = 0
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.streamed_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": body.model or model.names[0],
        }

    @abstractmethod
    def describe(self, update: Update) -> Object:
        """The fields of a choice that differ by endpoint. May change the update's chunk."""

    def take_samples(self) -> list[Sample]:
        """Hand the samples over. Each has a copy of its prompt, which is not needed after submission."""
        samples, self.samples = self.samples, []
        return samples

    def whole(self, updates: list[Update]) -> bytes:
        # Choices are encoded one by one, since the encoder holds the GIL.
        body = io.BytesIO()
        body.write(f'{encode(self._head)[:-1]},"choices":['.encode())
        for number, update in enumerate(updates):
            body.write(f"{',' if number else ''}{encode(self._choice(update))}".encode())
        body.write(f"],{encode(self._tail(updates))[1:]}".encode())
        return body.getvalue()

    def _tail(self, updates: list[Update]) -> Object:
        """The fields of a whole response that follow its choices."""
        return {"usage": self._usage()} | self._once

    def check_scored(self, logprobs: int | None, param: str) -> None:
        """Raise if the prompts so far, with that many logprobs for each token, make too large a response."""
        scored = 0 if logprobs is None else self.prompt_tokens * (logprobs + 1)
        if scored > MAX_SCORED_LOGPROBS or scored * self._n > MAX_ECHOED_LOGPROBS:
            raise ApiError(
                f"{param} asks for too many logprobs: prompt tokens x (logprobs + 1) may be "
                f"{MAX_SCORED_LOGPROBS}, and n times that may be {MAX_ECHOED_LOGPROBS}",
                param,
            )

    def first_events(self) -> str:
        return ""

    def events(self, updates: list[Update]) -> bytes:
        return b"".join(self._event(update).encode() for update in updates)

    def _event(self, update: Update) -> str:
        fields, self._once = self._head | {"choices": [self._choice(update)]} | self._once, {}
        if self._options.include_usage:
            fields["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return _event(fields)

    def last_events(self) -> str:
        usage = self._head | {"choices": [], "usage": self._usage()}
        return (_event(usage) if self._options.include_usage else "") + _DONE

    def failure_events(self, error: ApiError) -> str:
        return _event(error.body()) + _DONE

    def _choice(self, update: Update) -> Object:
        choice = {"index": update.choice, **self.describe(update)}
        chunk = update.chunk
        choice["finish_reason"] = chunk.finish_reason
        if chunk.finish_reason:
            choice["stop_reason"] = chunk.stop_reason
        if self._with_token_ids:
            choice["token_ids"] = chunk.token_ids
        self._count(update)
        return choice

    def _count(self, update: Update) -> None:
        self._completion_tokens += len(update.chunk.token_ids)
        if update.report and update.choice % self._n == 0:
            self._cached_tokens += update.report.cached_tokens

    def _usage(self) -> Object:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self.prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def prompt_logprobs(report: PromptReport | None) -> list[Object | None]:
    """The field `prompt_logprobs`, in vLLM's form."""
    return [
        {
            str(token): vars(each) | {"logprob": max(each.logprob, LEAST_LOGPROB)}
            for token, each in entry.items()
        }
        if entry
        else None
        for entry in (report and report.logprobs) or ()
    ]


def _event(fields: Any) -> str:
    return f"data: {encode(fields)}\n\n"


class JobResponse(Response):
    """The HTTP response of a job, which closes the job at its end.

    The job is aborted as soon as the client disconnects, streaming or not.
    """

    def __init__(self, dispatcher: Dispatcher, job: Job, answer: Answer) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._job = job
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._dispatcher.abort_on_disconnect(self._job, receive))
        try:
            if self._answer.stream:
                await self._stream(send)
            else:
                await (await self._whole(scope["path"]))(scope, receive, send)
        finally:
            watcher.cancel()
            self._dispatcher.close(self._job)

    async def _whole(self, path: str) -> Response:
        try:
            updates = await self._job.take(until_finished=True)
            body = await asyncio.wrap_future(_WRITERS.submit(self._answer.whole, updates))
            return Response(body, media_type="application/json")
        except Exception as error:
            return ApiError.of(error).response(path)

    async def _stream(self, send: Send) -> None:
        async def write(events: bytes) -> None:
            await send({"type": "http.response.body", "body": events, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await write(self._answer.first_events().encode())
            while (events := await self._next_events()) is not None:
                await write(events)
            last = self._answer.last_events()
        except Exception as error:  # The status has been sent, so the error goes as an event.
            last = self._answer.failure_events(ApiError.of(error))
        await send({"type": "http.response.body", "body": last.encode()})

    async def _next_events(self) -> bytes | None:
        """The next events of the stream, or its keep-alive. None at the end."""
        answer = self._answer
        try:
            async with asyncio.timeout(_KEEP_ALIVE_SECONDS if answer.keep_alive else None):
                updates = await self._job.take(until_finished=False)
        except TimeoutError:
            return answer.keep_alive.encode()
        if not updates:
            return None
        if answer.is_slow_to_write:
            return await asyncio.wrap_future(_WRITERS.submit(answer.events, updates))
        return answer.events(updates)
