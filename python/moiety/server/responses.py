"""The endpoint /v1/responses: OpenAI's Responses API, without stored state."""

import itertools
import secrets
from collections.abc import Iterable, Iterator

from moiety.server.blocks import Block, BlockAnswer, given
from moiety.server.errors import ApiError
from moiety.server.model import ServedModel
from moiety.server.options import MAX_COUNTED_TOKENS
from moiety.server.protocol import Object, check_item_count
from moiety.server.responses_body import ResponsesBody

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "content": "response.output_text",
    "call": "response.function_call_arguments",
}
# The request's fields that a response repeats, with their defaults.
_ECHOED: Object = {
    **dict.fromkeys(["instructions", "max_output_tokens", "reasoning", "temperature", "top_p"]),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Object:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _about(block: Block, kind: str, **fields: object) -> Object:
    """An event about a block's text."""
    place = {"item_id": _item_id(block), "output_index": block.index}
    return {"type": kind} | place | ({} if block.kind == "call" else {"content_index": 0}) | fields


def _text_event(block: Block, stage: str, **fields: object) -> Object:
    logprobs: Object = {"logprobs": []} if block.kind == "content" else {}
    return _about(block, f"{_TEXT_EVENTS[block.kind]}.{stage}", **fields) | logprobs


class ResponsesAnswer(BlockAnswer):
    """A request of the Responses API, and the format of its response."""

    keep_alive = ": keep-alive\n\n"

    def __init__(self, model: ServedModel, fields: Object) -> None:
        check_item_count(fields, "input", "tools")
        body = ResponsesBody.checked(fields)
        super().__init__(model, body.chat_fields(fields))
        self._functions = body.functions()
        self._sequence = itertools.count()
        self._fixed = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": self._head["created"],
            "model": self._head["model"],
            "store": False,
            **_ECHOED,
            **given(**{name: fields.get(name) for name in _ECHOED}),
        }

    def written(self, events: Iterable[Object]) -> str:
        return super().written(event | {"sequence_number": next(self._sequence)} for event in events)

    def first_events(self) -> str:
        response = self._response("in_progress")
        return self.written(
            {"type": kind, "response": response} for kind in ("response.created", "response.in_progress")
        )

    def on_open(self, block: Block) -> Iterator[Object]:
        item: Object = (
            self._item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        )
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield _about(block, "response.content_part.added", part=_part(block))

    def on_text(self, block: Block, text: str) -> Iterator[Object]:
        yield _text_event(block, "delta", delta=text)

    def on_close(self, block: Block) -> Iterator[Object]:
        item = self._item(block)
        if block.kind == "call":
            yield _text_event(block, "done", name=item["name"], arguments=block.text)
        else:
            yield _text_event(block, "done", text=block.text)
            yield _about(block, "response.content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def last_events(self) -> str:
        response = self.result()
        return self.written([{"type": f"response.{response['status']}", "response": response}])

    def failure_events(self, error: ApiError) -> str:
        details = error.body()["error"]
        reason = {"code": error.code or "server_error", "message": str(error)}
        failed = {"type": "response.failed", "response": self._response("failed") | {"error": reason}}
        # The official client raises for an event with an `error` member.
        return self.written([details | {"type": "error", "error": details}, failed])

    def result(self) -> Object:
        is_cut = self.ending.finish_reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._item, self.blocks)),
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
                "output_tokens": self._completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
                "total_tokens": self.prompt_tokens + self._completion_tokens,
            },
        }

    def _response(self, status: str) -> Object:
        return self._fixed | {
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _item(self, block: Block) -> Object:
        is_cut = self.ending.finish_reason == "length" and block is self.blocks[-1]
        item = {"id": _item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        namespace, function = self._functions.get(block.name, ("", None))
        names = given(name=function.name if function else block.name, namespace=namespace or None)
        return (
            item | {"type": "function_call", "call_id": f"call_{block.id}", "arguments": block.text} | names
        )

    def _reasoning_tokens(self) -> int:
        """Counted from the text, since one output of the engine may have both reasoning and content."""
        text = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        ids = self.model.llm.need_tokenizer("a chat").encode(text, MAX_COUNTED_TOKENS, False) if text else []
        return min(len(ids), self._completion_tokens)
