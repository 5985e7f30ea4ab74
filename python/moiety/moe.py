"""The engine's router and MoE layer, on torch tensors or numpy arrays. docs/moe-layer.md is the manual."""

import math
import operator
import os
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypeAlias

import numpy as np

from moiety import _core, _cuda
from moiety._arrays import FLOATS, Array, Tensor
from moiety._core import InvalidArgumentError
from moiety._moe_arguments import (
    Output,
    empty_like,
    read,
    read_floats,
    read_format,
    read_ids,
    read_weights,
    rows_of,
)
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
    scores = read_floats("logits", logits)
    weights, ids = _core.route(rows_of(scores), options, read_ids("token_ids", token_ids))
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
    scores = read_floats("logits", logits, gpu=gpu).converted("float32")
    # The library refuses a top_k that is out of range, before it writes anything.
    shape = (*scores.shape[:-1], min(max(options.top_k, 0), scores.shape[-1]))
    weights, ids = scores.empty(*shape), scores.empty(*shape, dtype="int32")
    _core.route_on_gpu(
        gpu,
        _cuda.current_stream(gpu),
        rows_of(scores),
        options,
        None if bias is None else read_floats("bias", bias, gpu=gpu).converted("float32").data,
        read_ids("hash_table", hash_table, options.top_k, gpu),
        read_ids("token_ids", token_ids, gpu=gpu),
        weights.data,
        ids.data,
    )
    return weights.export(), ids.converted("int64").export()


@dataclass(frozen=True)
class SimulatedRouting:
    """A choice of experts in place of the router's, for benchmarks. A call of `MoE` takes it as `routing`.

    A token's experts are distinct, and depend only on `seed` and the token's number, which counts from
    `first_token`. "balanced" gives all experts the same number of any run of tokens, to within one.
    "random" is uniform.
    """

    kind: str = "balanced"
    seed: int = 0
    first_token: int = 0


Routing: TypeAlias = tuple[Tensor, Tensor] | SimulatedRouting | str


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
        self._native, self._result, self._runtime = native, empty_like(hidden), runtime

    def finish(self, *, out: Tensor | None = None) -> Tensor:
        if out is None:
            self._native.finish(self._result.address, self._runtime.stream())
            return self._result.export()
        output = Output(out, self._result, self._runtime.gpu)
        self._native.finish(output.address, self._runtime.stream())
        return output.result()


class MoE:
    """An MoE layer. It copies this rank's share of the tensors, and computes no gradients.

    The tensors are keywords. With E experts of width I, hidden size H and shared experts of width S:
    `down` [E, H, I]; `gate` and `up` [E, I, H], or `gate_up` [E, 2 I, H], or `up` alone for plain experts;
    `router` [E, H]; `shared_gate` and `shared_up` [S, H], `shared_down` [H, S], `shared_router` [1, H];
    and `NAME_bias` for each but the last. The router's keywords are those of `route`.

    A quantised matrix is the tensors that a checkpoint has for it, stacked over the experts: `up` and
    `up_scale`, or `up_qweight`, `up_scales` and `up_qzeros`, and so on. `quantization_config` is the
    checkpoint's. FP8 and int8 weights need none, if they have a scale for each row, matrix or `block_shape`.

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
        quantization_config: Any = None,
        block_shape: Sequence[int] | None = None,
        **tensors_and_settings: Any,
    ) -> None:
        settings = {name: value for name, value in tensors_and_settings.items() if name in _SETTINGS}
        tensors = {
            name: read_weights(name, value)
            for name, value in tensors_and_settings.items()
            if name not in settings and value is not None
        }
        for name in ("down", "down_packed", "down_qweight", "down_blocks"):
            if (gpu := _cuda.gpu_of(tensors_and_settings.get(name))) is not None:
                settings.setdefault("device", f"cuda:{gpu}")
        self._runtime = _Settings(**settings).runtime()
        bias, hash_table = _cuda.on_host(bias), _cuda.on_host(hash_table)
        self._layer = _core.Layer(
            self._runtime,
            tensors,
            _router(top_k, scoring, renormalize, num_groups, top_groups, bias, scale, hash_table),
            fill(_core.Activation(), activation=activation, alpha=alpha, limit=limit, up_offset=up_offset),
            fill(_core.Quantization(), quantization=quantization, activation_dtype=activation_dtype),
            read_format(quantization_config, block_shape),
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
        routing: Routing | None = None,
        reduce: bool = True,
        out: Tensor | None = None,
    ) -> Tensor:
        """Run the layer. The result has the shape, the type and the kind of `hidden`, which is [..., H].

        `routing` replaces the router's choice: (weights, ids), where an id of -1 is no expert, or "balanced",
        "random" or a `SimulatedRouting`. `reduce=False` gives this rank's part of the sum, in "all_reduce"
        mode. `out` is filled and returned, and may be `hidden` or `residual`.
        """
        rows = read_floats("hidden", hidden, gpu=self._runtime.gpu)
        batch, inputs = self._batch(rows, token_ids, residual, routing, reduce)
        output = Output(out, rows, self._runtime.gpu, inputs)
        self._layer.forward(batch, output.address)
        return output.result()

    def route(
        self, hidden: Tensor, token_ids: Tensor | None = None, *, routing: Routing | None = None
    ) -> tuple[Tensor, Tensor]:
        """The routing that a call would use: float32 weights and int64 ids, both [..., top_k].

        No expert runs, and no other rank takes part.
        """
        rows = read_floats("hidden", hidden, gpu=self._runtime.gpu)
        batch, _ = self._batch(rows, token_ids, None, routing, True)
        weights, ids = (rows.empty(*rows.shape[:-1], self.top_k, dtype=each) for each in ("float32", "int32"))
        self._layer.route(batch, weights.address, ids.address)
        return weights.export(), ids.converted("int64").export()

    def begin(
        self,
        hidden: Tensor,
        token_ids: Tensor | None = None,
        *,
        residual: Tensor | None = None,
        routing: Routing | None = None,
        reduce: bool = True,
    ) -> Pending:
        """Dispatch a batch. Two can be in flight, so that one's transfer overlaps the other's compute."""
        rows = read_floats("hidden", hidden, gpu=self._runtime.gpu)
        batch, _ = self._batch(rows, token_ids, residual, routing, reduce)
        return Pending(self._layer.begin(batch), rows, self._runtime)

    def finish(self, pending: Pending, *, out: Tensor | None = None) -> Tensor:
        if not isinstance(pending, Pending):
            raise InvalidArgumentError(f"finish takes what begin returned, not {type(pending).__name__}")
        return pending.finish(out=out)

    def _batch(
        self,
        hidden: Array,
        token_ids: Tensor | None,
        residual: Tensor | None,
        routing: Routing | None,
        reduce: bool,
    ) -> tuple[_core.Batch, list[Any]]:
        """A call's batch, and the dense tensors that it points to."""
        added = weights = ids = None
        gpu = self._runtime.gpu
        if residual is not None:
            added = rows_of(read("residual", residual, FLOATS, hidden.shape, gpu))
        if isinstance(routing, str):
            routing = SimulatedRouting(routing)
        if routing is not None and not isinstance(routing, SimulatedRouting):
            if not isinstance(routing, tuple | list) or len(routing) != 2:
                raise InvalidArgumentError(
                    'routing must be (weights, ids), as route returns them, "balanced", "random" or a '
                    "SimulatedRouting"
                )
            weights = (
                read_floats("the routing's weights", routing[0], self.top_k, gpu).converted("float32").data
            )
            ids = read_ids("the routing's ids", routing[1], self.top_k, gpu)
        parts = (rows_of(hidden), read_ids("token_ids", token_ids, gpu=gpu), added, weights, ids)
        if gpu is None:
            batch = _core.Batch(*parts, bool(reduce))
        else:
            batch = _core.Batch.on_gpu(*parts, bool(reduce), self._runtime.stream())
        if isinstance(routing, SimulatedRouting):
            batch.simulate(fill(_core.SimulatedRouting(), **vars(routing)))
        return batch, [part for part in parts if part is not None]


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
        options.bias = read_floats("bias", bias).data
    if (table := read_ids("hash_table", hash_table, options.top_k)) is not None:
        if table.size == 0:
            raise InvalidArgumentError("hash_table is empty")
        options.hash_table = table
    return options
