"""The options' C++ structs, keywords, flags and request fields agree, and stay as they were released."""

import ast
import dataclasses
import inspect
from pathlib import Path

import pytest
import typer

from moiety import LLM, Error, SamplingParams, _core
from moiety.cli import app
from moiety.engine.args import EngineArgs
from moiety.server.options import ServerOptions
from moiety.server.protocol import MODEL_PARAMS, PLAIN_PARAMS, ChatBody, CompletionBody

# The names and defaults of 0.1.0. Later versions may add to them.
RELEASED_ENGINE = {
    "data_parallel_size": None,
    "tensor_parallel_size": None,
    "pipeline_parallel_size": None,
    "expert_parallel_size": None,
    "expert_only_ranks": 0,
    "threads": None,
    "overlap": "auto",
    "device": "cpu",
    "cpu_moe": False,
    "dtype": "auto",
    "quantization": None,
    "activation_dtype": "auto",
    "dispatch_dtype": "auto",
    "kv_cache_dtype": "auto",
    "max_model_len": None,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": None,
    "enable_prefix_caching": True,
    "master_addr": None,
    "master_port": None,
    "local_ranks": None,
    "join_timeout": 60,
    "allow_mixed_isa": False,
    "heartbeat_timeout": 2,
    "recovery_timeout": 60,
    "restart_workers": True,
    "expert_copies": 1,
    "num_redundant_experts": 0,
    "enable_eplb": False,
    "eplb_interval": 1000,
    "trace": None,
    "routing": "model",
    "load_format": "auto",
    "num_layers": None,
    "trust_remote_code": False,
}
RELEASED_SAMPLING = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "seed": None,
    "max_tokens": 16,
    "ignore_eos": False,
    "stop": None,
}
RELEASED_SAMPLING_WITHOUT_FLAGS = {
    "n": 1,
    "logit_bias": None,
    "stop_token_ids": None,
    "include_stop_str_in_output": False,
    "skip_special_tokens": True,
    "logprobs": None,
    "prompt_logprobs": None,
    "structured_outputs": None,
}
RELEASED_SERVER = {
    "host": "127.0.0.1",
    "port": 8000,
    "api_key": None,
    "served_model_name": None,
    "allowed_origins": None,
    "chat_template": None,
    "default_chat_template_kwargs": None,
    "tool_call_parser": None,
    "reasoning_parser": None,
    "generation_config": "auto",
    "max_logprobs": 20,
    "max_body_bytes": 16 << 20,
    "max_num_queued_reqs": 1024,
    "client_timeout": 60,
    "shutdown_timeout": 30,
}
COMMANDS = typer.main.get_command(app).commands


def struct_defaults(struct):
    return {name: getattr(struct(), name) for name in vars(struct) if not name.startswith("_")}


def keyword_defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}


def flag_defaults(command):
    """By the name that a flag's spelling gives."""
    return {
        each.opts[0].removeprefix("--").replace("-", "_"): each.default for each in COMMANDS[command].params
    }


def without(defaults, *names):
    assert set(names) <= defaults.keys()
    return {name: default for name, default in defaults.items() if name not in names}


def test_engine_options_agree():
    defaults = without(struct_defaults(_core.EngineOptions), "model", "worker_path", "extra_end_tokens")
    defaults["speculative_config"] = None  # In Python, None stands for a nested struct's defaults.
    python_only = ("tokenizer", "trust_remote_code", "skip_tokenizer_init", "revision", "download_dir")
    assert EngineArgs.__annotations__.keys() == defaults.keys()
    assert without(keyword_defaults(LLM), *python_only, "override_generation_config") == defaults
    for command in ("generate", "chat", "serve", "bench", "plan"):
        assert defaults.items() <= flag_defaults(command).items()


def test_sampling_parameters_agree():
    defaults = dataclasses.asdict(SamplingParams())
    struct = without(struct_defaults(_core.SamplingParams), "sample_index", "bad_words_token_ids")
    # In Python, an empty container is None.
    assert (struct.pop("logit_bias"), struct.pop("stop_token_ids"), struct.pop("allowed_token_ids")) == (
        {},
        [],
        [],
    )
    assert {name: defaults[name] for name in struct} == pytest.approx(struct)

    flags = without(struct, "logprobs", "prompt_logprobs").keys()
    for command in ("generate", "chat"):
        assert ({name: defaults[name] for name in flags} | {"max_tokens": 512}).items() <= flag_defaults(
            command
        ).items()
    for body in (CompletionBody, ChatBody):
        assert defaults.keys() <= body.model_fields.keys()
        for name in PLAIN_PARAMS:
            assert body.model_fields[name].default == (None if name in MODEL_PARAMS else defaults[name])


def test_a_request_field_reaches_the_engine():
    names = PLAIN_PARAMS.keys() & struct_defaults(_core.SamplingParams).keys()
    values = {name: getattr(SamplingParams(), name) for name in names}
    values = {
        name: not value if isinstance(value, bool) else (value or 0) + 2 for name, value in values.items()
    }
    body = CompletionBody.read({"prompt": "x", **values})
    (sample,) = SamplingParams(**body.plain_params()).per_sample()
    assert {name: getattr(sample, name) for name in names} == pytest.approx(values)


def test_server_options_agree():
    assert dataclasses.asdict(ServerOptions()).items() <= flag_defaults("serve").items()


def test_released_names_and_defaults_stay():
    assert (RELEASED_ENGINE | {"skip_tokenizer_init": False}).items() <= keyword_defaults(LLM).items()
    assert (RELEASED_SAMPLING | RELEASED_SAMPLING_WITHOUT_FLAGS).items() <= keyword_defaults(
        SamplingParams
    ).items()
    assert (RELEASED_ENGINE | RELEASED_SAMPLING | {"max_tokens": 512}).items() <= flag_defaults(
        "generate"
    ).items()
    assert (RELEASED_ENGINE | RELEASED_SERVER).items() <= flag_defaults("serve").items()
    spellings = {word for each in COMMANDS["plan"].params for word in each.opts + each.secondary_opts}
    assert {"--dp", "--tp", "--pp", "--ep", "--no-enable-prefix-caching", "--no-restart-workers"} <= spellings
    assert {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"} <= set(MODEL_PARAMS)


@pytest.mark.parametrize("name", ["dp", "worker_path"])
def test_an_unknown_keyword_is_refused_by_name(name):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'"):
        LLM("nowhere", **{name: "x"})


def test_an_option_without_a_binding_is_not_dropped(monkeypatch):
    monkeypatch.setitem(EngineArgs.__annotations__, "unbound", int)
    with pytest.raises(AttributeError, match="unbound"):
        LLM("nowhere", unbound=1)


def test_the_stub_gives_the_exceptions_their_bases():
    stub = ast.parse(Path(inspect.getfile(LLM)).with_name("_core.pyi").read_text())
    declared = {
        each.name: list(map(ast.unparse, each.bases)) for each in stub.body if isinstance(each, ast.ClassDef)
    }
    for error in (Error, *Error.__subclasses__()):
        assert declared[error.__name__] == [base.__name__ for base in error.__bases__]
