"""What the server refuses, and how it says so."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moiety.server.messages_body import MessagesBody
from moiety.server.protocol import ChatBody, CompletionBody, TokenizeBody
from moiety.server.responses_body import ResponsesBody
from server_process import Server, wait_for

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COUNT = "/v1/messages/count_tokens"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
VALID = {
    CHAT: HELLO,
    TEXT: {"prompt": "x"},
    "/tokenize": {"prompt": "x"},
    "/detokenize": {"tokens": [5]},
    RESPONSES: {"input": "Hello", "max_output_tokens": 2},
    MESSAGES: HELLO,
    COUNT: HELLO,
}


@pytest.fixture(scope="module")
def server(text_model):
    flags = ["--max-body-bytes", 400_000, "--max-num-queued-reqs", 6, "--client-timeout", 1]
    with Server(text_model, *flags, "--tool-call-parser", "glm45") as running:
        yield running
        assert "Traceback" not in running.log()
        assert running.request(CHAT, HELLO)[0] == 200


def refusal(server, path, body):
    status, answer = server.request(path, body)
    error = json.loads(answer)["error"]
    assert error.keys() == {"message", "type", *(() if path in (MESSAGES, COUNT) else ("param", "code"))}
    assert len(error["message"]) < 500
    return status, error["message"]


def nested(depth, wrap):
    value = {}
    for _ in range(depth):
        value = wrap(value)
    return value


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "not valid JSON"),
        (b" ", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (rb'{"prompt": "\ud800"}', "not valid JSON"),
        (rb'{"\udc00": 1}', "not valid JSON"),
        (b'{"prompt": "x", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "x", "seed": ' + b"9" * 9000 + b"}", "not valid JSON"),
        (b"[" * 100_000, "nested"),
        (b'{"x": ' + b"[" * 150 + b"]" * 150 + b"}", "nested more than 128"),
    ],
    ids=range(10),
)
def test_a_malformed_body(server, body, words):
    for path in VALID:
        status, message = refusal(server, path, body)
        assert (status, words in message) == (400, True), message


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (TEXT, {"prompt": "x" * 300_000}, "too long"),
        (TEXT, {"prompt": [5] * 1024}, "too long"),
        (TEXT, {"prompt": [-1]}, "outside the vocabulary"),
        (TEXT, {"prompt": [2**70]}, "outside the vocabulary"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": [True]}, "prompt must be"),
        (TEXT, {"prompt": ["a"] * 7}, "queue takes 6"),
        (TEXT, {"best_of": 3}, "best_of is not supported"),
        (TEXT, {"suffix": "x"}, "suffix is not supported"),
        (TEXT, {"prompt_logprobs": 0, "stream": True}, "prompt_logprobs cannot be streamed"),
        (TEXT, {"prompt_logprobs": 21}, "max_logprobs"),
        (TEXT, {"prompt_len": 1}, "needs a prompt of token ids"),
        (TEXT, {"prompt": [5, 2**20], "prompt_len": 1}, "outside the vocabulary"),
        (TEXT, {"return_routed_experts": True}, "return_routed_experts is not supported"),
        (TEXT, {"bad_words": ["x"] * 1025}, "bad_words"),
        (TEXT, {"allowed_token_ids": [5] * 259}, "longer than the vocabulary"),
        (TEXT, {"allowed_token_ids": [1], "min_tokens": 1}, "no token is allowed"),
        (TEXT, {"structured_outputs": {"grammar": "x"}}, "structured_outputs.grammar"),
        (TEXT, {"structured_outputs": {"regex": "("}}, "grammar"),
        (TEXT, {"logprobs": 21}, "max_logprobs"),
        (TEXT, {"temperature": 1e300}, "temperature"),
        (TEXT, {"max_tokens": 0}, "max_tokens"),
        (TEXT, {"logit_bias": {"cat": 1}}, "logit_bias"),
        (TEXT, {"stop": ["x"] * 65}, "stop"),
        (TEXT, {"repeat_last_n": 0}, "repeat_last_n is not supported, except as -1"),
        (TEXT, {"spaces_between_special_tokens": True, "skip_special_tokens": False}, "spaces_between"),
        (CHAT, {"reasoning_format": "none"}, "reasoning_format is not supported"),
        (CHAT, {"function_call": {"name": "f"}}, "function_call is not supported"),
        ("/tokenize", {"parse_special": False}, "parse_special is not supported"),
        (CHAT, {"messages": [{}] * 32_769}, "more than 32768 messages"),
        ("/tokenize", {"messages": [{"content": [{}] * 32_768}]}, "more than 32768 messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages.0.content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url' are not"),
        (CHAT, {"modalities": ["audio"]}, "modalities is not supported"),
        (CHAT, {"min_tokens": 5}, "min_tokens is 5"),
        (CHAT, {"prompt_len": 0}, "prompt_len is not supported"),
        (CHAT, {"structured_outputs": {"regex": "a/\n"}, **schema({})}, "not both"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "'web_search'"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "'item_reference'"),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "'input_image' are not",
        ),
        (RESPONSES, {"input": [{}] * 32_769}, "more than 32768 messages"),
        (RESPONSES, {"input": "x" * 300_000}, "too long"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
        (RESPONSES, {"n": 2}, "n is not supported"),
        (RESPONSES, {"best_of": 2}, "best_of is not supported"),
        (
            RESPONSES,
            {
                "text": {
                    "format": {"type": "json_schema", "schema": nested(65, lambda inner: {"items": inner})}
                }
            },
            "more than 64",
        ),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image' are not"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "wrong role"),
        (MESSAGES, {"messages": [{"role": "user", "content": "x" * 300_000}]}, "prompt is too long"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "'web_search_20250305'"),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": {"enum": [0] * 40_000}}]}, "32768 values"),
        (MESSAGES, {"stop_sequences": ["x"] * 65}, "stop"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers is not supported"),
        (COUNT, {"messages": [{"content": [{"content": [{}] * 32_768}]}]}, "more than 32768 messages"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}, "cannot set chat_template"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "not in tools"),
        (CHAT, schema(nested(65, lambda inner: {"items": inner})), "nested more than 64"),
        (CHAT, schema({"enum": list(range(40_000))}), "more than 32768 values"),
        (CHAT, schema({"type": "colour"}), "schema"),
        (CHAT, schema({"$ref": "#"}), "schema"),
        (CHAT, schema({"$ref": "#/$defs/absent"}), "schema"),
        (CHAT, schema({"type": "string", "pattern": "(" * 5000 + ")" * 5000}), "schema"),
        ("/detokenize", {"tokens": [258]}, "from 0 to 257"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_field_that_cannot_work_is_named(server, path, fields, words):
    status, message = refusal(server, path, VALID[path] | fields)
    assert (status, words in message) == (400, True), message


@pytest.mark.parametrize(
    "link", [lambda ref: ref, lambda ref: {"items": ref}, lambda ref: {"allOf": [ref, {}]}]
)
def test_a_long_chain_of_references_does_not_overflow_the_stack(server, link):
    chain = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(5000)} | {"5000": {"type": "null"}}
    for path in (CHAT, TEXT):
        status, answer = server.request(path, VALID[path] | schema({"$defs": chain, "$ref": "#/$defs/0"}))
        assert status == 200 or b"schema too large" in answer


def test_what_clients_commonly_send_is_accepted(server):
    extras = {
        "user": "u",
        "store": False,
        "best_of": 1,
        "min_tokens": 0,
        "stop": "",
        "seed": -1,
        "tools": None,
        "function_call": "none",
        "reasoning_format": "auto",
        "spaces_between_special_tokens": True,
    }
    body = json.dumps(HELLO | extras | {"bad\n\x1b[2Jname": 1}, indent=1).replace("\n", "\r\n")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert server.request(CHAT, body.encode(encoding))[0] == 200
    assert server.request("/%0A%1B[2J")[0] == 404
    assert server.log().count(r"'bad\n\x1b[2Jname'") == 1
    assert "\x1b" not in server.log()


BODIES = (ChatBody, CompletionBody, TokenizeBody, ResponsesBody, MessagesBody)
NAMES = sorted({"tokens", *(name for body in BODIES for name in body.model_fields)})
WORDS = [
    "role",
    "content",
    "type",
    "text",
    "function",
    "name",
    "parameters",
    "properties",
    "required",
    "schema",
]
WORDS += ["tool_calls", "arguments", "assistant", "tool", "json_object", "$ref", "enum", "5", ""]
WORDS += ["user", "input", "output", "call_id", "tool_result", "tool_use", "reasoning", "choice", "format"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=6,
)
SHAPED = st.one_of(
    st.dictionaries(st.sampled_from(NAMES), VALUES, min_size=1, max_size=2),
    VALUES.map(schema),
    st.lists(st.dictionaries(st.sampled_from(WORDS), VALUES), max_size=2).map(
        lambda items: {"input": items, "messages": [{"role": "user", "content": items}]}
    ),
    st.dictionaries(st.sampled_from(WORDS), VALUES, max_size=3).map(
        lambda value: {"tool_choice": "required", "tools": [{"function": {"name": "f", "parameters": value}}]}
    ),
    VALUES.map(
        lambda value: {
            "messages": [
                {
                    "role": "assistant",
                    "tool_calls": [{"function": {"name": "f", "arguments": json.dumps(value)}}],
                }
            ]
        }
    ),
)


@settings(max_examples=700)
@given(st.sampled_from([CHAT, CHAT, *VALID]), SHAPED)
def test_no_value_in_any_field_gives_a_500(server, path, fields):
    status, answer = server.request(path, VALID[path] | fields)
    assert status in (200, 400, 404), answer


def status_of(server, data, path=TEXT):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\n".encode() + data)
        return int(connection.recv(100).split()[1])


@pytest.mark.parametrize("path", [TEXT, RESPONSES, MESSAGES])
def test_a_large_or_slow_body_is_refused_before_it_ends(server, path):
    assert status_of(server, b"Content-Length: 400001\r\n\r\n", path) == 413
    assert status_of(server, b"Transfer-Encoding: chunked\r\n\r\nfffff\r\n" + b" " * 400_001, path) == 413
    assert status_of(server, b"Content-Length: 10\r\n\r\n{", path) == 408


def test_headers_have_a_limit(server):
    def headers(size):
        return b"Content-Length: 2\r\nX-Long: " + b"x" * size + b"\r\n\r\n{}"

    assert status_of(server, headers(65_000)) == 400
    assert status_of(server, headers(65_536)) == 431
    for start in (b"", b"Transfer-Encoding: chunked\r\n\r\n0\r\n"):
        with pytest.raises(ConnectionError):
            status_of(server, start + b"X-Many: x\r\n" * 4_000_000)


def test_a_connection_that_stalls_is_closed(server):
    head = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
    with contextlib.ExitStack() as stack:
        silent, in_headers, in_body = (
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=30))
            for _ in range(3)
        )
        in_headers.sendall(head)
        in_body.sendall(head + b"Content-Length: 9\r\n\r\n")
        in_body.recv(1)
        in_body.sendall(b"x")
        for connection in (silent, in_headers, in_body):
            while connection.recv(4096):
                pass


def test_a_full_queue_refuses_until_a_client_that_never_reads_is_dropped(server):
    long = {"prompt": "x", "n": 6, "max_tokens": 1000, "ignore_eos": True, "logprobs": 20, "stream": True}
    with contextlib.closing(server.post(long)) as connection:
        connection.recv(1, socket.MSG_PEEK)
        assert {refusal(server, path, VALID[path])[0] for path in (CHAT, RESPONSES, MESSAGES)} == {429}
        wait_for(lambda: server.request(CHAT, HELLO | {"n": 6})[0] == 200)
        ends = (("127.0.0.1", server.port), connection.getsockname())
        wait_for(lambda: all((each.laddr, each.raddr) != ends for each in psutil.net_connections("tcp4")))
        connection.settimeout(30)
        with pytest.raises(ConnectionResetError):
            while connection.recv(1 << 16):
                pass


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--api-key", ""], "api_key is empty"),
        (["--tool-call-parser", "x"], "hermes"),
        (["--chat-template", "absent.jinja"], "chat_template cannot be read"),
        (["--default-chat-template-kwargs", "[1]"], "JSON object"),
        (["--port", None], "cannot listen"),
    ],
    ids=str,
)
def test_a_bad_flag_is_one_line_before_any_load(server, flags, words):
    flags = [str(server.port) if flag is None else flag for flag in flags]
    result = subprocess.run(
        [sys.executable, "-m", "moiety", "serve", "/absent", *flags], capture_output=True, text=True
    )
    (line,) = result.stderr.splitlines()
    assert (result.returncode, words in line) == (1, True), line


def test_a_models_code_runs_only_when_trusted(text_model, tmp_path):
    folder = shutil.copytree(text_model, tmp_path / "model")
    ran = tmp_path / "ran"
    (folder / "own.py").write_text(
        f"open({str(ran)!r}, 'w').close()\n"
        "from transformers import PreTrainedTokenizerFast\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with contextlib.suppress(RuntimeError), Server(folder):
        pass
    assert not ran.exists()
    with Server(folder, "--trust-remote-code") as server:
        assert server.request(CHAT, HELLO)[0] == 200
    assert ran.exists()
