"""What the DeepEP and Mooncake buffers share: the connection, masks, handles and low-latency mode."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from moiety import _arrays, _core, _cuda
from moiety._arrays import FLOATS, FP8, Array, Tensor
from moiety._core import Error, InvalidArgumentError
from moiety.engine.convert import fill
from moiety.ep._calls import Call, WaitPolicy, new_call
from moiety.ep._events import EventOverlap, Finish, Pending
from moiety.ep._group import all_active, native_group
from moiety.ep._scratch import Scratch

Hook = Callable[[], None] | None

# The size of a node to DeepEP V1, wherever its ranks run.
_DEEPEP_NODE_RANKS = 8
# The least size of each of a GPU buffer's four messages, for callers that state no size.
_LEAST_GPU_MESSAGE_BYTES = 256 << 20


class Handle(tuple[Any, ...]):
    """A dispatch's handle: the tuple that DeepEP's and Mooncake's callers expect, plus the dispatch."""

    native: Any
    shape: _core.DispatchShape
    finish: Pending
    x: Array
    """An empty array with the type of the dispatched rows."""
    tokens: int
    gpu: int | None

    def attach(self, native: Any, shape: _core.DispatchShape, finish: Pending, x: Array, call: Call) -> Self:
        self.native, self.shape, self.finish = native, shape, finish
        self.x, self.tokens = x.zeros(0), x.shape[0]
        self.gpu = call.gpu
        return self

    @staticmethod
    def check(handle: object, order: _core.Order) -> "Handle":
        if not isinstance(handle, Handle) or handle.shape.order != order:
            mode = "low-latency" if order == _core.Order.by_expert else "normal"
            raise InvalidArgumentError(f"handle must be what a {mode} dispatch returned")
        return handle


def combining(call: Call, native: Any, in_use: object) -> Pending:
    """The receive half of a combine, which keeps the arrays `in_use` alive until it has run."""

    def conclude(_in_use: object = in_use) -> None:
        call.after()

    return Pending(partial(call.connection.finish_combine, native, call.waiting), conclude, native.drop)


def size_hint(max_tokens: int, hidden: int, ranks: int, experts: int) -> int:
    shape = fill(
        _core.DispatchShape(), hidden=hidden, experts=experts, max_tokens=max_tokens, top_k=min(experts, 64)
    )
    return shape.message_bytes(ranks)


def reserved_bytes(message_bytes: int) -> int:
    """Sizes are only address space, so a generous one serves every shape."""
    return max(min(int(message_bytes), 2**41), _core.DEFAULT_MESSAGE_BYTES)


def whole_number(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    try:
        if least <= (number := operator.index(value)) <= most:
            return number
    except TypeError:
        pass
    raise InvalidArgumentError(f"{name} is {value!r}, but it must be from {least} to {most}")


def quantization(use_fp8: bool, round_scale: bool = False, use_ue8m0: bool = False) -> _core.Quantize:
    if use_fp8 and use_ue8m0 and not round_scale:
        raise InvalidArgumentError("use_ue8m0 needs round_scale")
    name = "none" if not use_fp8 else "ue8m0" if use_ue8m0 else "power_of_two" if round_scale else "fp8"
    return _core.Quantize[name]


class BufferBase:
    """The base of all buffers: the connections to the other ranks, and low-latency dispatch and combine."""

    _reads_gpu_memory = True
    """Whether CUDA tensors can stay on their GPUs. If not, they are staged in host memory."""

    def _join(self, group: Any, message_bytes: int) -> None:
        native = native_group(group)
        self.group, self.rank = group, native.rank
        self._adopt(_core.Buffer(native, reserved_bytes(message_bytes)), native.size, message_bytes)

    def _adopt(self, connection: _core.Buffer, ranks: int, message_bytes: int) -> None:
        self._connection: _core.Buffer | None = connection
        self.group_size = ranks
        self._active = all_active(ranks)
        self._combine_buffer: Tensor = None
        self._message_bytes = message_bytes
        self._scratch = Scratch()
        # Set by the first call with CUDA tensors. The buffer stays None if the ranks cannot share GPU memory.
        self._gpu: int | None = None
        self._gpu_buffer: _core.GpuBuffer | None = None

    @property
    def _native(self) -> _core.Buffer:
        if self._connection is None:
            raise Error("the buffer has been destroyed")
        return self._connection

    def destroy(self) -> None:
        """Free the buffer now, and not when it is collected."""
        self._connection = self._combine_buffer = self._gpu_buffer = None
        self._scratch = Scratch()

    def get_comm_stream(self) -> None:
        """None: the buffer's stream is private, and every call is ordered after the current stream."""

    def transports(self) -> list[str]:
        """How each rank is reached: "shared memory", "ucx", or "none" if it is not connected."""
        return [self._native.path_to(peer) for peer in range(self.group_size)]

    @cached_property
    def _nodes(self) -> list[list[int]]:
        """The ranks of each node. A node is a host, or eight ranks if all are on one host."""
        ranks = range(self.group_size)
        hosts = [self._native.host_of(rank) for rank in ranks]
        nodes = hosts if any(hosts) else [rank // _DEEPEP_NODE_RANKS for rank in ranks]
        return [[rank for rank in ranks if nodes[rank] == node] for node in sorted(set(nodes))]

    def _call(self, gpu: int | None, policy: WaitPolicy, finish: Finish) -> Call:
        connection = self._native
        if gpu is not None and self._gpu is None:
            self._connect_gpu(gpu)
        if policy.active is None and (gpu is None or self._gpu_buffer is None):
            policy = replace(policy, active=self._synchronized_active())
        return new_call(gpu, self._gpu, connection, self._gpu_buffer, self.group_size, policy, finish)

    def _connect_gpu(self, gpu: int) -> None:
        if not self._reads_gpu_memory:
            self._gpu = gpu
            return
        # The size hint has room for every result twice.
        size = max(min(int(self._message_bytes) // 2, 2**40), _LEAST_GPU_MESSAGE_BYTES)
        buffer = _core.GpuBuffer(native_group(self.group), gpu, size)
        self._gpu = gpu
        if buffer.is_usable:
            buffer.active().view(np.int32)[:] = self._active
            self._gpu_buffer, self._active = buffer, buffer.active().view(np.int32)

    def _synchronized_active(self) -> NDArray[np.int32]:
        """The buffer's own list of active ranks, once no queued GPU work can change it."""
        if self._gpu is not None and self._gpu_buffer is not None:
            self._gpu_buffer.synchronize(_cuda.current_stream(self._gpu))
        return self._active

    def _checked_rank(self, name: str, rank: Any) -> int:
        return whole_number(name, rank, 0, self.group_size - 1)

    def _set_masked(self, rank: int, masked: bool) -> None:
        active = self._synchronized_active()
        for connection in (self._native, self._gpu_buffer):
            if connection is not None and not masked:
                connection.rejoin(rank)
        active[rank] = not masked

    def _query_mask(self, mask_status: Tensor) -> None:
        masked = self._synchronized_active() == 0
        if _cuda.gpu_of(mask_status) is None:
            _arrays.read("mask_status", mask_status, ["int32"], masked.shape, writable=True).data[:] = masked
        else:
            _arrays.check("mask_status", mask_status, ["int32"], masked.shape)
            mask_status.copy_(mask_status.new_tensor(masked))

    def _barrier(self, policy: WaitPolicy) -> None:
        nothing, call = np.zeros((0, 1), np.float32), self._call(None, policy, Finish(False))
        self._dispatch_by_expert(nothing, nothing.astype(np.int64), 0, 1, _core.Quantize.none, call)

    def _local_experts(self, experts: int) -> int:
        return -(-experts // self.group_size)

    @staticmethod
    def _read_totals(call: Call, cumulative: Tensor, local_experts: int) -> Any:
        if cumulative is None:
            return None
        name = "cumulative_local_expert_recv_stats"
        return call.read(name, cumulative, ["int32"], [local_experts], writable=True).data

    def _dispatch_by_expert(
        self,
        x: Tensor,
        topk_idx: Tensor,
        max_tokens: int,
        experts: int,
        quantize: _core.Quantize,
        call: Call,
        cumulative: Tensor = None,
        expert_ranks: int = 0,
    ) -> tuple[Any, Tensor, Handle, EventOverlap, Pending | None]:
        """With `expert_ranks`, only that many ranks hold experts, and the handle has four items."""
        rows = call.read("x", x, FLOATS, [None, None])
        ids = call.read_indices("topk_idx", topk_idx, [rows.shape[0], None])
        hidden, ranks, connection = rows.shape[1], expert_ranks or self.group_size, call.connection
        shape = fill(
            _core.DispatchShape(),
            element=_core.Element[rows.dtype],
            hidden=hidden,
            experts=experts,
            top_k=ids.shape[1],
            max_tokens=max_tokens,
            quantize=quantize,
            expert_ranks=expert_ranks,
        )
        shape.message_bytes(ranks)  # Checks the sizes before arrays are made from them.
        local, block = -(-experts // ranks), ranks * max_tokens
        totals = self._read_totals(call, cumulative, local)
        quantized = quantize != _core.Quantize.none
        received = rows.empty(local, block, hidden, dtype=FP8 if quantized else None)
        scale_type = "int32" if quantize == _core.Quantize.ue8m0 else "float32"
        scales = rows.empty(local, shape.received_scale_words, block, dtype=scale_type)
        sources, counts = rows.zeros(local, block, dtype="int32"), rows.zeros(local, dtype="int32")
        ranges = rows.zeros(local, ranks, dtype="int64")
        native = connection.start_dispatch(shape, call.waiting, rows.data, call.finish.at_once, ids)

        receive = partial(
            connection.finish_dispatch, native, call.waiting, received.data, scales.data, sources.data
        )

        def conclude() -> None:
            ranges.data[:] = by_source = native.expert_rows().reshape(local, ranks)
            ends = ranges.data.cumsum(1)
            ranges.data[:] = (ends - by_source) << 32 | by_source
            counts.data[:] = ends[:, -1]
            if totals is not None:
                totals[:] += counts.data
            call.after()

        handle = Handle(
            (sources.export(), ranges.export(), max_tokens, hidden, experts)[: 4 if expert_ranks else 5]
        )
        handle.attach(native, shape, Pending(receive, conclude, native.drop), rows, call)
        recv_x = (received.export(), scales.export().swapaxes(1, 2)) if quantized else received.export()
        return recv_x, counts.export(), handle, *call.finish(handle.finish, x, topk_idx)

    def _next_combine_buffer(self, handle: object, policy: WaitPolicy) -> Tensor:
        sent = Handle.check(handle, _core.Order.by_expert)
        shape = (*sent[0].shape, sent.shape.hidden)
        if sent.gpu is not None:
            self._combine_buffer = _cuda.GpuArray(sent[0], sent.x.dtype, True).empty(*shape).export()
            return self._combine_buffer
        call = self._call(None, policy, Finish(False))
        memory = call.connection.next_results(
            sent.native, call.waiting, sent.shape.element, sent.shape.hidden
        )
        call.after()
        self._combine_buffer = sent.x.over(memory, *shape).export()
        return self._combine_buffer

    def _combine_by_expert(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: object,
        zero_copy: bool,
        out: Tensor,
        policy: WaitPolicy,
        finish: Finish,
    ) -> tuple[Tensor, EventOverlap, Pending | None]:
        sent = Handle.check(handle, _core.Order.by_expert)
        call = self._call(sent.gpu, policy, finish)
        if zero_copy and (
            self._combine_buffer is None or tuple(self._combine_buffer.shape[:2]) != tuple(sent[0].shape)
        ):
            raise InvalidArgumentError(
                "zero_copy needs the results in the next combine buffer of this handle"
            )
        rows = call.read("x", self._combine_buffer if zero_copy else x, FLOATS, [*sent[0].shape, None])
        slots = [sent.tokens, sent.shape.top_k]
        ids = call.read_indices("topk_idx", topk_idx, slots)
        weights = call.read("topk_weights", topk_weights, ["float32"], slots).data
        if out is None:
            sums = rows.empty(sent.tokens, rows.shape[2])
            out = sums.export()
        else:
            sums = call.read("out", out, [rows.dtype], [sent.tokens, rows.shape[2]], writable=True)
        sent.finish()
        native = call.connection.start_combine(
            sent.native,
            call.waiting,
            _core.Element[rows.dtype],
            rows.data,
            call.finish.at_once,
            sums.data,
            ids,
            weights,
        )
        self._combine_buffer = None

        return out, *call.finish(
            combining(call, native, (sent, rows, sums, ids, weights)), x, topk_idx, topk_weights
        )
