"""The memory behind `get_local_buffer_tensor`."""

import math
from typing import Any

import numpy as np

from moiety._arrays import Array, Tensor
from moiety._core import InvalidArgumentError


class Scratch:
    """Memory that stands in for DeepEP's and Mooncake's own buffers, which engines zero after a fault.

    moiety's outboxes need no zeroing, and peers may be reading them, so they are not handed out.
    """

    def __init__(self) -> None:
        self._memory: Array | None = None

    def view(
        self, total_bytes: int, dtype: Any, size: Any, offset: int, *, offset_is_in_bytes: bool = False
    ) -> Tensor:
        is_torch = type(dtype).__module__ == "torch"
        item = dtype.itemsize if is_torch else np.dtype(dtype).itemsize
        first = offset if offset_is_in_bytes else offset * item
        shape = ((total_bytes - first) // item,) if size is None else tuple(size)
        end = first + math.prod(shape) * item
        if first % item or min(first, *shape, 0) < 0 or end > total_bytes:
            raise InvalidArgumentError(
                f"{list(shape)} of {dtype} from byte {first} is misaligned, or not in {total_bytes} bytes"
            )
        if self._memory is None:
            self._memory = Array(np.empty(0), "uint8", False).zeros(total_bytes)
        return Array(self._memory.data[first:end], "uint8", is_torch).export().view(dtype).reshape(shape)
