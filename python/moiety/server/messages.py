"""The endpoints /v1/messages and /v1/messages/count_tokens: Anthropic's Messages API."""

import secrets
from collections.abc import Iterator

from moiety.server import tokens
from moiety.server.answer import encode
from moiety.server.blocks import Block, BlockAnswer
from moiety.server.errors import ApiError
from moiety.server.messages_body import MessagesBody
from moiety.server.model import ServedModel
from moiety.server.protocol import Object, check_item_count
from moiety.text.parsers.history import arguments_object


def _read(fields: Object) -> MessagesBody:
    check_item_count(fields, "messages", "system", "tools")
    return MessagesBody.checked(fields)


def count_tokens(model: ServedModel, fields: Object) -> Object:
    return {"input_tokens": tokens.tokenize(model, _read(fields).prompt_fields(fields))["count"]}


def _input(call: Block) -> Object:
    """A call that was cut short is not completed, since a client might run it with half a value."""
    return arguments_object(call.text, allow_partial=False)


def _content(block: Block) -> Object:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        # Clients keep only thinking that has a signature. The server checks none.
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    return {
        "type": "tool_use",
        "id": f"toolu_{block.id}",
        "name": block.name,
        "input": _input(block),
    }


def _delta(block: Block, kind: str, **fields: str) -> Object:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": f"{kind}_delta", **fields}}


class MessagesAnswer(BlockAnswer):
    """A request of the Messages API, and the format of its response."""

    keep_alive = 'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, model: ServedModel, fields: Object) -> None:
        super().__init__(model, _read(fields).chat_fields(fields))
        self._id = f"msg_{secrets.token_hex(16)}"

    def first_events(self) -> str:
        return self.written([{"type": "message_start", "message": self.result()}])

    def on_open(self, block: Block) -> Iterator[Object]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def on_text(self, block: Block, text: str) -> Iterator[Object]:
        if block.kind == "call":  # Clients fail on broken JSON, so arguments wait until they can be checked.
            yield {"type": "ping"}
        else:
            kind = "text" if block.kind == "content" else "thinking"
            yield _delta(block, kind, **{kind: text})

    def on_close(self, block: Block) -> Iterator[Object]:
        if block.kind == "call":
            yield _delta(block, "input_json", partial_json=encode(_input(block)))
        if block.kind == "reasoning":
            yield _delta(block, "signature", signature=block.id)
        yield {"type": "content_block_stop", "index": block.index}

    def last_events(self) -> str:
        ending = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self.written([ending, {"type": "message_stop"}])

    def failure_events(self, error: ApiError) -> str:
        return self.written([error.anthropic_body()])

    def result(self) -> Object:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._head["model"]}
        return head | {"content": list(map(_content, self.blocks)), **self._stop(), "usage": self._usage()}

    def _stop(self) -> Object:
        reason = self._stop_reason()
        sequence = self.ending.stop_reason if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _stop_reason(self) -> str | None:
        if not self.ending.finish_reason:
            return None
        if self.ending.finish_reason == "length":
            is_full = self.prompt_tokens + self._completion_tokens == self.model.llm.engine.max_model_len
            return "model_context_window_exceeded" if is_full else "max_tokens"
        if self.awaits_results:
            return "tool_use"
        return "stop_sequence" if isinstance(self.ending.stop_reason, str) else "end_turn"

    def _usage(self) -> Object:
        return {
            "input_tokens": self.prompt_tokens - self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self._cached_tokens,
            "output_tokens": self._completion_tokens,
        }
