"""The tensors that `moiety.MoE` and `moiety.route` take and give, checked and viewed for the C++ layer."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from moiety import _arrays, _core, _cuda
from moiety._arrays import E8M0, FLOATS, FP8, Array, Tensor
from moiety._core import InvalidArgumentError
from moiety.engine.convert import fill, json_object

_WEIGHT_TYPES = (*FLOATS, FP8, E8M0, "int8", "uint8", "int32")


def read(
    name: str, value: Tensor, dtypes: Sequence[str], shape: Sequence[int | None], gpu: int | None
) -> Array:
    return (
        _arrays.read(name, value, dtypes, shape)
        if gpu is None
        else _cuda.read(gpu, name, value, dtypes, shape)
    )


def _any_shape(value: Tensor, last: int | None) -> list[int | None]:
    return [*[None] * (getattr(value, "ndim", 1) - 1), last]


def _narrowed(value: Tensor) -> Tensor:
    """float64 is accepted because it is numpy's default type."""
    return value.astype(np.float32) if isinstance(value, np.ndarray) and value.dtype == np.float64 else value


def read_floats(name: str, value: Tensor, last: int | None = None, gpu: int | None = None) -> Array:
    return read(name, _narrowed(value), FLOATS, _any_shape(value, last), gpu)


def read_ids(name: str, value: Tensor | None, last: int | None = None, gpu: int | None = None) -> Any:
    if value is None:
        return None
    if isinstance(value, list | tuple):
        value = np.array(value) if value else np.zeros(0, np.int32)
    ids = read(name, value, ("int64", "int32"), _any_shape(value, last), gpu).data
    if gpu is not None:
        return ids.clamp(-1, 2**31 - 1).int() if ids.itemsize > 4 else ids
    narrow = ids.astype(np.int32, copy=False)
    if narrow is not ids and not np.array_equal(narrow, ids):
        raise InvalidArgumentError(f"a value of {name} is {ids[narrow != ids][0]}, which is far out of range")
    return narrow


def read_weights(name: str, value: Tensor) -> tuple[Any, str]:
    """A tensor of a layer's weights in host memory, and the name of its type. One scale may be a scalar."""
    value = _narrowed(np.asarray(value) if isinstance(value, np.generic) else _cuda.on_host(value))
    array = _arrays.read(name, value, _WEIGHT_TYPES, [None] * getattr(value, "ndim", 0))
    return array.data, array.dtype


def read_format(quantization_config: Any, block_shape: Sequence[int] | None) -> _core.TensorFormat:
    text = ""
    if quantization_config is not None:
        if hasattr(quantization_config, "to_dict"):  # As transformers' config classes have.
            quantization_config = quantization_config.to_dict()
        settings = json_object("quantization_config", quantization_config)
        text = json.dumps(settings, skipkeys=True, default=str)
    return fill(_core.TensorFormat(), quantization_config=text, block_shape=block_shape)


def rows_of(array: Array) -> Any:
    return array.data.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def empty_like(array: Array) -> Array:
    if isinstance(array, _cuda.GpuArray):
        return array.empty(*array.shape)
    return array.like(np.empty_like(array.data), array.dtype)


class Output:
    """The memory that a layer writes its result to: a new tensor, or the caller's `out`.

    `inputs` are the dense tensors that the layer reads meanwhile. If `out` is strided, or overlaps one of
    them other than token for token, the result goes to a new tensor first.
    """

    def __init__(
        self, out: Tensor | None, hidden: Array, gpu: int | None, inputs: Iterable[Any] = ()
    ) -> None:
        self._out, self._is_direct = out, False
        if out is None:
            self._target = empty_like(hidden)
            return
        dense = read("out", out, (hidden.dtype,), hidden.shape, gpu)
        _check_writable(out)
        own = _extent(out)
        overlaps = any(
            other != own and other.start < own.stop and own.start < other.stop
            for other in map(_extent, inputs)
        )
        self._is_direct = dense.address == own.start and not overlaps
        self._target = dense if self._is_direct else empty_like(dense)

    @property
    def address(self) -> int:
        return self._target.address

    def result(self) -> Tensor:
        """The tensor to return, once the layer has written to `address`."""
        if self._out is None:
            return self._target.export()
        if not self._is_direct:
            self._out[...] = self._target.export()
        return self._out


def _extent(dense: Tensor) -> range:
    start = dense.ctypes.data if isinstance(dense, np.ndarray) else dense.data_ptr()
    return range(start, start + dense.nbytes)


def _check_writable(out: Tensor) -> None:
    if isinstance(out, np.ndarray):
        strides = out.strides
        if not out.flags.writeable:
            raise InvalidArgumentError("out is read-only")
    else:
        strides = out.stride()
        if out.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise InvalidArgumentError("out requires gradients, but the layer computes none")
    if out.nbytes and any(stride == 0 and size > 1 for stride, size in zip(strides, out.shape, strict=True)):
        raise InvalidArgumentError("out is broadcast, so several of its elements share their memory")
