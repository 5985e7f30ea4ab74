"""The engine's router and MoE layer, on torch tensors or numpy arrays. docs/moe-layer.md is the manual."""

import math
import operator
import os
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from moiety import _arrays, _core, _cuda
from moiety._arrays import FLOATS, Array, Tensor
from moiety._core import InvalidArgumentError
from moiety.engine import hub
from moiety.engine.convert import fill
from moiety.ep._group import native_group


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    num_groups: int = 1,
    top_groups: int = 1,
    bias: Tensor | None = None,
    scale: float = 1.0,
    token_ids: Tensor | None = None,
    hash_table: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's experts, best first: float32 weights and int64 ids, both [..., top_k]."""
    if (gpu := _cuda.gpu_of(logits)) is not None:
        options = _router(top_k, scoring, renormalize, num_groups, top_groups, None, scale, None)
        return _route_on_gpu(gpu, logits, options, bias, token_ids, hash_table)
    options = _router(top_k, scoring, renormalize, num_groups, top_groups, bias, scale, hash_table)
    scores = _floats("logits", logits)
    weights, ids = _core.route(_rows(scores), options, _ids("token_ids", token_ids))
    shape = (*scores.shape[:-1], options.top_k)
    return (
        scores.like(weights.reshape(shape).copy()).export(),
        scores.like(ids.reshape(shape).astype(np.int64)).export(),
    )


def _route_on_gpu(
    gpu: int,
    logits: Tensor,
    options: _core.RouterOptions,
    bias: Tensor,
    token_ids: Tensor,
    hash_table: Tensor,
) -> tuple[Tensor, Tensor]:
    scores = _floats("logits", logits, gpu=gpu).converted("float32")
    # The library refuses a top_k that is out of range, before it writes anything.
    shape = (*scores.shape[:-1], min(max(options.top_k, 0), scores.shape[-1]))
    weights, ids = scores.empty(*shape), scores.empty(*shape, dtype="int32")
    _core.route_on_gpu(
        gpu,
        _cuda.current_stream(gpu),
        _rows(scores),
        options,
        None if bias is None else _floats("bias", bias, gpu=gpu).converted("float32").data,
        _ids("hash_table", hash_table, options.top_k, gpu),
        _ids("token_ids", token_ids, gpu=gpu),
        weights.data,
        ids.data,
    )
    return weights.export(), ids.converted("int64").export()


@dataclass(frozen=True)
class _Settings:
    """The keywords that `MoE` and `MoE.from_checkpoint` share.

    Layers with equal settings share one runtime, and so their threads and memory.
    """

    dtype: str = "auto"
    threads: int | None = None
    max_tokens: int = 2048
    group: Any = None
    expert_parallel_size: int | None = None
    mode: str = "all_to_all"
    dispatch_dtype: str = "auto"
    timeout: float | None = 100.0
    device: Any = "cpu"

    def runtime(self) -> "_Runtime":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        group, timeout = values.pop("group"), values.pop("timeout")
        values["gpu"] = _cuda.parse_device(values.pop("device"))
        if self.threads is None and "torch" in sys.modules:
            values["threads"] = sys.modules["torch"].get_num_threads()
        options = fill(_core.RuntimeOptions(), **values)
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise InvalidArgumentError(f"timeout is {timeout!r}, but it must be positive, or None")
        # The runtime keeps its group alive, so the group's id is not reused. The pid is in the key because a
        # forked child has none of the runtime's threads.
        key = (os.getpid(), id(group), timeout, *values.values())
        if (runtime := _RUNTIMES.get(key)) is None:
            if group is not None:
                options.group = native_group(group)
            timeout_ms = None if timeout is None else math.ceil(min(timeout, 1e9) * 1000)
            runtime = _RUNTIMES[key] = _Runtime(options, timeout_ms)
            runtime.group, runtime.gpu = group, options.gpu
        return runtime


class _Runtime(_core.Runtime):
    """The threads, memory and connections that layers with equal settings share."""

    group: Any
    gpu: int | None

    def stream(self) -> int:
        return 0 if self.gpu is None else _cuda.current_stream(self.gpu)


_RUNTIMES: weakref.WeakValueDictionary[tuple[Any, ...], _Runtime] = weakref.WeakValueDictionary()
_SETTINGS = [field.name for field in fields(_Settings)]


class Pending:
    """A batch in flight, between `MoE.begin` and `MoE.finish`."""

    def __init__(self, native: _core.Pending, hidden: Array, runtime: _Runtime) -> None:
        self._native, self._out, self._runtime = native, _empty_like(hidden), runtime

    def finish(self) -> Tensor:
        self._native.finish(self._out.address, self._runtime.stream())
        return self._out.export()


class MoE:
    """An MoE layer. It copies this rank's share of the tensors, and computes no gradients.

    The tensors are keywords. With E experts of width I, hidden size H and shared experts of width S:
    `down` [E, H, I]; `gate` and `up` [E, I, H], or `gate_up` [E, 2 I, H], or `up` alone for plain experts;
    `router` [E, H]; `shared_gate` and `shared_up` [S, H], `shared_down` [H, S], `shared_router` [1, H];
    and `NAME_bias` for each but the last. The router's keywords are those of `route`.

    Further keywords: dtype, threads, max_tokens, group, expert_parallel_size, mode, dispatch_dtype, timeout,
    and device, which is that of `down` unless it is given.
    """

    def __init__(
        self,
        *,
        top_k: int,
        scoring: str = "softmax",
        renormalize: bool = False,
        num_groups: int = 1,
        top_groups: int = 1,
        bias: Tensor | None = None,
        scale: float = 1.0,
        hash_table: Tensor | None = None,
        activation: str = "silu",
        alpha: float = 1.0,
        limit: float | None = None,
        up_offset: float = 0.0,
        quantization: str | None = None,
        activation_dtype: str = "auto",
        **tensors_and_settings: Any,
    ) -> None:
        settings = {name: value for name, value in tensors_and_settings.items() if name in _SETTINGS}
        tensors = {
            name: _floats(name, _cuda.on_host(value)).data
            for name, value in tensors_and_settings.items()
            if name not in settings and value is not None
        }
        if (gpu := _cuda.gpu_of(tensors_and_settings.get("down"))) is not None:
            settings.setdefault("device", f"cuda:{gpu}")
        self._runtime = _Settings(**settings).runtime()
        bias, hash_table = _cuda.on_host(bias), _cuda.on_host(hash_table)
        self._layer = _core.Layer(
            self._runtime,
            tensors,
            _router(top_k, scoring, renormalize, num_groups, top_groups, bias, scale, hash_table),
            fill(_core.Activation(), activation=activation, alpha=alpha, limit=limit, up_offset=up_offset),
            fill(_core.Quantization(), quantization=quantization, activation_dtype=activation_dtype),
        )

    @classmethod
    def from_checkpoint(
        cls,
        folder: str | os.PathLike[str],
        layer: int,
        dtype: str = "auto",
        *,
        quantization: str | None = None,
        activation_dtype: str = "auto",
        **settings: Any,
    ) -> Self:
        """One layer of a model, in any family and format that the engine has."""
        if unknown := settings.keys() - set(_SETTINGS):
            raise InvalidArgumentError(f"{min(unknown)} is not one of the settings {', '.join(_SETTINGS)}")
        try:
            number = np.int32(operator.index(layer)).item()
        except (TypeError, OverflowError):
            raise InvalidArgumentError(f"layer is {layer!r}, but it must be a layer's number") from None
        rounding = fill(_core.Quantization(), quantization=quantization, activation_dtype=activation_dtype)
        moe = cls.__new__(cls)
        moe._runtime = _Settings(dtype, **settings).runtime()
        moe._layer = _core.Layer.from_checkpoint(
            moe._runtime, hub.find_weights(os.fspath(folder)), number, rounding
        )
        return moe

    @property
    def hidden_size(self) -> int:
        return self._layer.hidden_size

    @property
    def num_experts(self) -> int:
        return self._layer.experts

    @property
    def top_k(self) -> int:
        return self._layer.top_k

    @property
    def weight_bytes(self) -> int:
        """The size of the weights on this rank."""
        return self._layer.weight_bytes

    def __call__(
        self,
        hidden: Tensor,
        token_ids: Tensor | None = None,
        *,
        residual: Tensor | None = None,
        routing: tuple[Tensor, Tensor] | None = None,
        reduce: bool = True,
    ) -> Tensor:
        """Run the layer. The result has the shape, the type and the kind of `hidden`, which is [..., H].

        `routing` is (weights, ids), in place of the router's choice; an id of -1 is no expert. `reduce=False`
        gives this rank's part of the sum, in "all_reduce" mode.
        """
        rows = _floats("hidden", hidden, gpu=self._runtime.gpu)
        out = _empty_like(rows)
        self._layer.forward(self._batch(rows, token_ids, residual, routing, reduce), out.address)
        return out.export()

    def begin(
        self,
        hidden: Tensor,
        token_ids: Tensor | None = None,
        *,
        residual: Tensor | None = None,
        routing: tuple[Tensor, Tensor] | None = None,
        reduce: bool = True,
    ) -> Pending:
        """Dispatch a batch. Two can be in flight, so that one's transfer overlaps the other's compute."""
        rows = _floats("hidden", hidden, gpu=self._runtime.gpu)
        return Pending(
            self._layer.begin(self._batch(rows, token_ids, residual, routing, reduce)), rows, self._runtime
        )

    def finish(self, pending: Pending) -> Tensor:
        if not isinstance(pending, Pending):
            raise InvalidArgumentError(f"finish takes what begin returned, not {type(pending).__name__}")
        return pending.finish()

    def _batch(
        self,
        hidden: Array,
        token_ids: Tensor | None,
        residual: Tensor | None,
        routing: tuple[Tensor, Tensor] | None,
        reduce: bool,
    ) -> _core.Batch:
        added = weights = ids = None
        gpu = self._runtime.gpu
        if residual is not None:
            added = _rows(_read("residual", residual, FLOATS, hidden.shape, gpu))
        if routing is not None:
            if not isinstance(routing, tuple | list) or len(routing) != 2:
                raise InvalidArgumentError("routing must be (weights, ids), as route returns them")
            weights = _floats("the routing's weights", routing[0], self.top_k, gpu).converted("float32").data
            ids = _ids("the routing's ids", routing[1], self.top_k, gpu)
        parts = (_rows(hidden), _ids("token_ids", token_ids, gpu=gpu), added, weights, ids, bool(reduce))
        return _core.Batch(*parts) if gpu is None else _core.Batch.on_gpu(*parts, self._runtime.stream())


def _router(
    top_k: int,
    scoring: str,
    renormalize: bool,
    num_groups: int,
    top_groups: int,
    bias: Tensor | None,
    scale: float,
    hash_table: Tensor | None,
) -> _core.RouterOptions:
    options = fill(
        _core.RouterOptions(),
        top_k=top_k,
        scoring=scoring,
        renormalize=renormalize,
        num_groups=num_groups,
        top_groups=top_groups,
        scale=scale,
    )
    if bias is not None:
        options.bias = _floats("bias", bias).data
    if (table := _ids("hash_table", hash_table, options.top_k)) is not None:
        if table.size == 0:
            raise InvalidArgumentError("hash_table is empty")
        options.hash_table = table
    return options


def _any_shape(value: Tensor, last: int | None) -> list[int | None]:
    return [*[None] * (getattr(value, "ndim", 1) - 1), last]


def _read(
    name: str, value: Tensor, dtypes: Sequence[str], shape: Sequence[int | None], gpu: int | None
) -> Array:
    return (
        _arrays.read(name, value, dtypes, shape)
        if gpu is None
        else _cuda.read(gpu, name, value, dtypes, shape)
    )


def _floats(name: str, value: Tensor, last: int | None = None, gpu: int | None = None) -> Array:
    # float64 is accepted because it is numpy's default type.
    if isinstance(value, np.ndarray) and value.dtype == np.float64:
        value = value.astype(np.float32)
    return _read(name, value, FLOATS, _any_shape(value, last), gpu)


def _ids(name: str, value: Tensor | None, last: int | None = None, gpu: int | None = None) -> Any:
    if value is None:
        return None
    if isinstance(value, list | tuple):
        value = np.array(value) if value else np.zeros(0, np.int32)
    ids = _read(name, value, ("int64", "int32"), _any_shape(value, last), gpu).data
    if gpu is not None:
        return ids.clamp(-1, 2**31 - 1).int() if ids.itemsize > 4 else ids
    narrow = ids.astype(np.int32, copy=False)
    if narrow is not ids and not np.array_equal(narrow, ids):
        raise InvalidArgumentError(f"a value of {name} is {ids[narrow != ids][0]}, which is far out of range")
    return narrow


def _rows(array: Array) -> Any:
    return array.data.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _empty_like(hidden: Array) -> Array:
    if isinstance(hidden, _cuda.GpuArray):
        return hidden.empty(*hidden.shape)
    return hidden.like(np.empty_like(hidden.data), hidden.dtype)
