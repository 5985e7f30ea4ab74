"""The body of /v1/messages, and its translation to a chat's."""

import json
import reprlib
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field

from moiety.server.blocks import Translated, given
from moiety.server.errors import ApiError
from moiety.server.protocol import Fields, Items, Object, Parts, ToolName, as_parts, unsupported
from moiety.text.chat import THINKING_SWITCHES
from moiety.text.media import TEXT_ONLY

# Claude Code's first system block. It differs between requests, and would spoil the prefix cache.
_BILLING = "x-anthropic-billing-header:"


class _Text(Fields):
    type: Literal["text"]
    text: str


class _Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object = Field({})


def _with_references_as_text(content: Any) -> Any:
    """A search for tools answers with references. All tools are in the prompt, so the name will do."""
    if not isinstance(content, list):
        return content
    return [
        {"type": "text", "text": part.get("tool_name")}
        if isinstance(part, dict) and part.get("type") == "tool_reference"
        else part
        for part in content
    ]


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Parts, BeforeValidator(_with_references_as_text)] = Field([])
    is_error: bool = False

    def as_message(self) -> Object:
        parts = [
            *(as_parts("Error:") if self.is_error else ()),
            *(part.model_dump() for part in self.content),
        ]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


def _refuse_media(block: Any) -> Any:
    if isinstance(block, dict) and block.get("type") in ("image", "document"):
        raise ValueError(f"blocks of type {block['type']!r} are not supported; {TEXT_ONLY}")
    return block


_Block = Annotated[
    _Text | _Thinking | _ToolUse | _ToolResult, Discriminator("type"), BeforeValidator(_refuse_media)
]


class _Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_Block], BeforeValidator(as_parts)]


def _chat_messages(is_assistant: bool, blocks: list[_Block]) -> list[Object]:
    """The messages for the blocks that one side has sent in a row."""
    for block in blocks:
        if isinstance(block, _ToolResult if is_assistant else _ToolUse | _Thinking):
            raise ApiError(f"a block of type {block.type!r} is in a message of the wrong role", "messages")
    texts = [block.model_dump() for block in blocks if isinstance(block, _Text)]
    if not is_assistant:
        results = [block.as_message() for block in blocks if isinstance(block, _ToolResult)]
        return results + ([{"role": "user", "content": texts}] if texts or not results else [])
    calls = [
        {
            "id": block.id,
            "function": {"name": block.name, "arguments": json.dumps(block.input, ensure_ascii=False)},
        }
        for block in blocks
        if isinstance(block, _ToolUse)
    ]
    thoughts = "\n".join(
        block.thinking for block in blocks if isinstance(block, _Thinking) and block.thinking
    )
    return [{"role": "assistant", "content": texts, "reasoning_content": thoughts, "tool_calls": calls}]


def _refuse_hosted(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("type") not in (None, "custom"):
        raise unsupported(
            "tools", f" with the type {reprlib.repr(tool['type'])}: a tool needs an input_schema"
        )
    return tool


class _Tool(Fields):
    name: ToolName
    description: str = ""
    input_schema: Object
    strict: bool = False


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingSwitch(Fields):
    type: str


class _Format(Fields):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")


class _OutputConfig(Fields):
    effort: str | None = None
    format: _Format | None = None


class MessagesBody(Translated):
    """The fields of /v1/messages that a chat lacks or spells otherwise."""

    refused: ClassVar[dict[str, str]] = dict.fromkeys(
        ["container", "mcp_servers"], "the server runs no tools itself"
    )

    messages: Items[_Turn] = Field(min_length=1)
    system: Annotated[Items[_Text], BeforeValidator(as_parts)] = Field([])
    stop_sequences: Items[str] | None = None
    tools: Items[Annotated[_Tool, BeforeValidator(_refuse_hosted)]] = Field([])
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingSwitch | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    chat_template_kwargs: Object = Field({})
    # These only save Anthropic's own servers work.
    cache_control: Any = None
    context_management: Any = None

    def prompt_fields(self, fields: Object) -> Object:
        """The fields of the chat that make its prompt, and those that this protocol does not know."""
        messages = self._messages()
        last = messages[-1]
        switches = dict.fromkeys(THINKING_SWITCHES, self.thinking.type != "disabled") if self.thinking else {}
        # A last message of the assistant's is the start of the answer.
        begins_answer = last["role"] == "assistant" and not last["tool_calls"]
        if begins_answer and not any(part["text"] for part in last["content"]):
            messages, begins_answer = messages[:-1], False
        return (
            {"continue_final_message": begins_answer}
            | self.other_fields(fields)
            | given(
                messages=messages,
                tools=[
                    {"function": tool.model_dump() | {"parameters": tool.input_schema}} for tool in self.tools
                ],
                reasoning_effort=self.output_config.effort,
                chat_template_kwargs=switches | self.chat_template_kwargs,
            )
        )

    def chat_fields(self, fields: Object) -> Object:
        choice, form = self.tool_choice, self.output_config.format or self.output_format
        choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        return self.prompt_fields(fields) | given(
            stop=self.stop_sequences,
            tool_choice=choices.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=form and form.model_dump(by_alias=True),
        )

    def _messages(self) -> list[Object]:
        """A system message among the others counts as the user's. Many templates would move it to the start,
        and the whole conversation would then be computed again."""
        system = [block.model_dump() for block in self.system if not block.text.startswith(_BILLING)]
        messages: list[Object] = [{"role": "system", "content": system}] if system else []
        for is_assistant, turns in groupby(self.messages, lambda turn: turn.role == "assistant"):
            messages += _chat_messages(is_assistant, [block for turn in turns for block in turn.content])
        return messages
