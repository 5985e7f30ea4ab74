"""The events that a reply is parsed into, and the buffers that collect them."""

from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True)
class Reasoning:
    """A piece of the model's reasoning."""

    text: str


@dataclass(frozen=True)
class Content:
    """A piece of the reply's content."""

    text: str


@dataclass(frozen=True)
class CallStart:
    """The start of a tool call."""

    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of the latest call's arguments. JSON that is broken or unfinished stays as it is."""

    text: str


Event = Reasoning | Content | CallStart | CallArguments


class TextBuffer:
    """A stream of reasoning or of content, without the whitespace that stands next to markers."""

    def __init__(self, kind: type[Reasoning | Content], events: list[Event]) -> None:
        self._kind = kind
        self._events = events
        self._spaces: list[str] = []
        self._doubted: list[str] = []
        self._after_marker = False
        self._started = False

    @property
    def is_in_doubt(self) -> bool:
        return bool(self._doubted)

    @property
    def is_after_marker(self) -> bool:
        return self._after_marker

    def doubt(self, marker: str) -> None:
        """Hold a marker back. If words follow it before a call does, the marker was only text."""
        self._doubted.append(marker)

    def add(self, text: str) -> None:
        if self._doubted and not text.strip():
            self._doubted.append(text)
        else:
            self.settle(text)

    def settle(self, text: str = "") -> None:
        text, self._doubted = "".join(self._doubted) + text, []
        if self._after_marker:
            if not (text := text.lstrip()):
                return
            self._after_marker = False
            self._spaces = ["\n"] if self._started else []  # Keeps the words around the marker apart.
        if words := text.rstrip():
            self.flush()
            self._events.append(self._kind(words))
            self._started = True
        self._spaces.append(text[len(words) :])

    def flush(self) -> None:
        self._events.append(self._kind("".join(self._spaces)))
        self._spaces = []

    def meet_marker(self) -> None:
        self._spaces, self._doubted = [], []
        self._after_marker = True


class EventBuffer:
    """The events of one reply that the caller has not taken yet."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self.reasoning = TextBuffer(Reasoning, self._events)
        self.content = TextBuffer(Content, self._events)
        self.calls = 0

    def call(self, name: str) -> None:
        self.calls += 1
        self.meet_marker()
        self._events.append(CallStart(name))

    def arguments(self, text: str) -> None:
        self._events.append(CallArguments(text))

    def meet_marker(self) -> None:
        self.reasoning.meet_marker()
        self.content.meet_marker()

    def take(self) -> list[Event]:
        """The events since the last call, with neighbouring texts joined."""
        taken: list[Event] = []
        filled = (event for event in self._events if isinstance(event, CallStart) or event.text)
        for kind, run in groupby(filled, type):
            if kind is CallStart:
                taken += run
            else:
                taken.append(kind("".join(event.text for event in run if not isinstance(event, CallStart))))
        self._events.clear()
        return taken
