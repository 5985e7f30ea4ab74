"""DeepEP's (V1) Buffer, on CPU or CUDA tensors. docs/dispatch-combine.md has the contract."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from moiety import _arrays, _core, _cuda
from moiety._arrays import Tensor
from moiety._core import InvalidArgumentError
from moiety.ep import _normal
from moiety.ep._base import BufferBase, Handle, size_hint
from moiety.ep._calls import EVERYONE, Call, WaitPolicy
from moiety.ep._events import EventHandle, EventOverlap, Finish

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap"]

Hook = Callable[[], None] | None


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
        return self.num_max_nvl_chunked_recv_tokens * hidden_bytes * num_ranks

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


def _whole_number(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    try:
        if least <= (number := operator.index(value)) <= most:
            return number
    except TypeError:
        pass
    raise InvalidArgumentError(f"{name} is {value!r}, but it must be from {least} to {most}")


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
        if not 0 < timeout < 1e9:
            raise InvalidArgumentError(f"timeout is {timeout}, but it must be a positive number of seconds")
        super().__init__(
            given.get("comm", comm) if group is None else group, max(num_nvl_bytes, num_rdma_bytes)
        )
        self.num_nvl_bytes, self.num_rdma_bytes, self.low_latency_mode = (
            num_nvl_bytes,
            num_rdma_bytes,
            low_latency_mode,
        )
        self.explicitly_destroy = given.get("explicitly_destroy", explicitly_destroy)
        self.enable_shrink = given.get("enable_shrink", enable_shrink)
        self._timeout = timeout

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

    def get_comm_stream(self) -> None:
        """None: the buffer's stream is private, and every call is ordered after the current stream."""

    # Normal mode.

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """Returns `num_tokens_per_rank`, None, `num_tokens_per_expert`, `is_token_in_rank` and `event`."""
        with previous_event or EventOverlap():
            pass
        per_rank, per_expert, in_rank = _normal.layout(topk_idx, num_experts, self.group_size)
        return per_rank, None, per_expert, in_rank, self.capture() if async_finish else EventOverlap()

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
        alignment = _whole_number("expert_alignment", expert_alignment, 1)
        worst_tokens = _whole_number("num_worst_tokens", num_worst_tokens, 0)
        gpu = _cuda.gpu_of(x[0] if isinstance(x, tuple) and x else x)
        call = self._normal_call(gpu, previous_event, async_finish)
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
        recv_x, ids, weights, per_expert, new_handle, event = sending.run(self.rank, worst_tokens)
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
        return _normal.combine(
            x, sent, topk_weights, bias, self._normal_call(sent.gpu, previous_event, async_finish)
        )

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
        if use_fp8 and use_ue8m0 and not round_scale:
            raise InvalidArgumentError("use_ue8m0 needs round_scale")
        quantize = (
            "none" if not use_fp8 else "ue8m0" if use_ue8m0 else "power_of_two" if round_scale else "fp8"
        )
        call = self._call(_cuda.gpu_of(x), self._low_latency_policy(), Finish(async_finish, return_recv_hook))
        return self._dispatch_by_expert(
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            _core.Quantize[quantize],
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
        nothing, call = (
            np.zeros((0, 1), np.float32),
            self._call(None, self._low_latency_policy(), Finish(False)),
        )
        self._dispatch_by_expert(nothing, nothing.astype(np.int64), 0, 1, _core.Quantize.none, call)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        active = self._synchronized_active()
        active[_whole_number("rank_to_mask", rank_to_mask, 0, self.group_size - 1)] = not mask

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Writes 1 for each masked rank."""
        masked = self._synchronized_active() == 0
        if _cuda.gpu_of(mask_status) is None:
            _arrays.read("mask_status", mask_status, ["int32"], [self.group_size], writable=True).data[:] = (
                masked
            )
        else:
            _arrays.check("mask_status", mask_status, ["int32"], [self.group_size])
            mask_status.copy_(mask_status.new_tensor(masked))

    def low_latency_clean_mask_buffer(self) -> None:
        self._synchronized_active()[:] = 1

    def _normal_call(self, gpu: int | None, previous_event: EventOverlap | None, async_finish: bool) -> Call:
        policy = WaitPolicy(EVERYONE, int(self._timeout * 1e6), requires_all=True)
        with previous_event or EventOverlap():
            return self._call(gpu, policy, Finish(async_finish))

    def _low_latency_policy(self) -> WaitPolicy:
        return WaitPolicy(None, int(self._timeout * 1e6), requires_all=not self.enable_shrink)
