"""DeepEP's Buffer (V1) and ElasticBuffer (V2). docs/dispatch-combine.md has the contract."""

from dataclasses import dataclass
from typing import Any

from moiety import _core, _cuda
from moiety._arrays import FLOATS, Tensor
from moiety._core import InvalidArgumentError
from moiety.ep import _normal
from moiety.ep._base import BufferBase, Handle, Hook, quantization, size_hint, whole_number
from moiety.ep._calls import EVERYONE, Call, WaitPolicy
from moiety.ep._elastic import Combined, Dispatched, ElasticBufferBase, EPHandle
from moiety.ep._events import EventHandle, EventOverlap, Finish, wait_for
from moiety.ep._group import timeout_in_us
from moiety.ep._scratch import Scratch

__all__ = ["Buffer", "Config", "EPHandle", "ElasticBuffer", "EventHandle", "EventOverlap"]

_PREFILL_TOKENS = 4096
# Enough for a token's expert ids and weights, and a share of its message's tables.
_BYTES_BESIDE_A_ROW = 512


def __getattr__(name: str) -> Any:
    if name != "topk_idx_t":
        raise AttributeError(name)
    import torch

    return torch.int64


@dataclass
class Config:
    """DeepEP's kernel tuning, which has no effect here."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Room on a GPU for 4,096 tokens from each rank, or from eight if there are more ranks."""
        return 2 * _PREFILL_TOKENS * min(num_ranks, 8) * (hidden_bytes + _BYTES_BESIDE_A_ROW)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


class Buffer(BufferBase):
    """DeepEP's Buffer: normal and low-latency dispatch and combine.

    A rank that is silent for `timeout` seconds raises RankError, except in low-latency calls with
    `enable_shrink`, which mask it and go on.
    """

    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        *later: Any,
        use_fabric: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        timeout: float = 100.0,
    ) -> None:
        # One DeepEP version has use_fabric ahead of the last three. A third flag gives that away: in the
        # others, that place is comm's.
        if len(later) > 4:
            raise TypeError("Buffer takes at most 11 positional arguments")
        later = later[1:] if len(later) > 2 and isinstance(later[2], bool) else later
        given = dict(zip(("explicitly_destroy", "enable_shrink", "comm"), later, strict=False))
        self._timeout_us = timeout_in_us(timeout)
        self._join(given.get("comm", comm) if group is None else group, max(num_nvl_bytes, num_rdma_bytes))
        self.num_nvl_bytes, self.num_rdma_bytes, self.low_latency_mode = (
            num_nvl_bytes,
            num_rdma_bytes,
            low_latency_mode,
        )
        self.explicitly_destroy = given.get("explicitly_destroy", explicitly_destroy)
        self.enable_shrink = given.get("enable_shrink", enable_shrink)
        self._nvl_scratch = Scratch()

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def is_sm90_compiled() -> bool:
        """True, since callers ask this to learn whether FP8 works."""
        return True

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    def get_local_buffer_tensor(
        self, dtype: Any, size: Any = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Tensor:
        """A view of scratch memory, from element `offset`. No message lies there, so it is safe to write."""
        if use_rdma_buffer:
            return self._scratch.view(self.num_rdma_bytes, dtype, size, offset)
        return self._nvl_scratch.view(self.num_nvl_bytes, dtype, size, offset)

    # Normal mode.

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, EventOverlap]:
        """Returns tokens per rank, node (None on one node) and expert, `is_token_in_rank` and `event`."""
        wait_for(previous_event)
        per_rank, per_expert, in_rank = _normal.layout(topk_idx, num_experts, self.group_size)
        per_node = _normal.tokens_per_node(in_rank, per_rank, self._nodes) if len(self._nodes) > 1 else None
        return per_rank, per_node, per_expert, in_rank, self.capture() if async_finish else EventOverlap()

    def dispatch(
        self,
        x: Any,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor = None,
        num_tokens_per_rdma_rank: Tensor = None,
        is_token_in_rank: Tensor = None,
        num_tokens_per_expert: Tensor = None,
        topk_idx: Tensor = None,
        topk_weights: Tensor = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Tensor, Tensor, list[int] | None, Handle | None, EventOverlap]:
        """Returns `recv_x`, `recv_topk_idx`, `recv_topk_weights`, counts by expert, `handle`, `event`."""
        alignment = whole_number("expert_alignment", expert_alignment, 1)
        worst_tokens = whole_number("num_worst_tokens", num_worst_tokens, 0)
        call = self._normal_call(_normal.gpu_of(x), previous_event, async_finish)
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise InvalidArgumentError("topk_idx and topk_weights must be None when a handle is given")
            cached = Handle.check(handle, _core.Order.by_rank)
            is_token_in_rank, num_tokens_per_expert, worst_tokens = (
                cached[4],
                _normal.UNCOUNTED,
                len(cached[3]),
            )
        sending = _normal.NormalDispatch(
            call, self.group_size, x, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights
        )
        is_internode = num_tokens_per_rdma_rank is not None
        recv_x, ids, weights, per_expert, new_handle, event = sending.run(
            self.rank, worst_tokens, is_internode
        )
        if handle is not None:
            return recv_x, None, None, None, None, event
        return (
            recv_x,
            ids,
            weights,
            [-(-rows // alignment) * alignment for rows in per_expert],
            new_handle,
            event,
        )

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor = None,
        bias: Any = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor, EventOverlap]:
        """Returns the unweighted sum over ranks plus the biases, the sum of `topk_weights`, and `event`."""
        sent = Handle.check(handle, _core.Order.by_rank)
        call = self._normal_call(sent.gpu, previous_event, async_finish)
        rows, weights = call.read("x", x, FLOATS, [len(sent[3]), None]), None
        if topk_weights is not None:
            weights = call.read("topk_weights", topk_weights, ["float32"], [rows.shape[0], None])
        return _normal.combine(rows, sent, weights, weights.shape[1] if weights else 0, bias, call)

    # Low-latency mode.

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor = None,
        dispatch_wait_recv_cost_stats: Tensor = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Any, Tensor, Handle, EventOverlap, Hook]:
        """Returns `recv_x` (with FP8, `(recv_x, scales)`), `recv_count`, `handle`, `event` and `hook`."""
        quantize = quantization(use_fp8, round_scale, use_ue8m0)
        call = self._call(_cuda.gpu_of(x), self._low_latency_policy(), Finish(async_finish, return_recv_hook))
        return self._dispatch_by_expert(
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            quantize,
            call,
            cumulative_local_expert_recv_stats,
        )

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor = None,
        combine_wait_recv_cost_stats: Tensor = None,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """Returns the weighted sum, `event` and `hook`."""
        if zero_copy and use_logfmt:
            raise InvalidArgumentError("zero_copy and use_logfmt cannot both be set")
        policy, finish = self._low_latency_policy(), Finish(async_finish, return_recv_hook)
        return self._combine_by_expert(x, topk_idx, topk_weights, handle, zero_copy, out, policy, finish)

    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """The tensor in which to write the results for a combine with `zero_copy`."""
        return self._next_combine_buffer(handle, self._low_latency_policy())

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Nothing needs cleaning, but as in DeepEP this waits for all ranks and notices the lost ones."""
        self._barrier(self._low_latency_policy())

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        self._set_masked(self._checked_rank("rank_to_mask", rank_to_mask), mask)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Writes 1 for each masked rank."""
        self._query_mask(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmask all ranks. Those that all do so are in step again, however many calls each has missed."""
        for rank in range(self.group_size):
            self._set_masked(rank, False)

    def _normal_call(self, gpu: int | None, previous_event: EventOverlap | None, async_finish: bool) -> Call:
        wait_for(previous_event)
        return self._call(
            gpu, WaitPolicy(EVERYONE, self._timeout_us, requires_all=True), Finish(async_finish)
        )

    def _low_latency_policy(self) -> WaitPolicy:
        return WaitPolicy(None, self._timeout_us, requires_all=not self.enable_shrink)


class ElasticBuffer(ElasticBufferBase):
    """DeepEP V2's buffer: one dispatch and combine for prefill and decode, with no layout call."""

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        sizes, timeouts = (
            (num_max_tokens_per_rank, hidden, num_topk),
            (num_cpu_timeout_secs, num_gpu_timeout_secs),
        )
        super().__init__(group, num_bytes, *sizes, allow_multiple_reduction, num_allocated_qps, timeouts)
        self.deterministic, self.allow_hybrid_mode = deterministic, allow_hybrid_mode
        self.prefer_overlap_with_compute, self.explicitly_destroy = (
            prefer_overlap_with_compute,
            explicitly_destroy,
        )

    def dispatch(
        self,
        x: Any,
        topk_idx: Tensor = None,
        topk_weights: Tensor = None,
        cumulative_local_expert_recv_stats: Tensor = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> Dispatched:
        """Returns `recv_x`, `recv_topk_idx` (None if expanded), `recv_topk_weights`, `handle`, `event`."""
        wait_for(previous_event)
        wait_for(previous_event_before_epilogue)
        recv_x, ids, weights, handle, event = self._dispatch(
            x,
            topk_idx,
            topk_weights,
            handle=handle,
            num_experts=num_experts,
            num_max_tokens_per_rank=num_max_tokens_per_rank,
            expert_alignment=expert_alignment,
            do_expand=do_expand,
            do_cpu_sync=do_cpu_sync,
            is_async=async_with_compute_stream,
            num_sms=num_sms,
            do_handle_copy=do_handle_copy,
            column_major_scales=use_tma_aligned_col_major_sf,
            cumulative=cumulative_local_expert_recv_stats,
        )
        return recv_x, None if do_expand else ids, weights, handle, event

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor = None,
        bias: Any = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Combined:
        """Returns the unweighted sum of each token's biases and rows, its `topk_weights`, and `event`."""
        wait_for(previous_event)
        wait_for(previous_event_before_epilogue)
        return self._combine(x, handle, topk_weights, bias, async_with_compute_stream)
