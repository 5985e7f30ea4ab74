"""No request holds up the others, or outlives its client. The time limits only tell prompt from never."""

import asyncio
import contextlib
import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from checkpoints import edit_config
from moiety import InvalidArgumentError
from moiety.server import preparation
from moiety.server.jobs import Job
from moiety.text.tokenizer import Tokenizer
from server_process import Server, wait_for

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
CUBIC_TEMPLATE = (
    "{% for a in messages %}{{ a.content }}{% for b in messages %}{% for c in messages %}{{ c.absent }}"
    "{% endfor %}{% endfor %}{% endfor %}"
)
SLOW_CHAT = {"messages": HELLO["messages"] * 2000}


def slow_schema(number):
    patterns = {f"^p{number}_{i}_[a-z]+$": {"type": "integer"} for i in range(500)}
    schema = {"type": "object", "patternProperties": patterns}
    return HELLO | {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


@pytest.fixture(scope="module")
def server(text_model, tmp_path_factory):
    folder = shutil.copytree(text_model, tmp_path_factory.mktemp("budgets") / "model")
    edit_config(folder, max_position_embeddings=16384)
    flags = ["--chat-template", CUBIC_TEMPLATE, "--tool-call-parser", "glm45", "--max-num-queued-reqs", 128]
    with Server(folder, *flags, "--shutdown-timeout", 0) as running:
        yield running


def trials(server):
    found = []
    for child in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.Error):
            found += [child] if "grammar_trial" in " ".join(child.cmdline()) else []
    return found


def is_idle(server):
    return not trials(server) and psutil.Process(server.process.pid).cpu_percent(0.2) < 20


def test_slow_requests_wait_for_each_other_and_end_with_their_clients(server):
    with contextlib.ExitStack() as clients:
        for number in range(20):
            clients.enter_context(server.post(slow_schema(number), CHAT))
        for _ in range(8):
            clients.enter_context(server.post(SLOW_CHAT, CHAT))
        wait_for(lambda: trials(server))
        assert server.request(CHAT, HELLO)[0] == 200
        assert 0 < len(wait_for(lambda: trials(server))) <= 2
    wait_for(lambda: is_idle(server), 10)  # With their budgets alone, they would take a minute.
    assert server.request(CHAT, HELLO | {"n": 128})[0] == 200
    assert "Traceback" not in server.log()


def test_what_is_past_a_limit_is_named(server):
    properties = {f"p{i}": {"$ref": "#/$defs/a", "title": str(i)} for i in range(300)}
    tool = {
        "function": {"name": "f", "parameters": {"properties": properties, "$defs": {"a": {"type": "null"}}}}
    }
    echo = {"echo": True, "logprobs": 20, "max_tokens": 0}
    for path, fields, words in [
        (CHAT, slow_schema(0), "more than 2 s to compile"),
        (CHAT, HELLO | {"tools": [tool], "tool_choice": "required"}, "longer than"),
        ("/v1/completions", echo | {"prompt": ["a" * 1000] * 50}, "too many logprobs"),
        ("/v1/completions", echo | {"prompt": ["a" * 2000], "n": 128}, "too many logprobs"),
        ("/v1/completions", {"prompt": " " * 16_000_000}, "too long: it has 16000000 bytes"),
        ("/tokenize", {"prompt": " " * 16_000_000}, "more than 4194304 bytes"),
    ]:
        status, answer = server.request(path, fields)
        assert (status, words in json.loads(answer)["error"]["message"]) == (400, True), answer


def test_a_template_has_a_budget(text_model, monkeypatch):
    monkeypatch.setattr(preparation, "MAX_PREPARATION_SECONDS", 0.2)
    tokenizer = Tokenizer(text_model, False)
    tokenizer.chat_template = CUBIC_TEMPLATE
    work = preparation.Preparer(1).run(
        Job(), b"{}", lambda _: tokenizer.render_chat(SLOW_CHAT["messages"], {})
    )
    with pytest.raises(InvalidArgumentError, match=r"^the request takes more than 0.2 s"):
        asyncio.run(work)


def test_a_small_request_passes_larger_ones_that_cannot_be_interrupted():
    async def overtake():
        preparer, passed = preparation.Preparer(16), threading.Event()
        data = json.dumps({"prompt": " " * 250_000}).encode()
        larger = [preparer.run(Job(), data, lambda _: passed.wait(5)) for _ in range(8)]
        return await asyncio.gather(*larger, preparer.run(Job(), b"{}", lambda _: passed.set()))

    assert asyncio.run(overtake()) == [True] * 8 + [None]


def test_a_shutdown_ends_the_preparations(server):
    """The last test of this server."""
    with ThreadPoolExecutor(8) as clients:
        answers = [clients.submit(server.request, CHAT, slow_schema(number)) for number in range(8)]
        wait_for(lambda: len(trials(server)) == 2)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(10) == 0
        assert 503 in [answer.result()[0] for answer in answers if not answer.exception()]
