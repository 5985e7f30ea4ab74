"""The server's settings and fixed limits."""

import contextlib
import json
import os
from dataclasses import dataclass, replace
from typing import Annotated, Self

from moiety._core import InvalidArgumentError
from moiety._flag import Flag
from moiety.sampling_params import generation_overrides

MAX_JSON_DEPTH = 128
MAX_JSON_VALUES = 1 << 21
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_VALUES = 1 << 15
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BIASED_TOKENS = 4096
MAX_BAD_WORDS = 1024
MAX_SALT_LENGTH = 1024
MAX_SAMPLES = 128
MAX_CHAT_ITEMS = 1 << 15
# Clients count tokens to learn how much to cut, so the limit of /tokenize is not the context's.
MAX_COUNTED_TOKENS = 1 << 20
MAX_COUNTED_BYTES = 4 << 20
MAX_HEADER_BYTES = 64 << 10
# The logprobs of echoed prompts: those that are computed, and those in a response, which has `n` copies.
MAX_SCORED_LOGPROBS = 1 << 20
MAX_ECHOED_LOGPROBS = 1 << 22
# Seconds of CPU time.
MAX_PREPARATION_SECONDS = 10
MAX_GRAMMAR_SECONDS = 2

_KEY_VARIABLES = ("MOIETY_API_KEY", "VLLM_API_KEY")

# The panels of `--help`.
_SERVER = "Server"
_CHAT = "Chat"
_LIMITS = "Limits"


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """The options of `moiety serve` that are not the engine's."""

    host: Annotated[str, Flag(_SERVER, "The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Flag(_SERVER, "0 picks a free one.")] = 8000
    api_key: Annotated[
        list[str] | None,
        Flag(_SERVER, "A key that clients must send, or several. Default: MOIETY_API_KEY or VLLM_API_KEY."),
    ] = None
    served_model_name: Annotated[
        list[str] | None,
        Flag(_SERVER, "The model's name in the API, or several. Default: MODEL."),
    ] = None
    allowed_origins: Annotated[
        list[str] | None,
        Flag(_SERVER, "An origin whose web pages may call the API, or *. May be given several times."),
    ] = None
    chat_template: Annotated[
        str | None, Flag(_CHAT, "A Jinja template, or its file, in place of the model's.")
    ] = None
    default_chat_template_kwargs: Annotated[
        str | None, Flag(_CHAT, "A JSON object of variables for the template.")
    ] = None
    tool_call_parser: Annotated[
        str | None, Flag(_CHAT, "The format of tool calls. Default: the model's.")
    ] = None
    reasoning_parser: Annotated[str | None, Flag(_CHAT, "The format of reasoning. Default: the model's.")] = (
        None
    )
    generation_config: Annotated[
        str, Flag(_CHAT, "auto takes the default sampling from the model's files; vllm does not.")
    ] = "auto"
    override_generation_config: Annotated[
        str | None, Flag(_CHAT, "A JSON object of default sampling, with the keys of generation_config.json.")
    ] = None
    max_logprobs: Annotated[int, Flag(_LIMITS, "The most alternatives that a request may ask for.")] = 20
    max_body_bytes: Annotated[int, Flag(_LIMITS, "The largest request.")] = 16 << 20
    max_num_queued_reqs: Annotated[
        int, Flag(_LIMITS, "Completions that may run or wait. More get status 429.")
    ] = 1024
    client_timeout: Annotated[
        float, Flag(_LIMITS, "Seconds for sending a request, and for which a client may stop reading.")
    ] = 60.0
    shutdown_timeout: Annotated[
        float, Flag(_SERVER, "Seconds for which requests may go on after SIGTERM.")
    ] = 30.0

    def resolved(self) -> Self:
        """A checked copy, with the environment's key, and with JSON lists of origins expanded."""
        self._check()
        origins = [origin for value in self.allowed_origins or () for origin in _origins(value)]
        return replace(self, api_key=self._keys(), allowed_origins=origins)

    def _keys(self) -> list[str]:
        source, keys = "api_key", self.api_key or []
        if not keys and (name := next((name for name in _KEY_VARIABLES if name in os.environ), None)):
            source, keys = name, [os.environ[name]]
        # An unset variable in `--api-key "$KEY"` or `MOIETY_API_KEY=$KEY` must not open the server to all.
        if not all(key.strip() for key in keys):
            raise InvalidArgumentError(f"{source} is empty; leave it out to serve without a key")
        return [key.strip() for key in keys]

    def _check(self) -> None:
        ranges: dict[str, tuple[float, float]] = {
            "port": (0, 65535),
            "max_logprobs": (0, 128),
            "max_body_bytes": (1, 1 << 30),
            "max_num_queued_reqs": (1, 1 << 20),
            "client_timeout": (0.1, 86400),
            "shutdown_timeout": (0, 86400),
        }
        for name, (least, most) in ranges.items():
            if not least <= (value := getattr(self, name)) <= most:
                raise InvalidArgumentError(f"{name} is {value}, but it must be from {least} to {most}")
        generation_overrides(self.override_generation_config)
        if self.generation_config not in ("auto", "vllm"):
            raise InvalidArgumentError(
                f"generation_config is {self.generation_config!r}, but it must be auto or vllm"
            )


def _origins(value: str) -> list[str]:
    """The origins in one value of the flag: a single one, or a JSON list as vLLM takes."""
    if not value.lstrip().startswith("["):
        return [value]
    with contextlib.suppress(ValueError, RecursionError):
        origins: list[str] = json.loads(value)
        if all(isinstance(origin, str) for origin in origins):
            return origins
    raise InvalidArgumentError(f"allowed_origins is {value!r}, which is no JSON list of strings")
