"""vLLM's options that moiety spells otherwise, ignores or refuses, as keywords and as flags."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from moiety import _log
from moiety._core import InvalidArgumentError

# Options that cannot change a result: they tune kernels, memory, logs or towers that moiety does not have, or
# turn on what it always does.
IGNORED_SWITCHES = frozenset(
    """
    async_scheduling disable_cascade_attn disable_custom_all_reduce disable_fastapi_docs
    disable_frontend_multiprocessing disable_hybrid_kv_cache_manager disable_log_requests disable_log_stats
    disable_mm_preprocessor_cache disable_uvicorn_access_log enable_auto_tool_choice enable_chunked_prefill
    enable_dbo enable_expert_parallel enable_fault_tolerance enable_flashinfer_autotune enable_log_outputs
    enable_log_requests enable_prompt_embeds enable_prompt_tokens_details enable_reasoning
    enable_tokenizer_info_endpoint enforce_eager language_model_only skip_mm_profiling use_tqdm_on_load
    """.split()  # noqa: SIM905
)
IGNORED_VALUES = frozenset(
    """
    all2all_backend allowed_local_media_path api_server_count attention_backend attention_config block_size
    compilation_config cuda_graph_sizes cudagraph_capture_sizes decode_context_parallel_size
    distributed_executor_backend gpu_memory_utilization guided_decoding_backend kernel_config
    limit_mm_per_prompt linear_backend long_prefill_token_threshold mamba_cache_mode
    max_cudagraph_capture_size max_log_len max_logprobs max_parallel_loading_workers max_seq_len_to_capture
    media_io_kwargs mm_encoder_attn_backend mm_encoder_tp_mode mm_processor_cache_gb mm_processor_cache_type
    mm_processor_kwargs model_loader_extra_config moe_backend num_scheduler_steps optimization_level
    performance_mode prefix_caching_hash_algo safetensors_load_strategy stream_interval swap_space
    uvicorn_log_level
    """.split()  # noqa: SIM905
)
# Options that are ignored with these values, and that would change a result with any other.
IGNORED_CHOICES: dict[str, tuple[str, ...]] = {
    "chat_template_content_format": ("auto", "string"),
    "config_format": ("auto", "hf"),
    "cpu_offload_gb": ("0", "0.0"),
    "generation_config": ("vllm",),
    "logprobs_mode": ("raw_logprobs",),
    "model_impl": ("auto", "vllm"),
    "runner": ("auto", "generate"),
    "scheduling_policy": ("fcfs",),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf", "deepseek_v32", "deepseek_v4"),
}

_SEVERAL_HOSTS = "other hosts join with `moiety worker`, and the first takes --master-addr and --local-ranks"
# Options that would change a result, with what to do instead.
REFUSED = {
    **dict.fromkeys(
        """
        data_parallel_address data_parallel_hybrid_lb data_parallel_rank data_parallel_rpc_port
        data_parallel_size_local data_parallel_start_rank headless nnodes node_rank
        """.split(),  # noqa: SIM905
        _SEVERAL_HOSTS,
    ),
    **dict.fromkeys(["enable_lora", "lora_modules", "max_lora_rank", "max_loras"], "merge the adapter first"),
    **dict.fromkeys(["ssl_certfile", "ssl_keyfile"], "put a proxy in front for TLS"),
    "enable_return_routed_experts": "a reply does not report its experts",
    "hf_token": "set HF_TOKEN",
    "kv_transfer_config": "every replica prefills for itself, and --kv-cache-dir keeps KV pages on disk",
    "logits_processors": "there are logit_bias, bad_words, allowed_token_ids and structured_outputs",
    "reasoning_config": "--reasoning-parser chooses the markers",
    "tool_parser_plugin": "--tool-call-parser chooses among moiety's own",
    "tool_server": "the server runs no tools itself",
}

_SAME_FILES = ("fastsafetensors", "gguf", "hf", "instanttensor", "runai_streamer", "safetensors")
_SYNONYMS: dict[str, dict[str | int, str | None]] = {
    "device": {"auto": "cpu"},
    "dtype": {"bfloat16": "auto", "torch.bfloat16": "auto", "float": "float32", "torch.float32": "float32"},
    "load_format": dict.fromkeys(_SAME_FILES, "auto"),
    "max_model_len": {"auto": None, -1: None},
    "seed": {-1: None},  # llama-server's way to ask for a random one.
}


KNOWN = IGNORED_SWITCHES.union(IGNORED_VALUES, IGNORED_CHOICES, REFUSED)


def check_ignorable(name: str, value: object) -> None:
    """Raise unless moiety can do without one of the KNOWN options, at this value."""
    if name in REFUSED and value is not None and value is not False:
        raise InvalidArgumentError(f"{name} is not supported: {REFUSED[name]}")
    if name in IGNORED_CHOICES and str(value) not in IGNORED_CHOICES[name]:
        raise InvalidArgumentError(
            f"{name} is {reprlib.repr(value)}, but it can only be {' or '.join(IGNORED_CHOICES[name])}"
        )


def report_ignored(names: Iterable[str]) -> None:
    if listed := ", ".join(dict.fromkeys(names)):
        _log.info(f"ignoring what cannot change a result here: {listed}")


def respelled(options: Mapping[str, Any]) -> dict[str, Any]:
    """The engine's options with moiety's spellings of their values."""
    result = dict(options)
    for name in _SYNONYMS.keys() & options.keys():
        value = options[name]
        result[name] = _SYNONYMS[name].get(value if isinstance(value, int) else str(value), value)
    # With float32 the cache is float32 too, and then bfloat16 is no synonym.
    if result.get("kv_cache_dtype") == "bfloat16" and result.get("dtype") != "float32":
        result["kv_cache_dtype"] = "auto"
    return result
