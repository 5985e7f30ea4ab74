"""The endpoint /v1/completions."""

import codecs
from typing import Any

from moiety.outputs import CompletionOutput, Logprob
from moiety.server.answer import LEAST_LOGPROB, Answer, prompt_logprobs
from moiety.server.errors import ApiError
from moiety.server.jobs import Update
from moiety.server.model import ServedModel
from moiety.server.protocol import CompletionBody, Object
from moiety.text.grammar import StructuredOutputsParams

# A token of a choice: its id, its logprobs and its offset in the text.
_Row = tuple[int, dict[int, Logprob] | None, int]
# The field `logprobs`: several lists, each with an item for each token.
_Columns = dict[str, list[Any]]


def _prompts(prompt: Any) -> list[str | list[int]]:
    def is_one(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and all(type(token) is int for token in item))

    if is_one(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_one, prompt)):
        return prompt
    raise ApiError("prompt must be text, a list of token ids, or a list of such prompts", "prompt")


class _Offsets:
    """The offset of each token in a choice's text. The tokens of one character share an offset."""

    def __init__(self, start: int) -> None:
        self._next = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: bytes, within: str | None = None) -> int:
        """The next token's offset. One that is not there in `within` was added by the tokenizer."""
        start, text = self._next, self._decoder.decode(token)
        for spelling in (text, text.removeprefix(" ")):
            if within is None or within.startswith(spelling, start):
                self._next += len(spelling)
                break
        return start


class CompletionAnswer(Answer):
    """A text completion request, and the format of its response."""

    id_prefix = "cmpl"
    whole_object = streamed_object = "text_completion"

    def __init__(self, model: ServedModel, fields: Object) -> None:
        body = self._body = model.read(CompletionBody, fields)
        super().__init__(model, body)
        prompts = _prompts(body.prompt)
        model.require_room(len(prompts) * body.n)
        # The engine always samples, so a request that only scores its prompt has that token dropped.
        self._scores_only = body.echo and body.token_limit == 0
        params = model.sampling(body, 1 if self._scores_only else body.token_limit, body.logprobs)
        if (wanted := body.constraint()) is not None:
            params.structured_outputs = (
                StructuredOutputsParams(regex=wanted)
                if isinstance(wanted, str)
                else StructuredOutputsParams(json=wanted)
            )
        if body.echo and body.prompt_logprobs is None:
            params.prompt_logprobs = body.logprobs
        self.is_slow_to_write = body.echo or body.logprobs is not None
        self.is_slow_to_read = any(each is not None for each in (body.logprobs, body.prompt_logprobs, wanted))
        if body.prompt_len is not None and any(isinstance(prompt, str) for prompt in prompts):
            raise ApiError("prompt_len needs a prompt of token ids", "prompt_len")

        for prompt in prompts[1:]:  # A refusal must not wait for the prompts before it to be tokenized.
            model.check_prompt(prompt, params)
        self._prompts: list[tuple[str | None, list[int]]] = []
        for prompt in prompts:
            ids = model.encode(prompt, body.add_special_tokens, params)
            is_whole_text = isinstance(prompt, str) and params.truncate_prompt_tokens is None
            self._prompts.append((str(prompt) if is_whole_text else None, ids))
            self.prompt_tokens += len(ids)
            self.check_scored(
                params.prompt_logprobs, "echo" if body.prompt_logprobs is None else "prompt_logprobs"
            )
        for _, ids in self._prompts:
            given = {"prompt_token_ids": ids, "prompt_len": body.prompt_len, "cache_salt": body.cache_salt}
            self.samples += model.llm.prepare(given, params)
        self._offsets: dict[int, _Offsets] = {}
        self._echoes: dict[int, tuple[str, _Columns]] = {}  # By prompt.
        self._scores: list[Object | None] = []  # Of the prompt whose choices are being written.
        self._early: list[Update] = []

    def events(self, updates: list[Update]) -> bytes:
        """Only a prompt's first choice scores it, so with `echo` the other choices wait for that one."""
        if not self._body.echo:
            return super().events(updates)
        waiting, n = self._early + updates, self._body.n
        scored = self._echoes.keys() | {update.choice // n for update in waiting if update.choice % n == 0}
        self._early = [update for update in waiting if update.choice // n not in scored]
        ready = [update for update in waiting if update.choice // n in scored]
        return super().events(sorted(ready, key=lambda update: update.choice))

    def describe(self, update: Update) -> Object:
        fields = self._text_and_logprobs(update)
        prompt, sample = divmod(update.choice, self._body.n)
        if self._body.return_token_ids and update.report and sample == 0:
            fields["prompt_token_ids"] = self._prompts[prompt][1]
        if self._body.prompt_logprobs is not None:
            if sample == 0:
                self._scores = prompt_logprobs(update.report)
            fields["prompt_logprobs"] = self._scores
        return fields

    def _text_and_logprobs(self, update: Update) -> Object:
        if self._scores_only:
            update.chunk = CompletionOutput(finish_reason="length", logprobs=[])
        chunk = update.chunk
        echo, echoed = self._echo(update) if update.report and self._body.echo else ("", {})
        if self._body.logprobs is None:
            return {"text": echo + chunk.text, "logprobs": None}
        offsets = self._offsets.setdefault(update.choice, _Offsets(len(echo)))
        rows: list[_Row] = [
            (token, entry, offsets.add(self.model.token_bytes(token)))
            for token, entry in zip(chunk.token_ids, chunk.logprobs or [], strict=True)
        ]
        logprobs = {name: echoed.get(name, []) + column for name, column in self._columns(rows).items()}
        return {"text": echo + chunk.text, "logprobs": logprobs}

    def _columns(self, rows: list[_Row]) -> _Columns:
        name = self.model.token_text
        scores = [
            None if entry is None else {token: max(entry[token].logprob, LEAST_LOGPROB) for token in entry}
            for _, entry, _ in rows
        ]
        return {
            "tokens": [name(token) for token, _, _ in rows],
            "token_logprobs": [top[row[0]] if top else None for row, top in zip(rows, scores, strict=True)],
            "top_logprobs": [{name(token): top[token] for token in top} if top else None for top in scores],
            "text_offset": [offset for _, _, offset in rows],
        }

    def _echo(self, update: Update) -> tuple[str, _Columns]:
        """A prompt's text and logprobs, which its choices share. Its first choice must ask first."""
        number = update.choice // self._body.n
        if number not in self._echoes:
            text, ids = self._prompts[number]
            if text is None:
                text = self.model.llm.tokenizer.decode(ids) if self.model.llm.tokenizer else ""
            offsets, rows = _Offsets(0), []
            if update.report and update.report.logprobs:
                rows = [
                    (token, entry, offsets.add(self.model.token_bytes(token), text))
                    for token, entry in zip(ids, update.report.logprobs, strict=True)
                ]
            self._echoes[number] = text, self._columns(rows)
        return self._echoes[number]
