"""The endpoint /v1/completions."""

import codecs
from typing import Any

from moiety.outputs import CompletionOutput, Logprob
from moiety.server.answer import LEAST_LOGPROB, Answer
from moiety.server.body import check_schema
from moiety.server.errors import ApiError
from moiety.server.jobs import Update
from moiety.server.model import ServedModel
from moiety.server.protocol import CompletionBody, Object
from moiety.text.grammar import StructuredOutputsParams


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
        if (schema := body.response_format.required_schema()) is not None:
            check_schema(schema, "response_format")
            params.structured_outputs = StructuredOutputsParams(json=schema)
        params.prompt_logprobs = body.logprobs if body.echo else None
        self.is_slow_to_write = body.echo or body.logprobs is not None
        self.is_slow_to_read = body.logprobs is not None or schema is not None

        self._prompts: list[tuple[str | None, list[int]]] = []
        for prompt in prompts:
            text = prompt if isinstance(prompt, str) else None
            ids = model.encode(prompt, body.add_special_tokens)
            self.samples += model.llm.prepare({"prompt_token_ids": ids}, params)
            self.prompt_tokens += len(ids)
            self._prompts.append((text, ids))
        self._offsets: dict[int, _Offsets] = {}

    def describe(self, update: Update) -> Object:
        if self._scores_only:
            update.chunk = CompletionOutput(finish_reason="length", logprobs=[])
        chunk = update.chunk
        echo, rows = self._echo(update) if update.report and self._body.echo else ("", [])
        if self._body.logprobs is None:
            return {"text": echo + chunk.text, "logprobs": None}
        offsets = self._offsets.setdefault(update.choice, _Offsets(len(echo)))
        for token, entry in zip(chunk.token_ids, chunk.logprobs or [], strict=True):
            rows.append((token, entry, offsets.add(self.model.token_bytes(token))))
        name = self.model.token_text
        scores = [
            None if entry is None else {token: max(entry[token].logprob, LEAST_LOGPROB) for token in entry}
            for _, entry, _ in rows
        ]
        logprobs = {
            "tokens": [name(token) for token, _, _ in rows],
            "token_logprobs": [top[row[0]] if top else None for row, top in zip(rows, scores, strict=True)],
            "top_logprobs": [{name(token): top[token] for token in top} if top else None for top in scores],
            "text_offset": [offset for _, _, offset in rows],
        }
        return {"text": echo + chunk.text, "logprobs": logprobs}

    def _echo(self, update: Update) -> tuple[str, list[tuple[int, dict[int, Logprob] | None, int]]]:
        """The prompt's text, and for each token its id, its logprobs and its offset."""
        text, ids = self._prompts[update.choice // self._body.n]
        if text is None:
            text = self.model.llm.tokenizer.decode(ids) if self.model.llm.tokenizer else ""
        if update.report is None or update.report.logprobs is None:
            return text, []
        offsets = _Offsets(0)
        return text, [
            (token, entry, offsets.add(self.model.token_bytes(token), text))
            for token, entry in zip(ids, update.report.logprobs, strict=True)
        ]
