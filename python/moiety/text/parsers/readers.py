"""The readers of reasoning and content, which hand over to the readers of calls."""

from collections.abc import Sequence

from moiety.text.parsers.events import CallArguments, CallStart, Content, Event, EventBuffer
from moiety.text.parsers.formats import CallFormat, Phase, ReasoningFormat
from moiety.text.parsers.json_calls import JsonArguments, JsonCalls
from moiety.text.parsers.json_text import MaybeJson, is_json
from moiety.text.parsers.parameters import Signature, Tool
from moiety.text.parsers.quoted_calls import QuotedCall
from moiety.text.parsers.scanner import ANY_WORD, Gap, Next, Reader, StreamingParser
from moiety.text.parsers.tagged_calls import TaggedCall

_NAME_PUNCTUATION = str.maketrans("", "", "_-.:/")
_MAX_NAME_LENGTH = 256


class ReasoningReader(Reader):
    """The reader of the reasoning block."""

    reads_answer = False

    def add(self, text: str) -> None:
        self.output.reasoning.add(text)


class ContentReader(Reader):
    """The reader of content."""

    def __init__(self, output: EventBuffer, markers: tuple[str, ...], following: Next) -> None:
        super().__init__(output, markers, following)
        self._json = MaybeJson()

    def add(self, text: str) -> None:
        self.output.content.add(text)
        if self.markers:
            self._json.add(text)
        else:
            self.output.content.flush()

    def quotes(self, marker: str) -> bool:
        return self._json.quotes(marker)


class ReplyBody:
    """The transitions between the readers of what follows the reasoning: content and calls."""

    def __init__(self, output: EventBuffer, calls: CallFormat | None, tools: Sequence[Tool]) -> None:
        self.output = output
        self.signatures = {tool.name: Signature(tool.parameters) for tool in tools}
        self._tools = tools
        self._calls = calls if tools else None
        self._closed: set[tuple[int, str]] = set()  # Each call has each closing marker at most once.

    @property
    def call_starts(self) -> tuple[str, ...]:
        """The markers with which a run of calls may begin."""
        if not (calls := self._calls):
            return ()
        return (*calls.opens, *filter(calls.first.startswith, calls.closes))

    @property
    def call_ends(self) -> tuple[str, ...]:
        return self._calls.closes if self._calls else ()

    def trial(self) -> StreamingParser:
        """A parser of the same format, whose events do not reach this reply."""
        return StreamingParser(ReplyBody(EventBuffer(), self._calls, self._tools).after(ANY_WORD))

    def after(self, marker: str) -> Reader:
        if not (calls := self._calls):
            return ContentReader(self.output, (), self.after)
        bounds = calls.opens + calls.closes
        if marker in bounds + calls.name_ends + calls.tokens and not self._closes_call(calls, marker):
            self.output.content.doubt(marker)
        if marker not in calls.opens:
            return ContentReader(self.output, bounds + calls.tokens, self.after)
        if calls.name_ends:
            return _Name(self, calls)
        return JsonCalls(self.output, bounds, self.after)

    def _closes_call(self, calls: CallFormat, marker: str) -> bool:
        closing = (self.output.calls, marker)
        if not self.output.calls or self.output.content.is_in_doubt or closing in self._closed:
            return False
        self._closed.add(closing)
        return marker in calls.closes and marker not in calls.first


class _OpenReasoning(ReasoningReader):
    """The reader of a reasoning block that the model may forget to close before it calls a tool.

    Models also draft calls while they reason. So calls end the block only if they are whole, and nothing
    follows them.
    """

    def __init__(self, body: ReplyBody, ends: tuple[str, ...]) -> None:
        super().__init__(body.output, ends + body.call_starts, body.after)
        self._body = body
        self._ends = ends
        # The parser of the text that is held back, the length that it has read, and its events.
        self._trial: StreamingParser | None = None
        self._tried = 0
        self._events: list[Event] = []

    def is_text(self, marker: str, text: str, at: int, is_whole: bool) -> bool | None:
        if marker in self._ends:
            return False
        if not self._trial:
            self._trial, self._tried, self._events = self._body.trial(), 0, []
        unread = at + self._tried
        events = self._trial.add(text[unread:]) + (self._trial.finish() if is_whole else [])
        self._tried = len(text) - at
        self._events += events
        goes_on = any(isinstance(event, Content) and event.text.strip() for event in events) or any(
            text.find(end, max(at, unread - len(end))) >= 0
            for end in self._ends
            if end not in self._body.call_starts
        )
        if not goes_on and not is_whole:
            return None
        self._trial = None
        # A tool that was not offered counts only if its call is closed.
        is_meant = text.rstrip().endswith(self._body.call_ends) or all(
            event.name in self._body.signatures for event in self._events if isinstance(event, CallStart)
        )
        return goes_on or not (is_meant and _are_whole_calls(self._events))

    def is_ended_by(self, stop: str) -> bool:
        return stop.strip() in self._body.call_ends

    def add(self, text: str) -> None:
        if text:  # The held text has been let through.
            self._trial = None
        super().add(text)


def _are_whole_calls(events: Sequence[Event]) -> bool:
    arguments: list[list[str]] = []
    for event in events:
        if isinstance(event, CallStart):
            arguments.append([])
        elif isinstance(event, CallArguments):
            arguments[-1].append(event.text)
    return bool(arguments) and all(is_json("".join(pieces)) for pieces in arguments)


class _Name(Reader):
    """The reader of a call's name."""

    def __init__(self, body: ReplyBody, calls: CallFormat) -> None:
        super().__init__(body.output, calls.name_ends + calls.opens + calls.closes, body.after)
        self._body = body
        self._calls = calls
        self._text = ""
        self._is_prose = False

    def add(self, text: str) -> None:
        self._text += text
        self._is_prose |= len(self._text) > _MAX_NAME_LENGTH or len(self._text.split()) > 1
        if self._is_prose:
            self.close()

    def after(self, marker: str) -> Reader:
        body, calls = self._body, self._calls
        name = written = self._text.strip()
        if calls.numbered:
            stem, _, number = written.rpartition(":")
            name = (stem if number.isdecimal() else written).removeprefix("functions.")
        # A tool that was not offered counts only if it is written exactly as a call is.
        is_exact = marker in calls.name_ends and not self._text.startswith(" ")
        is_name = name in body.signatures or (is_exact and name.translate(_NAME_PUNCTUATION).isalnum())
        if self._is_prose or not is_name:
            return super().after(marker)
        body.output.call(name)
        bounds = calls.opens + calls.closes
        arguments: Reader
        if calls.tags:
            signature = body.signatures.get(name) or Signature({})
            arguments = TaggedCall(body.output, bounds, body.after, calls.tags, signature)
        elif calls.quote:
            arguments = QuotedCall(body.output, bounds, body.after, calls.quote)
        else:
            arguments = JsonArguments(body.output, bounds, body.after)
        return arguments.after(marker) if marker in arguments.markers else arguments

    def close(self) -> None:
        self.output.content.add(self._text)
        self._text = ""

    def cut(self, stop: str) -> bool:
        return not self._is_prose


def first_reader(body: ReplyBody, reasoning: ReasoningFormat | None, prompt: str, resumes: bool) -> Reader:
    """The reader that a reply starts in. A reply that `resumes` a text keeps its first spaces."""
    if not reasoning:
        return body.after(ANY_WORD)
    phase = reasoning.phase(prompt)
    if phase is not Phase.BEFORE_REASONING and not resumes:
        body.output.meet_marker()
    if phase is Phase.AFTER_REASONING:
        return body.after(ANY_WORD)
    ends = reasoning.closes + (reasoning.call_starts if body.signatures else ())
    if resumes:
        is_open = phase is Phase.IN_REASONING
        return _OpenReasoning(body, ends) if is_open else body.after(ANY_WORD)

    def following(marker: str) -> Reader:
        if marker in reasoning.opens or (marker == ANY_WORD and phase is Phase.IN_REASONING):
            return _OpenReasoning(body, ends)
        return body.after(marker)

    # The block opens only at the very start, and some models open it again although the prompt has.
    return Gap(body.output, (*reasoning.opens, *reasoning.closes, ANY_WORD), following)
