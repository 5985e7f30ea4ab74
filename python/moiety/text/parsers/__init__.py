"""Parsers for each model family's reasoning and tool calls, and grammars that enforce those formats.

A model has one `OutputParser`, which knows its formats. That makes a `StreamingParser` for each reply.
"""

from moiety.text.parsers.answer_finder import AnswerFinder
from moiety.text.parsers.events import CallArguments, CallStart, Content, Event, Reasoning
from moiety.text.parsers.output_parser import (
    REASONING_PARSERS,
    TOOL_CALL_PARSERS,
    OutputParser,
    choose_output_parser,
)
from moiety.text.parsers.parameters import Tool
from moiety.text.parsers.scanner import StreamingParser

__all__ = [
    "REASONING_PARSERS",
    "TOOL_CALL_PARSERS",
    "AnswerFinder",
    "CallArguments",
    "CallStart",
    "Content",
    "Event",
    "OutputParser",
    "Reasoning",
    "StreamingParser",
    "Tool",
    "choose_output_parser",
]
