"""The body of /v1/responses, and its translation to a chat's."""

import reprlib
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field

from moiety.server.blocks import Translated, given
from moiety.server.protocol import Fields, Items, Object, Parts, ToolName, unsupported


class _Message(Fields):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts


class _Thought(Fields):
    text: str


class _Reasoning(Fields):
    type: Literal["reasoning"]
    content: Items[_Thought] = Field([])
    summary: Items[_Thought] = Field([])


class _Call(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = "{}"


class _CallOutput(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts


def _as_items(value: Any) -> Any:
    """A text stands for a user's message, and an item with no type is a message."""
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [
        item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items
    ]


_Item = Annotated[_Message | _Reasoning | _Call | _CallOutput, Discriminator("type")]


class _Function(Fields):
    type: Literal["function"]
    name: ToolName
    description: str = ""
    parameters: Object = Field({})
    strict: bool = False


class _Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    tools: Items[_Function]


def _check_tool(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("type") not in ("function", "namespace"):
        raise unsupported(
            "tools", f" with the type {reprlib.repr(tool.get('type'))}: the server takes only functions"
        )
    if isinstance(tool, dict) and "function" in tool and "name" not in tool:
        raise ValueError("here a tool has its name and parameters at its top level, and not in `function`")
    return tool


class _NamedTool(Fields):
    type: Literal["function"]
    name: str


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    schema_: Object | None = Field(default=None, alias="schema")


class _Text(Fields):
    format: _Format | None = None
    verbosity: Literal["medium"] = "medium"


class _Effort(Fields):
    effort: str | None = None


def _chat_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _is_assistants(item: _Item) -> bool:
    return item.role == "assistant" if isinstance(item, _Message) else not isinstance(item, _CallOutput)


def _assistant_message(items: list[_Item]) -> Object:
    """One message for all the items of a turn, as chat templates expect."""
    thoughts = [
        part.text for item in items if isinstance(item, _Reasoning) for part in item.content or item.summary
    ]
    return {
        "role": "assistant",
        "reasoning_content": "\n".join(thoughts),
        "content": [
            part.model_dump() for item in items if isinstance(item, _Message) for part in item.content
        ],
        "tool_calls": [
            {
                "id": item.call_id,
                "function": {"name": _chat_name(item.namespace, item.name), "arguments": item.arguments},
            }
            for item in items
            if isinstance(item, _Call)
        ],
    }


_STATELESS = "the server stores nothing, so send the whole conversation as input"


class ResponsesBody(Translated):
    """The fields of /v1/responses that a chat lacks or spells otherwise."""

    refused: ClassVar[dict[str, str]] = {
        **dict.fromkeys(["background", "conversation", "previous_response_id", "prompt"], _STATELESS),
        "context_management": "the server does not shorten a conversation",
        "top_logprobs": "/v1/chat/completions has logprobs",
    }

    input: Annotated[Items[_Item], BeforeValidator(_as_items)] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Items[Annotated[_Function | _Namespace, Discriminator("type"), BeforeValidator(_check_tool)]] = (
        Field([])
    )
    tool_choice: Literal["none", "auto", "required"] | _NamedTool = "auto"
    text: _Text = _Text()
    reasoning: _Effort = _Effort()
    truncation: Literal["disabled"] = "disabled"
    include: Items[str] = Field([])
    # These change nothing here.
    client_metadata: Any = None
    max_tool_calls: Any = None
    prompt_cache_options: Any = None
    stream_options: Any = None

    def functions(self) -> dict[str, tuple[str, _Function]]:
        """Each function and its namespace, by the name that the model knows it by."""
        pairs = [
            pair
            for tool in self.tools
            for pair in (
                [(tool.name, each) for each in tool.tools] if isinstance(tool, _Namespace) else [("", tool)]
            )
        ]
        return {_chat_name(namespace, function.name): (namespace, function) for namespace, function in pairs}

    def chat_fields(self, fields: Object) -> Object:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", " for logprobs, which /v1/chat/completions has")
        choice, form = self.tool_choice, self.text.format
        return self.other_fields(fields) | given(
            messages=self._messages(),
            tools=[
                {"function": each.model_dump() | {"name": name}}
                for name, (_, each) in self.functions().items()
            ],
            tool_choice=choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            max_completion_tokens=self.max_output_tokens,
            response_format=form and form.model_dump(by_alias=True),
            reasoning_effort=self.reasoning.effort,
        )

    def _messages(self) -> list[Object]:
        messages: list[Object] = (
            [{"role": "system", "content": self.instructions}] if self.instructions else []
        )
        for is_turn, items in groupby(self.input, _is_assistants):
            if is_turn:
                messages.append(_assistant_message(list(items)))
                continue
            for item in items:
                fields = item.model_dump()
                if isinstance(item, _CallOutput):
                    fields = {"role": "tool", "tool_call_id": item.call_id, "content": fields["output"]}
                messages.append(fields)
        return messages
