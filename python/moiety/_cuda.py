"""CUDA tensors, behind the interface that `_arrays` gives host ones. Nothing here waits for the GPU."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from moiety import _arrays
from moiety._arrays import Array, Tensor
from moiety._core import InvalidArgumentError


def gpu_of(value: object) -> int | None:
    torch = sys.modules.get("torch")
    is_cuda = torch is not None and isinstance(value, torch.Tensor) and value.is_cuda
    return value.device.index if is_cuda else None  # type: ignore[attr-defined]


def current_stream(gpu: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(gpu).cuda_stream)


def mark() -> Callable[[], None] | None:
    """Record an event on the current stream, and return a function that waits for it. None without CUDA.

    The stream that waits is the one that is current when the function is called.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    event = torch.cuda.current_stream().record_event()
    return lambda: torch.cuda.current_stream().wait_event(event)


def parse_device(device: object) -> int | None:
    """The GPU's number, or None for the CPU. `device` may be a torch.device."""
    kind, _, number = str(device).partition(":")
    if kind == "cpu":
        return None
    if kind != "cuda" or not (number == "" or (number.isdecimal() and len(number) < 6)):
        raise InvalidArgumentError(f"device is {device!r}, but it must be cpu, cuda or cuda:NUMBER")
    torch = sys.modules.get("torch")
    return int(number or (torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0))


def on_host(value: Any) -> Any:
    return value if gpu_of(value) is None else value.detach().cpu()


@dataclass(frozen=True)
class GpuArray(Array):
    """An Array whose `data` is a dense CUDA tensor."""

    def like(self, data: Any, dtype: str | None = None) -> Array:
        return GpuArray(data, _arrays.type_of(data), True)

    def zeros(self, *shape: int, dtype: str | None = None) -> Array:
        return self.like(self.data.new_zeros(shape, dtype=_torch_type(dtype or self.dtype)))

    def empty(self, *shape: int, dtype: str | None = None) -> Array:
        return self.like(self.data.new_empty(shape, dtype=_torch_type(dtype or self.dtype)))

    def converted(self, dtype: str) -> Array:
        return self.like(self.data.to(_torch_type(dtype)))

    def export(self) -> Tensor:
        return self.data

    def export_copy(self) -> Tensor:
        return self.data.clone()

    @property
    def address(self) -> int:
        return int(self.data.data_ptr())


def _torch_type(name: str) -> Any:
    return getattr(sys.modules["torch"], name)


def read(
    gpu: int,
    name: str,
    value: Tensor,
    dtypes: Sequence[str] | None,
    shape: Sequence[int | None],
    *,
    writable: bool = False,
) -> Array:
    dtype = _arrays.check(name, value, dtypes, shape)
    if gpu_of(value) != gpu:
        raise InvalidArgumentError(
            f"{name} is on {getattr(value, 'device', 'cpu')}, but it must be on cuda:{gpu}"
        )
    if writable and not value.is_contiguous():
        raise InvalidArgumentError(f"{name} must be contiguous and writable")
    return GpuArray(value.detach().contiguous(), dtype, True)
