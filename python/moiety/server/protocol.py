"""The request bodies: OpenAI's fields, and vLLM's additions."""

import dataclasses
import json
import reprlib
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    model_validator,
)

from moiety.sampling_params import MODEL_MAY_SET, SamplingParams
from moiety.server.errors import ApiError, log
from moiety.server.options import (
    MAX_BIASED_TOKENS,
    MAX_CHAT_ITEMS,
    MAX_SAMPLES,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
)
from moiety.text import chat, media

Item = TypeVar("Item")
# A list that fails at its first wrong item: reporting all could take longer than any valid request.
Items = Annotated[list[Item], Field(fail_fast=True)]
Object = dict[str, Any]

# The sampling parameters whose request fields, if they have any, are declared and converted by hand.
_SPECIAL_PARAMS = frozenset(
    """
    logit_bias logprobs max_tokens n prompt_logprobs seed stop stop_token_ids structured_outputs
    """.split()  # noqa: SIM905
)
PLAIN_PARAMS = {f.name: f for f in dataclasses.fields(SamplingParams) if f.name not in _SPECIAL_PARAMS}
"""The sampling parameters that are request fields of the same name and type, and pass through unchanged."""
MODEL_PARAMS = [name for name, field in PLAIN_PARAMS.items() if MODEL_MAY_SET in get_args(field.type)]
"""The sampling parameters whose defaults generation_config.json may set."""

# Fields of OpenAI, vLLM and llama.cpp that would change the result. A client may still send one with the
# value that turns it off: the value here, or an empty one.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(
        """
        allowed_token_ids bad_words cache_salt chat_template dry_multiplier dynatemp_range echo
        functions grammar guided_choice guided_grammar guided_json guided_regex json_schema
        logits_processors lora min_tokens mirostat mm_processor_kwargs n_probs prompt_embeds
        response_format return_tokens_as_token_ids samplers structural_tag structured_outputs suffix
        thinking_token_budget tools truncate_prompt_tokens use_beam_search vllm_xargs web_search_options
        logprob_token_ids n_indent post_sampling_probs repetition_detection response_fields top_logprobs
        xtc_probability
        """.split()  # noqa: SIM905
    ),
    **dict.fromkeys(["best_of", "length_penalty", "n_cmpl", "repeat_penalty", "tfs_z", "typical_p"], 1),
    **dict.fromkeys(["t_max_predict_ms", "top_n_sigma"], -1),
    "modalities": ["text"],
    "verbosity": "medium",
}
# Unsupported fields in which an empty value means something too, with the values that match what moiety does.
_FIXED: dict[str, tuple[Any, ...]] = {
    "function_call": ("none", "auto"),  # There are no `functions` to call.
    "n_predict": (-1,),
    "parse_special": (True,),
    "prompt_logprobs": (),
    "reasoning_format": ("auto", "deepseek"),
    "repeat_last_n": (-1,),
}
# Fields that cannot change the result, and are ignored without a warning.
_HARMLESS = frozenset(
    """
    cache_prompt metadata prediction priority prompt_cache_key prompt_cache_retention request_id
    safety_identifier service_tier store user
    """.split()  # noqa: SIM905
)


class _Fields(BaseModel):
    """A JSON object with strict types, in which null is the same as an absent field."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class Body(_Fields):
    """A request's body. Refuses fields that moiety does not support, and ignores unknown ones."""

    _unknown_fields: ClassVar[set[str]] = set()

    model: str = ""

    @classmethod
    def read(cls, fields: Object) -> Self:
        if name := media.media_field(fields):
            raise ApiError(f"{name} is not supported; {media.TEXT_ONLY}", name, code="unsupported_parameter")
        for name in fields.keys() - cls.model_fields.keys() - _HARMLESS:
            cls._check_other(name, fields[name])
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            # Of the errors from a union's alternatives, report the one that got furthest.
            problem = max(error.errors(include_url=False), key=lambda problem: len(problem["loc"]))
            path = [str(part)[:40] for part in problem["loc"] if isinstance(part, int) or part.isidentifier()]
            reason = problem["msg"].removeprefix("Value error, ")
            raise ApiError(f"{'.'.join(path)}: {reason}", path[0] if path else None) from None

    @classmethod
    def _check_other(cls, name: str, value: Any) -> None:
        if name in _FIXED:
            if value is not None and value not in _FIXED[name]:
                but = f", except as {' or '.join(map(json.dumps, _FIXED[name]))}" if _FIXED[name] else ""
                raise ApiError(f"{name} is not supported{but}", name, code="unsupported_parameter")
        elif name in _UNSUPPORTED:
            if value and value != _UNSUPPORTED[name]:
                raise ApiError(f"{name} is not supported", name, code="unsupported_parameter")
        elif len(cls._unknown_fields) < 100 and name[:100] not in cls._unknown_fields:
            cls._unknown_fields.add(name[:100])
            log.warning("requests have an unknown field, which is ignored: %s", reprlib.repr(name))


class StreamOptions(_Fields):
    """The field `stream_options`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(_Fields):
    """The field `response_format.json_schema`."""

    schema_: Object = Field({}, alias="schema")


class ResponseFormat(_Fields):
    """The field `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: Object | None = Field(default=None, alias="schema")  # llama.cpp's spelling.

    def required_schema(self) -> Object | None:
        if self.type == "text":
            return None
        if self.json_schema:
            return self.json_schema.schema_
        if self.type == "json_schema" and self.schema_ is None:
            raise ApiError("response_format.json_schema is missing", "response_format")
        return self.schema_ or {"type": "object"}


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _with_plain_params(body: type[Body]) -> type[Body]:
    """Adds a field for each of PLAIN_PARAMS. Where the model may set the default, an absent field is None."""
    fields: dict[str, Any] = {
        name: (field.type, None if name in MODEL_PARAMS else field.default)
        for name, field in PLAIN_PARAMS.items()
    }
    return create_model(body.__name__, __base__=body, __module__=__name__, __doc__=body.__doc__, **fields)


@_with_plain_params
class Generation(Body):
    """The fields that text completions and chat completions share."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    seed: int | None = None
    logit_bias: Object = Field({}, max_length=MAX_BIASED_TOKENS)
    stop: Annotated[
        Items[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOP_STRINGS),
        BeforeValidator(_one_or_more),
    ] = []
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_STOP_STRINGS)] = []
    spaces_between_special_tokens: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    return_token_ids: bool = False

    @model_validator(mode="after")
    def _adds_no_spaces(self) -> Self:
        if self.spaces_between_special_tokens and not self.plain_params()["skip_special_tokens"]:
            name = "spaces_between_special_tokens"
            raise ApiError(f"{name} is not supported", name, code="unsupported_parameter")
        return self

    def plain_params(self) -> Object:
        """The values of PLAIN_PARAMS, without those that are left to the model's defaults."""
        return {name: value for name in PLAIN_PARAMS if (value := getattr(self, name)) is not None}

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class CompletionBody(Generation):
    """The body of /v1/completions."""

    prompt: Any
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: Annotated[int | None, BeforeValidator(lambda value: None if value is False else value)] = None
    add_special_tokens: bool = True


class Part(_Fields):
    """One part of a message's content."""

    type: str
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            chat.part_text(fields)
        return fields


class CalledFunction(_Fields):
    """The name and the arguments of a tool call."""

    name: str
    arguments: str = "{}"


class ToolCall(_Fields):
    """A tool call in an earlier message."""

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(_Fields):
    """One message of a chat."""

    role: str = Field(min_length=1, max_length=64)
    content: Annotated[Items[Part], BeforeValidator(_as_parts)] | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_no_media(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            media.refuse_media(fields)
        return fields

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("content is missing")
        return self

    def plain(self) -> Object:
        return chat.plain_message(self.model_dump())


class Function(_Fields):
    """The name and the schema of a tool."""

    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str = ""
    parameters: Object = {}


class ToolSpec(_Fields):
    """An item of `tools`, or a `tool_choice` that names a tool."""

    type: Literal["function"] = "function"
    function: Function


class Conversation(Body):
    """The fields that make a chat's prompt."""

    messages: Items[Message] = []
    tools: Items[ToolSpec] = []
    documents: Items[Object] | None = None
    chat_template_kwargs: Object = {}
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None

    @classmethod
    def read(cls, fields: Object) -> Self:
        """Count the items first: checking and rendering all that a body can hold would take many seconds."""

        def lists(within: Any, *names: str) -> list[list[Any]]:
            found = map(within.get, names) if isinstance(within, dict) else ()
            return [each for each in found if isinstance(each, list)]

        count = sum(map(len, lists(fields, "messages", "tools", "documents")))
        for messages in lists(fields, "messages") if count <= MAX_CHAT_ITEMS else ():
            count += sum(
                len(each) for message in messages for each in lists(message, "content", "tool_calls")
            )
        if count > MAX_CHAT_ITEMS:
            raise ApiError(
                f"there are more than {MAX_CHAT_ITEMS} messages, parts, calls, tools and documents",
                "messages",
            )
        return super().read(fields)


class ChatBody(Generation, Conversation):
    """The body of /v1/chat/completions."""

    messages: Items[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["none", "auto", "required"] | ToolSpec = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class TokenizeBody(Conversation):
    """The body of /tokenize."""

    prompt: str | None = None
    return_token_strs: bool = False
    # llama.cpp's fields.
    content: str | None = None
    add_special: bool | None = None
    with_pieces: bool = False


class DetokenizeBody(Body):
    """The body of /detokenize."""

    tokens: Items[int]
