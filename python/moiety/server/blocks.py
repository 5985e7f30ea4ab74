"""What /v1/responses and /v1/messages share: a chat whose reply is a list of blocks."""

import secrets
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from moiety.outputs import CompletionOutput
from moiety.server.answer import encode
from moiety.server.chat import ChatAnswer
from moiety.server.jobs import Update
from moiety.server.model import ServedModel
from moiety.server.protocol import Fields, Object, unsupported
from moiety.text import parsers

_Kind = Literal["reasoning", "content", "call"]


class Translated(Fields):
    """A protocol's own fields. Its request's others go to the chat as they are."""

    refused: ClassVar[dict[str, str]] = {}
    """Fields that must be absent or empty, with the reason."""

    def other_fields(self, fields: Object) -> Object:
        for name, reason in self.refused.items():
            if fields.get(name):
                raise unsupported(name, f": {reason}")
        for name, usual in (
            ("n", 1),
            ("logprobs", False),
            ("prompt_logprobs", None),
            ("return_token_ids", False),
        ):
            if fields.get(name) not in (None, usual):
                raise unsupported(name, " on this route, but on /v1/chat/completions")
        own = type(self).model_fields.keys() | self.refused.keys()
        return {name: value for name, value in fields.items() if name not in own}


def given(**fields: object) -> Object:
    """The fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


@dataclass
class Block:
    """A run of a reply's reasoning or content, or one call with its arguments."""

    kind: _Kind
    index: int
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockAnswer(ChatAnswer):
    """A chat with one choice. A subclass says what each change of the blocks looks like as events."""

    def __init__(self, model: ServedModel, fields: Object) -> None:
        super().__init__(model, fields)
        self.blocks: list[Block] = []
        self.ending = CompletionOutput()
        """The last chunk, with the reason why the reply has ended."""

    @abstractmethod
    def on_open(self, block: Block) -> Iterable[Object]: ...

    @abstractmethod
    def on_text(self, block: Block, text: str) -> Iterable[Object]: ...

    @abstractmethod
    def on_close(self, block: Block) -> Iterable[Object]: ...

    @abstractmethod
    def result(self) -> Object:
        """The body of a response that is not streamed."""

    @property
    def awaits_results(self) -> bool:
        return self.ending.finish_reason == "stop" and self._replies[0].awaits_results

    def whole(self, updates: list[Update]) -> bytes:
        for update in updates:
            list(self._advance(update))  # For the blocks that it builds. Its events are not needed.
        return encode(self.result()).encode()

    def events(self, updates: list[Update]) -> bytes:
        return self.written(event for update in updates for event in self._advance(update)).encode()

    def written(self, events: Iterable[Object]) -> str:
        return "".join(f"event: {event['type']}\ndata: {encode(event)}\n\n" for event in events)

    def _advance(self, update: Update) -> Iterator[Object]:
        self._count(update)
        for event in self._replies[0].events(update.chunk):
            if isinstance(event, parsers.CallStart):
                yield from self._open("call", event.name)
                continue
            if not isinstance(event, parsers.CallArguments):
                kind: _Kind = "content" if isinstance(event, parsers.Content) else "reasoning"
                if not self.blocks or self.blocks[-1].kind != kind:
                    yield from self._open(kind)
            self.blocks[-1].pieces.append(event.text)
            yield from self.on_text(self.blocks[-1], event.text)
        if update.chunk.finish_reason:
            self.ending = update.chunk
            if not self.blocks:  # Clients take a reply with no block for a fault.
                yield from self._open("content")
            yield from self.on_close(self.blocks[-1])

    def _open(self, kind: _Kind, name: str = "") -> Iterator[Object]:
        if self.blocks:
            yield from self.on_close(self.blocks[-1])
        self.blocks.append(block := Block(kind, len(self.blocks), name))
        yield from self.on_open(block)
