"""`moiety chat`: a conversation on a terminal, or a line at a time from a pipe."""

import contextlib
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from moiety._core import InvalidArgumentError, RankError
from moiety.cli.answers import Stopwatch, note, write
from moiety.llm import LLM
from moiety.sampling_params import SamplingParams
from moiety.text import parsers
from moiety.text.tokenizer import is_too_long

_HELP = (
    "Alt-Enter adds a line. Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /exit ends"
)


def _piped_turns() -> Iterator[str]:
    return (line.decode("utf-8-sig", errors="replace") for line in sys.stdin.buffer)


def _typed_turns() -> Iterator[str]:
    """What is typed or pasted. The history stays in memory, since it would reveal the prompts."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=create_output(sys.stderr))
    note(_HELP)
    with contextlib.suppress(EOFError):
        while True:
            try:
                text = session.prompt()
            except KeyboardInterrupt:
                note("Ctrl-D or /exit ends")
            else:
                yield text


class _Reply:
    """An answer as it is printed. Its reasoning is dim, and goes to standard error."""

    def __init__(self) -> None:
        self.message = {"role": "assistant", "content": "", "reasoning_content": ""}
        self._is_reasoning = False

    def show(self, events: list[parsers.Event]) -> None:
        for event in events:
            if isinstance(event, parsers.Reasoning):
                self._is_reasoning = True
                self.message["reasoning_content"] += event.text
                write(event.text, sys.stderr, is_dim=True)
            elif isinstance(event, parsers.Content):
                self._end_reasoning()
                self.message["content"] += event.text
                write(event.text, sys.stdout)

    def end(self) -> None:
        self._end_reasoning()
        write("\n", sys.stdout)

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            write("\n\n", sys.stderr)
        self._is_reasoning = False


class Conversation:
    """The messages so far, of which the oldest are forgotten when the context is full."""

    def __init__(self, llm: LLM, params: SamplingParams, system: str | None) -> None:
        self._llm = llm
        self._params = params
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []
        self._context = llm.engine.max_model_len

    def run(self) -> None:
        self._llm.chat_prompt([{"role": "user", "content": "Hello"}])  # Raises now if the model cannot chat.
        is_typed = sys.stdin.isatty()
        if is_typed:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        for turn in map(str.strip, _typed_turns() if is_typed else _piped_turns()):
            if turn in ("/exit", "/quit", "/bye"):
                return
            if turn in ("/help", "/?"):
                note(_HELP)
            elif turn == "/clear":
                self._turns = []
                note("the conversation is forgotten")
            elif turn:
                try:
                    self._answer({"role": "user", "content": turn})
                except KeyboardInterrupt:
                    note("stopped")
                except (InvalidArgumentError, RankError) as error:
                    if not is_typed:
                        raise
                    note(f"error: {error}")

    def _prompt(self, turns: list[dict[str, str]], room: int) -> Mapping[str, Any] | None:
        """The prompt for these messages, if it leaves `room` for the answer."""
        try:
            prompt = self._llm.chat_prompt(self._system + turns)
        except InvalidArgumentError as error:
            if not is_too_long(error):
                raise
            return None
        assert isinstance(prompt, Mapping)
        return prompt if len(prompt["prompt_token_ids"]) + room <= self._context else None

    def _fit(self, question: dict[str, str]) -> Mapping[str, Any] | None:
        """Add a question, forget the oldest turns until an answer has room, and return the prompt."""
        if not (alone := self._prompt([question], 1)):
            note(f"this message does not fit in the context of {self._context:,} tokens, so it is left out")
            return None
        room = max(1, min(self._params.max_tokens or self._context, self._context // 4))
        turns = [*self._turns, question]
        while not (prompt := self._prompt(turns, room)) and len(turns) > 1:
            turns = turns[2:]
        if forgotten := len(self._turns) + 1 - len(turns):
            note(
                f"the context of {self._context:,} tokens is full, "
                f"so the oldest {forgotten} messages are forgotten"
            )
        self._turns = turns[:-1]
        return prompt or alone

    def _answer(self, question: dict[str, str]) -> None:
        if not (prompt := self._fit(question)):
            return
        formats = self._llm.output_parser()
        parser, reply, stopwatch = formats.parser(prompt["prompt"], ()), _Reply(), Stopwatch(self._llm)
        markers = self._llm.need_tokenizer("a chat").special_ids(formats.markers_to_read(()))
        try:
            with contextlib.closing(self._llm.stream(prompt, self._params, kept_tokens=markers)) as chunks:
                for chunk in chunks:
                    stopwatch.count(chunk)
                    reply.show(parser.add(chunk.text))
            reply.show(parser.finish())
        finally:
            reply.end()
            if reply.message["content"]:  # What an interrupted answer has said stays in the conversation.
                self._turns += [question, reply.message]
        if chunk.finish_reason == "length":
            is_limit = stopwatch.tokens == self._params.max_tokens
            note("the answer has reached --max-tokens" if is_limit else "the answer has filled the context")
        note(stopwatch.report())
