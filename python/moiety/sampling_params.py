"""The sampling parameters in Python: the one declaration behind their flags and request fields.

A parameter that the engine uses is a field of SamplingParams in include/moiety/request.h, with its default.
"""

import copy
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Self, get_args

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
_PYTHON_ONLY = {
    "n",
    "stop",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "structured_outputs",
    "bad_words",
    "truncate_prompt_tokens",
}


def _default(name: str) -> Any:
    """The C++ struct's default. A float32 is given as it is written there: 0.9, not 0.8999999761581421."""
    value = getattr(_core.SamplingParams(), name)
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _texts(name: str, value: str | Sequence[str] | None) -> list[str]:
    items = [] if value is None else value if isinstance(value, list | tuple) else [value]
    texts = [item for item in items if isinstance(item, str) and item]
    if len(texts) != len(items):
        raise InvalidArgumentError(
            f"{name} is {reprlib.repr(value)}, but it must hold strings that are not empty"
        )
    return texts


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
    min_tokens: Annotated[int, Flag(_PANEL, "Shortest answer.")] = _default("min_tokens")
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    truncate_prompt_tokens: int | None = None

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def stop_strings(self) -> list[str]:
        return _texts("stop", self.stop)

    def bad_spellings(self) -> list[str]:
        """Each bad word as it starts a text, and after a space."""
        return [
            space + word.lstrip(" ")
            for word in _texts("bad_words", self.bad_words)
            for space in ("", " ")
            if space or word.lstrip(" ")
        ]

    def kept_prompt_tokens(self, max_model_len: int) -> int | None:
        """How many of a prompt's last tokens are kept. None is all."""
        kept = self.truncate_prompt_tokens
        if kept is None:
            return None
        if not isinstance(kept, int) or not (kept == -1 or 1 <= kept <= max_model_len):
            raise InvalidArgumentError(
                f"truncate_prompt_tokens is {kept!r}, but it must be from 1 to {max_model_len}, "
                "or -1 for what fits"
            )
        if kept != -1:
            return min(kept, max_model_len - 1)
        limit = self.max_tokens
        return max_model_len - (limit if isinstance(limit, int) and limit < max_model_len else 1)

    def per_sample(self, bad_words_token_ids: Sequence[Sequence[int]] = ()) -> list[_core.SamplingParams]:
        """The engine's parameters for each of the `n` completions. Only the first scores the prompt."""
        if not isinstance(self.n, int) or not 1 <= self.n <= _MAX_SAMPLES:
            raise InvalidArgumentError(f"n is {self.n!r}, but it must be from 1 to {_MAX_SAMPLES}")
        allowed = None if self.allowed_token_ids is None else convert.token_ids(self.allowed_token_ids)
        if allowed == []:
            raise InvalidArgumentError("allowed_token_ids is empty; leave it out to allow all tokens")
        names = [field.name for field in fields(SamplingParams) if field.name not in _PYTHON_ONLY]
        values = {name: getattr(self, name) for name in names} | {
            "logit_bias": self.logit_bias or {},
            "seed": self.seed % 2**64 if isinstance(self.seed, int) else self.seed,
            "stop_token_ids": [] if self.stop_token_ids is None else convert.token_ids(self.stop_token_ids),
            "allowed_token_ids": sorted(set(allowed or ())),
            "bad_words_token_ids": bad_words_token_ids,
        }
        later = values | {"prompt_logprobs": None}
        return [
            convert.fill(_core.SamplingParams(), **(later if index else values), sample_index=index)
            for index in range(self.n)
        ]


MODEL_PARAMS = [field.name for field in fields(SamplingParams) if MODEL_MAY_SET in get_args(field.type)]
"""The sampling parameters whose defaults generation_config.json may set."""


def generation_overrides(value: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """The sampling parameters that `override_generation_config` sets. The engine checks their ranges."""
    names = {name: name for name in MODEL_PARAMS} | {"max_new_tokens": "max_tokens"}
    given = convert.json_object("override_generation_config", value) if value else {}
    if unknown := [key for key in given if key not in names]:
        raise InvalidArgumentError(
            f"override_generation_config has the key {reprlib.repr(unknown[0])}; it takes {', '.join(names)}"
        )
    return {names[key]: item for key, item in given.items() if item is not None}
