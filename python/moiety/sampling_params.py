"""How tokens are drawn and when a completion ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moiety import _core
from moiety._core import InvalidArgumentError
from moiety.engine import convert
from moiety.text.grammar import StructuredOutputsParams

_MAX_SAMPLES = 4096


@dataclass(kw_only=True)
class SamplingParams:
    """The names and defaults are vLLM's. Values are checked when a request is submitted."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = 16
    ignore_eos: bool = False
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None

    def stop_strings(self) -> list[str]:
        stops = [] if self.stop is None else self.stop if isinstance(self.stop, list | tuple) else [self.stop]
        strings = [stop for stop in stops if isinstance(stop, str) and stop]
        if len(strings) != len(stops):
            raise InvalidArgumentError(f"stop is {self.stop!r}, but it must hold strings that are not empty")
        return strings

    def per_sample(self) -> list[_core.SamplingParams]:
        """The engine's parameters for each of the `n` completions."""
        if not isinstance(self.n, int) or not 1 <= self.n <= _MAX_SAMPLES:
            raise InvalidArgumentError(f"n is {self.n!r}, but it must be from 1 to {_MAX_SAMPLES}")
        return [
            convert.fill(
                _core.SamplingParams(),
                temperature=self.temperature,
                top_k=self.top_k,
                top_p=self.top_p,
                min_p=self.min_p,
                repetition_penalty=self.repetition_penalty,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                logit_bias=self.logit_bias or {},
                seed=self.seed % 2**64 if isinstance(self.seed, int) else self.seed,
                sample_index=index,
                max_tokens=self.max_tokens,
                ignore_eos=self.ignore_eos,
                stop_token_ids=[] if self.stop_token_ids is None else convert.token_ids(self.stop_token_ids),
                logprobs=self.logprobs,
                prompt_logprobs=self.prompt_logprobs,
            )
            for index in range(self.n)
        ]
