"""The engine's options in Python: the one declaration behind `LLM`'s keywords and the command line's flags.

Each option is a field of EngineOptions in include/moiety/engine.h, which has its default.
"""

import inspect
import json
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypedDict, TypeVar, get_args

from moiety import _core
from moiety._core import InvalidArgumentError
from moiety._flag import Flag
from moiety.engine import convert, speculation, vllm_options

Function = TypeVar("Function", bound=Callable[..., Any])

# The panels of `--help`.
LAYOUT = "Layout"
ENGINE = "Engine"
DISK = "Disk"
HOSTS = "Hosts"
FAILURES = "Failures and balance"
MEASURING = "Measuring"


class EngineArgs(TypedDict, total=False):
    """The keywords of `LLM` that go to the C++ engine."""

    data_parallel_size: Annotated[
        int | None, Flag(LAYOUT, "Replicas. Each runs attention for its own requests.", short="--dp")
    ]
    tensor_parallel_size: Annotated[
        int | None,
        Flag(
            LAYOUT,
            "Ranks that share a replica's heads. With no layout flag: one per NUMA node.",
            short="--tp",
        ),
    ]
    pipeline_parallel_size: Annotated[
        int | None, Flag(LAYOUT, "Stages, each with some of the layers.", short="--pp")
    ]
    expert_parallel_size: Annotated[
        int | None,
        Flag(LAYOUT, "Groups of ranks per stage. An expert is sliced over one. Default: --dp.", short="--ep"),
    ]
    expert_only_ranks: Annotated[int, Flag(LAYOUT, "Further ranks to start with, which hold only experts.")]
    threads: Annotated[int | None, Flag(LAYOUT, "Threads per rank. Default: its host's cores, shared out.")]
    overlap: Annotated[
        str,
        Flag(
            LAYOUT,
            "auto, on or off: cut steps in two, so that one half computes while the other's rows travel.",
        ),
    ]

    device: Annotated[str, Flag(ENGINE, "cpu, or cuda: a host's ranks take its GPUs in turn.")]
    cpu_moe: Annotated[
        bool, Flag(ENGINE, "With cuda: keep the routed experts on expert-only ranks, which use their CPUs.")
    ]
    dtype: Annotated[str, Flag(ENGINE, "auto, or float32 to round nothing below fp32.")]
    quantization: Annotated[
        str | None,
        Flag(ENGINE, "int3, int4, int5, int8 or fp8 quantises while loading, to the routed experts' bits."),
    ]
    activation_dtype: Annotated[
        str, Flag(ENGINE, "fp8 rounds the inputs of FP8 weights to FP8, as their publishers do.")
    ]
    dispatch_dtype: Annotated[str, Flag(ENGINE, "fp8 or int8 halves the rows that go to the experts.")]
    kv_cache_dtype: Annotated[str, Flag(ENGINE, "fp8 halves the KV cache.")]
    max_model_len: Annotated[
        int | str | None,
        Flag(ENGINE, "Longest prompt plus answer. Default: the model's limit.", is_size=True),
    ]
    max_num_seqs: Annotated[int, Flag(ENGINE, "Requests that a replica runs at once.")]
    max_num_batched_tokens: Annotated[
        int | str, Flag(ENGINE, "Tokens that a replica computes in one step.", is_size=True)
    ]
    prefill_step_seconds: Annotated[
        float | None,
        Flag(
            ENGINE,
            "Cut a prompt's chunks to this time while other streams wait. 0 keeps them whole. "
            f"Default: {_core.DEFAULT_PREFILL_STEP_SECONDS}.",
        ),
    ]
    kv_cache_memory_bytes: Annotated[
        int | str | None,
        Flag(ENGINE, "KV cache per rank. Default: up to half of the free memory.", is_size=True),
    ]
    enable_prefix_caching: Annotated[
        bool, Flag(ENGINE, "Keep KV pages for later requests that start with the same tokens.")
    ]
    speculative_config: Annotated[
        Mapping[str, Any] | str | None,
        Flag(
            ENGINE,
            "Speculative decoding, which changes no token, as vLLM's JSON; see docs/drafts.md. "
            "Default: on, but not in `moiety bench`.",
            type=str | None,
        ),
    ]
    hf_overrides: Annotated[
        Mapping[str, Any] | str | None,
        Flag(ENGINE, "A JSON object whose members replace those of config.json.", type=str | None),
    ]
    seed: Annotated[int | None, Flag(ENGINE, "Makes the answers repeatable, for requests in the same order.")]

    expert_memory_bytes: Annotated[
        int | str | None,
        Flag(
            DISK,
            "Bytes of routed experts that a rank keeps in memory. It reads the others from disk.",
            is_size=True,
        ),
    ]
    weight_cache_dir: Annotated[
        str | os.PathLike[str] | None,
        Flag(DISK, "Keep packed weights in this folder, so that they load sooner.", type=str | None),
    ]
    kv_cache_dir: Annotated[
        str | os.PathLike[str] | None,
        Flag(
            DISK,
            "Keep KV pages in this folder, for failures and restarts. They reveal the prompts.",
            type=str | None,
        ),
    ]
    kv_cache_dir_bytes: Annotated[
        int | str, Flag(DISK, "The most bytes that --kv-cache-dir may hold.", is_size=True)
    ]

    master_addr: Annotated[
        str | None,
        Flag(HOSTS, "Where workers join. Beyond loopback, the default, it needs MOIETY_CLUSTER_KEY."),
    ]
    master_port: Annotated[int | None, Flag(HOSTS, f"Default: {_core.DEFAULT_MASTER_PORT}.")]
    local_ranks: Annotated[
        int | None,
        Flag(HOSTS, "Ranks to start here. `moiety worker` brings the rest. Default: all that attend."),
    ]
    join_timeout: Annotated[float, Flag(HOSTS, "Seconds to wait for those workers.")]
    allow_mixed_isa: Annotated[
        bool, Flag(HOSTS, "Accept other instruction sets, and results that depend on the layout.")
    ]

    heartbeat_timeout: Annotated[float, Flag(FAILURES, "Seconds of silence after which a rank is evicted.")]
    recovery_timeout: Annotated[
        float, Flag(FAILURES, "Seconds for which requests wait when the survivors are not enough.")
    ]
    restart_workers: Annotated[bool, Flag(FAILURES, "Restart the local workers that are lost.")]
    expert_copies: Annotated[
        int, Flag(FAILURES, "2 keeps every expert on two ranks, of different hosts where there are any.")
    ]
    num_redundant_experts: Annotated[
        int, Flag(FAILURES, "Further copies per layer, for the hottest experts.")
    ]
    enable_eplb: Annotated[
        bool, Flag(FAILURES, "Move experts in the background, to even out the ranks' load.")
    ]
    eplb_interval: Annotated[int, Flag(FAILURES, "Steps between two looks at that load.")]

    trace: Annotated[
        str | os.PathLike[str] | None,
        Flag(MEASURING, "Write a timeline of all ranks to this file, for Perfetto.", type=str | None),
    ]
    routing: Annotated[str, Flag(MEASURING, "balanced or random replaces the router's choice.")]
    load_format: Annotated[str, Flag(MEASURING, "dummy uses random weights, and needs only config.json.")]
    num_layers: Annotated[int | None, Flag(MEASURING, "Load only the first layers.")]


def engine_options(args: Mapping[str, Any]) -> _core.EngineOptions:
    """The C++ options for keywords of `LLM`, with no model yet. A name with no binding raises."""
    others = [name for name in args if name not in EngineArgs.__annotations__]
    for name in others:
        if name not in vllm_options.KNOWN:
            raise TypeError(f"LLM.__init__() got an unexpected keyword argument {name!r}")
        vllm_options.check_ignorable(name, args[name])
    vllm_options.report_ignored(others)
    fields = vllm_options.respelled({name: value for name, value in args.items() if name not in others})
    for name, value in fields.items():
        if isinstance(value, str) and get_args(EngineArgs.__annotations__[name])[-1].is_size:
            fields[name] = convert.size(name, value)
    if (drafts := fields.pop("speculative_config", None)) is not None:
        fields["speculative_config"] = speculation.read_config(drafts)
    fields["hf_overrides"] = _overrides_text(fields.get("hf_overrides"))
    if isinstance(fields.get("seed"), int):
        fields["seed"] %= 2**64
    for name in ("weight_cache_dir", "kv_cache_dir"):
        if isinstance(fields.get(name), str | os.PathLike):
            fields[name] = os.path.expanduser(fields[name])  # noqa: PTH111  (Path would make "." of "")
    return convert.fill(_core.EngineOptions(), **fields)


def _overrides_text(overrides: object) -> str:
    members = convert.json_object("hf_overrides", overrides) if overrides else {}
    try:
        return json.dumps(members) if members else ""
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"hf_overrides must hold only JSON's types: {error}") from None


def shows_engine_args(function: Function) -> Function:
    """Spells out `**args: Unpack[EngineArgs]` in a signature, with the defaults, for `help` and the flags."""
    options, keyword_only = _core.EngineOptions(), inspect.Parameter.KEYWORD_ONLY
    # None stands for the default of a nested struct.
    defaults = {name: getattr(options, name) for name in dir(options)} | {"speculative_config": None}
    keywords = [
        inspect.Parameter(name, keyword_only, default=defaults[name], annotation=annotation)
        for name, annotation in EngineArgs.__annotations__.items()
    ]
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    parameters = sorted([*keywords, *own], key=lambda parameter: parameter.kind)
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function
