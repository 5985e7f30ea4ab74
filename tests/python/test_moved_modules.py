"""Programs that import a released module by its old path keep working."""

import importlib
import subprocess
import sys

import pytest

import moiety

# The classes and functions of each module of 0.1.0 that has moved.
RELEASED = {
    "bench": "Speeds Workload measure",
    "cli": "app bench chat generate main plan serve worker",
    "cli_options": "engine_flags sampling_flags server_flags",
    "completion": "Completion",
    "guide": "Guide StructuredOutputsParams",
    "hub": "find_settings find_weights",
    "plan": "as_dict folder_of show",
    "replies": "CallArguments CallStart Content Dialect Event Reasoning ReplyParser Tool choose_dialect",
    "replies.dialect": "Dialect choose_dialect",
    "replies.events": "CallArguments CallStart Content Output Prose Reasoning",
    "replies.formats": "CallFormat Phase ReasoningFormat Tags",
    "replies.grammar": "reply tool_calls",
    "replies.harmony": "Messages",
    "replies.history": "prepare",
    "replies.json_calls": "JsonArguments JsonCalls",
    "replies.json_text": "MaybeJson Nesting is_json quote string_ends_well unquote",
    "replies.lark": "Lark either",
    "replies.parameters": "Parameter Signature Tool choices",
    "replies.readers": "Answer Body Thoughts first_reader",
    "replies.scanner": "Reader ReplyParser",
    "replies.tagged_calls": "TaggedCall",
    "text_stream": "Detokenizer StopScanner",
    "tokenizer": "Tokenizer decode_text first_line has_tokenizer",
}


@pytest.mark.parametrize("old", RELEASED)
def test_an_old_path_gives_the_module_itself_with_its_old_names(old):
    module = importlib.import_module(f"moiety.{old}")
    assert module is importlib.import_module(module.__spec__.name)
    assert module.__file__
    for name in RELEASED[old].split():
        assert callable(getattr(module, name)) or name == "Event"


def test_every_form_of_import_works_in_a_fresh_process():
    program = """
import sys
from moiety.replies.formats import CALL_FORMATS
from moiety.replies import *
from moiety import hub
import moiety

assert moiety.guide.Guide is moiety.text.grammar.GrammarMatcher
assert CALL_FORMATS is moiety.text.parsers.formats.CALL_FORMATS
assert isinstance(choose_dialect("", ""), Dialect) and Dialect is moiety.replies.dialect.Dialect
assert hub is moiety.engine.hub

import moiety.cli
assert not {"fastapi", "prometheus_client", "pydantic", "starlette", "uvicorn"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_other_names_are_still_missing():
    assert not hasattr(moiety, "nothing")
    for name in ("moiety.nothing", "moiety.replies.nothing"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)
