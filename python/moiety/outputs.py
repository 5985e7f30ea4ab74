"""The results of generation. The names are vLLM's."""

from dataclasses import dataclass, field


@dataclass
class Logprob:
    """A token's log-probability, and its rank, where 1 is the most likely token."""

    logprob: float
    rank: int
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """A completion, or in a stream, its newest part."""

    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    """The stop string or stop token that ended the completion; None for the model's own end token."""

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(entry[token].logprob for token, entry in zip(self.token_ids, self.logprobs, strict=True))

    def extend(self, later: "CompletionOutput") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        if later.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason
        self.stop_reason = later.stop_reason


@dataclass
class PromptReport:
    """A prompt's cache hits, queue time and logprobs. The report comes with a completion's first token."""

    cached_tokens: int
    queue_seconds: float
    logprobs: list[dict[int, Logprob] | None] | None


@dataclass
class RequestOutput:
    """A prompt and its completions."""

    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    """If asked for, an entry for each prompt token. The first is None."""
    num_cached_tokens: int = field(default=0, compare=False)
    request_id: str = field(default="", compare=False)
    """The prompt's number, from 0, among all that `generate` and `chat` were given."""
    finished: bool = True
