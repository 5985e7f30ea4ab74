"""Mooncake's expert-parallel buffers. docs/dispatch-combine.md has the contract."""

from typing import Any

from moiety import _arrays, _cuda
from moiety._arrays import Tensor
from moiety.ep._base import BufferBase, Handle, Hook, quantization, size_hint
from moiety.ep._calls import WaitPolicy
from moiety.ep._elastic import Combined, Dispatched, ElasticBufferBase, EPHandle
from moiety.ep._events import EventHandle, EventOverlap, Finish
from moiety.ep._group import all_active, native_group
from moiety.ep._joinable import JoinableBuffer

__all__ = ["Buffer", "EPHandle", "ElasticBuffer", "EventHandle", "EventOverlap", "JoinableBuffer"]

_DEFAULT_TIMEOUT_US = 100_000_000


class Buffer(BufferBase):
    """Mooncake's Buffer: low-latency dispatch and combine that go on without ranks that fall silent."""

    _use_fallback = False  # Mooncake's callers read this attribute. moiety has no fallback path.

    def __init__(self, group: Any, num_ep_buffer_bytes: int = 0, disable_p2p: bool = False) -> None:
        self._join(group, num_ep_buffer_bytes)
        self.num_ep_buffer_bytes = num_ep_buffer_bytes
        self._policy = WaitPolicy(None, _DEFAULT_TIMEOUT_US)

    @staticmethod
    def create_elastic(
        disable_ll_nvlink: bool = False,
        explicitly_destroy: bool = False,
        rank: int = 0,
        tcp_store_group: Any = None,
        timeout_ms: int = 30_000,
        metadata_timeout_ms: int = 300_000,
    ) -> JoinableBuffer:
        """A buffer with no process group, whose ranks find each other in a torch.distributed store."""
        return JoinableBuffer(rank, tcp_store_group, timeout_ms, metadata_timeout_ms)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_ep_buffer_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    get_rdma_size_hint = get_low_latency_buffer_size_hint = get_ep_buffer_size_hint

    def connect(self, is_update: bool = False) -> None:
        """Meet the other ranks again, through `self.group`. Earlier handles become invalid."""
        self._native.update_members(native_group(self.group))
        self._active = all_active(self.group_size)
        self._combine_buffer = self._gpu = self._gpu_buffer = None

    def update_ep_member(self) -> None:
        """Take in replacements, which are constructing their Buffer. Then mark them in `active_ranks`."""
        self.connect(True)

    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        active_ranks: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        timeout_us: int,
        use_fp8: bool | None = True,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        topk_weights: Tensor = None,
    ) -> tuple[Any, Tensor, Handle, EventOverlap, Hook]:
        """Returns `recv_x` (with FP8, `(recv_x, scales)`), `recv_count`, `handle`, `event` and `hook`.

        `topk_weights` is only checked: the weights that count are the combine's.
        """
        if topk_weights is not None:
            _arrays.check("topk_weights", topk_weights, ["float32"], getattr(topk_idx, "shape", [None, None]))
        quantize = quantization(use_fp8 is None or use_fp8)
        call = self._call(
            _cuda.gpu_of(x), self._remember(active_ranks, timeout_us), Finish(async_finish, return_recv_hook)
        )
        return self._dispatch_by_expert(
            x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts, quantize, call
        )

    def combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        active_ranks: Tensor,
        timeout_us: int,
        handle: Handle,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor = None,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """Returns `combined_x`, `event` and `hook`. The sum leaves out the experts of inactive ranks."""
        policy, finish = self._remember(active_ranks, timeout_us), Finish(async_finish, return_recv_hook)
        return self._combine_by_expert(x, topk_idx, topk_weights, handle, zero_copy, out, policy, finish)

    def get_next_combine_buffer(self, handle: Handle) -> Tensor:
        """The tensor for the results of a combine with `zero_copy`. Waits for ranks as the last call did."""
        return self._next_combine_buffer(handle, self._policy)

    def _remember(self, active_ranks: Tensor, timeout_us: int) -> WaitPolicy:
        self._policy = WaitPolicy(active_ranks, timeout_us)
        return self._policy


class ElasticBuffer(ElasticBufferBase):
    """Mooncake's form of DeepEP V2's buffer, which has fewer arguments and another order of them."""

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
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
        transport: str = "auto",
    ) -> None:
        sizes, timeouts = (
            (num_max_tokens_per_rank, hidden, num_topk),
            (num_cpu_timeout_secs, num_gpu_timeout_secs),
        )
        super().__init__(group, num_bytes, *sizes, allow_multiple_reduction, num_allocated_qps, timeouts)

    def update_ep_member(self) -> None:
        """Take in replacements, which are constructing their buffer. Earlier handles become invalid."""
        self._native.update_members(native_group(self.group))

    def dispatch(
        self,
        x: Any,
        topk_idx: Tensor = None,
        topk_weights: Tensor = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        handle: EPHandle | None = None,
        do_expand: bool = False,
        do_cpu_sync: bool | None = None,
        num_sms: int | None = None,
        async_with_compute_stream: bool = False,
    ) -> Dispatched:
        """Returns `recv_x`, `recv_topk_idx` (also if expanded), `recv_topk_weights`, `handle`, `event`."""
        return self._dispatch(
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
            num_sms=num_sms or 0,
        )

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor = None,
        num_sms: int | None = None,
        async_with_compute_stream: bool = False,
    ) -> Combined:
        """Returns the unweighted sum of each token's rows, its `topk_weights`, and `event`."""
        return self._combine(x, handle, topk_weights, None, async_with_compute_stream)
