"""An all-to-all of opaque rows, and the sorting of rows by expert."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moiety import _arrays, _core
from moiety._arrays import FLOATS, Tensor
from moiety._core import Error, InvalidArgumentError, RankError
from moiety.engine.convert import fill
from moiety.ep._base import whole_number
from moiety.ep._group import all_active, native_group, waiting


class RawBuffer:
    """An all-to-all over four uint8 arrays, which keep their addresses and are filled and read in place.

    `dispatch` carries `send_rows` (sorted by expert) to the `received_rows` of the experts' ranks (by local
    expert, then by source rank). `combine` carries `send_results` back to `received_results`, each in the
    order of its rows. `torch.from_numpy` gives views of them.

    Each call can take tensors of the caller's in place of the arrays, and shorter rows.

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
        self._connection = None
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
    ) -> NDArray[np.int32]:
        """Returns the received counts, [local experts, ranks].

        `starts` has the first of each expert's rows. `out_starts` has where each local expert's rows go, or
        with [local experts, ranks] where those of each source go. The combine uses the same places.
        """
        counts = _arrays.read_indices("rows_per_expert", rows_per_expert, [self.num_experts])
        if starts is not None:
            starts = _arrays.read_indices("starts", starts, [self.num_experts])
        if out_starts is not None:
            shape = [-(-self.num_experts // self.group_size), self.group_size]
            out_starts = _arrays.read_indices("out_starts", out_starts, shape[: max(np.ndim(out_starts), 1)])
        everyone = all_active(self.group_size)
        waits = waiting(everyone if active_ranks is None else active_ranks, timeout_us)
        received = self._native.dispatch(counts, waits, *_sized(row_bytes, rows, out), starts, out_starts)
        _require_all(everyone)
        return received.reshape(-1, self.group_size)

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
        everyone = all_active(self.group_size)
        waits = waiting(everyone if active_ranks is None else active_ranks, timeout_us)
        self._native.combine(waits, *_sized(row_bytes, rows, out))
        _require_all(everyone)


def _sized(row_bytes: int | None, rows: Tensor, out: Tensor) -> tuple[int, Any, Any]:
    """A call's row size, or 0 for the buffer's, and the caller's arrays. A row is an array's last axis."""
    sizes = {} if row_bytes is None else {"row_bytes": whole_number("row_bytes", row_bytes, 1)}
    arrays = {}
    for name, tensor in (("rows", rows), ("out", out)):
        if tensor is not None:
            shape = [None] * max(getattr(tensor, "ndim", 0), 2)
            arrays[name] = array = _arrays.read(name, tensor, None, shape, writable=name == "out").data
            sizes[name] = whole_number(f"the size of a row of {name}", array.shape[-1] * array.itemsize, 1)
    if len(set(sizes.values())) > 1:
        raise InvalidArgumentError(f"the sizes of a row differ: {sizes}")
    return next(iter(sizes.values()), 0), arrays.get("rows"), arrays.get("out")


def _require_all(active: NDArray[np.int32]) -> None:
    if not active.all():
        raise RankError(
            f"rank {active.argmin()} was silent for too long, has left this rank out, or failed a checksum"
        )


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
