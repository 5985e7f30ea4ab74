"""Mooncake's expert-parallel Buffer, on CPU or CUDA tensors. docs/dispatch-combine.md has the contract."""

from collections.abc import Callable
from typing import Any

from moiety import _core, _cuda
from moiety._arrays import Tensor
from moiety.ep._base import BufferBase, Handle, size_hint
from moiety.ep._calls import WaitPolicy
from moiety.ep._events import EventHandle, EventOverlap, Finish
from moiety.ep._group import all_active, native_group

__all__ = ["Buffer", "EventHandle", "EventOverlap"]

Hook = Callable[[], None] | None
_DEFAULT_TIMEOUT_US = 100_000_000


class Buffer(BufferBase):
    """Mooncake's Buffer: low-latency dispatch and combine that go on without ranks that fall silent."""

    _use_fallback = False  # Mooncake's callers read this attribute. moiety has no fallback path.

    def __init__(self, group: Any, num_ep_buffer_bytes: int = 0, disable_p2p: bool = False) -> None:
        super().__init__(group, num_ep_buffer_bytes)
        self.num_ep_buffer_bytes = num_ep_buffer_bytes
        self._policy = WaitPolicy(None, _DEFAULT_TIMEOUT_US)

    @staticmethod
    def get_ep_buffer_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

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
    ) -> tuple[Any, Tensor, Handle, EventOverlap, Hook]:
        """Returns `recv_x` (with FP8, `(recv_x, scales)`), `recv_count`, `handle`, `event` and `hook`."""
        quantize = _core.Quantize.fp8 if use_fp8 or use_fp8 is None else _core.Quantize.none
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
