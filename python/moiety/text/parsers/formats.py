"""The markers with which each model family writes tool calls and reasoning."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

from dataclasses import dataclass, replace
from enum import Enum, auto


@dataclass(frozen=True)
class Tags:
    """The tags of a format that writes arguments one by one.

    An argument is `key`, the name, `before_text` or `before_json`, the value, and `end`.
    """

    key: str
    before_text: str
    before_json: str
    end: str
    # The markers that the parser looks for. A value's start may say whether the value is a string.
    value_starts: dict[str, bool | None]
    value_ends: tuple[str, ...]
    key_end: str = ""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A format of tool calls: `first` name `after_name` arguments (`between` name ...) `last`."""

    first: str
    after_name: str
    between: str | None  # None where a call ends the reply.
    last: str
    # With neither `tags` nor `quote`, the arguments are JSON.
    tags: Tags | None = None
    quote: str = ""  # The marker on each side of a string, in an object with bare keys and no escapes.
    tokens: tuple[str, ...]  # The markers that a tokenizer may have as special tokens.
    # The markers that the parser looks for, which are more lenient than the form above. With no `name_ends`,
    # name and arguments are the members of a JSON object.
    opens: tuple[str, ...] = ()
    name_ends: tuple[str, ...] = ()
    closes: tuple[str, ...] = ()
    numbered: bool = False  # The name stands in an id: "functions.name:0".
    history_id: str = ""  # The form that the ids of earlier calls must have.
    orders_results: bool = False  # Results must come in the order of their calls.
    results_in_turn: bool = False  # Results stand within the model's turn, which goes on after them.
    own_template: str = ""  # The file of moiety's chat template, for a family that publishes none.


def _deepseek(call: str, after_name: str, call_end: str, gap: str, name_end: str) -> CallFormat:
    begin, end, one_end = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁end｜>"
    fence = call_end.strip()
    return CallFormat(
        first=begin + call,
        after_name=after_name,
        between=call_end + one_end + gap + call,
        last=call_end + one_end + end,
        tokens=(begin, end, "<｜tool▁call▁begin｜>", one_end, "<｜tool▁sep｜>"),
        opens=(call,),
        name_ends=(name_end,),
        closes=(begin, end, one_end, *((fence + one_end, f"{fence}\n{one_end}") if fence else ())),
    )


def _dsml(block: str, own_template: str) -> CallFormat:
    return CallFormat(
        first=f'<｜DSML｜{block}>\n<｜DSML｜invoke name="',
        after_name='">\n',
        between='</｜DSML｜invoke>\n<｜DSML｜invoke name="',
        last=f"</｜DSML｜invoke>\n</｜DSML｜{block}>",
        tags=Tags(
            key='<｜DSML｜parameter name="',
            before_text='" string="true">',
            before_json='" string="false">',
            end="</｜DSML｜parameter>\n",
            value_starts={'" string="true">': True, '" string="false">': False, '">': None},
            value_ends=("</｜DSML｜parameter>",),
        ),
        tokens=("｜DSML｜",),
        opens=('<｜DSML｜invoke name="',),
        name_ends=('">',),
        closes=(f"<｜DSML｜{block}>", "</｜DSML｜invoke>", f"</｜DSML｜{block}>"),
        own_template=own_template,
    )


def _glm(gap: str) -> CallFormat:
    before_value = f"</arg_key>{gap}<arg_value>"
    return CallFormat(
        first="<tool_call>",
        after_name=gap,
        between=f"</tool_call>{gap}<tool_call>",
        last="</tool_call>",
        tags=Tags(
            key="<arg_key>",
            before_text=before_value,
            before_json=before_value,
            end=f"</arg_value>{gap}",
            value_starts={"<arg_value>": None},
            value_ends=("</arg_value>",),
            key_end="</arg_key>",
        ),
        tokens=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        opens=("<tool_call>",),
        name_ends=("<arg_key>",),
        closes=("</tool_call>",),
    )


def _json_list(marker: str, *other_opens: str, history_id: str = "") -> CallFormat:
    return CallFormat(
        first=marker + '[{"name": "',
        after_name='", "arguments": ',
        between='}, {"name": "',
        last="}]",
        tokens=(marker,),
        opens=(marker, *other_opens),
        closes=tuple(each.replace("<", "</") for each in other_opens),
        history_id=history_id,
    )


HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")
HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", *HARMONY_ENDS)
HARMONY_CALLS = CallFormat(
    first="<|channel|>commentary to=functions.",
    after_name=" <|constrain|>json<|message|>",
    between=None,
    last="",  # <|call|> is one of the model's end tokens.
    tokens=HARMONY_TOKENS,
)
GLM_47_CALLS = _glm("")

CALL_FORMATS = {
    "deepseek_v3": _deepseek(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n", "\n```", "\n", "```json"
    ),
    "deepseek_v31": _deepseek("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "", "", "<｜tool▁sep｜>"),
    "deepseek_v32": _dsml("function_calls", "deepseek_v32.jinja"),
    "deepseek_v4": replace(_dsml("tool_calls", "deepseek_v4.jinja"), orders_results=True),
    "gemma4": CallFormat(
        first="<|tool_call>call:",
        after_name="",
        between="<tool_call|><|tool_call>call:",
        last="<tool_call|>",
        quote='<|"|>',
        tokens=("<|tool_call>", "<tool_call|>", '<|"|>'),
        opens=("<|tool_call>call:", "<|tool_call>:"),
        name_ends=("{",),
        closes=("<tool_call|>",),
        results_in_turn=True,
    ),
    "glm45": _glm("\n"),
    "glm47": GLM_47_CALLS,
    "granite": _json_list("<|tool_call|>", "<tool_call>"),
    "hermes": CallFormat(
        first='<tool_call>\n{"name": "',
        after_name='", "arguments": ',
        between='}\n</tool_call>\n<tool_call>\n{"name": "',
        last="}\n</tool_call>",
        tokens=("<tool_call>", "</tool_call>"),
        opens=("<tool_call>",),
        closes=("</tool_call>",),
    ),
    "kimi_k2": CallFormat(
        first="<|tool_calls_section_begin|><|tool_call_begin|>functions.",
        after_name="<|tool_call_argument_begin|>",
        between="<|tool_call_end|><|tool_call_begin|>functions.",
        last="<|tool_call_end|><|tool_calls_section_end|>",
        tokens=(
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
            "<|tool_call_begin|>",
            "<|tool_call_argument_begin|>",
            "<|tool_call_end|>",
        ),
        opens=("<|tool_call_begin|>",),
        name_ends=("<|tool_call_argument_begin|>",),
        closes=("<|tool_calls_section_begin|>", "<|tool_call_end|>", "<|tool_calls_section_end|>"),
        numbered=True,
        history_id="functions.{name}:{index}",
    ),
    "minimax_m2": CallFormat(
        first='<minimax:tool_call>\n<invoke name="',
        after_name='">\n',
        between='</invoke>\n<invoke name="',
        last="</invoke>\n</minimax:tool_call>",
        tags=Tags(
            key='<parameter name="',
            before_text='">',
            before_json='">',
            end="</parameter>\n",
            value_starts={'">': None},
            value_ends=("</parameter>",),
        ),
        tokens=("<minimax:tool_call>", "</minimax:tool_call>"),
        opens=('<invoke name="',),
        name_ends=('">',),
        closes=("<minimax:tool_call>", "</invoke>", "</minimax:tool_call>"),
    ),
    "mistral": _json_list("[TOOL_CALLS]", history_id="{index:09}"),
    "openai": HARMONY_CALLS,
    "qwen3_coder": CallFormat(
        first="<tool_call>\n<function=",
        after_name=">\n",
        between="</function>\n</tool_call>\n<tool_call>\n<function=",
        last="</function>\n</tool_call>",
        tags=Tags(
            key="<parameter=",
            before_text=">\n",
            before_json=">\n",
            end="\n</parameter>\n",
            # One newline on each side belongs to the tags, and any more to the value.
            value_starts={">\n": None, ">": None},
            value_ends=("\n</parameter>", "</parameter>", "\n</function>\n</tool_call>"),
        ),
        tokens=("<tool_call>", "</tool_call>"),
        opens=("<function=",),
        name_ends=(">",),
        closes=("<tool_call>", "</function>", "</tool_call>"),
    ),
}
# vLLM's other names for these formats.
CALL_ALIASES = {"qwen3_xml": "qwen3_coder", "qwen4": "qwen3_coder"}


class Phase(Enum):
    """The model's state at the end of the prompt, relative to its reasoning block."""

    BEFORE_REASONING = auto()
    IN_REASONING = auto()
    AFTER_REASONING = auto()


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """A format of reasoning: the markers that open and close the block."""

    opens: tuple[str, ...]
    closes: tuple[str, ...]
    tokens: tuple[str, ...] = ()
    cue: str = ""  # The model reasons only if the prompt has this text.
    call_starts: tuple[str, ...] = ()  # Markers of calls that end the reasoning as well.
    stays_in_text: bool = False  # `LLM.chat` keeps the model's markers, although they are special tokens.

    def phase(self, prompt: str) -> Phase:
        prompt = prompt.rstrip()
        if prompt.endswith(self.opens):
            return Phase.IN_REASONING
        return Phase.AFTER_REASONING if prompt.endswith(self.closes) else Phase.BEFORE_REASONING

    def rewind(self, prompt: str, begun: str) -> str:
        """Cut a prompt that ends in `begun`, the reply's start, back to the marker that sets its phase.

        Markers further up do not count: a user may have written them.
        """
        begun = begun.strip()
        if not begun or (at := prompt.rfind(begun)) < 0:
            return prompt
        markers = [each for each in self.closes if each in begun] or filter(begun.startswith, self.opens)
        return prompt[:at] + next(iter(markers), "")


HARMONY_FINAL = "<|channel|>final<|message|>"
HARMONY_REASONING = ReasoningFormat(
    opens=("<|channel|>analysis<|message|>",), closes=("<|end|><|start|>assistant",), tokens=HARMONY_TOKENS
)
_THINK = ReasoningFormat(opens=("<think>",), closes=("</think>",), tokens=("<think>", "</think>"))

REASONING_FORMATS = {
    "deepseek_r1": _THINK,
    "deepseek_v3": _THINK,
    "deepseek_v4": _THINK,
    "gemma4": ReasoningFormat(
        opens=("<|channel>thought", "<|channel>"),
        closes=("<channel|>",),
        tokens=("<|channel>", "<channel|>"),
        cue="<|think|>",
        stays_in_text=True,
    ),
    "glm45": _THINK,
    "glm47": _THINK,
    "granite": ReasoningFormat(
        opens=("Here is my thought process:", "Here's my thought process:"),
        closes=("Here is my response:", "Here's my response:"),
        cue="my thought process:",
    ),
    "kimi_k2": replace(_THINK, call_starts=("<|tool_calls_section_begin|>",)),
    "minimax_m2": _THINK,
    "openai_gptoss": HARMONY_REASONING,
    "qwen3": _THINK,
    "qwen4": _THINK,
}
