"""The API, through the official client, against what the library gives."""

import json

import jsonschema
import openai
import pydantic
import pytest

import texts
from moiety import LLM, SamplingParams
from reply_samples import SAMPLES, TOOLS
from server_process import Server

HELLO = [{"role": "user", "content": "Hello"}]
DRAWS = {"seed": 7, "max_tokens": 60, "temperature": 0.9, "top_p": 0.95}


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=60)


@pytest.fixture(scope="module")
def server(text_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    own = (text_model / "chat_template.jinja").read_text()
    template.write_text("{{ mood }}" + own, encoding="utf-8-sig")
    flags = ["--served-model-name", "tiny", "--served-model-name", "org/alias", "--chat-template", template]
    with Server(text_model, *flags, "--enable-auto-tool-choice", key="sesame") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return client_of(server, "sesame")


@pytest.fixture(scope="module")
def llm(text_model):
    with LLM(text_model) as opened:
        yield opened


def test_a_chat_is_the_librarys_streamed_or_not(client, llm):
    fields = DRAWS | {"n": 3, "frequency_penalty": 0.5, "logit_bias": {"40": 3}}
    (expected,) = llm.chat(HELLO, SamplingParams(**fields | {"logit_bias": {40: 3}}))
    whole = client.chat.completions.create(model="tiny", messages=HELLO, **fields)
    with client.chat.completions.stream(
        model="org/alias", messages=HELLO, stream_options={"include_usage": True}, **fields
    ) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot
    for answer in (whole, streamed):
        assert [(c.index, c.message.role, c.message.content, c.finish_reason) for c in answer.choices] == [
            (output.index, "assistant", output.text, output.finish_reason) for output in expected.outputs
        ]
        assert answer.usage.prompt_tokens == len(expected.prompt_token_ids)
        assert answer.usage.completion_tokens == sum(len(output.token_ids) for output in expected.outputs)
    assert streamed.usage.prompt_tokens_details.cached_tokens == 16


def test_parts_and_template_variables_reach_the_prompt(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "é"}]}]
    counted = server.json("/tokenize", {"messages": parts, "chat_template_kwargs": {"mood": "calm"}})
    assert counted["count"] == len(counted["tokens"])
    assert (
        server.json("/detokenize", {"tokens": counted["tokens"]})["prompt"] == "calm<s>user: a\né;assistant:"
    )
    fields = {"messages": parts, "chat_template_kwargs": {"mood": "calm"}, "max_completion_tokens": 1}
    assert server.json("/v1/chat/completions", fields)["usage"]["prompt_tokens"] == counted["count"]


def test_tokenize_takes_llama_cpps_fields_and_states_its_limit(server):
    ids = server.json("/tokenize", {"content": "aé", "add_special": True, "parse_special": True})["tokens"]
    assert server.json("/tokenize", {"content": "aé", "with_pieces": True})["tokens"] == [
        {"id": token, "piece": piece} for token, piece in zip(ids, ["a", [0xC3], [0xA9]], strict=True)
    ]
    error = server.json("/tokenize", {"prompt": "x " * (1 << 19) + "x"})["error"]
    assert "more than 1048576 tokens" in error["message"]


def test_prompts_may_be_text_or_ids_and_several(client, llm):
    expected = llm.generate(["one", "two"], SamplingParams(**DRAWS, n=2))
    texts_in_order = [output.text for result in expected for output in result.outputs]
    for prompt in (["one", "two"], [result.prompt_token_ids for result in expected]):
        answer = client.completions.create(model="tiny", prompt=prompt, n=2, **DRAWS)
        assert [choice.text for choice in answer.choices] == texts_in_order
        assert answer.usage.prompt_tokens == 6
    assert client.completions.create(model="tiny", prompt=[5], logit_bias={1: -100}).usage.total_tokens == 17
    limit = {"max_completion_tokens": 3, "ignore_eos": True}
    assert client.completions.create(model="tiny", prompt=[5], extra_body=limit).usage.completion_tokens == 3


def test_a_stream_shows_no_part_of_a_character_or_a_stop_string(client):
    def pieces(**fields):
        structure = {
            "type": "json_schema",
            "json_schema": {"name": "x", "schema": {"const": "€1 € STO STOP!"}},
        }
        stream = client.completions.create(
            model="tiny",
            prompt="x",
            max_tokens=99,
            stream=True,
            extra_body={"response_format": structure},
            **fields,
        )
        return [chunk.choices[0].text for chunk in stream]

    assert "".join(pieces()) == '"€1 € STO STOP!"'
    assert "".join(pieces(stop=["STOP", "€2"])) == '"€1 € STO '


def test_echo_scores_a_prompt_as_harnesses_need(client, llm):
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=1, prompt_logprobs=1, ignore_eos=True)
    (expected,) = llm.generate("aé!", params)
    ids = expected.prompt_token_ids + expected.outputs[0].token_ids
    entries = expected.prompt_logprobs + expected.outputs[0].logprobs
    scores = [entry and entry[token].logprob for token, entry in zip(ids, entries, strict=True)]
    for prompt, max_tokens in (("aé!", 0), (expected.prompt_token_ids, 2)):
        answer = client.completions.create(
            model="tiny", prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
        )
        (choice,) = answer.choices
        assert choice.text == "aé!" + (expected.outputs[0].text if max_tokens else "")
        assert choice.logprobs.token_logprobs == scores[: 4 + max_tokens]
        assert choice.logprobs.tokens[:4] == ["a", r"bytes:\xc3", r"bytes:\xa9", "!"]
        assert choice.logprobs.text_offset[:5] == [0, 1, 1, 2, 3][: 4 + max_tokens]
        assert max(choice.logprobs.top_logprobs[1].values()) == max(e.logprob for e in entries[1].values())
        assert answer.usage.completion_tokens == max_tokens


def test_vllms_fields_reach_the_engine(server, llm):
    fields = {
        "seed": 2,
        "min_tokens": 4,
        "max_tokens": 9,
        "allowed_token_ids": [1, 70, 71],
        "prompt_logprobs": 1,
    }
    fields |= {"truncate_prompt_tokens": 20, "bad_words": ["ee"]}
    (expected,) = llm.chat(HELLO, SamplingParams(**fields))
    scores = [e and {str(token): vars(each) for token, each in e.items()} for e in expected.prompt_logprobs]
    chat = server.json("/v1/chat/completions", fields | {"messages": HELLO})
    assert (chat["choices"][0]["message"]["content"], chat["prompt_logprobs"]) == (
        expected.outputs[0].text,
        scores,
    )
    first, second = server.json("/v1/completions", fields | {"prompt": expected.prompt, "n": 2})["choices"]
    assert (first["text"], first["prompt_logprobs"], second["prompt_logprobs"]) == (
        expected.outputs[0].text,
        scores,
        scores,
    )

    def cached(salt):
        usage = server.json("/v1/completions", {"prompt": "s" * 40, "cache_salt": salt, "max_tokens": 1})[
            "usage"
        ]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]
    for structure in ({"choice": ["a/b"]}, {"regex": "a/b"}):
        assert (
            server.json("/v1/completions", {"prompt": "x", "structured_outputs": structure})["choices"][0][
                "text"
            ]
            == "a/b"
        )
        chat = server.json("/v1/chat/completions", {"messages": HELLO, "structured_outputs": structure})
        assert chat["choices"][0]["message"]["content"] == "a/b"


def test_a_reply_resumes_on_another_server(server, text_model):
    fields = DRAWS | {"presence_penalty": 1, "ignore_eos": True, "return_token_ids": True}
    chat = server.json("/v1/chat/completions", fields | {"messages": [{"role": "user", "content": "Hi"}]})
    prompt, ids = chat["prompt_token_ids"], chat["choices"][0]["token_ids"]
    with Server(text_model, "--override-generation-config", '{"max_new_tokens": 25}') as other:
        begun = {"prompt": prompt + ids[:20], "prompt_len": len(prompt)}
        (rest,) = other.json("/v1/completions", fields | begun)["choices"]
    assert (rest["prompt_token_ids"], rest["token_ids"]) == (begun["prompt"], ids[20:45])


def test_a_prompt_is_scored_once_for_all_of_its_choices(client, server):
    fields = {
        "model": "tiny",
        "prompt": ["s" * 400, "t" * 300],
        "echo": True,
        "logprobs": 3,
        "max_tokens": 2,
        "seed": 1,
    }
    before = server.json("/status")["stats"]["computed_tokens"]
    whole = client.completions.create(**fields, n=12).choices
    assert server.json("/status")["stats"]["computed_tokens"] - before < 3 * 700
    for choice in whole:
        length = len(fields["prompt"][choice.index // 12])
        assert (
            choice.logprobs.top_logprobs[:length]
            == whole[choice.index // 12 * 12].logprobs.top_logprobs[:length]
        )
    streamed = [[] for _ in whole]
    for event in client.completions.create(**fields, n=12, stream=True):
        streamed[event.choices[0].index] += event.choices[0].logprobs.token_logprobs
    assert streamed == [choice.logprobs.token_logprobs for choice in whole]


def test_chat_logprobs_have_the_tokens_bytes(client, llm):
    expected = llm.chat(HELLO, SamplingParams(**DRAWS, logprobs=3))[0].outputs[0]
    answer = client.chat.completions.create(
        model="tiny", messages=HELLO, logprobs=True, top_logprobs=3, **DRAWS
    )
    content = answer.choices[0].logprobs.content
    assert sum(entry.logprob for entry in content) == expected.cumulative_logprob
    spelled = b"".join(bytes(entry.bytes) for entry in content if entry.token not in ("<s>", "</s>"))
    assert spelled.decode(errors="replace") == expected.text
    for entry, reference in zip(content, expected.logprobs, strict=True):
        best = sorted((each.logprob for each in reference.values()), reverse=True)[:3]
        assert [top.logprob for top in entry.top_logprobs] == best


def test_a_schema_holds_even_a_random_model(client):
    class Pet(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=5)
        tame: bool

    class Home(pydantic.BaseModel):
        pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)

    answer = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Home, n=3, seed=1)
    assert all(isinstance(choice.message.parsed, Home) for choice in answer.choices)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "b"}}], ids=str)
def test_a_forced_call_fits_its_tool(client, choice):
    schemas = {
        name: {"type": "object", "properties": {name: {"enum": [1, "two"]}}, "required": [name]}
        | {"additionalProperties": False}
        for name in "ab"
    }
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schemas[name]}} for name in schemas
    ]
    answer = client.chat.completions.create(
        model="tiny", messages=HELLO, tools=tools, tool_choice=choice, parallel_tool_calls=False, n=8, seed=1
    )
    names = set()
    for each in answer.choices:
        (call,) = each.message.tool_calls
        assert (each.finish_reason, each.message.content) == ("tool_calls", None)
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
        names.add(call.function.name)
    assert names == ({"a", "b"} if choice == "required" else {"b"})


@pytest.mark.parametrize(
    ("name", "signs", "special"),
    [
        ("hermes", "<tool_call> <think>", ["<think>", "</think>"]),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|> <think>",
            ["<|tool_calls_section_begin|>", "<|tool_call_end|>"],
        ),
        ("gemma4", "<|tool_call> <|channel>", ["<|channel>", "<channel|>"]),
    ],
)
def test_an_agent_gets_reasoning_and_several_calls(name, signs, special, tmp_path):
    reply, reasoning, content, calls = SAMPLES[name]
    template = "{# " + signs + " #}{{ tools | tojson }}{{ messages | tojson }}"
    texts.write_reciter(tmp_path, reply, template, special)
    with Server(tmp_path, "--served-model-name", "agent") as server:
        fields = {"model": "agent", "messages": HELLO, "tools": TOOLS, "temperature": 0}
        chat = client_of(server).chat.completions
        # A server that falls behind its engine merges the pieces. Salts keep the tries' drafts apart.
        for salt in "0123456789":
            with chat.stream(**fields, extra_body={"cache_salt": salt}) as stream:
                pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
                streamed = stream.get_final_completion()
            if is_in_pieces := len(pieces) > 2 * len(calls):
                break
        assert is_in_pieces
        for answer in (streamed, chat.create(**fields)):
            (choice,) = answer.choices
            message = choice.message
            assert (message.reasoning_content, message.content) == (reasoning, content)
            assert [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls] == calls
            assert choice.finish_reason == "tool_calls"
            assert len({call.id for call in message.tool_calls}) == len(calls)
        assert len(chat.create(**fields, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
        for without in (fields | {"tool_choice": "none"}, fields | {"tools": []}):
            plain = chat.create(**without).choices[0].message
            assert plain.tool_calls is None and special[0] not in plain.content
        (cut,) = chat.create(**fields, stop="rich").choices
        assert (cut.finish_reason, cut.message.tool_calls[0].function.arguments) == ("stop", '{"city": "Zü')

        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sunny"}
        history = [*HELLO, message.model_dump(), result]
        prompt = server.json("/detokenize", server.json("/tokenize", {"messages": history}))["prompt"]
        assert all(text in prompt for text in ("sunny", "save_note", reasoning))
        history[1] = cut.message.model_dump()
        assert chat.create(**fields | {"messages": history}).choices[0].finish_reason == "tool_calls"


def test_stop_strings_spare_the_reasoning(tmp_path):
    reply = "<think>\nFirst.\n\nSecond.\n</think>\n\nAn answer.\n\nAnd more."
    texts.write_reciter(tmp_path, reply, "{# <think> #}{{ messages }}", ["<think>", "</think>"])
    with Server(tmp_path, "--served-model-name", "m") as server:
        chat, fields = client_of(server).chat.completions, {"model": "m", "messages": HELLO, "temperature": 0}
        for stop, content in (
            ("\n\n", "An answer."),
            ("</think>", ""),
            ("Second", "An answer.\n\nAnd more."),
        ):
            with chat.stream(**fields, stop=stop) as stream:
                streamed = stream.get_final_completion()
            for answer in (streamed, chat.create(**fields, stop=stop)):
                message = answer.choices[0].message
                assert (message.reasoning_content, message.content) == ("First.\n\nSecond.", content)


def test_models_are_listed_and_others_not_found(client):
    assert [model.id for model in client.models.list()] == ["tiny", "org/alias"]
    assert client.models.retrieve("org/alias").max_model_len == 1024
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model="gpt-4", messages=HELLO)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_the_key_guards_all_but_the_monitors(server):
    with pytest.raises(openai.AuthenticationError):
        client_of(server, "sesam").models.list()
    for headers in ({}, {"Authorization": "sesame"}, {"Authorization": "Bearer sés"}, {"x-api-key": "sés"}):
        for path in (
            "/v1/completions",
            "/v1/chat/completions",
            "/v1/responses",
            "/v1/messages",
            "/v1/messages/count_tokens",
            "/tokenize",
            "/detokenize",
        ):
            assert server.request(path, {"prompt": "x"}, headers)[0] == 401
        assert server.request("/status", None, headers)[0] == 401
    assert [server.request(path, None, {})[0] for path in ("/", "/health", "/metrics")] == [200] * 3
    assert "sesame" not in server.log()
