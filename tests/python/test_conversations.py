"""From a conversation to its prompt, in the library and in the server, and the settings that shape it."""

import json
import shutil

import numpy as np
import pytest

import texts
from moiety import LLM, CheckpointError, InvalidArgumentError, SamplingParams
from moiety.server.errors import ApiError
from moiety.server.model import ChatSettings, ServedModel
from moiety.server.options import ServerOptions
from moiety.server.protocol import ChatBody
from reply_samples import TOOLS

USER = {"role": "user", "content": "Hi"}
DEVELOPER = {"role": "developer", "content": "Be brief."}
EVERYTHING = "{# tool_calls #}{{ tools | tojson }}{{ messages | tojson }}"


def showing(condition):
    return (
        "{% for m in messages %}{% if "
        + condition
        + " %}{{ m.role }}: {{ m.content | trim }};{% endif %}{% endfor %}"
    )


@pytest.fixture(scope="module")
def llm(text_model):
    with LLM(text_model) as opened:
        yield opened


def served(llm, template, **options):
    options = ServerOptions(chat_template=template, **options)
    return ServedModel(llm, ["m"], options, ChatSettings(options))


def prompt_of(llm, template, messages, **fields):
    """The prompt, which the library and the server must agree on."""
    prompt = served(llm, template).render(ChatBody.read({"messages": messages, **fields}))
    options = fields.pop("chat_template_kwargs", {}) | fields
    assert llm.chat_prompt(messages, options)["prompt"] == prompt
    return prompt


def test_the_library_takes_what_the_server_takes(llm):
    parts = [{"type": "text", "text": "a"}, {"type": "input_text", "text": "b"}]
    call = {"id": "1", "type": "function", "function": {"name": "save_note", "arguments": '{"text": "cut sh'}}
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": parts, "tool_call_id": "1"},
    ]
    prompt = prompt_of(llm, EVERYTHING, messages, tools=TOOLS)
    assert (prompt.count(r'"a\nb"'), '{"text": "cut sh"}' in prompt, "Hm." in prompt) == (2, True, True)
    call["function"]["arguments"] = {"text": "cut sh"}  # As transformers wants them.
    assert llm.chat_prompt(messages, tools=TOOLS)["prompt"] == prompt


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        *(
            ({"content": [{"type": kind}]}, kind)
            for kind in ("image_url", "input_audio", "video_url", "file")
        ),
        ({"content": [{"image": "a.png"}]}, "image"),
        ({"content": [{"type": "text", "text": "Hi", "video": "a.mp4"}]}, "video"),
        ({"images": ["a.png"]}, "images"),
    ],
)
def test_media_in_a_message_are_refused_by_name(llm, fields, name):
    words = f"{name}'? (is|are) not supported; moiety runs only the text model"
    with pytest.raises(InvalidArgumentError, match=words):
        llm.chat([USER | fields])
    with pytest.raises(ApiError, match=words) as caught:
        ChatBody.read({"messages": [USER | fields]})
    assert caught.value.status == 400


def test_media_beside_a_prompt_are_refused_unless_there_are_none(llm):
    with pytest.raises(InvalidArgumentError, match=r"multi_modal_data is not supported.*only the text model"):
        llm.generate({"prompt": "Hi", "multi_modal_data": {"image": np.zeros((2, 2))}})
    with pytest.raises(ApiError, match=r"image_data is not supported.*only the text model"):
        ChatBody.read({"messages": [USER], "image_data": ["a.png"]})
    assert llm.generate({"prompt": "Hi", "multi_modal_data": {}})
    assert ChatBody.read({"messages": [USER | {"images": [], "audio": None}], "image_data": None})


def test_the_library_keeps_the_markers_without_which_gemmas_reply_cannot_be_read(tmp_path):
    reply = "<|channel>thought\nHm.<channel|><|tool_call>call:get_weather{days:3}<tool_call|>"
    special = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"]
    texts.write_reciter(tmp_path, reply, "{# <|channel> <|tool_call> #}{{ messages }}", special)
    with LLM(tmp_path) as llm:
        (result,) = llm.chat([USER], SamplingParams(temperature=0, max_tokens=200), tools=TOOLS)
    assert result.outputs[0].text == reply


@pytest.mark.parametrize(
    ("condition", "messages", "expected"),
    [
        ("m.role in ('developer', 'user')", [DEVELOPER, USER], "developer: Be brief.;user: Hi;"),
        ("m.role != 'developer'", [DEVELOPER, USER], "system: Be brief.;user: Hi;"),
        ("m.role != 'developer' or raise_exception('no')", [USER, DEVELOPER], "user: Hi;system: Be brief.;"),
        (
            "loop.first or m.role == 'user'",
            [{"role": "system", "content": "Be kind."}, USER, DEVELOPER],
            "system: Be kind.\n\nBe brief.;user: Hi;",
        ),
        (
            "m.role in ('user', 'tool') or (m.role == 'system' and messages[-1].role == 'user')",
            [DEVELOPER, USER, {"role": "function", "content": "Done."}],
            "user: Be brief.\n\nHi;tool: Done.;",
        ),
    ],
)
def test_instructions_go_where_the_template_shows_them(llm, condition, messages, expected):
    assert prompt_of(llm, showing(condition), messages) == expected


def test_a_message_that_the_template_would_drop_is_refused_although_its_text_occurs(llm):
    model, messages = served(llm, showing("m.role != 'tool'")), [USER, {"role": "tool", "content": "Hi"}]
    for render in (lambda: model.render(ChatBody.read({"messages": messages})), lambda: llm.chat(messages)):
        with pytest.raises(InvalidArgumentError, match="leave out a message with the role 'tool': 'Hi'"):
            render()


def test_a_template_that_knows_no_calls_still_shows_them(llm):
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}
    assert '{"name": "f", "arguments": {"a": 1}}' in prompt_of(llm, showing("true"), [USER, message])


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
def test_reasoning_effort_sets_the_thinking_switch(llm, switch):
    template = "{{ " + switch + " | default('unset') }} {{ messages[-1].content }}"
    for effort, expected in (
        ({}, "unset"),
        ({"reasoning_effort": "none"}, "False"),
        ({"reasoning_effort": "low"}, "True"),
    ):
        assert prompt_of(llm, template, [USER], **effort) == f"{expected} Hi"
    assert (
        prompt_of(llm, template, [USER], reasoning_effort="none", chat_template_kwargs={switch: 1}) == "1 Hi"
    )
    either = {"reasoning_effort": "none", "chat_template_kwargs": {"thinking": False}}
    assert prompt_of(llm, template, [USER], **either) == "False Hi"
    model = served(llm, template, default_chat_template_kwargs=json.dumps({switch: True}))
    assert model.render(ChatBody.read({"messages": [USER], "reasoning_effort": "none"})) == "False Hi"


def test_an_integer_enum_may_have_a_default_in_harmony(llm):
    template = (
        "<|channel|>{{ messages }}{% for tool in tools or [] %}"
        "{{ 'default: ' + tool.function.parameters.properties.size.default }}{% endfor %}"
    )
    parameters = {"properties": {"size": {"type": "integer", "enum": [1, 2], "default": 2}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert prompt_of(llm, template, [USER], tools=tools).endswith("default: 2")


def test_a_tokenizers_own_signature_does_not_decide_what_clients_may_set(text_model):
    def as_kimi_does(conversation, tools=None, tokenize=False, thinking=True, **options):
        return inherited(conversation, tools=tools, tokenize=tokenize, thinking=thinking, **options)

    with LLM(text_model) as llm:
        inherited = llm.tokenizer._tokenizer.apply_chat_template
        llm.tokenizer._tokenizer.apply_chat_template = as_kimi_does
        template = "{{ thinking }} {{ messages[-1].content }}"
        assert prompt_of(llm, template, [USER], chat_template_kwargs={"thinking": False}) == "False Hi"
        with pytest.raises(ApiError, match="cannot set chat_template"):
            prompt_of(llm, template, [USER], chat_template_kwargs={"chat_template": "{{ messages }}"})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        (" \n", "is empty"),
        ("{{ messages }}\n{% if %}", "is broken at line 2"),
        ("{{ messages | colour }}", "is broken at line 1"),
        ("{{ messages }}{{ a.b.c }}", "does not work.*'a' is undefined"),
        ("Hello", "does not work.*would leave out a message"),
    ],
)
def test_a_template_that_cannot_work_is_refused_at_the_start(llm, text, words, tmp_path):
    (path := tmp_path / "chat.jinja").write_text(text)
    with pytest.raises(InvalidArgumentError, match=f"{path} {words}"):
        served(llm, str(path))


def test_a_template_may_need_tools(llm):
    template = "{{ tools | length }} " + showing("true")
    assert prompt_of(llm, template, [USER], tools=TOOLS) == f"{len(TOOLS)} user: Hi;"


def test_a_template_may_be_a_member_of_a_json_file_and_is_never_empty(llm, tmp_path):
    (path := tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": showing("true")}))
    assert prompt_of(llm, str(path), [USER]) == "user: Hi;"
    with pytest.raises(InvalidArgumentError, match="chat_template is empty"):
        served(llm, "")


def test_the_models_sampling_defaults_are_checked_at_the_start(text_model, tmp_path):
    path = shutil.copytree(text_model, tmp_path / "model") / "generation_config.json"
    with LLM(path.parent) as llm:
        path.write_text('{"top_k": 20.0, "temperature": "0.5", "top_p": 1, "min_p": null}')
        params = served(llm, None).sampling(ChatBody.read({"messages": [USER]}), 1, None)
        assert (params.top_k, params.temperature, llm.generate("a", params)[0].prompt) == (20, 0.5, "a")
        for name, value in (
            ("top_k", 20.5),
            ("top_k", [1]),
            ("top_k", 1e30),
            ("top_p", 0),
            ("temperature", "hot"),
        ):
            path.write_text(json.dumps({name: value}))
            with pytest.raises(CheckpointError, match=f"{path}: {name} is"):
                served(llm, None)
        served(llm, None, generation_config="vllm")
