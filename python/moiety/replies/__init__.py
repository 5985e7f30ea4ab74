"""How each model family writes its reasoning and its tool calls: reading them, and enforcing them."""

from moiety.replies.dialect import REASONING_PARSERS, TOOL_CALL_PARSERS, Dialect, choose_dialect
from moiety.replies.events import CallArguments, CallStart, Content, Event, Reasoning
from moiety.replies.parameters import Tool
from moiety.replies.scanner import ReplyParser

__all__ = [
    "REASONING_PARSERS",
    "TOOL_CALL_PARSERS",
    "CallArguments",
    "CallStart",
    "Content",
    "Dialect",
    "Event",
    "Reasoning",
    "ReplyParser",
    "Tool",
    "choose_dialect",
]
