"""/v1/responses and /v1/messages through the official clients, against /v1/chat/completions."""

import json
import os
import signal

import anthropic
import openai
import pydantic
import pytest

import moiety
import texts
from reply_samples import SAMPLES, TOOLS
from server_process import Server, wait_for
from test_server import client_of
from test_server_operations import frozen, ranks

HELLO = [{"role": "user", "content": "Hello"}]
EXTRAS = {"seed": 7, "top_k": 40, "min_tokens": 9, "bad_words": ["e"], "repetition_penalty": 1.2}
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ANTHROPIC_TOOLS = [
    {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
    for each in FUNCTIONS
]
REPLY, REASONING, CONTENT, CALLS = SAMPLES["hermes"]


class Pet(pydantic.BaseModel):
    tame: bool


def messages_of(server, key="key"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=60).messages


def both_responses(server, **fields):
    responses = client_of(server, "key").responses
    with responses.stream(model="m", **fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    streamed = events[-1].response
    # Clients build the output from either kind of event.
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.id for item in done] == [item.id for item in streamed.output]
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == streamed.output_text
    return responses.create(model="m", **fields), streamed


def both_messages(server, **fields):
    with messages_of(server).stream(model="m", **fields) as stream:
        streamed = stream.get_final_message()
    return messages_of(server).create(model="m", **fields), streamed


@pytest.fixture(scope="module")
def server(text_model):
    with Server(
        text_model, "--served-model-name", "m", "--dp", 2, "--heartbeat-timeout", 60, key="key"
    ) as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    template = "{# <tool_call> <think> tool_calls #}{{ tools | tojson }}{{ messages | tojson }}"
    texts.write_reciter(folder, REPLY, template, ["<think>", "</think>"])
    flags = ["--hf-overrides", '{"max_position_embeddings": 4096}', "--temp", 0]
    with Server(folder, "--served-model-name", "m", *flags, key="key") as running:
        yield running


def chat(server, messages, **fields):
    return server.json("/v1/chat/completions", {"messages": messages, **fields})


def test_both_give_the_chats_text_and_usage(server):
    system = "Be brief, and be kind."
    expected = chat(
        server, [{"role": "system", "content": system}, *HELLO], max_tokens=30, ignore_eos=True, **EXTRAS
    )
    text, length = expected["choices"][0]["message"]["content"], expected["usage"]["prompt_tokens"]
    extras = {"extra_body": EXTRAS | {"ignore_eos": True}}
    for response in both_responses(
        server, input="Hello", instructions=system, max_output_tokens=30, **extras
    ):
        usage = response.usage
        assert (response.output_text, response.status) == (text, "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        assert (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens) == (
            length,
            48,
            30,
        )
    blocks = [{"type": "text", "text": each} for each in ("x-anthropic-billing-header: cch=1", system)]
    for message in both_messages(server, messages=HELLO, system=blocks, max_tokens=30, **extras):
        usage = message.usage
        assert ([block.text for block in message.content], message.stop_reason) == ([text], "max_tokens")
        assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (
            length - 48,
            48,
            30,
        )
    assert messages_of(server).count_tokens(model="m", messages=HELLO, system=system).input_tokens == length


def test_a_message_says_why_it_has_ended(server):
    def ending(**fields):
        whole, streamed = both_messages(server, **{"messages": HELLO, "max_tokens": 2000} | fields)
        assert (whole.stop_reason, whole.stop_sequence) == (streamed.stop_reason, streamed.stop_sequence)
        return whole.stop_reason, whole.stop_sequence

    choice = {"structured_outputs": {"choice": ["one, two"]}}
    assert ending(extra_body=choice) == ("end_turn", None)
    assert ending(extra_body=choice, stop_sequences=[", t"]) == ("stop_sequence", ", t")
    long = [{"role": "user", "content": "x" * 1000}]
    assert ending(messages=long, extra_body={"ignore_eos": True}) == ("model_context_window_exceeded", None)


def test_a_last_message_of_the_assistant_is_continued(server):
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    expected = chat(server, begun, continue_final_message=True, max_tokens=9, **EXTRAS)
    message = messages_of(server).create(model="m", messages=begun, max_tokens=9, extra_body=EXTRAS)
    assert message.content[0].text == expected["choices"][0]["message"]["content"]


def test_both_enforce_a_schema_and_a_forced_call(server):
    responses, messages = client_of(server, "key").responses, messages_of(server)
    assert isinstance(responses.parse(model="m", input="x", text_format=Pet).output_parsed, Pet)
    assert isinstance(
        messages.parse(model="m", messages=HELLO, max_tokens=900, output_format=Pet).parsed_output, Pet
    )
    schema = Pet.model_json_schema() | {"additionalProperties": False}
    tool = {"type": "function", "name": "pet"}
    (call,) = responses.create(
        model="m", input="x", tools=[tool | {"parameters": schema}], tool_choice=tool
    ).output
    Pet.model_validate_json(call.arguments)
    tools = [{"name": "pet", "input_schema": schema}]
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "pet"}):
        (use,) = messages.create(
            model="m", messages=HELLO, max_tokens=900, tools=tools, tool_choice=choice
        ).content
        Pet.model_validate(use.input)


def history(ids):
    """The chat that a turn of the agent's and its results amount to."""
    calls = [
        {"id": each, "function": {"name": name, "arguments": json.dumps(arguments)}}
        for each, (name, arguments) in zip(ids, CALLS, strict=True)
    ]
    turn = {"role": "assistant", "content": CONTENT, "reasoning_content": REASONING, "tool_calls": calls}
    return [*HELLO, turn, *({"role": "tool", "tool_call_id": each, "content": "sunny"} for each in ids)]


def assert_was_last_prompt(server, messages, length):
    """All but the last page of a prompt that equals the last one is cached."""
    usage = chat(server, messages, tools=TOOLS, max_tokens=1)["usage"]
    assert usage["prompt_tokens"] == length
    assert usage["prompt_tokens_details"]["cached_tokens"] >= length - 16


def test_a_tool_loop_in_responses(agent):
    for response in both_responses(agent, input=HELLO, tools=FUNCTIONS):
        thought, message, *calls = response.output
        assert (thought.content[0].text, message.content[0].text, response.status) == (
            REASONING,
            CONTENT,
            "completed",
        )
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "sunny"} for call in calls]
    items = [*HELLO, *(item.model_dump() for item in response.output), *results]
    second = client_of(agent, "key").responses.create(model="m", input=items, tools=FUNCTIONS)
    assert_was_last_prompt(agent, history([call.call_id for call in calls]), second.usage.input_tokens)


@pytest.mark.parametrize(("strict", "arguments"), [(False, CALLS[0][1]), (True, {"town": "Bern"})])
def test_a_strict_tool_binds_its_arguments_and_not_the_text(agent, strict, arguments):
    schema = {"properties": {"town": {"const": "Bern"}}, "required": ["town"], "additionalProperties": False}
    tools = [FUNCTIONS[0] | {"parameters": schema, "strict": strict}]
    for response in both_responses(agent, input=HELLO, tools=tools, parallel_tool_calls=False):
        _, message, call = response.output
        assert (message.content[0].text, json.loads(call.arguments)) == (CONTENT, arguments)


def test_a_tool_loop_in_messages(agent):
    fields = {"max_tokens": 900, "tools": ANTHROPIC_TOOLS}
    for message in both_messages(agent, messages=HELLO, **fields):
        thought, text, *uses = message.content
        assert (thought.thinking, text.text, message.stop_reason) == (REASONING, CONTENT, "tool_use")
        assert [(use.name, use.input) for use in uses] == CALLS
        assert thought.signature
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "sunny"} for use in uses]
    turns = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    usage = messages_of(agent).create(model="m", messages=turns, **fields).usage
    assert_was_last_prompt(
        agent, history([use.id for use in uses]), usage.input_tokens + usage.cache_read_input_tokens
    )
    for cut in both_messages(agent, messages=HELLO, **fields, stop_sequences=["rich"]):
        assert (cut.content[-1].input, cut.stop_reason) == ({"arguments": '{"city": "Zü'}, "stop_sequence")


def test_a_call_names_its_namespace(server):
    inner = {"type": "function", "name": "wait"}
    fields = {"tools": [{"type": "namespace", "name": "agents", "tools": [inner]}], "tool_choice": "required"}
    (call,) = server.json("/v1/responses", {"input": "x", "parallel_tool_calls": False, **fields})["output"]
    assert (call["namespace"], call["name"], call["arguments"][0]) == ("agents", "wait", "{")


def streamed_texts(server, protocol, **fields):
    fields = {"model": "m", "stream": True, "extra_body": {"seed": 1, "ignore_eos": True}, **fields}
    if protocol == "responses":
        events = client_of(server, "key").responses.create(input="x", max_output_tokens=900, **fields)
        return (event.delta for event in events if event.type == "response.output_text.delta")
    events = messages_of(server).create(messages=HELLO, max_tokens=900, **fields)
    return (event.delta.text for event in events if event.type == "content_block_delta")


@pytest.mark.parametrize("protocol", ["responses", "messages"])
def test_a_stream_survives_a_kill(server, protocol):
    wait_for(lambda: server.json("/health")["status"] == "ok")
    failovers = server.metric("moiety:failovers_total")
    pieces = streamed_texts(server, protocol)
    first = next(pieces)
    with frozen(server) as pids:
        assert server.metric("vllm:num_requests_running") == 1
        os.kill(pids[0], signal.SIGKILL)
    assert first + "".join(pieces) == "".join(streamed_texts(server, protocol))
    assert server.metric("moiety:failovers_total") == failovers + 1


def test_each_client_raises_its_own_errors(server, text_model):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        messages_of(server, "wrong").create(model="m", messages=HELLO, max_tokens=1)
    assert caught.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.NotFoundError, match="this server has 'm'"):
        messages_of(server).count_tokens(model="other", messages=HELLO)
    with pytest.raises(openai.BadRequestError) as caught:
        client_of(server, "key").responses.create(model="m", input="x" * 2000)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match="no route GET '/v1/responses/resp_1'"):
        client_of(server, "key").responses.retrieve("resp_1")

    with Server(text_model, "-a", "m", "--no-restart-workers", "--recovery-timeout", 0.1, key="key") as lost:
        os.kill(ranks(lost)[0]["pid"], signal.SIGKILL)
        for protocol, error in (("responses", openai.APIError), ("messages", anthropic.APIError)):
            with pytest.raises(error, match="cannot be served"):
                list(streamed_texts(lost, protocol))


def test_the_server_describes_itself(server, text_model):
    assert json.loads(server.request("/version", None, {})[1]) == {"version": moiety.__version__}
    info = server.json("/tokenizer_info")
    assert (info["eos_token"], info["chat_template"]) == (
        "</s>",
        (text_model / "chat_template.jinja").read_text(),
    )
    assert server.request("/tokenizer_info", None, {})[0] == 401
