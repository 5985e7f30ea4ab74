"""DeepEP V2's dispatch and combine, which DeepEP and Mooncake both offer as an ElasticBuffer."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from moiety import _core, _cuda
from moiety._arrays import FLOATS, Tensor
from moiety._core import InvalidArgumentError
from moiety.engine.convert import fill
from moiety.ep import _normal
from moiety.ep._base import BufferBase, Handle, whole_number
from moiety.ep._calls import EVERYONE, Call, WaitPolicy
from moiety.ep._events import EventHandle, EventOverlap, Finish, Pending
from moiety.ep._group import native_group, timeout_in_us

Dispatched = tuple[Any, Tensor, Tensor, "EPHandle", EventOverlap]
Combined = tuple[Tensor, Tensor, EventOverlap]

_SIZE_UNIT = 2 << 20
# TMA wants the columns of scales 16 bytes apart.
_SCALE_ALIGNMENT = 4


def _aligned(count: Any, alignment: int) -> Any:
    return -(-count // alignment) * alignment


@dataclass(eq=False)
class EPHandle:
    """A dispatch's handle. Its tensors are int32, and are filled when the dispatch has finished."""

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: Tensor
    num_recv_tokens: int
    """The received tokens, or without `do_cpu_sync` the most there can be. So is `num_expanded_tokens`."""
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    """Aligned counts. Empty without `do_cpu_sync`."""
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    """[ranks]: where each source rank's tokens end."""
    psum_num_recv_tokens_per_expert: Tensor
    """[local experts]: where each expert's rows end. Without `do_expand`, that is after their padding."""
    num_unaligned_recv_tokens_per_expert: Tensor
    recv_src_metadata: Tensor
    """[num_recv_tokens, 2 + top_k]: source rank * `num_max_tokens_per_rank` + token, source rank * top_k +
    the token's last slot on this rank, and with `do_expand` each slot's row or -1."""
    dst_buffer_slot_idx: Tensor
    """Empty: this and the next two describe DeepEP's own buffers."""
    token_metadata_at_forward: None = None
    channel_linked_list: None = None
    _sent: Handle = field(init=False, repr=False)


class ElasticBufferBase(BufferBase):
    """The base of both ElasticBuffers. A rank that is silent for the timeout raises RankError."""

    _reads_gpu_memory = False

    def __init__(
        self,
        group: Any,
        num_bytes: int | None,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int,
        allow_multiple_reduction: bool,
        num_allocated_qps: int,
        timeouts: tuple[float, float],
    ) -> None:
        self._policy = WaitPolicy(EVERYONE, min(map(timeout_in_us, timeouts)), requires_all=True)
        if num_bytes is None:
            num_bytes = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)
        self._join(group, num_bytes)
        self.num_bytes, self.num_max_tokens_per_rank = num_bytes, num_max_tokens_per_rank
        self.allow_multiple_reduction, self.num_allocated_qps = allow_multiple_reduction, num_allocated_qps
        self.rank_idx, self.num_ranks = self.rank, self.group_size
        # Every token goes straight to its ranks, so that its sum does not depend on the hosts.
        self.num_scaleout_ranks, self.num_scaleup_ranks = 1, self.group_size
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, self.rank
        self.num_rdma_ranks, self.num_nvlink_ranks = len(self._nodes), max(map(len, self._nodes))

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        shape = fill(
            _core.DispatchShape(),
            order=_core.Order.expanded,
            hidden=hidden or 1,
            experts=1,
            top_k=num_topk or 1,
            max_tokens=num_max_tokens_per_rank,
        )
        return int(_aligned(shape.message_bytes(native_group(group).size), _SIZE_UNIT))

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The number of nodes, and the most ranks on one."""
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int, *_: float, **__: float) -> int:
        """The least that DeepEP would say: no kernel of moiety's waits on an SM."""
        return 4

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return self.num_allocated_qps

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        self._barrier(self._policy)

    def _dispatch(
        self,
        x: Any,
        topk_idx: Tensor,
        topk_weights: Tensor,
        *,
        handle: EPHandle | None,
        num_experts: int | None,
        num_max_tokens_per_rank: int | None,
        expert_alignment: int | None,
        do_expand: bool,
        do_cpu_sync: bool | None,
        is_async: bool,
        num_sms: int,
        do_handle_copy: bool = True,
        column_major_scales: bool = False,
        cumulative: Tensor = None,
    ) -> Dispatched:
        """Returns the local expert ids also with `do_expand`."""
        if handle is not None:
            _check_reuse(
                handle,
                topk_idx,
                do_cpu_sync,
                do_expand=bool(do_expand),
                num_experts=num_experts,
                num_max_tokens_per_rank=num_max_tokens_per_rank,
                expert_alignment=expert_alignment,
            )
            topk_idx, num_experts = handle.topk_idx, handle.num_experts
            num_max_tokens_per_rank, expert_alignment = (
                handle.num_max_tokens_per_rank,
                handle.expert_alignment,
            )
        if num_max_tokens_per_rank is None:
            num_max_tokens_per_rank = self.num_max_tokens_per_rank
        max_tokens = whole_number("num_max_tokens_per_rank", num_max_tokens_per_rank, 0)
        experts = whole_number("num_experts", num_experts, 1)
        alignment = whole_number("expert_alignment", 1 if expert_alignment is None else expert_alignment, 1)

        call = self._call(_normal.gpu_of(x), self._policy, Finish(is_async))
        rows, scales = _normal.read_rows(call, x)
        tokens, hidden = rows.shape
        if tokens > max_tokens:
            raise InvalidArgumentError(f"x has {tokens} tokens, but num_max_tokens_per_rank is {max_tokens}")
        given_ids = call.read("topk_idx", topk_idx, ("int64", "int32"), [tokens, None])
        top_k, ranks, local = given_ids.shape[1], self.group_size, self._local_experts(experts)
        weights = None
        if topk_weights is not None:
            weights = call.read("topk_weights", topk_weights, ["float32"], given_ids.shape).data
        totals = self._read_totals(call, cumulative, local)
        shape = fill(
            _core.DispatchShape(),
            order=_core.Order.expanded if do_expand else _core.Order.by_rank,
            element=_core.Element[rows.dtype],
            hidden=hidden,
            experts=experts,
            top_k=top_k,
            max_tokens=max_tokens,
            scale_words=0 if scales is None else scales.shape[1],
            weight_cols=0 if weights is None else top_k,
            alignment=alignment if do_expand else 1,
        )
        native = call.connection.start_dispatch(
            shape,
            call.waiting,
            rows.data,
            call.finish.at_once,
            given_ids.converted("int64").data,
            None if scales is None else scales.data,
            weights,
        )

        per_expert: list[int] = []
        if handle is not None:
            count, expanded = handle.num_recv_tokens, handle.num_expanded_tokens
        elif do_cpu_sync or do_cpu_sync is None:
            count, per_expert = _normal.await_counts(call, native, ranks)
            per_expert = [_aligned(each, alignment) for each in per_expert]
            expanded = sum(per_expert)
        else:
            count = ranks * max_tokens
            expanded = _aligned(count * min(top_k, local) + (alignment - 1) * local, alignment)

        length = expanded if do_expand else count
        stride = _aligned(length, _SCALE_ALIGNMENT) if column_major_scales else 0
        received = rows.zeros(length, hidden)
        received_scales = (scales or rows).zeros(
            *((shape.scale_words, stride) if column_major_scales else (length, shape.scale_words))
        )
        received_weights = rows.zeros(
            *((0,) if weights is None else (length,) if do_expand else (length, top_k)), dtype="float32"
        )
        ids, origins = rows.zeros(count, top_k, dtype="int64"), rows.zeros(count, 2 + top_k, dtype="int32")
        ids.data[:] = origins.data[:] = -1
        sums = rows.zeros(ranks + 2 * local, dtype="int32")
        receive = partial(
            call.connection.finish_dispatch,
            native,
            call.waiting,
            received.data,
            received_scales.data,
            np.empty(count, np.int32),
            ids.data,
            received_weights.data,
            stride,
            origins.data,
        )

        def conclude() -> None:
            counts = sums.data[-local:] = native.expert_rows().reshape(local, ranks).sum(1)
            padded = _aligned(counts, alignment)
            sums.data[:ranks] = native.tokens_from().cumsum()
            sums.data[ranks:-local] = padded.cumsum() - (padded - counts if do_expand else 0)
            if totals is not None:
                totals[:] += counts
            call.after()

        pending = Pending(receive, conclude, native.drop)
        if handle is None:
            all_sums = sums.export()
            handle = EPHandle(
                bool(do_expand),
                experts,
                alignment,
                max_tokens,
                num_sms,
                given_ids.export_copy() if do_handle_copy else topk_idx,
                count,
                expanded,
                per_expert,
                all_sums[:ranks],
                all_sums[ranks:-local],
                all_sums[-local:],
                origins.export(),
                all_sums[:0],
            )
            handle._sent = Handle().attach(native, shape, pending, rows, call)
        recv_x = received.export()
        if scales is not None:
            words = received_scales.export()
            recv_x = recv_x, words.swapaxes(0, 1)[:length] if column_major_scales else words
        recv_weights = None if weights is None else received_weights.export()
        return recv_x, ids.export(), recv_weights, handle, call.finish(pending)[0]

    def _combine(
        self, x: Tensor, handle: EPHandle, topk_weights: Tensor, bias: Any, is_async: bool
    ) -> Combined:
        sent = _checked(handle)._sent
        call: Call = self._call(_cuda.gpu_of(x), self._policy, Finish(is_async))
        rows = call.read("x", x, FLOATS, [None, None])
        most = handle.num_expanded_tokens if handle.do_expand else handle.num_recv_tokens
        if rows.shape[0] > most:
            raise InvalidArgumentError(f"x has {rows.shape[0]} rows, but the dispatch gave {most}")
        weights, top_k = None, sent.shape.top_k
        if topk_weights is not None:
            wanted = rows.shape[:1] if handle.do_expand else (rows.shape[0], top_k)
            weights = call.read("topk_weights", topk_weights, ["float32"], wanted)
        by_slot = handle.do_expand and not self.allow_multiple_reduction
        reduction = _core.Reduction.by_slot if by_slot else _core.Reduction.by_last_slot
        return _normal.combine(rows, sent, weights, top_k, bias, call, reduction=reduction)


def _checked(handle: object) -> EPHandle:
    if not isinstance(handle, EPHandle) or not hasattr(handle, "_sent"):
        raise InvalidArgumentError("handle must be what an ElasticBuffer's dispatch returned")
    return handle


def _check_reuse(handle: object, topk_idx: Tensor, do_cpu_sync: bool | None, **given: int | None) -> None:
    """Check the arguments of a dispatch that follows an earlier one's handle."""
    _checked(handle)
    if topk_idx is not None or do_cpu_sync:
        raise InvalidArgumentError("topk_idx and do_cpu_sync must not be given with a handle")
    for name, value in given.items():
        if value is not None and value != getattr(handle, name):
            raise InvalidArgumentError(f"{name} is {value!r}, but the handle's is {getattr(handle, name)}")
