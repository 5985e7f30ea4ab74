"""The tokenizer and chat template in a GGUF file, against transformers' and tiktoken's own."""

import functools
import json
import shutil

import pytest
import tiktoken
import tokenizers
import transformers
from tiktoken_ext import openai_public
from tokenizers import models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from gguf_files import Contents, convert, small_model
from moiety import LLM, CheckpointError, InvalidArgumentError, SamplingParams
from moiety.server.settings import read_sampling_defaults
from moiety.text.detokenizer import Detokenizer
from moiety.text.grammar import GrammarMatcher, StructuredOutputsParams
from moiety.text.tokenizer import Tokenizer, find_tokenizer
from server_process import Server

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
TEXTS = [
    "The fox doesn't jump; WE'LL see camelCaseHTTPServer, I'VE said.",
    "Быстрая лиса, Ελληνικά, 敏捷的狐狸2024年abc中文ABC。カタカナとひらがな 다람쥐",
    "الثعلب ١٢٣٤ तेज़ भूरी लोमड़ी สุนัขจิ้งจอก cafe\u0301 A\u030a 👩\u200d👧 ❤️ x² ½",
    "1 12 1234567 3.14159 a  b   3\t\td \u00a0e\u3000f\r\n\r\n  \n g   ",
    "def f(x):\n    return x**2  # sq\n\n\nif (a<=b) {\n\t\tgo();//c\n}\n/* x */\n/p",
]


def in_full(keys):
    """A key with no dot is one of tokenizer.ggml, and None leaves it out."""
    names = {key: key if "." in key else f"tokenizer.ggml.{key}" for key in keys}
    return {names[key]: value for key, value in keys.items() if value is not None}


def write_vocabulary(path, keys):
    return Contents("llama", in_full(keys), {}).write(path)


@pytest.fixture
def load(tmp_path):
    return lambda keys: Tokenizer(write_vocabulary(tmp_path / "model.gguf", keys), False)


@functools.cache
def train(is_byte_level):
    """(tokens, merges), learnt with no splitting, so that a wrong cut changes a text's tokens."""
    core = tokenizers.Tokenizer(models.BPE())
    if is_byte_level:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
        options = {"limit_alphabet": 60}
    core.train_from_iterator(TEXTS, trainers.BpeTrainer(max_token_length=9, show_progress=False, **options))
    model = json.loads(core.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), list(map(tuple, model["merges"]))


def byte_level(pre="qwen2", added=(("<|endoftext|>", CONTROL),), **changes):
    tokens, merges = train(True)
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*tokens, *(token for token, _ in added)],
        "token_type": [NORMAL] * len(tokens) + [kind for _, kind in added],
        "merges": list(map(" ".join, merges)),
        "eos_token_id": len(tokens),
    } | changes


def with_byte_fallback(model, special, kinds, **changes):
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *train(False)[0]]
    kinds = [*kinds, *[BYTE] * 256, *[NORMAL] * len(train(False)[0])]
    return {
        "model": model,
        "tokens": tokens,
        "token_type": kinds,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | changes


def mixtral(**changes):
    keys = with_byte_fallback("llama", ["<unk>", "<s>", "</s>"], [UNKNOWN, CONTROL, CONTROL])
    return keys | {"scores": [-float(number) for number in range(len(keys["tokens"]))]} | changes


def gemma():
    special = ["<pad>", "<bos>", "<turn|>", "<eos>", "<|channel>", "<unk>", "<mask>"]
    kinds = [CONTROL, CONTROL, CONTROL, NORMAL, USER_DEFINED, CONTROL, CONTROL]
    return with_byte_fallback("gemma4", special, kinds, merges=list(map(" ".join, train(False)[1])))


def ids_of(keys):
    return {token: number for number, token in enumerate(keys["tokens"])}


def encode(tokenizer, text, add_special=True):
    return tokenizer.encode(text, 1000, add_special)


@pytest.mark.parametrize(
    ("pre", "publisher"),
    [
        ("gpt-2", "GPT2Tokenizer"),
        ("refact", "GPT2Tokenizer"),
        ("olmo", "GPTNeoXTokenizer"),
        ("qwen2", "Qwen2Tokenizer"),
        ("qwen35", "Qwen3_5Tokenizer"),
    ],
)
def test_tokens_are_those_of_the_publishers_class(pre, publisher, load):
    keys = byte_level(pre)
    own, expected = load(keys), getattr(transformers, publisher)(vocab=ids_of(keys), merges=train(True)[1])
    for text in [*TEXTS, "<|endoftext|>".join(TEXTS)]:
        assert encode(own, text) == expected.encode(text)


def test_gpt_oss_has_tiktokens_tokens(load, monkeypatch):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})
    pattern = openai_public.o200k_base()["pat_str"]
    # tiktoken joins any two neighbours that make a token, and the merges must say the same.
    tokens, byte_of = [*train(True)[0], "ĠDoesn't"], {char: byte for byte, char in bytes_to_unicode().items()}
    known = set(tokens)
    merges = [f"{t[:i]} {t[i:]}" for t in tokens for i in range(len(t)) if {t[:i], t[i:]} <= known]
    ranks = {bytes(map(byte_of.get, token)): rank for rank, token in enumerate(tokens)}
    expected = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    own = load({"model": "gpt2", "pre": "gpt-4o", "tokens": tokens, "merges": merges})
    for text in [*TEXTS, "it Doesn't"]:
        assert encode(own, text) == expected.encode(text)
    assert encode(own, " Doesn't") == [len(tokens) - 1]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("deepseek-llm", "It|'|s| camelCase| |中文|abc|かな|。|1|2|3|4| (|x|);|\n|/|e|\u0301|  "),
        ("deepseek-v3 joyai-llm", "It|'s| camelCase| |中文|abc|かな|。|123|4| (|x|);\n|/e|\u0301|  "),
        ("glm4 glm5", "It|'s| camelCase| 中文abcかな|。|123|4| (|x|);\n|/e|\u0301|  "),
        ("kimi-k2", "It's| camel|Case| |中文|abcかな|。|123|4| (|x|);\n|/e\u0301|  "),
        ("minimax-m2", "It's| camel|Case| 中文abcかな|。|123|4| (|x|);\n/|é|  "),
    ],
)
def test_words_are_cut_as_the_publishers_pattern_cuts_them(names, words, load):
    text = "It's camelCase 中文abcかな。1234 (x);\n/e\u0301  "
    for name in names.split():
        core = load(byte_level(name))._tokenizer.backend_tokenizer
        pieces = core.pre_tokenizer.pre_tokenize_str(
            core.normalizer.normalize_str(text) if core.normalizer else text
        )
        assert [core.decoder.decode([piece]) for piece, _ in pieces] == words.split("|")


@pytest.mark.parametrize(("pre", "is_whole"), [("glm4", True), ("kimi-k2", True), ("deepseek-v3", False)])
def test_a_word_that_no_merges_reach_is_one_token_where_the_publisher_says_so(pre, is_whole, load):
    keys = byte_level(pre, added=[("</s>", CONTROL), ("zebra", NORMAL)])
    assert (encode(load(keys), "zebra") == [ids_of(keys)["zebra"]]) == is_whole


@pytest.mark.parametrize("has_scores", [True, False])
def test_mixtral_has_the_tokens_of_llamas_class(has_scores, load):
    keys = mixtral() if has_scores else mixtral(scores=None)
    own = load(keys)
    expected = transformers.LlamaTokenizer(vocab=ids_of(keys), merges=train(False)[1])
    for text in [*TEXTS, "</s>".join(TEXTS)]:
        assert encode(own, text) == [1, *expected.encode(text, add_special_tokens=False)]
        assert own.decode(encode(own, text, add_special=False)) == text


def test_scores_decide_the_merges_and_a_run_of_spaces_grows_from_the_left(load):
    scores = {"bc": -2.0, "ab": -1.0, "▁▁": -1e9, "▁▁▁": -1e9, "▁▁▁▁": -1e9, **dict.fromkeys("abc▁", -3.0)}
    own = load(
        {"model": "llama", "tokens": [*scores], "scores": [*scores.values()], "add_space_prefix": False}
    )
    assert [own.piece(token) for token in encode(own, "abc     ")] == ["ab", "c", "    ", " "]


def test_gemma_has_the_tokens_of_its_class_and_its_markers_are_special(load):
    keys = gemma()
    own = load(keys)
    expected = transformers.GemmaTokenizer(
        vocab=ids_of(keys), merges=train(False)[1], extra_special_tokens=["<turn|>", "<|channel>"]
    )
    for text in [*TEXTS, " <|channel> a<eos> b<turn|>\n\n"]:
        assert encode(own, text) == [1, *expected.encode(text, add_special_tokens=False)]
        assert own.decode(encode(own, text, add_special=False)) == text
    assert own.special_tokens == set(expected.all_special_ids)


@pytest.mark.parametrize("make", [byte_level, mixtral, gemma])
def test_streaming_and_grammars_know_every_tokens_bytes(make, load):
    keys = make()
    own, text = load(keys), "The лиса 🦊 said"
    ids = encode(own, text, add_special=False)
    stream = Detokenizer(own.decode, [])
    assert "".join(map(stream.add, ids)) == text
    vocabulary = own.vocabulary(len(keys["tokens"]) + 5, [own.end_token])
    matcher = GrammarMatcher.start(vocabulary, StructuredOutputsParams(regex=f" ?{text}"))
    for token in ids:
        assert not matcher.allowed[own.end_token // 8] >> own.end_token % 8 & 1
        matcher.advance(token)
    assert matcher.complete


def test_added_tokens_match_whole_and_only_control_tokens_are_skipped(load):
    shown = [("<tool_call>", USER_DEFINED), ("    ", USER_DEFINED), ("<think>", CONTROL)]
    shown += [("<|tool_call_begin|>", CONTROL), ("<\uff5ctool▁sep\uff5c>", CONTROL)]
    keys = byte_level(added=[("<|im_end|>", CONTROL), ("<|tool_call|>", CONTROL), *shown, ("[PAD9]", UNUSED)])
    own, first = load(keys), keys["eos_token_id"]
    ids = encode(own, "".join(keys["tokens"][first:-1]))
    assert ids == list(range(first, len(keys["tokens"]) - 1))
    assert own.decode([*ids, ids[-1] + 1], skip_special=True) == "".join(token for token, _ in shown)


def test_bos_and_eos_are_added_as_the_file_says(load):
    keys = byte_level(added=[("</s>", CONTROL), ("<s>", CONTROL)])
    end, (letter,) = keys["eos_token_id"], encode(load(keys), "a")
    keys["bos_token_id"] = start = end + 1
    assert encode(load(keys), "a") == [letter]
    own = load(keys | {"add_bos_token": True, "add_eos_token": True})
    assert encode(own, "a") == encode(own, "<s>a") == [start, letter, end]
    assert encode(own, "a", add_special=False) == [letter]
    assert 1 not in encode(load(mixtral(add_bos_token=False)), "a")
    for none in (letter, 2**32 - 1):
        assert load(keys | {"bos_token_id": none}).special_tokens == {start, end}


def test_the_template_for_tools_is_chosen_and_templates_run_in_the_sandbox(load):
    messages = [{"role": "user", "content": "Hi"}]
    plain = {"tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"}
    own = load(mixtral(**plain, **{"tokenizer.chat_template.tool_use": "{{ tools[0].name }}"}))
    assert own.render_chat(messages, {}) == load(mixtral(**plain)).render_chat(messages, {}) == "<s>Hi</s>"
    assert own.render_chat(messages, {"tools": [{"name": "wait"}]}) == "wait"
    assert not load(mixtral()).has_chat_template
    with pytest.raises(InvalidArgumentError, match="unsafe"):
        load(mixtral(**{"tokenizer.chat_template": "{{ messages.__class__.__name__ }}"})).render_chat(
            messages, {}
        )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pre": "falcon"}, "does not know the split pattern 'falcon'"),
        ({"pre": None}, "does not name its split pattern"),
        ({"pre": "default"}, "does not name its split pattern"),
        ({"model": "t5"}, "does not know its kind, 't5'"),
        ({"tokens": [1, 2]}, "tokens is missing, or no array of str"),
        ({"token_type": [1]}, "token_type has 1 items for"),
        ({"tokens": ["a", "a"], "token_type": None}, "tokens 0 and 1 are both 'a'"),
        ({"tokens": [b"a", b"\xff"], "token_type": None}, "token 1 is not UTF-8"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["a " + "b" * 99]}, "has an unknown token"),
        ({"eos_token_id": 99999}, "eos_token_id is 99999, which is no token"),
        ({"add_bos_token": "yes"}, "add_bos_token is 'yes'"),
        ({"tokenizer.chat_template": 1}, "chat_template is not a string"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_is_refused_with_the_way_out(changes, words, load):
    with pytest.raises(CheckpointError, match=rf"model\.gguf cannot be loaded: .*{words}.*--tokenizer$"):
        load(byte_level() | changes)


def test_a_tokenizer_json_beside_the_file_stands_in_only_if_it_is_needed_and_fits(load, tmp_path):
    keys = byte_level("unheard-of", **{"tokenizer.chat_template": "{{ eos_token }}"})
    publisher = transformers.GPT2Tokenizer(vocab=ids_of(keys), merges=train(True)[1])
    publisher.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    own = load(keys)
    assert encode(own, TEXTS[3]) == publisher.encode(TEXTS[3]) != encode(load(byte_level("qwen2")), TEXTS[3])
    assert own.render_chat([{"role": "user"}], {}) == "<|endoftext|>"
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is another model's"):
        load(keys | {"tokens": keys["tokens"][::-1]})
    bare = write_vocabulary(tmp_path / "bare.gguf", {"model": "none"})
    assert find_tokenizer(bare) == tmp_path
    (tmp_path / "tokenizer.json").unlink()
    assert find_tokenizer(bare) is None


def test_a_checkpoint_takes_another_tokenizer(written, text_model, tmp_path):
    file = write_vocabulary(tmp_path / "other.gguf", {"model": "llama", "tokens": ["▁", "a", "▁a"]})
    with LLM(text_model, tokenizer=file) as llm:
        assert llm.generate("a")[0].prompt_token_ids == [2]
    (folder := tmp_path / "text only").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(text_model / name, folder)
    with LLM(written("mixtral")[0], tokenizer=folder) as llm:
        assert llm.chat_prompt([{"role": "user", "content": "Hi"}])["prompt"] == "<s>user: Hi;assistant:"
    with pytest.raises(CheckpointError, match="which has no tokenizer"):
        LLM(text_model, tokenizer=written("mixtral")[0])


HELLO = [{"role": "user", "content": "Hi"}]
CHAT = byte_level(
    added=[
        ("<|endoftext|>", CONTROL),
        ("<|im_end|>", CONTROL),
        ("<|end|>", CONTROL),
        ("<tool_call>", USER_DEFINED),
    ]
) | {
    "tokenizer.chat_template": "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}",
    "tokenizer.chat_template.tool_use": "{{ tools | tojson }}<tool_call>{{ messages | join }}",
    "general.sampling.temp": 0.6,
    "general.sampling.top_k": 3,
    "general.sampling.top_p": 0.95,
    "general.sampling.penalty_repeat": 1.1,
}
DEFAULTS = {"temperature": 0.6, "top_k": 3, "top_p": 0.95, "repetition_penalty": 1.1}


@pytest.fixture(scope="module")
def write_model(tmp_path_factory):
    weights = convert(small_model("qwen3_moe", vocab_size=len(CHAT["tokens"]) + 3))

    def write(keys):
        contents = Contents(weights.architecture, weights.keys | in_full(keys), weights.tensors)
        return contents.write(tmp_path_factory.mktemp("gguf") / "model.gguf")

    return write


def test_a_reply_ends_at_the_markers_that_only_generation_config_would_name(write_model):
    with LLM(write_model(CHAT)) as llm:
        ids = ids_of(CHAT)
        for marker, reason in [("<|endoftext|>", "stop"), ("<|im_end|>", "stop"), ("<|end|>", "length")]:
            (result,) = llm.chat(HELLO, SamplingParams(logit_bias={ids[marker]: 100}))
            assert result.outputs[0].finish_reason == reason
        assert result.prompt_token_ids == [*encode(llm.tokenizer, "Hi"), ids["<|im_end|>"]]
        assert read_sampling_defaults(llm) == DEFAULTS


def test_the_server_chats_and_calls_tools_from_the_file_alone(write_model):
    file = write_model(CHAT)
    tool = {"name": "wait", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
    with LLM(file) as llm, Server(file) as server:
        (expected,) = llm.chat(HELLO, SamplingParams(seed=3, **DEFAULTS))

        def reply(**fields):
            answer = server.json("/v1/chat/completions", {"messages": HELLO, "seed": 3, **fields})
            return answer["choices"][0]["message"]

        assert reply(max_tokens=16)["content"] == expected.outputs[0].text
        message = reply(tools=[{"function": tool}], tool_choice={"function": {"name": "wait"}})
        assert [call["function"]["name"] for call in message["tool_calls"]] == ["wait"]


def test_a_model_with_an_unknown_pattern_runs_with_another_tokenizer_or_none(write_model):
    file = write_model(CHAT | {"pre": "unheard-of", "general.sampling.top_p": 7.0})
    with pytest.raises(CheckpointError, match=r"'unheard-of'.*--tokenizer"):
        LLM(file)
    with LLM(file, tokenizer=write_model(CHAT)) as llm:
        assert llm.chat_prompt(HELLO)["prompt_token_ids"][-1] == ids_of(CHAT)["<|im_end|>"]
        with pytest.raises(CheckpointError, match=r"model\.gguf: top_p.*--generation-config"):
            read_sampling_defaults(llm)
    other = write_model(CHAT | {"tokens": [*CHAT["tokens"][1::-1], *CHAT["tokens"][2:]]})
    with pytest.raises(CheckpointError, match=r"tokenizer '.*' is another model's: token 0 differs"):
        LLM(file, tokenizer=other)
    with LLM(file, skip_tokenizer_init=True) as llm:
        assert llm.tokenizer is None
