"""Output processing: from the engine's tokens to a completion's text, logprobs and finish reason."""

from collections.abc import Collection, Sequence
from functools import cached_property

from moiety import _core
from moiety.outputs import CompletionOutput, Logprob, PromptReport
from moiety.sampling_params import SamplingParams
from moiety.text.detokenizer import MOST_PENDING_TOKENS, Detokenizer, StopChecker, ends_within_character
from moiety.text.grammar import GrammarMatcher
from moiety.text.parsers import AnswerFinder
from moiety.text.tokenizer import Tokenizer

_CHARACTER_TOKENS = 4


class Completion:
    """The state of one running completion: its detokenizer, its stop strings and its grammar.

    `kept_tokens` are special tokens that stay in the text despite `skip_special_tokens`. With an
    `answer_finder`, stop strings do not apply to the reasoning. The last `resumed` tokens of `prompt` are the
    completion's start.
    """

    def __init__(
        self,
        index: int,
        prompt: Sequence[int],
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        guide: GrammarMatcher | None = None,
        kept_tokens: Collection[int] = (),
        answer_finder: AnswerFinder | None = None,
        resumed: int = 0,
    ) -> None:
        self._index = index
        self._params = params
        self._tokenizer = tokenizer
        self._matcher = guide
        self._skipped = tokenizer.special_tokens if tokenizer and params.skip_special_tokens else ()
        self._kept = kept_tokens
        self._stop_checker = StopChecker(params.stop_strings(), params.include_stop_str_in_output)
        self._answer_finder = answer_finder
        self._new_tokens = 0
        self._prompt = prompt
        if resumed:
            self._resume(len(prompt) - resumed)

    def _resume(self, reply_start: int) -> None:
        """Hold back what a stream would have held back after the reply so far."""
        tokens = self._prompt
        # Only so many tokens can be part of an open character or stop string.
        recent = _CHARACTER_TOKENS * (1 + max(map(len, self._params.stop_strings()), default=0))
        start = max(reply_start, len(tokens) - recent)
        earliest = max(reply_start, start - MOST_PENDING_TOKENS)
        while start > earliest and ends_within_character(self._decode, tokens[:start]):
            start -= 1
        self._prompt = tokens[:start]
        for token in filter(self._is_text, tokens[start:]):
            self._stop_checker.add(self._detokenizer.add(token), may_stop=False)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens) if self._tokenizer else ""

    def _is_text(self, token: int) -> bool:
        return token not in self._skipped or token in self._kept

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        """The detokenizer, made only once the engine has checked the prompt's ids."""
        return Detokenizer(self._decode, self._prompt)

    def advance(self, engine: _core.Engine, output: _core.Output) -> CompletionOutput:
        """Return the new output, and tell the engine to stop or which tokens the grammar allows next."""
        chunk = self._read(output)
        if self._matcher and not chunk.finish_reason and not self._stop_checker.match:
            for token in chunk.token_ids:
                self._matcher.advance(token)
            if self._matcher.complete:
                chunk.finish_reason = "stop"
            else:
                draft, masks = self._matcher.draft(output.draft, engine.max_draft_tokens, engine.end_tokens)
                engine.allow(output.id, self._matcher.allowed, draft, masks)
        if chunk.finish_reason and not self._stop_checker.match:
            chunk.text += self._until_stop(self._detokenizer.pending_text(), is_last=True)
            chunk.text += self._stop_checker.held
        if self._stop_checker.match:
            chunk.finish_reason, chunk.stop_reason = "stop", self._stop_checker.match
        if chunk.finish_reason:
            engine.cancel(output.id)
        return chunk

    def _read(self, output: _core.Output) -> CompletionOutput:
        """Detokenize the new tokens, dropping any that the engine generated past a stop string."""
        chunk = CompletionOutput(self._index, finish_reason=output.finish_reason)
        tokens = output.token_ids
        for token in tokens:
            chunk.token_ids.append(token)
            self._new_tokens += 1
            is_stop_token = chunk.finish_reason == "stop" and len(chunk.token_ids) == len(tokens)
            if is_stop_token and token in (self._params.stop_token_ids or ()):
                chunk.stop_reason = token
            if self._is_text(token) and (not is_stop_token or self._params.include_stop_str_in_output):
                chunk.text += self._until_stop(self._detokenizer.add(token))
            if self._stop_checker.match:
                break
        if self._params.logprobs is not None:
            chunk.logprobs = [self._describe(entries) for entries in output.logprobs[: len(chunk.token_ids)]]
        return chunk

    def _until_stop(self, text: str, is_last: bool = False) -> str:
        """Pass new text through the stop checker."""
        finder = self._answer_finder
        reasoning, answer = finder.split(text, is_last) if finder else ("", text)
        checker, may_stop = self._stop_checker, self._new_tokens > self._params.min_tokens
        passed = checker.add(reasoning, finder.has_marker, may_stop) if finder and reasoning else ""
        return passed + (checker.add(answer, may_stop=may_stop) if answer and not checker.match else "")

    def report(self, output: _core.Output) -> PromptReport | None:
        if (report := output.prompt) is None:
            return None
        wanted = self._params.prompt_logprobs is not None and self._index == 0
        logprobs = [None, *map(self._describe, report.logprobs)] if wanted else None
        return PromptReport(report.cached_tokens, report.queue_seconds, logprobs)

    def _describe(self, entries: list[_core.Logprob]) -> dict[int, Logprob]:
        piece = self._tokenizer.piece if self._tokenizer else lambda _: None
        return {entry.token: Logprob(entry.logprob, entry.rank, piece(entry.token)) for entry in entries}
