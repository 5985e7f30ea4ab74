"""A model's OutputParser, and its choice from the flags, the chat template or the model's type."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moiety._core import InvalidArgumentError
from moiety.text.parsers import grammar, history
from moiety.text.parsers.answer_finder import AnswerFinder
from moiety.text.parsers.events import EventBuffer
from moiety.text.parsers.formats import (
    CALL_ALIASES,
    CALL_FORMATS,
    HARMONY_CALLS,
    REASONING_FORMATS,
    CallFormat,
    Phase,
    ReasoningFormat,
)
from moiety.text.parsers.harmony import HarmonyMessages
from moiety.text.parsers.lark import Lark
from moiety.text.parsers.parameters import Tool
from moiety.text.parsers.readers import ReplyBody, first_reader
from moiety.text.parsers.scanner import Reader, StreamingParser

if TYPE_CHECKING:
    from llguidance import LLTokenizer

TOOL_CALL_PARSERS = (*CALL_FORMATS, *CALL_ALIASES)
REASONING_PARSERS = tuple(REASONING_FORMATS)

# A template has the first format whose texts are all in it. Order matters: several formats share <tool_call>.
_CALL_SIGNS = {
    "openai": ("<|channel|>",),
    "deepseek_v4": ("｜DSML｜", "tool_calls>"),
    "deepseek_v32": ("｜DSML｜",),
    "deepseek_v3": ("<｜tool▁sep｜>", "```json"),
    "deepseek_v31": ("<｜tool▁sep｜>",),
    "kimi_k2": ("<|tool_calls_section_begin|>",),
    "minimax_m2": ("<minimax:tool_call>",),
    "gemma4": ("<|tool_call>",),
    "glm45": ("<arg_key>",),
    "qwen3_coder": ("<function=", "<parameter="),
    "granite": ("<|tool_call|>",),
    "hermes": ("<tool_call>",),
    "mistral": ("[TOOL_CALLS]",),
}
_REASONING_SIGNS = {
    "gemma4": ("<|channel>",),
    "granite": ("my thought process:",),
    "kimi_k2": ("think>", "<|tool_calls_section_begin|>"),
    "deepseek_r1": ("think>",),
}
_BY_MODEL_TYPE: dict[str, tuple[str, str | None]] = {
    "deepseek_v3": ("deepseek_v3", "deepseek_v3"),
    "deepseek_v32": ("deepseek_v32", "deepseek_v3"),
    "deepseek_v4": ("deepseek_v4", "deepseek_v4"),
    "gemma4": ("gemma4", "gemma4"),
    "glm4_moe": ("glm45", "glm45"),
    "glm4_moe_lite": ("glm47", "glm47"),
    "glm5_next": ("glm47", "glm47"),
    "glm_moe_dsa": ("glm47", "glm47"),
    "gpt_oss": ("openai", "openai_gptoss"),
    "granitemoe": ("granite", None),
    "kimi_k2": ("kimi_k2", "kimi_k2"),
    "kimi_k25": ("kimi_k2", "kimi_k2"),
    "kimi_linear": ("kimi_k2", None),
    "minimax_m2": ("minimax_m2", "minimax_m2"),
    "qwen2_moe": ("hermes", None),
    "qwen3_5_moe": ("qwen3_coder", "qwen3"),
    "qwen3_moe": ("hermes", "qwen3"),
    "qwen3_next": ("hermes", "qwen3"),
    "qwen4_exp": ("qwen3_coder", "qwen4"),
    "qwen4_moe": ("qwen3_coder", "qwen4"),
}


class OutputParser:
    """A model's formats for tool calls and reasoning: vLLM's tool parser and reasoning parser in one.

    It holds no state of any reply: `parser` makes the StreamingParser that reads one.
    """

    def __init__(
        self, calls: CallFormat | None, reasoning: ReasoningFormat | None, template: str, reasons: bool
    ) -> None:
        self._calls = calls
        self._reasoning = reasoning
        self._reasons = reasons
        self.has_tools = calls is not None
        # The texts that may be special tokens, and that the parser must see.
        self.markers = tuple(dict.fromkeys(t for each in (reasoning, calls) if each for t in each.tokens))
        # Those that stay in a reply that no parser reads.
        self.shown_markers = self.markers if reasoning and reasoning.stays_in_text else ()
        # moiety's own chat template, for a family that publishes none.
        self.chat_template: str | None = None
        if not template and calls and calls.own_template:
            self.chat_template = Path(__file__).with_name(calls.own_template).read_text(encoding="utf-8")
        self._template = template or self.chat_template or ""

    def prepare(
        self, messages: list[dict[str, Any]], tools: Sequence[Mapping[str, Any]] = ()
    ) -> list[dict[str, Any]]:
        """Convert OpenAI's messages to what the template expects, leaving the originals as they are.

        If the template ignores tools, as DeepSeek-V3's does, the system message describes `tools`.
        """
        return history.prepare(messages, tools, self._template, self._calls)

    def prepare_tools(self, tools: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Convert OpenAI's tools to what the template expects."""
        return [history.prepare_tool(tool, self._calls) for tool in tools]

    def markers_to_read(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        """The markers that must stay in the text although they may be special tokens.

        With no tools, the markers of calls are left out: nothing reads them, so they would become content.
        """
        return self.markers if tools else self._reasoning.tokens if self._reasoning else ()

    def parser(self, prompt: str, tools: Sequence[Tool], begun: str = "") -> StreamingParser:
        """A parser for one reply. With no tools, the markers of calls are content.

        `begun` is the start of a message that the reply continues.
        """
        return StreamingParser(self._first_reader(prompt, tools, begun))

    def answer_finder(self, prompt: str, tools: Sequence[Tool], begun: str = "") -> AnswerFinder | None:
        """A finder of the end of one reply's reasoning, or None if the model has no format for that."""
        if not (reasoning := self._reasoning):
            return None
        markers = (*self.markers, *reasoning.opens, *reasoning.closes)
        return AnswerFinder(self._first_reader(prompt, tools, begun), markers)

    def _first_reader(self, prompt: str, tools: Sequence[Tool], begun: str) -> Reader:
        start = self._reasoning.rewind(prompt, begun) if self._reasoning else prompt
        if self._calls is HARMONY_CALLS:
            return HarmonyMessages(EventBuffer(), {tool.name for tool in tools}).first_reader(start)
        resumes = len(start) < len(prompt.rstrip())
        return first_reader(ReplyBody(EventBuffer(), self._calls, tools), self._reasoning, start, resumes)

    def grammar(
        self,
        prompt: str,
        vocabulary: "LLTokenizer",
        *,
        answer: Mapping[str, Any] | str | None = None,
        tools: Sequence[Tool] = (),
        parallel: bool = True,
        begun: str = "",
        free_text: bool = False,
    ) -> str:
        """A grammar for a reply that, after any reasoning, fits `answer` or is tool calls.

        `answer` is a JSON schema or a regular expression. In its place, `free_text` allows any content, alone
        or before the calls.
        """
        if answer is None and not tools:
            raise InvalidArgumentError("a grammar needs a schema for the answer, or tools")
        if tools and not self._calls:
            raise InvalidArgumentError("this model has no known format for tool calls")
        lark = Lark(vocabulary, self.markers)
        content = calls = None
        if self._calls and tools:
            calls = grammar.tool_calls(lark, self._calls, tools, parallel, after_text=free_text)
            content = grammar.free_text(lark, self._calls) if free_text else None
        if answer is not None:
            content = lark.regex(answer) if isinstance(answer, str) else lark.json(answer)
        reasoning = self._reasoning
        prompt = reasoning.rewind(prompt, begun) if reasoning else prompt
        if reasoning and not self._reasons and reasoning.phase(prompt) is Phase.BEFORE_REASONING:
            reasoning = None  # A model that never learnt to close the block could open it to escape.
        return lark.grammar(grammar.reply(lark, reasoning, prompt, content, calls))


def _recognise(template: str, signs: Mapping[str, tuple[str, ...]]) -> str | None:
    return next((name for name, texts in signs.items() if all(text in template for text in texts)), None)


def choose_output_parser(
    model_type: str,
    chat_template: str,
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> OutputParser:
    """Choose by the parsers' names if given, then by the template's markers, then by the model's type."""
    for kind, name, known in [
        ("tool call", tool_call_parser, TOOL_CALL_PARSERS),
        ("reasoning", reasoning_parser, REASONING_PARSERS),
    ]:
        if name is not None and name not in known:
            raise InvalidArgumentError(f"there is no {kind} parser {name!r}; there are {', '.join(known)}")
    # The text model of a multimodal family has the family's type with a suffix.
    usual_calls, usual_reasoning = _BY_MODEL_TYPE.get(model_type.removesuffix("_text"), (None, None))
    calls = tool_call_parser or _recognise(chat_template, _CALL_SIGNS) or usual_calls
    reasoning = reasoning_parser or _recognise(chat_template, _REASONING_SIGNS)
    reasons = bool(reasoning or not chat_template)
    reasoning = reasoning or usual_reasoning
    if calls == "openai" or reasoning == "openai_gptoss":
        if tool_call_parser not in (None, "openai") or reasoning_parser not in (None, "openai_gptoss"):
            raise InvalidArgumentError("the parsers openai and openai_gptoss work only with each other")
        calls, reasoning, reasons = "openai", "openai_gptoss", True
    # vLLM has one parser under both of GLM's names, so the template tells which spelling the model knows.
    if calls in ("glm45", "glm47") and "<arg_key>" in chat_template:
        calls = "glm47" if "</arg_key><arg_value>" in chat_template else "glm45"
    call_format = CALL_FORMATS.get(CALL_ALIASES.get(calls, calls)) if calls else None
    return OutputParser(call_format, REASONING_FORMATS.get(reasoning or ""), chat_template, reasons)
