"""Starting the C++ engine, and polling it for the output of requests."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from moiety import _core
from moiety._core import Error, InvalidArgumentError, RankError
from moiety.engine import progress

WORKER = Path(_core.__file__).with_name("moiety-worker")

# Python handles signals only between calls into the engine, so this bounds the delay of a Ctrl-C.
POLL_MS = 50


def start(options: _core.EngineOptions) -> _core.Engine:
    """Start the ranks, and show how far their weights have loaded."""
    options.worker_path = WORKER
    with progress.loading() as show:
        return _core.Engine(options, show)


def raise_if_failed(output: _core.Output) -> None:
    if output.finish_reason == "error" and output.error.startswith("no token is allowed"):
        raise InvalidArgumentError(output.error)
    if output.finish_reason in ("error", "unavailable"):
        raise (Error if output.finish_reason == "error" else RankError)(output.error)


class Requests:
    """A set of submitted requests. Iterating yields their output; leaving the block cancels the rest."""

    def __init__(self, engine: _core.Engine, ids: Iterable[int]) -> None:
        self._engine = engine
        self._open = dict.fromkeys(ids)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for request in list(self._open):
            self.cancel(request)

    def __iter__(self) -> Iterator[_core.Output]:
        while self._open:
            for output in self._engine.poll(list(self._open), POLL_MS):
                raise_if_failed(output)
                if output.finish_reason:
                    del self._open[output.id]
                yield output

    def cancel(self, request: int) -> None:
        self._open.pop(request, None)
        self._engine.cancel(request)
