from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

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

class Request:
    def __init__(self, prompt: Sequence[int], params: SamplingParams) -> None: ...

class Logprob:
    token: int
    logprob: float
    rank: int

class Output:
    id: int
    token_ids: list[int]
    logprobs: list[list[Logprob]]
    logits: NDArray[np.float32]
    finish_reason: Literal["stop", "length", "error"] | None
    error: str

class EngineOptions:
    model: Path
    data_parallel_size: int
    threads: int | None
    dtype: str
    quantization: str | None
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_memory_bytes: int | None
    heartbeat_timeout: float
    worker_path: Path

class RankInfo:
    rank: int
    host: str
    pid: int
    state: Literal["loading", "up", "down"]
    threads: int
    kernels: str
    weight_bytes: int
    kv_cache_bytes: int

class EngineStats:
    steps: int
    computed_tokens: int
    generated_tokens: int
    preemptions: int
    experts_touched: int

class Engine:
    vocab_size: int
    max_model_len: int
    def __init__(self, options: EngineOptions, on_progress: Callable[[int, int], None]) -> None: ...
    @staticmethod
    def check_config(options: EngineOptions) -> None: ...
    def submit(self, requests: Sequence[Request]) -> list[int]: ...
    def submit_logits(self, tokens: Sequence[int], prompt_len: int | None) -> int: ...
    def poll(self, ids: Sequence[int], timeout_ms: int) -> list[Output]: ...
    def cancel(self, id: int) -> None: ...
    def ranks(self) -> list[RankInfo]: ...
    def stats(self) -> EngineStats: ...
    def close(self) -> None: ...
