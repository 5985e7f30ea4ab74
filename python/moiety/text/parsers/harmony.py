"""The Harmony format of gpt-oss: messages whose headers name a channel, and for a call a recipient."""

import re
from collections.abc import Collection

from moiety.text.parsers.events import EventBuffer
from moiety.text.parsers.formats import HARMONY_ENDS, HARMONY_FINAL, HARMONY_REASONING, HARMONY_TOKENS
from moiety.text.parsers.json_calls import JsonArguments
from moiety.text.parsers.readers import ContentReader, ReasoningReader
from moiety.text.parsers.scanner import ANY_WORD, Gap, Reader

_MESSAGE = "<|message|>"
_HEADER_STARTS = ("<|start|>", "<|channel|>", "to=")
_HEADER_WORDS = ("assistant", "analysis", "commentary", "final", "json")
_TOKEN = re.compile("|".join(map(re.escape, HARMONY_TOKENS)))


class HarmonyMessages:
    """The transitions between the readers of a Harmony reply."""

    def __init__(self, output: EventBuffer, tool_names: Collection[str]) -> None:
        self.output = output
        self._tool_names = tool_names

    def first_reader(self, prompt: str) -> Reader:
        for header in (HARMONY_FINAL, *HARMONY_REASONING.opens):
            if prompt.endswith(header):
                return self.body(header)
        return self.after(HARMONY_ENDS[0])

    def after(self, marker: str) -> Reader:
        if marker in _HEADER_STARTS:
            return _Header(self, marker)
        if marker in HARMONY_ENDS:
            return Gap(self.output, (*HARMONY_TOKENS, "to=", ANY_WORD), self.after)
        return self.body("")

    def body(self, header: str) -> Reader:
        recipient = re.search(r"to=(functions\.)?([^\s<]+)", header)
        if recipient and self._tool_names and (recipient[1] or recipient[2] in self._tool_names):
            self.output.call(recipient[2])
            return JsonArguments(self.output, HARMONY_TOKENS, self.after)
        reader = ReasoningReader if re.search(r"<\|channel\|>\s*analysis", header) else ContentReader
        return reader(self.output, HARMONY_TOKENS, self.after)


class _Header(Reader):
    """The reader of a message's header."""

    reads_answer = False

    def __init__(self, messages: HarmonyMessages, start: str) -> None:
        super().__init__(messages.output, (_MESSAGE, *HARMONY_ENDS), messages.after)
        self._messages = messages
        self._text = [start]

    def add(self, text: str) -> None:
        self._text.append(text)

    def after(self, marker: str) -> Reader:
        return self._messages.body("".join(self._text)) if marker == _MESSAGE else super().after(marker)

    def close(self) -> None:
        """End a header that has no message. Any of its words that are not the format's own are content."""
        words = _TOKEN.sub(" ", "".join(self._text)).split()
        own = 0
        while own < len(words) and any(known.startswith(words[own]) for known in _HEADER_WORDS):
            own += 1
        self.output.content.add(" ".join(words[own:]))
