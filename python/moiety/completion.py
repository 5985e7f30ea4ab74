"""One completion's way from the engine's tokens to text."""

from collections.abc import Sequence
from functools import partial

from moiety import _core
from moiety.outputs import CompletionOutput, Logprob
from moiety.sampling_params import SamplingParams
from moiety.text_stream import Detokenizer, StopScanner
from moiety.tokenizer import Tokenizer


class Completion:
    def __init__(
        self, index: int, prompt: Sequence[int], params: SamplingParams, tokenizer: Tokenizer | None
    ) -> None:
        self._index = index
        self._params = params
        self._tokenizer = tokenizer
        decode = (
            partial(tokenizer.decode, skip_special=params.skip_special_tokens) if tokenizer else lambda _: ""
        )
        self._detokenizer = Detokenizer(decode, prompt)
        self._scanner = StopScanner(params.stop_strings(), params.include_stop_str_in_output)

    def advance(self, output: _core.Output) -> CompletionOutput:
        """What is new. The engine may have run past a stop string; those tokens are dropped."""
        chunk = CompletionOutput(self._index, finish_reason=output.finish_reason)
        tokens = output.token_ids
        for token in tokens:
            chunk.token_ids.append(token)
            is_stop_token = output.finish_reason == "stop" and len(chunk.token_ids) == len(tokens)
            if is_stop_token and token in (self._params.stop_token_ids or ()):
                chunk.stop_reason = token
            if not is_stop_token or self._params.include_stop_str_in_output:
                chunk.text += self._scanner.add(self._detokenizer.add(token))
            if self._scanner.match:
                break
        if output.finish_reason and not self._scanner.match:
            chunk.text += self._scanner.add(self._detokenizer.pending_text())
            chunk.text += self._scanner.held
        if self._scanner.match:
            chunk.finish_reason, chunk.stop_reason = "stop", self._scanner.match
        if self._params.logprobs is not None:
            chunk.logprobs = [self._describe(entries) for entries in output.logprobs[: len(chunk.token_ids)]]
        return chunk

    def _describe(self, entries: list[_core.Logprob]) -> dict[int, Logprob]:
        return {
            entry.token: Logprob(
                entry.logprob, entry.rank, self._tokenizer.decode([entry.token]) if self._tokenizer else None
            )
            for entry in entries
        }
