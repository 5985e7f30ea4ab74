from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

class Error(Exception): ...
class InvalidArgumentError(Error, ValueError): ...
class CheckpointError(Error): ...
class OutOfMemoryError(Error): ...
class RankError(Error): ...

class SamplingParams:
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[int, float]
    seed: int | None
    sample_index: int
    max_tokens: int | None
    ignore_eos: bool
    stop_token_ids: list[int]
    logprobs: int | None
    prompt_logprobs: int | None

class Request:
    def __init__(self, prompt: Sequence[int], params: SamplingParams) -> None: ...
    @staticmethod
    def of_embeddings(rows: NDArray[np.float32], params: SamplingParams, /) -> Request: ...
    def allow(self, allowed: bytes, /) -> None: ...

class Logprob:
    token: int
    logprob: float
    rank: int

class PromptReport:
    cached_tokens: int
    queue_seconds: float
    logprobs: list[list[Logprob]]

class Output:
    prompt: PromptReport | None
    id: int
    token_ids: list[int]
    logprobs: list[list[Logprob]]
    logits: NDArray[np.float32]
    finish_reason: Literal["stop", "length", "error", "unavailable"] | None
    error: str

DEFAULT_MASTER_PORT: int
DEFAULT_JOIN_TIMEOUT: float

class EngineOptions:
    model: Path
    data_parallel_size: int | None
    tensor_parallel_size: int | None
    pipeline_parallel_size: int | None
    expert_parallel_size: int | None
    expert_only_ranks: int
    threads: int | None
    overlap: str
    master_addr: str | None
    master_port: int | None
    local_ranks: int | None
    join_timeout: float
    allow_mixed_isa: bool
    device: str
    cpu_moe: bool
    dtype: str
    quantization: str | None
    activation_dtype: str
    dispatch_dtype: str
    kv_cache_dtype: str
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_memory_bytes: int | None
    enable_prefix_caching: bool
    heartbeat_timeout: float
    recovery_timeout: float
    restart_workers: bool
    expert_copies: int
    num_redundant_experts: int
    enable_eplb: bool
    eplb_interval: int
    trace: Path | None
    routing: str
    load_format: str
    num_layers: int | None
    worker_path: Path

class RankRole:
    stage: int
    replica: int | None
    slice: int

class RankInfo:
    rank: int
    role: RankRole
    host: str
    pid: int
    state: Literal["loading", "up", "down"]
    threads: int
    kernels: str
    speed: float
    expert_rows: int
    weight_bytes: int
    kv_cache_bytes: int

class EngineStats:
    steps: int
    computed_tokens: int
    generated_tokens: int
    preemptions: int
    experts_touched: int
    overlapped_steps: int
    failovers: int
    replayed_requests: int
    prompt_tokens: int
    cached_tokens: int
    running_requests: int
    waiting_requests: int
    kv_cache_usage: float

class RankFailure:
    time: float
    rank: int
    reason: str

class EngineHealth:
    serving: bool
    uncovered_experts: int
    failures: list[RankFailure]

class RankPlan:
    rank: int
    host: int
    role: RankRole
    first_layer: int
    last_layer: int
    expert_slices: int
    weight_bytes: int
    kv_cache_bytes: int
    working_bytes: int
    loss_is_survivable: bool

class WireBytes:
    dispatch: float
    combine: float
    all_reduce: float
    pipeline: float

class ModelPlan:
    parameters: int
    active_parameters: int
    expert_slices: int
    kv_cache_tokens: int
    wire_bytes_per_token: WireBytes
    ranks: list[RankPlan]
    survives_loss_of_host: list[bool]

class Engine:
    vocab_size: int
    hidden_size: int
    max_model_len: int
    model_type: str
    end_tokens: list[int]
    def __init__(self, options: EngineOptions, on_progress: Callable[[int, int], None]) -> None: ...
    @staticmethod
    def check_config(options: EngineOptions) -> None: ...
    @staticmethod
    def plan(options: EngineOptions, hosts: int) -> ModelPlan: ...
    def resize(self, data_parallel_size: int, on_wait: Callable[[], None]) -> None: ...
    def submit(self, requests: Sequence[Request]) -> list[int]: ...
    def submit_logits(self, tokens: Sequence[int], prompt_len: int | None) -> int: ...
    def poll(self, ids: Sequence[int], timeout_ms: int) -> list[Output]: ...
    def poll_all(self, timeout_ms: int) -> list[Output]: ...
    def allow(self, id: int, allowed: bytes) -> None: ...
    def cancel(self, id: int) -> None: ...
    def ranks(self) -> list[RankInfo]: ...
    def stats(self) -> EngineStats: ...
    def health(self) -> EngineHealth: ...
    def expert_load(self) -> list[list[int]]: ...
    def close(self) -> None: ...

# Dispatch and combine.

_Array = NDArray[Any]
DEFAULT_MESSAGE_BYTES: int

class Group:
    rank: int
    size: int
    @staticmethod
    def from_all_gather(
        rank: int, size: int, all_gather: Callable[[bytes], Sequence[bytes]], meeting_host: str, /
    ) -> Group: ...
    @staticmethod
    def rendezvous(address: str, rank: int, size: int, timeout_ms: int, /) -> Group: ...

class Waiting:
    def __init__(self, active: NDArray[np.int32], timeout_us: int) -> None: ...

class Element(Enum):
    bfloat16 = 0
    float16 = 1
    float32 = 2
    float8_e4m3fn = 3

class Order(Enum):
    by_expert = 0
    by_rank = 1

class Quantize(Enum):
    none = 0
    fp8 = 1
    power_of_two = 2
    ue8m0 = 3

class DispatchShape:
    order: Order
    element: Element
    hidden: int
    experts: int
    top_k: int
    max_tokens: int
    quantize: Quantize
    scale_words: int
    weight_cols: int
    received_scale_words: int
    def message_bytes(self, ranks: int, /) -> int: ...

class Dispatch:
    def tokens_from(self) -> NDArray[np.int32]: ...
    def expert_rows(self) -> NDArray[np.int32]: ...
    def drop(self) -> None: ...

class Combine:
    def drop(self) -> None: ...

class Buffer:
    def __init__(self, group: Group, max_message_bytes: int, /) -> None: ...
    def path_to(self, peer: int, /) -> str: ...
    def update_members(self, group: Group, /) -> None: ...
    def start_dispatch(
        self,
        shape: DispatchShape,
        waiting: Waiting,
        rows: _Array,
        borrow_rows: bool,
        expert_ids: _Array | None = None,
        scales: _Array | None = None,
        weights: _Array | None = None,
        to_rank: _Array | None = None,
        per_expert: _Array | None = None,
    ) -> Dispatch: ...
    def await_counts(self, dispatch: Dispatch, waiting: Waiting, /) -> None: ...
    def finish_dispatch(
        self,
        dispatch: Dispatch,
        waiting: Waiting,
        rows: _Array,
        scales: _Array,
        source_tokens: _Array,
        expert_ids: _Array | None = None,
        weights: _Array | None = None,
    ) -> None: ...
    def next_results(
        self, dispatch: Dispatch, waiting: Waiting, element: Element, hidden: int, /
    ) -> _Array: ...
    def start_combine(
        self,
        dispatch: Dispatch,
        waiting: Waiting,
        element: Element,
        rows: _Array,
        borrow_rows: bool,
        out: _Array,
        expert_ids: _Array | None = None,
        weights: _Array | None = None,
        out_weights: _Array | None = None,
        biases: Sequence[_Array] = (),
    ) -> Combine: ...
    def finish_combine(self, combine: Combine, waiting: Waiting, /) -> None: ...

class GpuWaiting:
    def __init__(self, active: Any, timeout_us: int, requires_all: bool, ignores_list: bool) -> None: ...

class GpuOperation:
    def drop(self) -> None: ...

class GpuBuffer:
    is_usable: bool
    def __init__(self, group: Group, gpu: int, max_message_bytes: int, /) -> None: ...
    def active(self) -> NDArray[np.uint8]: ...
    def synchronize(self, stream: int, /) -> None: ...
    def state_words(self, shape: DispatchShape, tokens: int, /) -> int: ...
    def start_dispatch(
        self, shape: DispatchShape, waiting: GpuWaiting, stream: int, *tensors: Any
    ) -> GpuOperation: ...
    def await_counts(self, dispatch: GpuOperation, waiting: GpuWaiting, stream: int, /) -> None: ...
    def finish_dispatch(
        self, dispatch: GpuOperation, waiting: GpuWaiting, stream: int, *tensors: Any
    ) -> Callable[[int], None]: ...
    def start_combine(
        self,
        dispatch: GpuOperation,
        waiting: GpuWaiting,
        stream: int,
        element: Element,
        *tensors: Any,
        **named: Any,
    ) -> GpuOperation: ...
    def finish_combine(
        self, combine: GpuOperation, waiting: GpuWaiting, stream: int, /
    ) -> Callable[[int], None]: ...

class RawShape:
    experts: int
    max_rows: int
    row_bytes: int
    result_bytes: int

class RawBuffer:
    def __init__(self, group: Group, shape: RawShape, /) -> None: ...
    def send_rows(self) -> _Array: ...
    def received_rows(self) -> _Array: ...
    def send_results(self) -> _Array: ...
    def received_results(self) -> _Array: ...
    def dispatch(self, rows_per_expert: _Array, waiting: Waiting, /) -> NDArray[np.int32]: ...
    def combine(self, waiting: Waiting, /) -> None: ...

def permute(
    rows: _Array, row_bytes: int, expert_ids: _Array, experts: int, out: _Array, /
) -> tuple[_Array, _Array]: ...
def unpermute(rows: _Array, row_bytes: int, positions: _Array, out: _Array, /) -> None: ...
def unpermute_and_sum(
    rows: _Array, element: Element, positions: _Array, weights: _Array, out: _Array, /
) -> None: ...

class RouterOptions:
    top_k: int
    scoring: str
    renormalize: bool
    num_groups: int
    top_groups: int
    scale: float
    bias: NDArray[Any]
    hash_table: NDArray[np.int32]

class Activation:
    activation: str
    alpha: float
    limit: float | None
    up_offset: float

class Quantization:
    quantization: str | None
    activation_dtype: str

class RuntimeOptions:
    gpu: int | None
    threads: int | None
    dtype: str
    max_tokens: int
    group: Group
    expert_parallel_size: int | None
    mode: str
    dispatch_dtype: str

class Runtime:
    def __init__(self, options: RuntimeOptions, timeout_ms: int | None) -> None: ...

def route(
    logits: NDArray[Any], router: RouterOptions, token_ids: NDArray[np.int32] | None
) -> tuple[NDArray[np.float32], NDArray[np.int32]]: ...
def route_on_gpu(gpu: int, stream: int, logits: Any, router: RouterOptions, *tensors: Any) -> None: ...

class Batch:
    @staticmethod
    def on_gpu(*parts: Any) -> Batch: ...
    def __init__(
        self,
        hidden: NDArray[Any],
        token_ids: NDArray[np.int32] | None,
        residual: NDArray[Any] | None,
        weights: NDArray[np.float32] | None,
        ids: NDArray[np.int32] | None,
        reduce: bool,
    ) -> None: ...

class Pending:
    def finish(self, out: int, stream: int, /) -> None: ...

class Layer:
    hidden_size: int
    experts: int
    top_k: int
    weight_bytes: int
    def __init__(
        self,
        runtime: Runtime,
        tensors: dict[str, NDArray[Any]],
        router: RouterOptions,
        activation: Activation,
        quantization: Quantization,
        /,
    ) -> None: ...
    @staticmethod
    def from_checkpoint(
        runtime: Runtime, folder: Path, layer: int, quantization: Quantization, /
    ) -> Layer: ...
    def forward(self, batch: Batch, out: int, /) -> None: ...
    def begin(self, batch: Batch, /) -> Pending: ...
