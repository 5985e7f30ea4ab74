"""An all-to-all of opaque rows, and the sorting of rows by expert."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moiety import _arrays, _core, _cuda
from moiety._arrays import FLOATS, Array, Tensor
from moiety._core import Error, InvalidArgumentError
from moiety.engine.convert import fill
from moiety.ep._base import whole_number
from moiety.ep._calls import EVERYONE, Call, GpuCall, WaitPolicy, new_call
from moiety.ep._events import Finish
from moiety.ep._group import native_group


class RawBuffer:
    """An all-to-all over four uint8 arrays, which keep their addresses and are filled and read in place.

    `dispatch` carries `send_rows` (sorted by expert) to the `received_rows` of the experts' ranks (by local
    expert, then by source rank). `combine` carries `send_results` back to `received_results`, each in the
    order of its rows. `torch.from_numpy` gives views of them.

    Each call can take tensors of the caller's in place of the arrays, also on a GPU, and shorter rows.

    With `active_ranks`, a silent rank is cleared there and the call goes on. Without, it raises RankError.
    """

    def __init__(
        self, group: Any, num_experts: int, max_rows: int, row_bytes: int, result_bytes: int | None = None
    ) -> None:
        result_bytes = row_bytes if result_bytes is None else result_bytes
        shape = fill(
            _core.RawShape(),
            experts=num_experts,
            max_rows=max_rows,
            row_bytes=row_bytes,
            result_bytes=result_bytes,
        )
        native = native_group(group)
        self.rank, self.group_size, self.num_experts = native.rank, native.size, num_experts
        self._connection: _core.RawBuffer | None = _core.RawBuffer(native, shape)
        self._group, self._shape = group, shape
        # Set by the first call with CUDA tensors. The buffer stays None if the ranks cannot share GPU memory.
        self._gpu: int | None = None
        self._gpu_buffer: _core.GpuRawBuffer | None = None
        self._dispatched_on: int | None = None
        self.send_rows = self._native.send_rows().reshape(-1, row_bytes)
        self.received_rows = self._native.received_rows().reshape(-1, row_bytes)
        self.send_results = self._native.send_results().reshape(-1, result_bytes)
        self.received_results = self._native.received_results().reshape(-1, result_bytes)

    @property
    def _native(self) -> _core.RawBuffer:
        if self._connection is None:
            raise Error("the buffer has been destroyed")
        return self._connection

    def destroy(self) -> None:
        """Free the buffer now, or as soon as the caller's own views of its arrays have gone."""
        self._connection = self._gpu_buffer = None
        self.send_rows = self.received_rows = self.send_results = self.received_results = np.empty(
            (0, 0), np.uint8
        )

    @staticmethod
    def narrowed(array: NDArray[np.uint8], row_bytes: int) -> NDArray[np.uint8]:
        """One of the four arrays as a call with shorter rows uses it: they lie one after the other."""
        size = whole_number("row_bytes", row_bytes, 1, array.shape[1])
        return array.reshape(-1)[: len(array) * size].reshape(-1, size)

    def dispatch(
        self,
        rows_per_expert: Tensor,
        active_ranks: Tensor = None,
        timeout_us: int = 100_000_000,
        *,
        row_bytes: int | None = None,
        rows: Tensor = None,
        out: Tensor = None,
        starts: Tensor = None,
        out_starts: Tensor = None,
    ) -> Tensor:
        """Returns the received counts, [local experts, ranks]: a numpy array, or for CUDA rows a tensor.

        `starts` has the first of each expert's rows. `out_starts` has where each local expert's rows go, or
        with [local experts, ranks] where those of each source go. The combine uses the same places.
        """
        call = self._call(_cuda.gpu_of(rows), active_ranks, timeout_us)
        shape = [-(-self.num_experts // self.group_size), self.group_size]
        sizes = call.read_indices("rows_per_expert", rows_per_expert, [self.num_experts])
        if starts is not None:
            starts = call.read_indices("starts", starts, [self.num_experts])
        if out_starts is not None:
            out_starts = call.read_indices("out_starts", out_starts, shape[: max(np.ndim(out_starts), 1)])
        size, sent, received = _sized(call, row_bytes, rows, out)
        arguments = (size, sent and sent.data, received and received.data, starts, out_starts)
        self._dispatched_on = call.gpu
        if isinstance(call, GpuCall) and sent:
            counts = sent.empty(*shape, dtype="int32").data
            call.connection.dispatch(sizes, counts, call.waiting, _cuda.current_stream(call.gpu), *arguments)
        else:
            counts = call.connection.dispatch(sizes, call.waiting, *arguments).reshape(shape)
            if call.gpu is not None and sent:
                counts = sent.like(counts.copy()).export()
        call.after()
        return counts

    def combine(
        self,
        active_ranks: Tensor = None,
        timeout_us: int = 100_000_000,
        *,
        row_bytes: int | None = None,
        rows: Tensor = None,
        out: Tensor = None,
    ) -> None:
        """The reverse of the last dispatch. Results from a lost rank are zero bytes."""
        if (gpu := _cuda.gpu_of(rows)) != self._dispatched_on:
            raise InvalidArgumentError("the rows of a combine must be on the same device as its dispatch's")
        call = self._call(gpu, active_ranks, timeout_us)
        size, sent, received = _sized(call, row_bytes, rows, out)
        stream = [_cuda.current_stream(call.gpu)] if isinstance(call, GpuCall) else []
        call.connection.combine(call.waiting, *stream, size, sent and sent.data, received and received.data)
        call.after()

    def _call(self, gpu: int | None, active_ranks: Tensor, timeout_us: int) -> Call:
        connection, requires_all = self._native, active_ranks is None
        if gpu is not None and self._gpu is None:
            self._gpu_buffer = _core.GpuRawBuffer(native_group(self._group), gpu, self._shape)
            self._gpu = gpu
            if not self._gpu_buffer.is_usable:
                self._gpu_buffer = None
        policy = WaitPolicy(EVERYONE if requires_all else active_ranks, timeout_us, requires_all)
        return new_call(gpu, self._gpu, connection, self._gpu_buffer, self.group_size, policy, Finish(False))


def _sized(
    call: Call, row_bytes: int | None, rows: Tensor, out: Tensor
) -> tuple[int, Array | None, Array | None]:
    """A call's row size, or 0 for the buffer's, and the caller's arrays. A row is an array's last axis."""
    if call.gpu is not None and out is None:
        raise InvalidArgumentError(
            "CUDA rows need an `out` on their GPU: the buffer's arrays are on the host"
        )
    sizes = {} if row_bytes is None else {"row_bytes": whole_number("row_bytes", row_bytes, 1)}
    arrays = {}
    for name, tensor in (("rows", rows), ("out", out)):
        if tensor is not None:
            shape = [None] * max(getattr(tensor, "ndim", 0), 2)
            arrays[name] = call.read(name, tensor, None, shape, writable=name == "out")
            sizes[name] = whole_number(f"the size of a row of {name}", tensor.shape[-1] * tensor.itemsize, 1)
    if len(set(sizes.values())) > 1:
        raise InvalidArgumentError(f"the sizes of a row differ: {sizes}")
    return next(iter(sizes.values()), 0), arrays.get("rows"), arrays.get("out")


def permute(
    rows: Tensor, topk_idx: Tensor, num_experts: int, out: Tensor = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Copy each token's row once per slot that is not -1, sorted by expert and then by token.

    Returns the sorted rows (the start of `out`, if given), the rows per expert, and each slot's position
    among the sorted rows or -1.
    """
    source = _arrays.read("rows", rows, None, [None, None])
    ids = _arrays.read_indices("topk_idx", topk_idx, [source.shape[0], None])
    if not isinstance(num_experts, int) or abs(num_experts) >= 2**31:
        raise InvalidArgumentError(f"num_experts is {num_experts!r}, but it must be a positive integer")
    count = int((ids != -1).sum())
    out = source.zeros(count, source.shape[1]).export() if out is None else out
    target = _arrays.read("out", out, [source.dtype], [None, source.shape[1]], writable=True)
    per_expert, positions = _core.permute(
        source.data, source.shape[1] * source.data.itemsize, ids, num_experts, target.data
    )
    return out[:count], source.like(per_expert).export(), source.like(positions.reshape(ids.shape)).export()


def unpermute(rows: Tensor, positions: Tensor, weights: Tensor = None) -> Tensor:
    """Undo `permute`: [tokens, top_k, columns], with zeros for -1. With `weights`, the sum over slots."""
    source = _arrays.read("rows", rows, None if weights is None else FLOATS, [None, None])
    places = _arrays.read_indices("positions", positions, [None, None])
    if weights is None:
        out = source.zeros(*places.shape, source.shape[1])
        _core.unpermute(source.data, source.shape[1] * source.data.itemsize, places, out.data)
    else:
        factors = _arrays.read("weights", weights, ["float32"], places.shape).data
        out = source.zeros(places.shape[0], source.shape[1])
        _core.unpermute_and_sum(source.data, _core.Element[source.dtype], places, factors, out.data)
    return out.export()
