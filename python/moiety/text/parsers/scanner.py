"""The streaming parser: a state machine that cuts text at markers and hands each piece to a reader."""

import re
from collections.abc import Callable
from functools import cache

from moiety.text.parsers.events import Event, EventBuffer
from moiety.text.parsers.json_text import string_ends_well

ANY_WORD = ""  # The marker that matches before anything that is neither whitespace nor another marker.

Next = Callable[[str], "Reader"]  # From a marker to the reader of what follows it.


class Reader:
    """One state of the parser, which lasts until one of its markers. The base class reads all as content."""

    reads_answer = True  # False for the reasoning, and for what stands around it.

    def __init__(self, output: EventBuffer, markers: tuple[str, ...], following: Next) -> None:
        self.output = output
        self.markers = markers
        self.following = following

    def add(self, text: str) -> None:
        self.output.content.add(text)

    def quotes(self, marker: str) -> bool:
        """Whether a marker at this place seems to stand in a JSON string."""
        return False

    def is_text(self, marker: str, text: str, at: int, is_whole: bool) -> bool | None:
        """Whether the marker at `text[at]` is only text. None if only more of the reply can tell."""
        return self.quotes(marker) and string_ends_well(text, at, is_whole)

    def is_ended_by(self, stop: str) -> bool:
        """Whether text that is held back counts as whole if this stop string follows it."""
        return False

    def close(self) -> None:
        """Emit whatever is held back: this part of the reply, or the whole of it, has ended."""

    def cut(self, stop: str) -> bool:
        """Replaces `close` if the reply was cut short. Returns whether a call is left unfinished."""
        self.close()
        return False

    def after(self, marker: str) -> "Reader":
        self.close()
        return self.following(marker)


class Gap(Reader):
    """The reader of the whitespace before a reply's reasoning or answer."""

    reads_answer = False


class _Search:
    """A search for any of a reader's markers."""

    def __init__(self, markers: tuple[str, ...]) -> None:
        longest_first = sorted(markers, key=len, reverse=True)
        self.pattern = re.compile("|".join(re.escape(each) or r"(?=\S)" for each in longest_first) or "(?!)")
        self._stubs = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._reach = max(map(len, self._stubs), default=0)

    def undecided(self, text: str, start: int) -> int:
        """The offset from which the text may yet grow into a marker."""
        places = range(max(start, len(text) - self._reach), len(text))
        return next((at for at in places if text[at:] in self._stubs), len(text))


_search = cache(_Search)


class StreamingParser:
    """The parser of one reply as it streams, made by the model's OutputParser.

    The events, joined, are the same wherever the text was cut.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._output = reader.output
        self._held = ""
        self.is_cut_in_call = False

    def add(self, text: str) -> list[Event]:
        self._scan(self._held + text)
        return self._output.take()

    def finish(self) -> list[Event]:
        """The last events of a reply that the model has ended."""
        self._scan(self._held, is_whole=True)
        self._reader.close()
        self._output.content.settle()
        self._output.content.flush()
        return self._output.take()

    def cut(self, stop: str = "") -> list[Event]:
        """The last events of a reply that a limit, or the text `stop`, has ended.

        An unfinished call must not become a valid one.
        """
        self._scan(self._held, is_whole=self._reader.is_ended_by(stop), is_cut=True)
        # A reply may well end in "<" or in a word that starts a phrase, but "<tool_c" was cut short.
        stub = self._held.strip()
        is_marker = self._output.content.is_in_doubt or (len(stub) > 2 and ("<" in stub or "[" in stub))
        if not is_marker:
            self._scan(self._held, is_whole=True)
        self.is_cut_in_call = self._reader.cut(stop)
        if is_marker or self._output.content.is_in_doubt:
            self._output.meet_marker()
        self._output.content.flush()
        return self._output.take()

    def _on_text(self, text: str) -> None:
        """Called with each piece of the reply, markers included, before the present reader gets it."""

    def _add(self, text: str) -> None:
        self._on_text(text)
        self._reader.add(text)

    def _scan(self, text: str, is_whole: bool = False, is_cut: bool = False) -> None:
        at = 0
        while True:
            search = _search(self._reader.markers)
            undecided = len(text) if is_whole else search.undecided(text, at)
            found = search.pattern.search(text, at)
            if not found or found.start() >= undecided:
                self._add(text[at:undecided])
                self._held = text[undecided:]
                return
            self._add(text[at : found.start()])
            marker, at = found[0], found.end()
            is_text = self._reader.is_text(marker, text, found.start(), is_whole)
            if is_text is None and not is_cut:
                self._held = text[found.start() :]
                return
            if is_text is not False:
                self._add(marker)
                continue
            self._on_text(marker)
            self._reader = self._reader.after(marker)
            if marker != ANY_WORD and not self._output.content.is_in_doubt:
                self._output.meet_marker()
