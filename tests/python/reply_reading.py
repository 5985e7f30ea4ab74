"""Runs a reply through a parser, and joins the events."""

import json
import re
from typing import NamedTuple

from moiety.text.parsers import CallArguments, CallStart, Content, Reasoning, Tool, choose_output_parser
from reply_samples import REASONING_PARSER, TOOLS

SAMPLE_TOOLS = [Tool(tool["function"]["name"], tool["function"]["parameters"]) for tool in TOOLS]


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list


def output_parser_of(name):
    return choose_output_parser("", "", name, REASONING_PARSER.get(name))


def after_reasoning(text):
    return re.split(r"</think>|<channel\|>", text)[-1]


def join(events):
    calls = []
    for event in events:
        if isinstance(event, CallStart):
            calls.append((event.name, ""))
        elif isinstance(event, CallArguments):
            calls[-1] = (calls[-1][0], calls[-1][1] + event.text)
    texts = ("".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Content))
    return Reply(*texts, calls)


def read_pieces(output_parser, pieces, tools=SAMPLE_TOOLS, prompt="", begun="", is_cut=False):
    parser = output_parser.parser(prompt, tools, begun)
    events = [event for piece in pieces for event in parser.add(piece)]
    return join(events + (parser.cut() if is_cut else parser.finish()))


def strict_json(text):
    def refuse(constant):
        raise ValueError(constant)

    return json.loads(text, parse_constant=refuse)


def read(output_parser, text, tools=SAMPLE_TOOLS, prompt=""):
    """The reply with its arguments decoded. It must be the same whole and character by character."""
    reply = read_pieces(output_parser, [text], tools, prompt)
    assert read_pieces(output_parser, text, tools, prompt) == reply
    return reply._replace(calls=[(name, strict_json(arguments)) for name, arguments in reply.calls])
