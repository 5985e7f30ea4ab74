"""Mixture-of-Experts inference from published checkpoints, with the same bits on any expert layout."""

from moiety import _core, _moved
from moiety._core import (
    CheckpointError,
    EngineHealth,
    EngineStats,
    Error,
    InvalidArgumentError,
    OutOfMemoryError,
    RankError,
    RankInfo,
)
from moiety.inputs import EmbedsPrompt, TextPrompt, TokensPrompt
from moiety.llm import LLM
from moiety.moe import MoE, SimulatedRouting, route
from moiety.outputs import CompletionOutput, Logprob, RequestOutput
from moiety.sampling_params import SamplingParams
from moiety.text.grammar import StructuredOutputsParams

__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "EmbedsPrompt",
    "EngineHealth",
    "EngineStats",
    "Error",
    "InvalidArgumentError",
    "Logprob",
    "MoE",
    "OutOfMemoryError",
    "RankError",
    "RankInfo",
    "RequestOutput",
    "SamplingParams",
    "SimulatedRouting",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "route",
]
__version__: str = _core.VERSION

_moved.install()
