"""One view of torch tensors and numpy arrays in host memory.

A result is of the same kind as its inputs. torch is never imported.
"""

import math
import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from moiety._core import InvalidArgumentError

Tensor: TypeAlias = Any

FLOATS = ("bfloat16", "float16", "float32")
FP8 = "float8_e4m3fn"
E8M0 = "float8_e8m0fnu"
# numpy lacks these types, so their bits are held in integers.
_CARRIERS = {"bfloat16": "int16", FP8: "uint8", E8M0: "uint8"}
_LAZY_BYTES = 1 << 20


@dataclass(frozen=True)
class Array:
    """A dense tensor, with its type's name and whether the caller gave a torch tensor."""

    data: Any
    """A numpy array."""
    dtype: str
    is_torch: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    def like(self, data: NDArray[Any], dtype: str | None = None) -> "Array":
        return Array(data, dtype or data.dtype.name, self.is_torch)

    def over(self, memory: NDArray[Any], *shape: int) -> "Array":
        """An array of this type that views `memory`."""
        return self.like(memory.view(self.data.dtype).reshape(shape), self.dtype)

    def zeros(self, *shape: int, dtype: str | None = None) -> "Array":
        """An array of zeros. A large one costs memory only where written: row blocks are mostly empty."""
        dtype = dtype or self.dtype
        carrier = np.dtype(_CARRIERS.get(dtype, dtype))
        size = math.prod(map(int, shape)) * carrier.itemsize
        if size < _LAZY_BYTES:
            return self.like(np.zeros(shape, carrier), dtype)
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        return self.like(np.frombuffer(pages, carrier).reshape(shape), dtype)

    def empty(self, *shape: int, dtype: str | None = None) -> "Array":
        """An array whose initial values do not matter."""
        return self.zeros(*shape, dtype=dtype)

    def converted(self, dtype: str) -> "Array":
        """This array as float32 or as an integer type."""
        if self.dtype == "bfloat16":
            return self.like((self.data.astype(np.int32) << 16).view(np.float32))
        return self.like(self.data.astype(dtype, copy=False))

    @property
    def address(self) -> int:
        return int(self.data.ctypes.data)

    def export_copy(self) -> Tensor:
        return self.like(self.data.copy(), self.dtype).export()

    def export(self) -> Tensor:
        """The caller's kind of tensor, over the same memory."""
        if not self.is_torch:
            # numpy knows BF16 once ml_dtypes has been imported.
            return self.data.view(np.sctypeDict.get(self.dtype, self.data.dtype))
        torch = sys.modules["torch"]
        if (
            not self.data.size
        ):  # numpy gives it strides of 0, with which torch cannot view it as another type.
            return torch.empty(self.shape, dtype=getattr(torch, self.dtype))
        return torch.from_numpy(self.data).view(getattr(torch, self.dtype))


_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on.


def type_of(value: Tensor) -> str:
    return str(value.dtype).removeprefix("torch.")


def check(name: str, value: Tensor, dtypes: Sequence[str] | None, shape: Sequence[int | None]) -> str:
    """Check a tensor's type and shape, and return the type's name. None in `shape` is any size."""
    torch = sys.modules.get("torch")
    if not isinstance(value, np.ndarray if torch is None else np.ndarray | torch.Tensor):
        raise InvalidArgumentError(
            f"{name} must be a torch tensor or a numpy array, not {type(value).__name__}"
        )
    dtype = type_of(value)
    if dtype == "object" or (dtypes is not None and dtype not in dtypes):
        raise InvalidArgumentError(f"{name} is {dtype}, but it must be {' or '.join(dtypes or ['numbers'])}")
    if value.ndim != len(shape) or any(
        want not in (None, size) for want, size in zip(shape, value.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InvalidArgumentError(f"{name} has shape {list(value.shape)}, but it must have [{wanted}]")
    return dtype


def read(
    name: str,
    value: Tensor,
    dtypes: Sequence[str] | None,
    shape: Sequence[int | None],
    *,
    writable: bool = False,
) -> Array:
    """Check a tensor and view it densely, which may copy an input."""
    dtype, is_torch = check(name, value, dtypes, shape), not isinstance(value, np.ndarray)
    if is_torch:
        if value.device.type != "cpu":
            raise InvalidArgumentError(f"{name} is on {value.device}, but it must be on the CPU")
        value = value.detach().view(getattr(sys.modules["torch"], _CARRIERS.get(dtype, dtype))).numpy()
    elif dtype in _CARRIERS:
        value = value.view(_CARRIERS[dtype])
    if writable and not (value.flags.c_contiguous and value.flags.writeable):
        raise InvalidArgumentError(f"{name} must be contiguous and writable")
    return Array(np.ascontiguousarray(value), dtype, is_torch)


def read_indices(name: str, value: Tensor, shape: Sequence[int | None]) -> NDArray[np.int64]:
    return np.asarray(read(name, value, ("int64", "int32"), shape).data, np.int64)
