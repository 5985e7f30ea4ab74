"""Reading `speculative_config`, whose keys are vLLM's."""

import reprlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from moiety import _core, _log
from moiety._core import InvalidArgumentError
from moiety.engine.convert import fill, json_object

# The fields of the C++ struct, with their types. The engine checks the method's name and the range.
_FIELDS = {
    "method": (str, "a string"),
    "num_speculative_tokens": (Integral, "an integer"),
    "adaptive": (bool, "true or false"),
}
_HOW_TO_TURN_OFF = '{"num_speculative_tokens": 0} turns drafts off'
_CACHED_REQUESTS = "suffix_decoding_max_cached_requests"
_TUNING_KEYS = (
    "prompt_lookup_min",
    "prompt_lookup_max",
    "num_speculative_tokens_per_batch_size",
    "disable_by_batch_size",
    "disable_padded_drafter_batch",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "attention_backend",
    "moe_backend",
)


def read_config(value: Mapping[str, Any] | str) -> "_core.SpeculativeConfig":
    """The C++ settings for a mapping, or for its JSON. A key whose value is None keeps its default."""
    members = json_object("speculative_config", value, f"; {_HOW_TO_TURN_OFF}")
    given = {key: item for key, item in members.items() if item is not None}
    fields = {key: given.pop(key) for key in _FIELDS if key in given}
    for key, item in fields.items():
        kind, description = _FIELDS[key]
        if not isinstance(item, kind) or (kind is Integral and isinstance(item, bool)):
            raise InvalidArgumentError(
                f"speculative_config's {key} is {reprlib.repr(item)}, but it must be {description}"
            )
    config = fill(_core.SpeculativeConfig(), **fields)

    if config.method.endswith("_mtp"):  # vLLM once had a name for each family's head.
        config.method = "mtp"
    if config.method == "ngram_gpu":
        config.method = "ngram"
    if "model" in given:
        config.method = _method_of_model(given.pop("model"), config.method)
    if given.get(_CACHED_REQUESTS) == 0 and config.method in ("auto", "suffix", "ngram"):
        del given[_CACHED_REQUESTS]
        config.method = "ngram"

    for key in given:
        if key not in _TUNING_KEYS and not str(key).startswith("suffix_decoding_"):
            raise InvalidArgumentError(
                f"speculative_config has the unknown key {reprlib.repr(key)}; it takes {', '.join(_FIELDS)}"
            )
    if given:
        _log.info(f"ignoring {', '.join(given)}: moiety tunes its drafts by measurement")
    return config


def _method_of_model(model: object, method: str) -> str:
    """The method that the key `model` stands for, which is vLLM's older way to ask for n-grams."""
    if model not in ("ngram", "[ngram]"):
        raise InvalidArgumentError(
            f"speculative_config's model is {reprlib.repr(model)}, but moiety runs no separate draft model; "
            'leave it out, and choose the method "ngram", "suffix" or "mtp"'
        )
    if method not in ("auto", "ngram"):
        raise InvalidArgumentError(
            f"speculative_config's model is {model!r}, but its method is {reprlib.repr(method)}"
        )
    return "ngram"
