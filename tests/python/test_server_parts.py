"""The server's options, port and threads, without a process of their own."""

import asyncio
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from moiety import LLM, Error, InvalidArgumentError
from moiety.engine.completion import Completion
from moiety.server import connections
from moiety.server.answer import JobResponse
from moiety.server.completions import CompletionAnswer
from moiety.server.jobs import Dispatcher
from moiety.server.metrics import Metrics
from moiety.server.model import ChatSettings, ServedModel
from moiety.server.options import ServerOptions
from moiety.server.status import Status
from moiety.text.grammar import GrammarMatcher


def test_the_key_comes_from_the_flag_or_the_environment_and_is_never_empty(monkeypatch):
    monkeypatch.delenv("MOIETY_API_KEY", raising=False)
    for name in ("VLLM_API_KEY", "MOIETY_API_KEY"):
        for empty in ("", " "):
            monkeypatch.setenv(name, empty)
            with pytest.raises(InvalidArgumentError, match=f"{name} is empty"):
                ServerOptions().resolved()
        monkeypatch.setenv(name, name.lower())
        assert ServerOptions().resolved().api_key == [name.lower()]
    assert ServerOptions(api_key=["flag"]).resolved().api_key == ["flag"]


def test_origins_may_be_a_json_list():
    options = ServerOptions(allowed_origins=['["*", "http://a"]', "http://b"])
    assert options.resolved().allowed_origins == ["*", "http://a", "http://b"]
    for broken in ("[*]", "[1]"):
        with pytest.raises(InvalidArgumentError, match="allowed_origins"):
            ServerOptions(allowed_origins=[broken]).resolved()


def test_the_limit_on_open_files_is_raised():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1024), hard))
        connections.raise_file_limit()
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (min(hard, 65536), hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_port_has_one_server_and_is_free_at_once_after_it():
    with connections.bind(ServerOptions(port=0)) as loading:
        options = ServerOptions(port=loading.getsockname()[1])
        with pytest.raises(Error, match="cannot listen"):
            connections.bind(options)
        connections.listen(loading, options)
        with socket.create_connection(loading.getsockname()):
            loading.accept()[0].close()
    # While that connection lingers, two can bind.
    with connections.bind(options) as first, connections.bind(options) as second:
        connections.listen(first, options)
        with pytest.raises(Error, match="cannot listen"):
            connections.listen(second, options)


@pytest.fixture(scope="module")
def model(text_model):
    with LLM(text_model) as llm:
        yield ServedModel(llm, ["m"], ServerOptions(), ChatSettings(ServerOptions()))


@pytest.mark.parametrize(
    ("fields", "owner", "method"),
    [
        ({"response_format": {"type": "json_object"}, "stream": True}, GrammarMatcher, "advance"),
        ({"echo": True, "logprobs": 2}, Completion, "report"),
        ({"logprobs": 2, "stream": True}, CompletionAnswer, "describe"),
        ({}, CompletionAnswer, "describe"),
    ],
    ids=["masks", "prompt logprobs", "streamed logprobs", "whole"],
)
def test_slow_work_needs_neither_the_loop_nor_the_threads_that_parse(
    model, monkeypatch, fields, owner, method
):
    threads, sent, original = set(), [], getattr(owner, method)

    def watched(*arguments):
        threads.add(threading.current_thread())
        return original(*arguments)

    async def send(message):
        sent.append(message.get("body", b""))

    async def serve():
        closed = ThreadPoolExecutor()
        closed.shutdown()
        asyncio.get_running_loop().set_default_executor(closed)
        dispatcher = Dispatcher(model.llm.engine, Metrics(Status(model.llm.engine, "m")), 8)
        dispatcher.start()
        try:
            job = dispatcher.open()
            answer = CompletionAnswer(model, {"prompt": "abc", "n": 3, "seed": 1} | fields)
            dispatcher.submit(job, answer.take_samples(), answer.is_slow_to_read)
            await asyncio.wait_for(
                JobResponse(dispatcher, job, answer)(
                    {"type": "http", "path": "/"}, asyncio.Event().wait, send
                ),
                60,
            )
        finally:
            dispatcher.stop()

    monkeypatch.setattr(owner, method, watched)
    asyncio.run(serve())
    assert b"".join(sent).count(b'"stop_reason"') == 3
    assert threads and threading.current_thread() not in threads
