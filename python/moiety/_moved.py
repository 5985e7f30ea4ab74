"""The released paths of modules that have since moved, so that programs which import them keep working."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_CHOOSER = {"Dialect": "OutputParser", "choose_dialect": "choose_output_parser"}
_STREAMING = {"ReplyParser": "StreamingParser"}

# Old module -> (new module, {old name: new name}), all within the package.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "bench": ("cli.benchmark", {}),
    "cli_options": ("cli.flags", {}),
    "completion": ("engine.completion", {}),
    "guide": ("text.grammar", {"Guide": "GrammarMatcher"}),
    "hub": ("engine.hub", {}),
    "plan": ("cli.planning", {}),
    "replies": ("text.parsers", _CHOOSER | _STREAMING),
    "replies.dialect": ("text.parsers.output_parser", _CHOOSER),
    "replies.events": ("text.parsers.events", {"Output": "EventBuffer", "Prose": "TextBuffer"}),
    "replies.formats": ("text.parsers.formats", {}),
    "replies.grammar": ("text.parsers.grammar", {}),
    "replies.harmony": ("text.parsers.harmony", {"Messages": "HarmonyMessages"}),
    "replies.history": ("text.parsers.history", {}),
    "replies.json_calls": ("text.parsers.json_calls", {}),
    "replies.json_text": ("text.parsers.json_text", {}),
    "replies.lark": ("text.parsers.lark", {}),
    "replies.parameters": ("text.parsers.parameters", {}),
    "replies.readers": (
        "text.parsers.readers",
        {"Answer": "ContentReader", "Body": "ReplyBody", "Thoughts": "ReasoningReader"},
    ),
    "replies.scanner": ("text.parsers.scanner", _STREAMING),
    "replies.tagged_calls": ("text.parsers.tagged_calls", {}),
    "text_stream": ("text.detokenizer", {"StopScanner": "StopChecker"}),
    "tokenizer": ("text.tokenizer", {}),
}


class _Finder(MetaPathFinder, Loader):
    """An import hook that answers an old path with the new module itself, so that the two share all state."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == "moiety" and old in _MOVED else None

    def exec_module(self, placeholder: ModuleType) -> None:
        old = placeholder.__name__.removeprefix("moiety.")
        new, renamed = _MOVED[old]
        module = sys.modules[placeholder.__name__] = importlib.import_module(f"moiety.{new}")
        for old_name, new_name in renamed.items():
            setattr(module, old_name, getattr(module, new_name))
        getattr(module, "__all__", []).extend(renamed)
        # A package had its submodules as attributes.
        for child in _MOVED:
            if child.startswith(f"{old}."):
                importlib.import_module(f"moiety.{child}")


def _package_attribute(name: str) -> ModuleType:
    """Resolves `moiety.tokenizer` and the like after a plain `import moiety`."""
    if name not in _MOVED:
        raise AttributeError(f"module 'moiety' has no attribute {name!r}")
    return importlib.import_module(f"moiety.{name}")


def install() -> None:
    # First, or the path finder would load a second copy of each submodule of a package that has moved.
    sys.meta_path.insert(0, _Finder())
    # Set from outside, since a `__getattr__` in the package would make type checkers accept any name.
    vars(sys.modules["moiety"])["__getattr__"] = _package_attribute
