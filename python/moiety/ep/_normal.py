"""DeepEP's normal mode: a row per (token, rank)."""

from functools import partial
from typing import Any

import numpy as np

from moiety import _arrays, _core, _cuda
from moiety._arrays import FLOATS, FP8, Array, Tensor
from moiety._core import InvalidArgumentError
from moiety.engine.convert import fill
from moiety.ep._base import Handle, combining
from moiety.ep._calls import Call
from moiety.ep._events import EventOverlap, Pending

UNCOUNTED = object()
"""A stand-in for the tokens per expert, which a dispatch by an earlier handle does not have."""


def gpu_of(x: Any) -> int | None:
    """The GPU of rows, which may come with their scales."""
    return _cuda.gpu_of(x[0] if isinstance(x, tuple) and x else x)


def read_rows(call: Call, x: Any) -> tuple[Array, Array | None]:
    x, scales = x if isinstance(x, tuple) and len(x) == 2 else (x, None)
    rows = call.read("x", x, [*FLOATS, FP8], [None, None])
    if scales is None:
        return rows, None
    return rows, call.read("the scales of x", scales, ["float32", "int32"], [rows.shape[0], None])


def await_counts(call: Call, native: Any, ranks: int) -> tuple[int, list[int]]:
    """Wait for the number of tokens that are coming, and the number for each local expert."""
    Pending(lambda: call.connection.await_counts(native, call.waiting), lambda: None, native.drop)()
    return int(native.tokens_from().sum()), native.expert_rows().reshape(-1, ranks).sum(1).tolist()


def tokens_per_node(in_rank: Tensor, per_rank: Tensor, nodes: list[list[int]]) -> Tensor:
    per_node = per_rank[: len(nodes)] * 0  # Of the caller's kind, and on its device.
    for node, ranks in enumerate(nodes):
        per_node[node] = in_rank[:, ranks].any(1).sum()
    return per_node


def layout(topk_idx: Tensor, experts: int, ranks: int) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens per rank, slots per expert, and which token goes to which rank."""
    fill(_core.DispatchShape(), hidden=1, experts=experts).message_bytes(ranks)  # Checks the count.
    if (gpu := _cuda.gpu_of(topk_idx)) is not None:
        return _layout_on_gpu(
            _cuda.read(gpu, "topk_idx", topk_idx, ["int64", "int32"], [None, None]), experts, ranks
        )
    given = _arrays.read("topk_idx", topk_idx, ["int64", "int32"], [None, None])
    ids = given.data
    if (wrong := np.argwhere((ids < -1) | (ids >= experts))).size:
        raise InvalidArgumentError(
            f"token {wrong[0, 0]} has expert id {ids[*wrong[0]]}, but there are {experts} experts"
        )
    tokens, slots = np.nonzero(ids >= 0)
    in_rank = np.zeros((len(ids), ranks), bool)
    in_rank[tokens, ids[tokens, slots] // -(-experts // ranks)] = True
    per_rank = in_rank.sum(axis=0, dtype=np.int32)
    per_expert = np.bincount(ids[tokens, slots], minlength=experts).astype(np.int32)
    return given.like(per_rank).export(), given.like(per_expert).export(), given.like(in_rank).export()


def _layout_on_gpu(given: Array, experts: int, ranks: int) -> tuple[Tensor, Tensor, Tensor]:
    """`layout` on a GPU. Slots with no expert are counted in a spare column, so nothing waits for the GPU."""
    ids = given.converted("int64").data
    is_valid = (ids >= 0) & (ids < experts)
    in_rank = given.zeros(len(ids), ranks + 1, dtype="bool").data
    in_rank = in_rank.scatter_(1, (ids // -(-experts // ranks)).where(is_valid, ranks), True)[
        :, :ranks
    ].contiguous()
    per_expert = given.zeros(experts + 1, dtype="int32").data
    per_expert.index_add_(0, ids.where(is_valid, experts).flatten(), is_valid.flatten().int())
    return in_rank.sum(0).int(), per_expert[:experts], in_rank


class NormalDispatch:
    """One dispatch: the constructor checks the caller's tensors, and `run` sends them."""

    def __init__(
        self,
        call: Call,
        ranks: int,
        x: Any,
        in_rank: Tensor,
        per_expert: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
    ) -> None:
        if (topk_idx is None) != (topk_weights is None):
            raise InvalidArgumentError("topk_idx and topk_weights must be given together")
        self._call = call
        self._rows, self._scales = read_rows(call, x)
        tokens, hidden = self._rows.shape
        self._in_rank = call.read("is_token_in_rank", in_rank, ["bool"], [tokens, ranks])
        self._per_expert = (
            self._rows.zeros(1, dtype="int32")
            if per_expert is UNCOUNTED
            else call.read("num_tokens_per_expert", per_expert, ["int32"], [None])
        ).data
        self._ids = self._weights = None
        if topk_idx is not None:
            self._ids = call.read_indices("topk_idx", topk_idx, [tokens, None])
            self._weights = call.read("topk_weights", topk_weights, ["float32"], self._ids.shape).data
        top_k = 0 if self._ids is None else self._ids.shape[1]
        self._shape = fill(
            _core.DispatchShape(),
            order=_core.Order.by_rank,
            element=_core.Element[self._rows.dtype],
            hidden=hidden,
            experts=len(self._per_expert),
            top_k=top_k,
            weight_cols=top_k,
            scale_words=0 if self._scales is None else self._scales.shape[1],
        )

    def run(
        self, rank: int, worst_tokens: int, is_internode: bool
    ) -> tuple[Any, Tensor, Tensor, list[int], Handle, EventOverlap]:
        """Send the rows, and wait for the counts unless `worst_tokens` sizes the outputs."""
        call, connection = self._call, self._call.connection
        rows, shape, ranks = self._rows, self._shape, self._in_rank.shape[1]
        scales = None if self._scales is None else self._scales.data
        to_rank = self._in_rank.converted("uint8").data
        native = connection.start_dispatch(
            shape,
            call.waiting,
            rows.data,
            call.finish.at_once,
            self._ids,
            scales,
            self._weights,
            to_rank,
            self._per_expert,
        )
        count, per_expert = (worst_tokens, []) if worst_tokens else await_counts(call, native, ranks)

        received = rows.zeros(count, shape.hidden)
        received_scales = (self._scales or rows).zeros(count, shape.scale_words)
        sources, prefixes = rows.zeros(count, dtype="int32"), rows.zeros(ranks, ranks, dtype="int32")
        ids, weights = (rows.zeros(count, shape.top_k, dtype=dtype) for dtype in ("int64", "float32"))
        ids.data[:] = -1

        receive = partial(
            connection.finish_dispatch,
            native,
            call.waiting,
            received.data,
            received_scales.data,
            sources.data,
            ids.data,
            weights.data,
        )

        def conclude() -> None:
            prefixes.data[:, rank] = native.tokens_from().cumsum(0)
            call.after()

        # The empty items describe DeepEP's GPU channels, of which there are none here.
        none = rows.zeros(ranks, 0, dtype="int32").export()
        in_rank = self._in_rank.export_copy()
        items = (prefixes.export(), none, none, sources.export(), in_rank, none)
        handle = Handle((*items, items[0][:, rank], items[3], none, none) if is_internode else items)
        handle.attach(native, shape, Pending(receive, conclude, native.drop), rows, call)
        recv_x = received.export() if self._scales is None else (received.export(), received_scales.export())
        recv_ids, recv_weights = (None, None) if self._ids is None else (ids.export(), weights.export())
        return recv_x, recv_ids, recv_weights, per_expert, handle, call.finish(handle.finish)[0]


def combine(
    rows: Array, sent: Handle, weights: Array | None, weight_cols: int, bias: Any, call: Call, **options: Any
) -> tuple[Tensor, Tensor, EventOverlap]:
    sums = rows.zeros(sent.tokens, rows.shape[1])
    terms = bias if isinstance(bias, tuple | list) else [bias]
    biases = [call.read("bias", term, [rows.dtype], sums.shape).data for term in terms if term is not None]
    weight_sums = weights.zeros(sent.tokens, weight_cols) if weights else None
    sent.finish()
    native = call.connection.start_combine(
        sent.native,
        call.waiting,
        _core.Element[rows.dtype],
        rows.data,
        call.finish.at_once,
        sums.data,
        weights=weights.data if weights else None,
        out_weights=weight_sums.data if weight_sums else None,
        biases=biases,
        **options,
    )
    outputs = sums.export(), weight_sums.export() if weight_sums else None
    return *outputs, call.finish(combining(call, native, (sent, rows, sums, weight_sums, biases)))[0]
