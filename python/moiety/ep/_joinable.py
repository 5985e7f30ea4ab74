"""The buffer that Mooncake's `Buffer.create_elastic` makes: ranks connect and leave a pair at a time."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from moiety import _core, _cuda
from moiety._arrays import Tensor
from moiety._core import Error, InvalidArgumentError
from moiety.ep._base import BufferBase, Handle, Hook, quantization, reserved_bytes, whole_number
from moiety.ep._calls import WaitPolicy
from moiety.ep._events import EventHandle, EventOverlap, Finish
from moiety.ep._store import StorePair


class JoinableBuffer(BufferBase):
    """A low-latency buffer with no process group. A rank that is silent for `timeout_ms` is masked."""

    _reads_gpu_memory = False

    def __init__(self, rank: int, tcp_store_group: Any, timeout_ms: int, metadata_timeout_ms: int) -> None:
        self.rank, self.group_size, self.group = whole_number("rank", rank, 0), 0, None
        self.tcp_store_group = tcp_store_group
        self.timeout_ms = whole_number("timeout_ms", timeout_ms, 0)
        self.metadata_timeout_ms = whole_number("metadata_timeout_ms", metadata_timeout_ms, 1)
        # The ranks that the caller wants active. A timeout does not change it, so all ranks agree on it.
        self._unmasked = {self.rank}

    @property
    def _native(self) -> _core.Buffer:
        self._require_memory()
        return super()._native

    def update_memory_buffers(self, num_ranks: int, num_experts_per_rank: int, num_rdma_bytes: int) -> None:
        """Fix the most ranks that there will be, and the experts of each."""
        if self.group_size:
            raise Error("update_memory_buffers can be called only once")
        ranks = whole_number("num_ranks", num_ranks, 1)
        self._experts_per_rank = whole_number("num_experts_per_rank", num_experts_per_rank, 1)
        self.num_rdma_bytes = self.num_ep_buffer_bytes = whole_number(
            "num_rdma_bytes", num_rdma_bytes, 0, 2**62
        )
        self._adopt(_core.Buffer(self.rank, ranks, reserved_bytes(num_rdma_bytes)), ranks, num_rdma_bytes)
        self._active[:] = np.arange(ranks) == self.rank

    def set_tcp_store_group(self, tcp_store_group: Any) -> None:
        self.tcp_store_group = tcp_store_group

    def connect_ranks(self, remote_ranks: Iterable[int], activate: bool = True) -> None:
        """Connect with ranks that name this one in the same call. Another thread may dispatch meanwhile.

        If some do not come, the others are connected all the same, and RankError is raised.
        """
        peers, connection = self._peers(remote_ranks), self._native
        if not peers:
            return
        if self.tcp_store_group is None:
            raise InvalidArgumentError("connect_ranks needs a store: give tcp_store_group")
        if connected := [peer for peer in peers if self._is_connected(peer)]:
            raise InvalidArgumentError(
                f"rank {connected[0]} is connected already: call disconnect_ranks first"
            )
        seconds, cancelled = self.metadata_timeout_ms / 1000, threading.Event()

        def connect(peer: int) -> None:
            pair = StorePair(self.tcp_store_group, self.rank, peer, self.group_size, seconds, cancelled)
            connection.connect(peer, pair.group())
            if activate:
                self.update_mask_buffer(peer, False)

        # A thread for each peer, so that the order in which ranks name each other cannot matter.
        with ThreadPoolExecutor(len(peers)) as threads:
            try:
                errors = [job.exception() for job in [threads.submit(connect, peer) for peer in peers]]
            finally:
                cancelled.set()
        if failures := [error for error in errors if error is not None]:
            for other in failures[1:]:
                failures[0].add_note(str(other))
            raise failures[0]

    def disconnect_ranks(self, remote_ranks: Iterable[int]) -> None:
        """Mask the ranks and drop their connections, so that other processes can take their places."""
        for peer in self._peers(remote_ranks):
            self.update_mask_buffer(peer, True)
            self._native.disconnect(peer)

    def update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        rank = self._checked_rank("rank_to_mask", rank_to_mask)
        if mask and rank == self.rank:
            raise InvalidArgumentError(f"rank {rank} cannot mask itself")
        if not mask and not self._is_connected(rank):
            raise InvalidArgumentError(f"rank {rank} cannot be unmasked, since it is not connected")
        self._set_masked(rank, mask)
        (self._unmasked.discard if mask else self._unmasked.add)(rank)

    def query_mask_buffer(self, mask_status: Tensor) -> None:
        """Writes 1 for each rank that is masked or not connected."""
        self._require_memory()
        self._query_mask(mask_status)

    def clean_mask_buffer(self) -> None:
        """Unmask every connected rank."""
        for rank in filter(self._is_connected, range(self.group_size)):
            self.update_mask_buffer(rank, False)

    def barrier(self) -> None:
        self._barrier(self._policy())

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    def get_local_buffer_tensor(
        self, dtype: Any, size: Any = None, offset: int = 0, use_rdma_buffer: bool = True
    ) -> Tensor:
        """A view of scratch memory, from byte `offset`. No message lies there, so it is safe to write."""
        self._require_memory()
        return self._scratch.view(self._message_bytes, dtype, size, offset, offset_is_in_bytes=True)

    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int | None = None,
        cumulative_local_expert_recv_stats: Tensor = None,
        dispatch_wait_recv_cost_stats: Tensor = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Any, Tensor, Handle, EventOverlap, Hook]:
        """Returns what Mooncake's Buffer does, with room for as many ranks as `num_experts` fill."""
        call = self._call(_cuda.gpu_of(x), self._policy(), Finish(async_finish, return_recv_hook))
        least, local = max(self._unmasked) + 1, self._experts_per_rank
        experts = least * local if num_experts is None else whole_number("num_experts", num_experts, 1)
        if experts % local or not least <= experts // local <= self.group_size:
            raise InvalidArgumentError(
                f"num_experts is {experts}, but it must be {local} for each rank, "
                f"and there are {least} to {self.group_size} ranks"
            )
        return self._dispatch_by_expert(
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            experts,
            quantization(use_fp8, round_scale),
            call,
            cumulative_local_expert_recv_stats,
            expert_ranks=experts // local,
        )

    def combine(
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
        """Returns `combined_x`, `event` and `hook`. The sum leaves out the experts of masked ranks."""
        finish = Finish(async_finish, return_recv_hook)
        return self._combine_by_expert(
            x, topk_idx, topk_weights, handle, zero_copy, out, self._policy(), finish
        )

    def get_next_combine_buffer(self, handle: Handle) -> Tensor:
        """The tensor for the results of a combine with `zero_copy`."""
        return self._next_combine_buffer(handle, self._policy())

    def _require_memory(self) -> None:
        if not self.group_size:
            raise Error("the buffer has no memory yet: call update_memory_buffers first")

    def _checked_rank(self, name: str, rank: Any) -> int:
        self._require_memory()
        return super()._checked_rank(name, rank)

    def _policy(self) -> WaitPolicy:
        return WaitPolicy(None, self.timeout_ms * 1000)

    def _is_connected(self, rank: int) -> bool:
        return self._native.path_to(rank) != "none"

    def _peers(self, ranks: Iterable[int]) -> list[int]:
        peers = [self._checked_rank("a remote rank", rank) for rank in ranks]
        if len(set(peers)) < len(peers):
            raise InvalidArgumentError(f"remote_ranks names a rank twice: {peers}")
        return [peer for peer in peers if peer != self.rank]
