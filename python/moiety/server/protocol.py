"""The request bodies: OpenAI's fields, and vLLM's additions."""

import dataclasses
import json
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    model_validator,
)

from moiety.sampling_params import MODEL_PARAMS as MODEL_PARAMS
from moiety.sampling_params import SamplingParams
from moiety.server.body import check_schema
from moiety.server.errors import ApiError, log
from moiety.server.options import (
    MAX_BAD_WORDS,
    MAX_BIASED_TOKENS,
    MAX_CHAT_ITEMS,
    MAX_SALT_LENGTH,
    MAX_SAMPLES,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
)
from moiety.text import chat, media
from moiety.text.grammar import StructuredOutputsParams

Item = TypeVar("Item")
# A list that fails at its first wrong item: reporting all could take longer than any valid request.
Items = Annotated[list[Item], Field(fail_fast=True)]
Object = dict[str, Any]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]

# The sampling parameters whose request fields, if they have any, are declared and converted by hand.
_SPECIAL_PARAMS = frozenset(
    """
    allowed_token_ids bad_words logit_bias logprobs max_tokens n prompt_logprobs seed stop stop_token_ids
    structured_outputs truncate_prompt_tokens
    """.split()  # noqa: SIM905
)
PLAIN_PARAMS = {f.name: f for f in dataclasses.fields(SamplingParams) if f.name not in _SPECIAL_PARAMS}
"""The sampling parameters that are request fields of the same name and type, and pass through unchanged."""

# Fields of OpenAI, vLLM and llama.cpp that would change the result. A client may still send one with the
# value that turns it off: the value here, or an empty one.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(
        """
        chat_template dry_multiplier dynatemp_range echo functions grammar guided_choice guided_grammar
        guided_json guided_regex json_schema logits_processors logprob_token_ids lora mirostat
        mm_processor_kwargs n_indent n_probs post_sampling_probs prompt_embeds repetition_detection
        response_fields response_format return_routed_experts return_tokens_as_token_ids samplers
        structural_tag structured_outputs suffix thinking_token_budget tools top_logprobs
        truncate_prompt_tokens use_beam_search vllm_xargs web_search_options xtc_probability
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
    "prompt_len": (),
    "reasoning_format": ("auto", "deepseek"),
    "repeat_last_n": (-1,),
    "truncation_side": ("left",),
}
# What to send in the place of an unsupported field.
_INSTEAD = {
    **dict.fromkeys(["guided_choice", "guided_json", "guided_regex"], "; use structured_outputs"),
    "prompt_len": " here, but on /v1/completions",
}
# Fields that cannot change the result, and are ignored without a warning.
_HARMLESS = frozenset(
    """
    cache_prompt metadata prediction priority prompt_cache_key prompt_cache_retention request_id
    safety_identifier service_tier store user
    """.split()  # noqa: SIM905
)


# Plainer words for some of pydantic's errors.
_REASONS = {"model_type": "Input should be an object", "extra_forbidden": "This field is not supported"}


class Fields(BaseModel):
    """A JSON object with strict types, in which null is the same as an absent field."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def checked(cls, fields: Object) -> Self:
        """Validate the fields, and name the one at fault."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            # Of the errors from a union's alternatives, report the one that got furthest.
            problem = max(error.errors(include_url=False), key=lambda problem: len(problem["loc"]))
            path = [str(part)[:40] for part in problem["loc"] if isinstance(part, int) or part.isidentifier()]
            reason = _REASONS.get(problem["type"], problem["msg"].removeprefix("Value error, ")[:300])
            raise ApiError(f"{'.'.join(path)}: {reason}", path[0] if path else None) from None


def unsupported(name: str, reason: str = "") -> ApiError:
    return ApiError(f"{name} is not supported{reason}", name, code="unsupported_parameter")


def check_item_count(fields: Object, messages: str, *others: str) -> None:
    """Count a chat's items first: checking and rendering all that a body can hold would take many seconds."""

    def items(within: list[Any], *names: str) -> list[Any]:
        found = (each.get(name) for each in within if isinstance(each, dict) for name in names)
        return [item for each in found if isinstance(each, list) for item in each]

    level = items([fields], messages, *others)
    count = len(level)
    while level and count <= MAX_CHAT_ITEMS:
        level = items(level, "content", "output", "summary", "tool_calls", "tools")
        count += len(level)
    if count > MAX_CHAT_ITEMS:
        raise ApiError(
            f"there are more than {MAX_CHAT_ITEMS} messages, parts, calls, tools and documents", messages
        )


class Body(Fields):
    """A request's body. Refuses fields that moiety does not support, and ignores unknown ones."""

    _unknown_fields: ClassVar[set[str]] = set()

    model: str = ""

    @classmethod
    def read(cls, fields: Object) -> Self:
        if name := media.media_field(fields):
            raise unsupported(name, f"; {media.TEXT_ONLY}")
        for name in fields.keys() - cls.model_fields.keys() - _HARMLESS:
            cls._check_other(name, fields[name])
        return cls.checked(fields)

    @classmethod
    def _check_other(cls, name: str, value: Any) -> None:
        if name in _FIXED:
            if value is not None and value not in _FIXED[name]:
                but = f", except as {' or '.join(map(json.dumps, _FIXED[name]))}" if _FIXED[name] else ""
                raise unsupported(name, _INSTEAD.get(name, but))
        elif name in _UNSUPPORTED:
            if value and value != _UNSUPPORTED[name]:
                raise unsupported(name, _INSTEAD.get(name, ""))
        elif len(cls._unknown_fields) < 100 and name[:100] not in cls._unknown_fields:
            cls._unknown_fields.add(name[:100])
            log.warning("requests have an unknown field, which is ignored: %s", reprlib.repr(name))


class StreamOptions(Fields):
    """The field `stream_options`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Fields):
    """The field `response_format.json_schema`."""

    schema_: Object = Field({}, alias="schema")


class ResponseFormat(Fields):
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


class StructuredOutputs(Fields):
    """The field `structured_outputs`."""

    model_config = ConfigDict(extra="forbid")

    json_: Object | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Items[str] | None = None
    json_object: bool | None = None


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
    structured_outputs: StructuredOutputs | None = None
    return_token_ids: bool = False
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    allowed_token_ids: Items[int] | None = None
    bad_words: Annotated[
        Items[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_BAD_WORDS)
    ] = []
    cache_salt: str = Field("", max_length=MAX_SALT_LENGTH)

    @model_validator(mode="after")
    def _adds_no_spaces(self) -> Self:
        if self.spaces_between_special_tokens and not self.plain_params()["skip_special_tokens"]:
            raise unsupported("spaces_between_special_tokens")
        return self

    def plain_params(self) -> Object:
        """The values of PLAIN_PARAMS, without those that are left to the model's defaults."""
        return {name: value for name in PLAIN_PARAMS if (value := getattr(self, name)) is not None}

    def constraint(self) -> Mapping[str, Any] | str | None:
        """The JSON schema or the regular expression that the answer must fit."""
        wanted: Mapping[str, Any] | str | None = self.response_format.required_schema()
        name = "response_format"
        if self.structured_outputs and (
            given := self.structured_outputs.model_dump(by_alias=True, exclude_none=True)
        ):
            if wanted is not None:
                raise ApiError("give response_format or structured_outputs, and not both", name)
            wanted, name = StructuredOutputsParams(**given).schema_or_regex(), "structured_outputs"
        if isinstance(wanted, Mapping):
            check_schema(wanted, name)
        return wanted

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class CompletionBody(Generation):
    """The body of /v1/completions."""

    prompt: Any
    prompt_len: int | None = None
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: Annotated[int | None, BeforeValidator(lambda value: None if value is False else value)] = None
    add_special_tokens: bool = True


class Part(Fields):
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


class CalledFunction(Fields):
    """The name and the arguments of a tool call."""

    name: str
    arguments: str = "{}"


class ToolCall(Fields):
    """A tool call in an earlier message."""

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Parts = Annotated[Items[Part], BeforeValidator(as_parts)]
"""A message's content: parts, or one text."""


class Message(Fields):
    """One message of a chat."""

    role: str = Field(min_length=1, max_length=64)
    content: Parts | None = None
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


class Function(Fields):
    """The name and the schema of a tool."""

    name: ToolName
    description: str = ""
    parameters: Object = {}
    strict: bool = False


class ToolSpec(Fields):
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
        check_item_count(fields, "messages", "tools", "documents")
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
