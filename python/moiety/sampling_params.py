"""The sampling parameters in Python: the one declaration behind their flags and request fields.

A parameter that the engine uses is a field of SamplingParams in include/moiety/request.h, with its default.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

import numpy as np

from moiety import _core
from moiety._core import InvalidArgumentError
from moiety._flag import Flag
from moiety.engine import convert
from moiety.text.grammar import StructuredOutputsParams

MODEL_MAY_SET = "model may set"
"""Marks a parameter whose default the server takes from the model's generation_config.json or GGUF file."""

_PANEL = "Sampling"
_MAX_SAMPLES = 4096
# The parameters that Python applies. All others go to the engine.
_PYTHON_ONLY = {"n", "stop", "include_stop_str_in_output", "skip_special_tokens", "structured_outputs"}


def _default(name: str) -> Any:
    """The C++ struct's default. A float32 is given as it is written there: 0.9, not 0.8999999761581421."""
    value = getattr(_core.SamplingParams(), name)
    return float(str(np.float32(value))) if isinstance(value, float) else value


@dataclass(kw_only=True)
class SamplingParams:
    """How tokens are sampled, and when a completion ends.

    The names and defaults are vLLM's. Values are checked when a request is submitted.
    """

    n: int = 1
    temperature: Annotated[
        float,
        Flag(_PANEL, "0 always takes the most likely token."),
        MODEL_MAY_SET,
    ] = _default("temperature")
    top_k: Annotated[
        int,
        Flag(_PANEL, "Sample from this many tokens; 0 is all."),
        MODEL_MAY_SET,
    ] = _default("top_k")
    top_p: Annotated[
        float,
        Flag(_PANEL, "Sample from the most likely tokens that make up this probability."),
        MODEL_MAY_SET,
    ] = _default("top_p")
    min_p: Annotated[
        float,
        Flag(_PANEL, "Drop tokens less likely than this share of the best."),
        MODEL_MAY_SET,
    ] = _default("min_p")
    repetition_penalty: Annotated[
        float,
        Flag(_PANEL, "Above 1, discourages tokens of the prompt and the answer."),
        MODEL_MAY_SET,
    ] = _default("repetition_penalty")
    presence_penalty: Annotated[
        float,
        Flag(_PANEL, "Subtracted from the logits of tokens in the answer."),
    ] = _default("presence_penalty")
    frequency_penalty: Annotated[
        float,
        Flag(_PANEL, "Subtracted from a token's logit for each time that it is in the answer."),
    ] = _default("frequency_penalty")
    logit_bias: Mapping[int, float] | None = None
    seed: Annotated[int | None, Flag(_PANEL, "Makes the answer repeatable.")] = _default("seed")
    max_tokens: Annotated[int | None, Flag(_PANEL, "Longest answer.", default=512)] = _default("max_tokens")
    ignore_eos: Annotated[bool, Flag(_PANEL, "Go on past the model's end tokens.")] = _default("ignore_eos")
    stop: Annotated[
        str | Sequence[str] | None,
        Flag(_PANEL, "End at this text. May be given several times.", type=list[str] | None),
    ] = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = _default("logprobs")
    prompt_logprobs: int | None = _default("prompt_logprobs")
    structured_outputs: StructuredOutputsParams | None = None

    def stop_strings(self) -> list[str]:
        stops = [] if self.stop is None else self.stop if isinstance(self.stop, list | tuple) else [self.stop]
        strings = [stop for stop in stops if isinstance(stop, str) and stop]
        if len(strings) != len(stops):
            raise InvalidArgumentError(f"stop is {self.stop!r}, but it must hold strings that are not empty")
        return strings

    def per_sample(self) -> list[_core.SamplingParams]:
        """The engine's parameters for each of the `n` completions. Only the first scores the prompt."""
        if not isinstance(self.n, int) or not 1 <= self.n <= _MAX_SAMPLES:
            raise InvalidArgumentError(f"n is {self.n!r}, but it must be from 1 to {_MAX_SAMPLES}")
        names = [field.name for field in fields(SamplingParams) if field.name not in _PYTHON_ONLY]
        values = {name: getattr(self, name) for name in names} | {
            "logit_bias": self.logit_bias or {},
            "seed": self.seed % 2**64 if isinstance(self.seed, int) else self.seed,
            "stop_token_ids": [] if self.stop_token_ids is None else convert.token_ids(self.stop_token_ids),
        }
        later = values | {"prompt_logprobs": None}
        return [
            convert.fill(_core.SamplingParams(), **(later if index else values), sample_index=index)
            for index in range(self.n)
        ]
