import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from checkpoints import edit_config
from moiety import LLM, SamplingParams
from moiety.engine import progress

MOIETY = [sys.executable, "-m", "moiety"]


def run(*arguments, **options):
    return subprocess.run([*MOIETY, *map(str, arguments)], capture_output=True, timeout=120, **options)


def test_generate_prints_the_answer_alone(text_model):
    result = run(
        "generate", text_model, "--prompt", "Hi", "--dp", 2, "--seed", 4, "--max-tokens", 9, "--ignore-eos"
    )
    with LLM(text_model) as llm:
        expected = (
            llm.generate("Hi", SamplingParams(seed=4, max_tokens=9, ignore_eos=True))[0].outputs[0].text
        )
    assert (result.returncode, result.stdout.decode()) == (0, expected + "\n")
    assert b"ranks: 2" in result.stderr
    assert b"kernels: " in result.stderr
    assert b"[9 tokens" in result.stderr


def test_chat_remembers_the_conversation(text_model):
    result = run("chat", text_model, "--temperature", 0, "--max-tokens", 5, input=b"one\r\n\ntwo\n")
    messages = []
    with LLM(text_model) as llm:
        for line in ("one", "two"):
            messages.append({"role": "user", "content": line})
            answer = llm.chat(messages, SamplingParams(temperature=0, max_tokens=5))[0].outputs[0].text
            messages.append({"role": "assistant", "content": answer})
    assert result.stdout.decode() == "".join(message["content"] + "\n" for message in messages[1::2])


@pytest.mark.parametrize(("concurrency", "fewest", "most"), [(1, 6, 6), (4, 7, 24)])
def test_bench_reports_json(concurrency, fewest, most, written):
    flags = ["--prompt-tokens", 200, "--output-tokens", 8, "--concurrency", concurrency, "--json"]
    report = json.loads(run("bench", written("deepseek_v3")[0], *flags).stdout)
    assert report["prefill_tokens_per_s"] > 0
    assert report["decode_tokens_per_s"] > 0
    assert fewest <= report["experts_touched_per_step"] <= most  # Two MoE layers, top 3 of 12.


def test_an_error_is_one_line(copy_of):
    folder = copy_of("mixtral")
    edit_config(folder, model_type="[bold]\x1b[2J\nllama")
    result = run("generate", folder, "--prompt", "Hi")
    assert (result.returncode, result.stdout) == (1, b"")
    (line,) = result.stderr.decode().splitlines()
    assert line.startswith("error: ")
    assert r"'[bold]\x1b[2J\x0allama'" in line


def test_a_terminal_gets_a_progress_bar_and_ctrl_c_ends(copy_of):
    folder = copy_of("mixtral")
    edit_config(folder, max_position_embeddings=200_000)
    ours, theirs = pty.openpty()
    command = [*MOIETY, "bench", folder, "--output-tokens", "150000"]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        try:
            shown = b""
            while b"kernels" not in shown:
                shown += os.read(ours, 4096)
            assert b"Loading" in shown
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == 130
        finally:
            process.kill()
            os.close(ours)


def test_a_log_file_shows_the_progress_of_a_load(text_model, monkeypatch, capfd):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    LLM(text_model).close()
    assert "[moiety info] loading: 100% of " in capfd.readouterr().err
