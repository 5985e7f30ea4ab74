"""The flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from moiety._core import DEFAULT_MASTER_PORT
from moiety.llm import LLM
from moiety.sampling_params import SamplingParams
from moiety.server.options import ServerOptions

Command = Callable[..., None]

# Types and defaults come from the signatures that the flags stand for, so the two faces cannot drift apart.
_ENGINE_HELP = {
    "Layout": {
        "data_parallel_size": "Replicas. Each runs attention for its own requests.",
        "tensor_parallel_size": "Ranks that share a replica's heads. With no layout flag: one per NUMA node.",
        "pipeline_parallel_size": "Stages, each with some of the layers.",
        "expert_parallel_size": "Groups of ranks per stage. An expert is sliced over one. Default: --dp.",
        "expert_only_ranks": "Further ranks to start with, which hold only experts.",
        "threads": "Threads per rank. Default: its host's cores, shared out.",
        "overlap": "auto, on or off: cut steps in two, so that one half computes while the other's travel.",
    },
    "Engine": {
        "device": "cpu, or cuda: a host's ranks take its GPUs in turn.",
        "cpu_moe": "With cuda: keep the routed experts on expert-only ranks, which use their CPUs.",
        "dtype": "auto, or float32 to round nothing below fp32.",
        "quantization": "int8, int4 or fp8 quantises the weights while they load.",
        "activation_dtype": "fp8 rounds the inputs of FP8 weights to FP8, as their publishers do.",
        "dispatch_dtype": "fp8 or int8 halves the rows that go to the experts.",
        "kv_cache_dtype": "fp8 halves the KV cache.",
        "max_model_len": "Longest prompt plus answer. Default: the model's limit.",
        "max_num_seqs": "Requests that a replica runs at once.",
        "max_num_batched_tokens": "Tokens that a replica computes in one step.",
        "kv_cache_memory_bytes": "KV cache per rank. Default: up to half of the free memory.",
        "enable_prefix_caching": "Keep KV pages for later requests that start with the same tokens.",
        "trust_remote_code": "Run the tokenizer code that comes with a model.",
    },
    "Hosts": {
        "master_addr": "Where workers join. Beyond loopback, the default, it needs MOIETY_CLUSTER_KEY.",
        "master_port": f"Default: {DEFAULT_MASTER_PORT}.",
        "local_ranks": "Ranks to start here. `moiety worker` brings the rest. Default: all that attend.",
        "join_timeout": "Seconds to wait for those workers.",
        "allow_mixed_isa": "Accept other instruction sets, and results that depend on the layout.",
    },
    "Failures and balance": {
        "heartbeat_timeout": "Seconds of silence after which a rank is evicted.",
        "recovery_timeout": "Seconds for which requests wait when the survivors are not enough.",
        "restart_workers": "Restart the local workers that are lost.",
        "expert_copies": "2 keeps every expert on two ranks, of different hosts where there are any.",
        "num_redundant_experts": "Further copies per layer, for the hottest experts.",
        "enable_eplb": "Move experts in the background, to even out the ranks' load.",
        "eplb_interval": "Steps between two looks at that load.",
    },
    "Measuring": {
        "trace": "Write a timeline of all ranks to this file, for Perfetto.",
        "routing": "balanced or random replaces the router's choice.",
        "load_format": "dummy makes the weights up, and needs only config.json.",
        "num_layers": "Load only the first layers.",
    },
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
_SERVER_HELP = {
    "Server": {
        "host": "The address to listen on.",
        "port": "0 picks a free one.",
        "api_key": "A key that clients must send, or several. Default: MOIETY_API_KEY or VLLM_API_KEY.",
        "served_model_name": "The model's name in the API. May be given several times. Default: MODEL.",
        "allowed_origins": "An origin whose web pages may call the API, or *. May be given several times.",
        "shutdown_timeout": "Seconds for which requests may go on after SIGTERM.",
    },
    "Chat": {
        "chat_template": "A Jinja template, or its file, in place of the model's.",
        "default_chat_template_kwargs": "A JSON object of variables for the template.",
        "tool_call_parser": "The format of tool calls. Default: the model's.",
        "reasoning_parser": "The format of reasoning. Default: the model's.",
        "generation_config": "auto takes the default sampling from generation_config.json; vllm does not.",
    },
    "Limits": {
        "max_logprobs": "The most alternatives that a request may ask for.",
        "max_body_bytes": "The largest request.",
        "max_num_queued_reqs": "Completions that may run or wait. More get status 429.",
        "client_timeout": "Seconds for sending a request, and for which a client may stop reading.",
    },
}
_SHORT_NAMES = {
    "data_parallel_size": "--dp",
    "tensor_parallel_size": "--tp",
    "pipeline_parallel_size": "--pp",
    "expert_parallel_size": "--ep",
}
_TYPES = {"stop": list[str] | None, "trace": str | None}
_DEFAULTS = {"max_tokens": 512}


def _flags(
    group: str, source: Callable[..., Any], panels: dict[str, dict[str, str]]
) -> Callable[[Command], Command]:
    """Replace a command's parameter `group` with a flag per key of the panels, whose values it then gets."""
    helps = {name: (panel, text) for panel, texts in panels.items() for name, text in texts.items()}
    parameters = inspect.signature(source).parameters
    flags = []
    for name, (panel, text) in helps.items():
        flag = name.replace("_", "-")
        switch = f"--{flag}/--no-{flag}" if parameters[name].default is True else f"--{flag}"
        spellings = [switch, *([_SHORT_NAMES[name]] if name in _SHORT_NAMES else [])]
        option = Option(*spellings, help=text, rich_help_panel=panel)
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
server_flags = _flags("server", ServerOptions, _SERVER_HELP)
sampling_flags = _flags("sampling", SamplingParams, {"Sampling": _SAMPLING_HELP})
