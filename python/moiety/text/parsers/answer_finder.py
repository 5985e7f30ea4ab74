"""Finding where a reply's reasoning ends, since stop strings apply only from there on."""

from collections.abc import Collection

from moiety.text.parsers.scanner import Reader, StreamingParser


class AnswerFinder(StreamingParser):
    """A parser that only looks for the start of the answer: the content or the first call."""

    def __init__(self, reader: Reader, markers: Collection[str]) -> None:
        super().__init__(reader)
        self._markers = markers
        self._is_found = False
        self._unsplit = ""  # The text that `split` has not returned yet.
        self._before = 0  # How many of its characters are known to precede the answer.
        self._spaces = 0  # How many whitespace characters follow those.
        # Whitespace after a marker is no part of the content.
        self._is_after_marker = reader.output.content.is_after_marker

    def has_marker(self, stop: str) -> bool:
        """Whether a stop string has one of the format's markers, and so is meant for the reasoning too."""
        return any(marker in stop for marker in self._markers)

    def split(self, text: str, is_last: bool) -> tuple[str, str]:
        """Take more of the reply. Return more of what precedes the answer, and more of the answer."""
        if self._is_found:
            return "", text
        self._unsplit += text
        self._scan(self._held + text, is_whole=is_last)
        self._output.take()
        end = len(self._unsplit) if is_last and not self._is_found else self._before
        before, self._unsplit, self._before = self._unsplit[:end], self._unsplit[end:], 0
        return before, self._unsplit if self._is_found else ""

    def _on_text(self, text: str) -> None:
        if self._is_found:
            return
        if not (words := text.lstrip()):
            self._spaces += len(text)
        elif self._reader.reads_answer:
            self._is_found = True
            self._before += self._spaces + len(text) - len(words) if self._is_after_marker else 0
        else:
            self._before += self._spaces + len(text)
            self._spaces, self._is_after_marker = 0, True
