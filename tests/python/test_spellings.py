"""The command lines of vLLM and llama-server."""

import shlex

import pytest
import typer
from typer.testing import CliRunner

import moiety
from moiety import InvalidArgumentError
from moiety.cli import app

SERVE = typer.main.get_command(app).commands["serve"]
CONFIG = """\
model: owner/name
port: 9000
tensor_parallel_size: 2
max-model-len: 32K
served-model-name: [é, b]
enable-prefix-caching: false
no-restart-workers: true
trust-remote-code: false
async-scheduling: true
speculative-config: {method: mtp}
"""


def parsed(line):
    return SERVE.make_context("serve", shlex.split(line)).params


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("M -tp 2 -dp=3 -pp 4 -q int8", "M --tp 2 --dp 3 --pp 4 --quantization int8"),
        (
            "--model M --tensor_parallel_size 2 --no-enable_prefix_caching",
            "M --tp 2 --no-enable-prefix-caching",
        ),
        (
            "M --max-model-len 32k --max-num-batched-tokens 2K",
            "M --max-model-len 32000 --max-num-batched-tokens 2048",
        ),
        (
            "M --kv-cache-memory-bytes 4G --expert-memory-bytes 1.5GB",
            "M --kv-cache-memory-bytes 4294967296 --expert-memory-bytes 1500000000",
        ),
        ("M --max-model-len auto --cudagraph-capture-sizes 1 2 4", "M"),
        ("--api-key a M --api-key b", "M --api-key a b"),
        (
            """M --rope-theta 5 --hf-overrides '{"a": 1}'""",
            """M --hf-overrides '{"a": 1, "rope_theta": 5}'""",
        ),
        ("M --max-model-len -1 -c 0 -t -1", "M"),
        ("M --served-model-name a b --port 1", "M --served-model-name a --served-model-name b --port 1"),
        ("--served-model-name a M --port 1", "M --served-model-name a --port 1"),
        ("--enforce-eager M -O3 --block-size=16 -cc.mode 3 --no-async-scheduling -ep", "M"),
        (
            "M -sc.method mtp --speculative-config.adaptive False",
            """M --speculative-config '{"method": "mtp", "adaptive": false}'""",
        ),
        ("""M --rope-scaling '{"factor": 4}'""", """M --hf-overrides '{"rope_scaling": {"factor": 4}}'"""),
        (
            "-m M -c 8192 -t 4 --jinja -fa -np 2 -a x",
            "M --max-model-len 8192 --threads 4 --max-num-seqs 2 --served-model-name x",
        ),
        (
            "-fa on -hf M --temp 0.6 --top-k 20",
            """M --override-generation-config '{"temperature": 0.6, "top_k": 20}'""",
        ),
    ],
)
def test_a_line_means_what_ours_does(theirs, ours):
    assert parsed(theirs) == parsed(ours)


def test_a_value_stays_as_it_is_written():
    options = parsed("--chat-template --a_b.c=1 --api-key=-tp -- -m")
    assert (options["chat_template"], list(options["api_key"]), options["model"]) == (
        "--a_b.c=1",
        ["-tp"],
        "-m",
    )


def test_one_line_names_what_is_ignored(capsys):
    parsed("M --gpu-memory-utilization 0.9 --enforce_eager --disable-log-requests")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(": --gpu-memory-utilization, --enforce-eager, --disable-log-requests")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--enable-lora", "--enable-lora is not supported"),
        ("--nnodes 2", "moiety worker"),
        ("--tokenizer-mode mistral", "tokenizer_mode is 'mistral'"),
        ("-ngl 99", "--device cuda"),
        ("--port", "--port needs a value"),
        ("--config absent.yaml", "--config cannot be read"),
    ],
)
def test_a_flag_that_cannot_work_is_named(flags, words):
    with pytest.raises(InvalidArgumentError, match=words):
        parsed(f"M {flags}")


def test_a_bad_size_is_a_usage_error():
    with pytest.raises(typer.BadParameter, match=r"^it is '3x', but .* a size such as 32k"):
        parsed("M --max-model-len 3x")


def test_an_unknown_flag_is_named_and_the_version_shown():
    result = CliRunner().invoke(app, ["serve", "M", "--colour", "red"])
    assert (result.exit_code, "colour" in result.stderr) == (2, True)
    assert CliRunner().invoke(app, ["--version"]).stdout == f"{moiety.__version__}\n"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_gives_way_to_the_command_line(encoding, newline, tmp_path):
    (path := tmp_path / "serve.yaml").write_text(CONFIG, encoding, newline=newline)
    same = """--tp 2 -c 32768 --no-enable-prefix-caching --no-restart-workers -sc '{"method": "mtp"}'"""
    assert parsed(f"--config {path}") == parsed(f"owner/name --port 9000 -a é b {same}")
    assert parsed(f"M --port 1 -a c --config {path}") == parsed(f"M --port 1 -a c {same}")
    for default in ("auto", "-1", "0"):
        assert parsed(f"--config {path} -c {default}")["max_model_len"] is None
    assert parsed(f"--config {path} -sc.a 1")["speculative_config"] == '{"method": "mtp", "a": 1}'


@pytest.mark.parametrize("text", ["[1]", "a: [", "config: other.yaml"])
def test_a_config_file_that_is_none_is_refused(text, tmp_path):
    (path := tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(InvalidArgumentError, match="--config"):
        parsed(f"M --config {path}")
