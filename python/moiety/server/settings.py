"""The settings that shape every request: the chat template and the default sampling.

They are checked at the start, so that a mistake in them is never blamed on a client.
"""

import json
import os
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from moiety._core import CheckpointError, InvalidArgumentError, read_gguf_metadata
from moiety.llm import LLM
from moiety.sampling_params import MODEL_PARAMS, SamplingParams, generation_overrides
from moiety.server.errors import log
from moiety.server.options import ServerOptions
from moiety.server.protocol import PLAIN_PARAMS
from moiety.text import chat, parsers
from moiety.text.tokenizer import Tokenizer, check_template_syntax, decode_text

_GGUF_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_USER = {"role": "user", "content": "Hello"}
_SYSTEM = {"role": "system", "content": "Be brief."}
_TOOL = {
    "type": "function",
    "function": {"name": "wait", "description": "Wait.", "parameters": {"type": "object", "properties": {}}},
}


class ChatSettings:
    """The chat options, parsed before the model loads so that a mistake shows at once."""

    def __init__(self, options: ServerOptions) -> None:
        self.template: str | None = None
        self._source = "chat_template"
        if options.chat_template is not None:
            self.template = self._read_template(options.chat_template)
            if not self.template.strip():
                raise InvalidArgumentError(f"{self._source} is empty; leave it out to use the model's")
            check_template_syntax(self.template, self._source)
        try:
            self.template_kwargs: dict[str, Any] = {
                **json.loads(options.default_chat_template_kwargs or "{}")
            }
        except (TypeError, ValueError):
            raise InvalidArgumentError("default_chat_template_kwargs must be a JSON object") from None
        self.choose_dialect: Callable[[str, str], parsers.OutputParser] = lambda model_type, template: (
            parsers.choose_output_parser(
                model_type, template, options.tool_call_parser, options.reasoning_parser
            )
        )
        self.choose_dialect("", "")

    def _read_template(self, given: str) -> str:
        if not given or ("{" in given and not os.path.isfile(given)):  # noqa: PTH113
            return given
        self._source = f"chat_template {given}"
        try:
            text = decode_text(Path(given).read_bytes())
            # chat_template.json and tokenizer_config.json have the template as a member.
            template = json.loads(text)["chat_template"] if given.endswith(".json") else text
        except OSError as error:
            raise InvalidArgumentError(f"chat_template cannot be read: {error}") from None
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"chat_template cannot be read from {given}: {error!r}") from None
        if not isinstance(template, str):
            raise InvalidArgumentError(f"{self._source} must have one template, as a string")
        return template

    def try_template(self, tokenizer: Tokenizer, output_parser: parsers.OutputParser, origin: str) -> None:
        """Raise unless the template can show the simplest of conversations. Some need tools."""
        for messages, options in (([_USER], {"tools": [_TOOL]}), ([_SYSTEM, _USER], {}), ([_USER], {})):
            try:
                chat.render(tokenizer, output_parser, messages, self.template_kwargs | options)
                return
            except InvalidArgumentError as error:
                reason = str(error)
        source = self._source if self.template else f"the chat template in {origin}"
        arguments = " with default_chat_template_kwargs" if self.template_kwargs else ""
        advice = "" if self.template else "; chat_template replaces it"
        raise InvalidArgumentError(f"{source} does not work{arguments}: {reason}{advice}")


def _gguf_sampling(file: Path) -> dict[str, Any]:
    """A GGUF file's sampling, by vLLM's names. A float32 gets the digits that it was written with."""
    metadata = read_gguf_metadata(file)
    values = {name: metadata.get(f"general.sampling.{_GGUF_NAMES.get(name, name)}") for name in MODEL_PARAMS}
    return {name: float(f"{v:.7g}") if isinstance(v, float) else v for name, v in values.items()}


def _checked_defaults(llm: LLM, values: dict[str, Any]) -> dict[str, Any]:
    """Sampling parameters with their own types. 20.0 and "20" do for an integer."""
    defaults = {}
    for name, value in values.items():
        kind: Any = PLAIN_PARAMS[name].type if name in PLAIN_PARAMS else int
        try:
            defaults[name] = TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].lower()
            raise InvalidArgumentError(f"{name} is {reprlib.repr(value)}: {reason}") from None
    llm.engine.check_params(SamplingParams(**defaults).per_sample()[0])
    return defaults


def read_sampling_defaults(llm: LLM) -> dict[str, Any]:
    """The sampling that generation_config.json or the GGUF file sets."""
    if (path := llm.path).is_file():
        config = _gguf_sampling(path)
    else:
        path /= "generation_config.json"
        config = json.loads(decode_text(path.read_bytes())) if path.is_file() else {}
    try:
        defaults = _checked_defaults(
            llm, {name: config[name] for name in MODEL_PARAMS if config.get(name) is not None}
        )
    except InvalidArgumentError as error:
        raise CheckpointError(
            f"{path}: {error}; --generation-config vllm ignores the file's sampling"
        ) from None
    if defaults:
        log.info("default sampling, from %s: %r", path.name, defaults)
    return defaults


def read_sampling_overrides(llm: LLM, options: ServerOptions) -> dict[str, Any]:
    try:
        return _checked_defaults(llm, generation_overrides(options.override_generation_config))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"override_generation_config: {error}") from None
