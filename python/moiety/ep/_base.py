"""What the two Buffers share: the connection, handles, and the low-latency mode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from moiety import _arrays, _core
from moiety._arrays import FLOATS, FP8, Array, Tensor
from moiety._core import Error, InvalidArgumentError
from moiety._engine import fill
from moiety.ep._events import EventOverlap, Finish, Pending
from moiety.ep._group import all_active, native_group


class Handle(tuple[Any, ...]):
    """The tuple that callers know, with the dispatch that it describes attached."""

    native: _core.Dispatch
    shape: _core.DispatchShape
    finish: Pending
    x: Array
    """None of the dispatched rows: only their type."""
    tokens: int

    def attach(self, native: _core.Dispatch, shape: _core.DispatchShape, finish: Pending, x: Array) -> Self:
        self.native, self.shape, self.finish = native, shape, finish
        self.x, self.tokens = x.zeros(0), x.shape[0]
        return self

    @staticmethod
    def check(handle: object, order: _core.Order) -> "Handle":
        if not isinstance(handle, Handle) or handle.shape.order != order:
            mode = "low-latency" if order == _core.Order.by_expert else "normal"
            raise InvalidArgumentError(f"handle must be what a {mode} dispatch returned")
        return handle


@dataclass(frozen=True)
class Call:
    """The arguments that every low-latency call has."""

    waiting: _core.Waiting
    finish: Finish
    after: Callable[[], None] = lambda: None
    """Runs when the messages have been read."""


def size_hint(max_tokens: int, hidden: int, ranks: int, experts: int) -> int:
    shape = fill(
        _core.DispatchShape(), hidden=hidden, experts=experts, max_tokens=max_tokens, top_k=min(experts, 64)
    )
    return shape.message_bytes(ranks)


class BufferBase:
    def __init__(self, group: Any, message_bytes: int) -> None:
        native = native_group(group)
        self.group, self.rank, self.group_size = group, native.rank, native.size
        # Sizes are only address space, so a generous one serves every shape.
        self._connection: _core.Buffer | None = _core.Buffer(
            native, max(min(int(message_bytes), 2**41), _core.DEFAULT_MESSAGE_BYTES)
        )
        self._active = all_active(self.group_size)
        self._lent: Array | None = None

    @property
    def _native(self) -> _core.Buffer:
        if self._connection is None:
            raise Error("the buffer has been destroyed")
        return self._connection

    def destroy(self) -> None:
        """Free the buffer now, and not when it is collected."""
        self._connection = self._lent = None

    def transports(self) -> list[str]:
        """How each rank is reached: "shared memory", "ucx", or "none" if it missed the last meeting."""
        return [self._native.path_to(peer) for peer in range(self.group_size)]

    def _local_experts(self, experts: int) -> int:
        return -(-experts // self.group_size)

    def _dispatch_by_expert(
        self,
        x: Tensor,
        topk_idx: Tensor,
        max_tokens: int,
        experts: int,
        quantize: _core.Quantize,
        call: Call,
        cumulative: Tensor = None,
    ) -> tuple[Any, Tensor, Handle, EventOverlap, Pending | None]:
        rows = _arrays.read("x", x, FLOATS, [None, None])
        ids = _arrays.read_indices("topk_idx", topk_idx, [rows.shape[0], None])
        hidden, ranks, connection = rows.shape[1], self.group_size, self._native
        shape = fill(
            _core.DispatchShape(),
            element=_core.Element[rows.dtype],
            hidden=hidden,
            experts=experts,
            top_k=ids.shape[1],
            max_tokens=max_tokens,
            quantize=quantize,
        )
        shape.message_bytes(ranks)  # Checks the sizes before arrays are made from them.
        local, block = self._local_experts(experts), ranks * max_tokens
        totals = None
        if cumulative is not None:
            totals = _arrays.read(
                "cumulative_local_expert_recv_stats", cumulative, ["int32"], [local], writable=True
            ).data
        quantized = quantize != _core.Quantize.none
        received = rows.zeros(local, block, hidden, dtype=FP8 if quantized else None)
        scale_type = "int32" if quantize == _core.Quantize.ue8m0 else "float32"
        scales = rows.zeros(local, shape.received_scale_words, block, dtype=scale_type)
        sources, counts = rows.zeros(local, block, dtype="int32"), rows.zeros(local, dtype="int32")
        ranges = rows.zeros(local, ranks, dtype="int64")
        native = connection.start_dispatch(shape, call.waiting, rows.data, call.finish.at_once, ids)

        def finish() -> None:
            connection.finish_dispatch(native, call.waiting, received.data, scales.data, sources.data)
            by_source = native.expert_rows().reshape(local, ranks).astype(np.int64)
            ends = by_source.cumsum(axis=1)
            ranges.data[:] = (ends - by_source) << 32 | by_source
            counts.data[:] = ends[:, -1]
            if totals is not None:
                totals[:] += counts.data
            call.after()

        handle = Handle((sources.export(), ranges.export(), max_tokens, hidden, experts))
        handle.attach(native, shape, Pending(finish, native.drop), rows)
        recv_x = (received.export(), scales.export().swapaxes(1, 2)) if quantized else received.export()
        return recv_x, counts.export(), handle, *call.finish(handle.finish, x, topk_idx)

    def _lend_results(self, handle: object, waiting: _core.Waiting) -> Tensor:
        sent = Handle.check(handle, _core.Order.by_expert)
        memory = self._native.next_results(sent.native, waiting, sent.shape.element, sent.shape.hidden)
        self._lent = sent.x.over(memory, *sent[0].shape, sent.shape.hidden)
        return self._lent.export()

    def _combine_by_expert(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: object,
        zero_copy: bool,
        out: Tensor,
        call: Call,
    ) -> tuple[Tensor, EventOverlap, Pending | None]:
        sent, connection = Handle.check(handle, _core.Order.by_expert), self._native
        rows = self._lent if zero_copy else _arrays.read("x", x, FLOATS, [*sent[0].shape, None])
        if rows is None or rows.shape[:2] != tuple(sent[0].shape):
            raise InvalidArgumentError(
                "zero_copy needs the results in the next combine buffer of this handle"
            )
        slots = [sent.tokens, sent.shape.top_k]
        ids = _arrays.read_indices("topk_idx", topk_idx, slots)
        weights = _arrays.read("topk_weights", topk_weights, ["float32"], slots).data
        if out is None:
            out = rows.zeros(sent.tokens, rows.shape[2]).export()
        sums = _arrays.read("out", out, [rows.dtype], [sent.tokens, rows.shape[2]], writable=True)
        sent.finish()
        native = connection.start_combine(
            sent.native,
            call.waiting,
            _core.Element[rows.dtype],
            rows.data,
            call.finish.at_once,
            sums.data,
            ids,
            weights,
        )
        self._lent = None

        def finish(_in_use: object = (rows, sums)) -> None:
            connection.finish_combine(native, call.waiting)
            call.after()

        return out, *call.finish(Pending(finish, native.drop), x, topk_idx, topk_weights)
