"""Process groups: how ranks find each other, and how long they wait for each other."""

import operator
import os
import sys
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from moiety import _arrays, _core
from moiety._core import InvalidArgumentError

_LAUNCHER_VARIABLES = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
]


@dataclass(frozen=True)
class Rendezvous:
    """A group that meets at "HOST:PORT", where HOST runs one of the ranks. Any rank can be replaced."""

    address: str
    rank: int
    size: int
    timeout: float = 60.0
    """Seconds that a meeting waits for its ranks."""

    @classmethod
    def from_env(cls, address: str, timeout: float = 60.0) -> Self:
        """Take the rank and the size from torchrun, mpirun or srun."""
        for rank, size in _LAUNCHER_VARIABLES:
            if os.environ.get(rank, "").isdecimal() and os.environ.get(size, "").isdecimal():
                return cls(address, int(os.environ[rank]), int(os.environ[size]), timeout)
        names = ", ".join(rank for rank, _ in _LAUNCHER_VARIABLES)
        raise InvalidArgumentError(f"no launcher has set a rank and a size (looked for {names})")


def native_group(group: Any) -> _core.Group:
    """The C++ group for a Rendezvous, a torch.distributed process group or an mpi4py communicator."""
    if isinstance(group, Rendezvous):
        try:
            return _core.Group.rendezvous(group.address, group.rank, group.size, int(group.timeout * 1000))
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgumentError(f"{group} cannot work: {str(error).splitlines()[0]}") from None
    host = os.environ.get("MASTER_ADDR", "")
    if hasattr(group, "Get_rank"):
        return _core.Group.from_all_gather(group.Get_rank(), group.Get_size(), group.allgather, host)
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not isinstance(group, distributed.ProcessGroup):
        raise InvalidArgumentError(
            f"group must be a Rendezvous, a torch.distributed group or an MPI communicator, not {group!r}"
        )

    def all_gather(message: bytes) -> list[bytes]:
        messages = [b""] * group.size()
        distributed.all_gather_object(messages, message, group=group)
        return messages

    return _core.Group.from_all_gather(group.rank(), group.size(), all_gather, host)


def waiting(active_ranks: _arrays.Tensor, timeout_us: int) -> _core.Waiting:
    active = _arrays.read("active_ranks", active_ranks, ["int32"], [None], writable=True).data
    return _core.Waiting(active, microseconds(timeout_us))


def microseconds(timeout_us: int) -> int:
    try:
        return min(operator.index(timeout_us), 2**62)
    except TypeError:
        raise InvalidArgumentError(f"timeout_us is {timeout_us!r}, but it must be an integer") from None


def timeout_in_us(seconds: float) -> int:
    if not isinstance(seconds, Real) or not 0 < seconds < 1e9:
        raise InvalidArgumentError(f"a timeout is {seconds!r}, but it must be a positive number of seconds")
    return int(seconds * 1e6)


def all_active(ranks: int) -> np.typing.NDArray[np.int32]:
    return np.ones(ranks, np.int32)
