"""The context of one dispatch or combine: where its tensors are, and how it waits for the other ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from moiety import _arrays, _core, _cuda
from moiety._arrays import Array, Tensor
from moiety._core import InvalidArgumentError, RankError
from moiety.ep._events import Finish, Wait
from moiety.ep._group import all_active, microseconds, waiting

EVERYONE = object()


@dataclass(frozen=True)
class WaitPolicy:
    """The ranks that a call waits for, and for how long."""

    active: Tensor
    """The active ranks. None is the buffer's own list, and EVERYONE is all ranks."""
    timeout_us: int
    requires_all: bool = False
    """Whether losing a rank raises RankError, and leaves the list as it is."""


class Call:
    """A dispatch or combine on tensors in host memory."""

    gpu: int | None = None

    def __init__(self, connection: Any, policy: WaitPolicy, finish: Finish) -> None:
        self.connection: Any = connection
        self.finish, self._policy = finish, policy
        active = self.read("active_ranks", policy.active, ["int32"], [None], writable=True).data
        self._active = active.copy() if policy.requires_all else active
        self._before = active.copy() if policy.requires_all else active
        self.waiting: Any = waiting(self._active, policy.timeout_us)

    def read(
        self,
        name: str,
        value: Tensor,
        dtypes: Sequence[str] | None,
        shape: Sequence[int | None],
        *,
        writable: bool = False,
    ) -> Array:
        return _arrays.read(name, value, dtypes, shape, writable=writable)

    def read_indices(self, name: str, value: Tensor, shape: Sequence[int | None]) -> Any:
        return self.read(name, value, ("int64", "int32"), shape).converted("int64").data

    def after(self) -> None:
        """Finish the call, once its messages have been read."""
        if lost := np.flatnonzero(self._before > self._active).tolist():
            raise RankError(
                f"rank {', '.join(map(str, lost))} was silent for {self._policy.timeout_us / 1e6} s, "
                "has left this rank out, or failed a checksum"
            )


@dataclass(frozen=True)
class _StagedArray(Array):
    """A host array that stands in for a CUDA tensor, to which it is copied back."""

    on_gpu: Array
    copies_back: list[tuple[Tensor, Tensor]]

    def like(self, data: Any, dtype: str | None = None) -> Array:
        return _StagedArray(data, dtype or data.dtype.name, True, self.on_gpu, self.copies_back)

    def export(self) -> Tensor:
        twin = self.on_gpu.empty(*self.shape, dtype=self.dtype).export()
        self.copies_back.append((twin, super().export()))
        return twin

    def export_copy(self) -> Tensor:
        return self.on_gpu.empty(*self.shape, dtype=self.dtype).export().copy_(super().export())


class HostStagedCall(Call):
    """A call on CUDA tensors that some rank cannot read in place, so they are staged in host memory."""

    gpu: int

    def __init__(self, gpu: int, connection: Any, policy: WaitPolicy, finish: Finish) -> None:
        self.gpu = gpu
        self._copies_back: list[tuple[Tensor, Tensor]] = []
        super().__init__(connection, policy, finish)

    def read(
        self,
        name: str,
        value: Tensor,
        dtypes: Sequence[str] | None,
        shape: Sequence[int | None],
        *,
        writable: bool = False,
    ) -> Array:
        if isinstance(value, np.ndarray) and name == "active_ranks":
            return super().read(name, value, dtypes, shape, writable=writable)
        given = _cuda.read(self.gpu, name, value, dtypes, shape, writable=writable)
        copy = given.data.to("cpu", copy=True)
        if writable:
            self._copies_back.append((given.data, copy))
        return _StagedArray(
            super().read(name, copy, dtypes, shape).data, given.dtype, True, given.empty(0), self._copies_back
        )

    def after(self) -> None:
        for tensor, copy in self._copies_back:
            tensor.copy_(copy)
        self._copies_back.clear()
        super().after()


class GpuCall(Call):
    """A call on CUDA tensors that stay on the GPU."""

    gpu: int

    def __init__(self, gpu: int, connection: Any, policy: WaitPolicy, finish: Finish) -> None:
        self.gpu, self.finish, self.connection = gpu, finish, connection
        finish.can_start_early = True
        active, is_everyone = None, policy.active is EVERYONE
        if policy.active is not None and not is_everyone:
            active = self.read("active_ranks", policy.active, ["int32"], [None], writable=True).data
        self.waiting = _core.GpuWaiting(
            active, microseconds(policy.timeout_us), policy.requires_all, is_everyone
        )

    def read(
        self,
        name: str,
        value: Tensor,
        dtypes: Sequence[str] | None,
        shape: Sequence[int | None],
        *,
        writable: bool = False,
    ) -> Array:
        return _cuda.read(self.gpu, name, value, dtypes, shape, writable=writable)

    def after(self) -> None:
        """Do nothing: the messages may not have been read yet, so a later call raises their errors."""


def new_call(
    gpu: int | None,
    buffers_gpu: int | None,
    on_host: _core.Buffer | _core.RawBuffer,
    on_gpu: _core.GpuBuffer | _core.GpuRawBuffer | None,
    ranks: int,
    policy: WaitPolicy,
    finish: Finish,
) -> Call:
    """The call for tensors on `gpu`, or on the host. Without `on_gpu`, CUDA tensors are staged."""
    if gpu not in (None, buffers_gpu):
        raise InvalidArgumentError(f"the tensors are on cuda:{gpu}, but the buffer is on cuda:{buffers_gpu}")
    if gpu is not None and on_gpu is not None:
        connection = _GpuConnection(gpu, on_gpu, ranks) if isinstance(on_gpu, _core.GpuBuffer) else on_gpu
        return GpuCall(gpu, connection, policy, finish)
    if policy.active is EVERYONE:
        policy = replace(policy, active=all_active(ranks))
    return Call(on_host, policy, finish) if gpu is None else HostStagedCall(gpu, on_host, policy, finish)


class _GpuDispatch:
    """A dispatch on a GPU, with the methods of a `_core.Dispatch`. Its counts stay in GPU memory."""

    def __init__(self, native: _core.GpuOperation, state: Tensor, ranks: int, experts: int) -> None:
        self.native, self.drop = native, native.drop
        self._state, self._ranks, self._end = state, ranks, ranks * (1 + -(-experts // ranks))

    def tokens_from(self) -> Tensor:
        return self._state[: self._ranks]

    def expert_rows(self) -> Tensor:
        return self._state[self._ranks : self._end]


class _GpuConnection:
    """A GpuBuffer with the methods of a `_core.Buffer`. Each is queued on the stream that is current then."""

    def __init__(self, gpu: int, buffer: _core.GpuBuffer, ranks: int) -> None:
        self._gpu, self._buffer, self._ranks = gpu, buffer, ranks
        self._first_stream = self._stream()

    def start_dispatch(
        self,
        shape: _core.DispatchShape,
        waits: _core.GpuWaiting,
        rows: Tensor,
        _borrow: bool,
        *others: Tensor,
    ) -> _GpuDispatch:
        words = self._buffer.state_words(shape, len(rows))
        state = _cuda.GpuArray(rows, "", True).empty(words, dtype="int32").data
        native = self._buffer.start_dispatch(shape, waits, self._stream(), state, rows, *others)
        return _GpuDispatch(native, state, self._ranks, shape.experts)

    def await_counts(self, dispatch: _GpuDispatch, waits: _core.GpuWaiting) -> None:
        self._buffer.await_counts(dispatch.native, waits, self._stream())

    def finish_dispatch(self, dispatch: _GpuDispatch, waits: _core.GpuWaiting, *outputs: Tensor) -> Wait:
        return partial(
            self._wait, self._buffer.finish_dispatch(dispatch.native, waits, self._stream(), *outputs)
        )

    def start_combine(
        self,
        dispatch: _GpuDispatch,
        waits: _core.GpuWaiting,
        element: _core.Element,
        rows: Tensor,
        _borrow: bool,
        *others: Tensor,
        **named: Tensor,
    ) -> _core.GpuOperation:
        return self._buffer.start_combine(
            dispatch.native, waits, self._stream(), element, rows, *others, **named
        )

    def finish_combine(self, combine: _core.GpuOperation, waits: _core.GpuWaiting) -> Wait:
        return partial(self._wait, self._buffer.finish_combine(combine, waits, self._stream()))

    def _wait(self, event: Callable[[int], None]) -> None:
        # The call's own stream waits too, since torch reuses the memory of the freed tensors on it.
        for stream in {self._first_stream, self._stream()}:
            event(stream)

    def _stream(self) -> int:
        return _cuda.current_stream(self._gpu)
