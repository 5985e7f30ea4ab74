"""Tokenizers' files as they are published, and text that is too long."""

import base64
import json
import shutil

import pytest

from moiety import LLM, CheckpointError, InvalidArgumentError, SamplingParams
from moiety.text.tokenizer import Tokenizer


@pytest.fixture
def folder(text_model, tmp_path):
    return shutil.copytree(text_model, tmp_path / "model")


def edit_settings(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_add_bos_token_gives_one_bos_in_a_text_and_in_a_chat(folder, text_model):
    edit_settings(folder, add_bos_token=True, tokenizer_class="LlamaTokenizerFast")
    plain = Tokenizer(text_model, False).encode("a b", 100)
    with LLM(folder) as llm:
        assert [result.prompt_token_ids for result in llm.generate(["a b", "<s>a b"])] == [[0, *plain]] * 2
        assert llm.chat([{"role": "user", "content": "a"}])[0].prompt_token_ids.count(0) == 1
        assert llm.tokenizer.encode("a b", 100, add_special=False) == plain


def test_an_end_token_that_only_the_tokenizer_names_stops(folder):
    edit_settings(folder, eos_token="~")
    with LLM(folder) as llm:
        (tilde,) = llm.tokenizer.encode("~", 100)
        params = [SamplingParams(logit_bias={tilde: 100}, ignore_eos=ignore) for ignore in (False, True)]
        results = llm.generate(["a", "a"], params)
        assert llm.engine.end_tokens[-1] == tilde
    assert [result.outputs[0].finish_reason for result in results] == ["stop", "length"]


@pytest.mark.parametrize("name", ["kimi_k2", "kimi_k25"])
def test_a_split_pattern_is_never_guessed(name, copy_of):
    folder = copy_of(name)
    ranks = [f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256)]
    (folder / "tiktoken.model").write_text("".join(ranks))
    settings = {"tokenizer_class": "TikTokenTokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(CheckpointError, match="no split pattern"):
        LLM(folder)
    edit_settings(folder, auto_map={"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]})
    with pytest.raises(CheckpointError, match="set trust_remote_code to let it run"):
        LLM(folder)


@pytest.mark.parametrize("model_type", ["gemma4", "glm5_next", "qwen3_5_moe", "qwen4_exp"])
def test_a_multimodal_folder_may_have_only_its_processors_template(model_type, folder):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": {}}))
    own, path = Tokenizer(folder, False).chat_template, folder / "chat_template.json"
    path.write_text(json.dumps({"chat_template": "{{ messages }}"}))
    assert Tokenizer(folder, False).chat_template == own
    (folder / "chat_template.jinja").unlink()
    assert Tokenizer(folder, False).chat_template == "{{ messages }}"


@pytest.mark.parametrize("text", ["{", "[]", "{}", '{"chat_template": 1}'])
def test_a_processors_broken_template_is_named(text, folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"chat_template\.json"):
        Tokenizer(folder, False)


@pytest.mark.parametrize("unit", ["a", " ", "é1 "])
@pytest.mark.parametrize("size", [1 << 19, 16 << 20])
def test_a_long_prompt_is_refused_from_little_of_it(unit, size, text_model, monkeypatch):
    """The tokens are long, as those of whitespace are in real vocabularies."""
    tokenizer, lengths = Tokenizer(text_model, False), []

    def encode(text, **_):
        lengths.append(len(text))
        return [5] * (len(text) // 64)

    monkeypatch.setattr(tokenizer._tokenizer, "encode", encode)
    with pytest.raises(InvalidArgumentError, match="the prompt is too long"):
        tokenizer.encode(unit * (size // len(unit)), 4096)
    assert sum(lengths) < 30_000
    assert len(tokenizer.encode(unit * (4096 * 64 // len(unit)), 4096)) >= 4095
