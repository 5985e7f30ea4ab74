"""The flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from moiety.llm import LLM
from moiety.sampling_params import SamplingParams

Command = Callable[..., None]

# Types and defaults come from the signatures of LLM and SamplingParams, so the two faces cannot drift apart.
_ENGINE_HELP = {
    "data_parallel_size": "Ranks. Each runs its own requests and a share of the experts.",
    "tensor_parallel_size": "Only 1 in this version.",
    "pipeline_parallel_size": "Only 1 in this version.",
    "expert_parallel_size": "Only the value of --dp in this version.",
    "threads": "Threads per rank. Default: this host's cores, shared out.",
    "device": "Only cpu in this version.",
    "dtype": "auto, or float32 to round nothing below fp32.",
    "quantization": "int8 quantises the weights while they load.",
    "max_model_len": "Longest prompt plus answer. Default: the model's limit.",
    "max_num_seqs": "Requests that a rank runs at once.",
    "max_num_batched_tokens": "Tokens that a rank computes in one step.",
    "kv_cache_memory_bytes": "KV cache per rank. Default: up to half of the free memory.",
    "expert_copies": "Only 1 in this version.",
    "overlap": "auto or off; this version never splits a batch.",
    "heartbeat_timeout": "Seconds of silence after which a rank counts as lost.",
    "trust_remote_code": "Run the tokenizer code that comes with a model.",
}
_SAMPLING_HELP = {
    "max_tokens": "Longest answer.",
    "temperature": "0 always takes the most likely token.",
    "top_k": "Draw from this many tokens; 0 is all.",
    "top_p": "Draw from the most likely tokens that make up this probability.",
    "min_p": "Drop tokens less likely than this share of the best.",
    "repetition_penalty": "Above 1, discourages tokens of the prompt and the answer.",
    "presence_penalty": "Subtracted from the logits of tokens in the answer.",
    "frequency_penalty": "The same, once for each occurrence.",
    "seed": "Makes the answer repeatable.",
    "ignore_eos": "Go on past the model's end tokens.",
    "stop": "End at this text. May be given several times.",
}
_SHORT_NAMES = {
    "data_parallel_size": "--dp",
    "tensor_parallel_size": "--tp",
    "pipeline_parallel_size": "--pp",
    "expert_parallel_size": "--ep",
}
_TYPES = {"stop": list[str] | None}
_DEFAULTS = {"max_tokens": 512}


def _flags(group: str, source: Callable[..., Any], helps: dict[str, str]) -> Callable[[Command], Command]:
    """Replace a command's parameter `group` with a flag per key of `helps`, whose values it then gets."""
    parameters = inspect.signature(source).parameters
    flags = []
    for name, text in helps.items():
        spellings = ["--" + name.replace("_", "-"), *([_SHORT_NAMES[name]] if name in _SHORT_NAMES else [])]
        option = Option(*spellings, help=text, rich_help_panel=group.capitalize())
        annotation: Any = Annotated[_TYPES.get(name, parameters[name].annotation), option]
        flags.append(
            parameters[name].replace(
                annotation=annotation, default=_DEFAULTS.get(name, parameters[name].default)
            )
        )

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in helps}
            command(**arguments, **{group: values})

        own = [p for p in inspect.signature(command).parameters.values() if p.name != group]
        wrapper.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *flags]}
        return wrapper

    return decorate


engine_flags = _flags("engine", LLM, _ENGINE_HELP)
sampling_flags = _flags("sampling", SamplingParams, _SAMPLING_HELP)
