"""Text, streams, stop conditions and sampling, through LLM."""

import gc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from checkpoints import edit_config
from moiety import LLM, SamplingParams
from moiety.text.detokenizer import Detokenizer, StopChecker


@pytest.fixture(scope="module")
def llm(text_model):
    with LLM(text_model, data_parallel_size=2) as llm:
        yield llm


def complete(llm, **params):
    params = {"seed": 1, "max_tokens": 60, "ignore_eos": True} | params
    return llm.generate("Héllo", SamplingParams(**params))[0].outputs[0]


def test_a_stream_adds_up_to_the_whole(llm):
    whole = complete(llm)
    chunks = list(llm.stream("Héllo", SamplingParams(seed=1, max_tokens=60, ignore_eos=True)))
    assert [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids
    assert (
        "".join(chunk.text for chunk in chunks) == whole.text == llm.tokenizer.decode(whole.token_ids, True)
    )
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_stop_strings_and_tokens(llm):
    letters = dict.fromkeys(llm.tokenizer.encode("abcdefgh", 100), 30.0)
    whole = complete(llm, logit_bias=letters)
    stop = whole.text[20:23]
    at = whole.text.index(stop)
    cut = complete(llm, logit_bias=letters, stop=["never", stop], logprobs=0)
    assert (cut.text, cut.finish_reason, cut.stop_reason) == (whole.text[:at], "stop", stop)
    assert cut.token_ids == whole.token_ids[: at + 3]
    assert len(cut.logprobs) == at + 3
    assert (
        complete(llm, logit_bias=letters, stop=stop, include_stop_str_in_output=True).text
        == whole.text[: at + 3]
    )

    token = whole.token_ids[20]
    at = whole.token_ids.index(token)
    cut = complete(llm, logit_bias=letters, stop_token_ids=[token])
    assert (cut.text, cut.token_ids, cut.stop_reason) == (whole.text[:at], whole.token_ids[: at + 1], token)


def test_seeds(llm):
    assert complete(llm) == complete(llm)
    assert complete(llm, seed=-5) == complete(llm, seed=-5) != complete(llm)
    assert complete(llm, seed=None) != complete(llm, seed=None)
    samples = llm.generate("Héllo", SamplingParams(n=3, seed=1, max_tokens=60, ignore_eos=True))[0].outputs
    assert samples[0] == complete(llm)
    assert len({tuple(sample.token_ids) for sample in samples}) == 3


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({}, []),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.5}, [TopPLogitsWarper(0.5)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"top_k": 20, "top_p": 0.7}, [TopKLogitsWarper(20), TopPLogitsWarper(0.7)]),
    ],
)
def test_draws_follow_transformers_distribution(llm, params, warpers):
    draws = 4000
    scores = torch.from_numpy(llm.logits([7])) / 0.7
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores.softmax(1)[0].numpy() * draws
    settings = SamplingParams(n=draws, seed=0, temperature=0.7, max_tokens=1, **params)
    tokens = [output.token_ids[0] for output in llm.generate({"prompt_token_ids": [7]}, settings)[0].outputs]
    counts = np.bincount(tokens, minlength=len(expected))
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 2).all()


def test_penalties(llm):
    prompt = llm.tokenizer.encode("Héllo", 100)
    penalties = {"repetition_penalty": 1.3, "presence_penalty": -1.5, "frequency_penalty": 0.4}
    tokens = complete(llm, temperature=0, **penalties).token_ids
    logits = llm.logits(prompt + tokens, prompt_len=len(prompt))[len(prompt) - 1 :]
    assert len(set(tokens)) < len(tokens)
    for i, token in enumerate(tokens):
        history = torch.tensor([prompt + tokens[:i]])
        scores = RepetitionPenaltyLogitsProcessor(1.3)(history, torch.tensor(logits[i : i + 1]))[0].numpy()
        counts = np.bincount(np.array(tokens[:i], dtype=int), minlength=len(scores))
        assert (scores + 1.5 * (counts > 0) - 0.4 * counts).argmax() == token


def test_logprobs_are_the_models_own(llm):
    output = complete(llm, temperature=2.0, max_tokens=1, logprobs=3)
    expected = torch.from_numpy(llm.logits(llm.tokenizer.encode("Héllo", 100))[-1]).log_softmax(0)
    order = expected.argsort(descending=True).tolist()
    assert set(output.logprobs[0]) == {output.token_ids[0], *order[:3]}
    for token, entry in output.logprobs[0].items():
        assert (entry.logprob, entry.rank) == (
            pytest.approx(expected[token].item(), abs=1e-5),
            order.index(token) + 1,
        )


def test_chat_uses_the_template(llm):
    conversation = [{"role": "user", "content": "{{ 1 + 1 }}"}]
    one, two = llm.chat([conversation, conversation * 2])
    assert one.prompt == "<s>user: {{ 1 + 1 }};assistant:"
    assert one.prompt_token_ids.count(0) == 1
    assert two.prompt.count("user:") == 2


def test_generation_ends_at_the_context_limit(text_model):
    with LLM(text_model, max_model_len=20) as llm:
        output = complete(llm, max_tokens=None)
    assert (len(output.token_ids), output.finish_reason) == (20 - len("Héllo".encode()), "length")


def test_a_dropped_stream_is_cancelled(copy_of):
    folder = copy_of("mixtral")
    edit_config(folder, max_position_embeddings=100_000)
    with LLM(folder, max_num_seqs=1) as llm:
        stream = llm.stream({"prompt_token_ids": [3]}, SamplingParams(max_tokens=None, ignore_eos=True))
        next(stream)
        del stream
        gc.collect()
        llm.generate({"prompt_token_ids": [3]})  # Needs the one place that the stream had.
        assert llm.stats().generated_tokens < 50_000


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufffd"), max_size=12))
def test_detokenizer_never_splits_a_character(text):
    detokenizer = Detokenizer(lambda ids: bytes(ids).decode(errors="replace"), "prompt é".encode())
    assert [piece for byte in text.encode() if (piece := detokenizer.add(byte))] == list(text)


@given(
    st.lists(st.text("ab", max_size=4), max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
)
def test_stop_scanner_does_not_depend_on_the_cuts(pieces, stops):
    text = "".join(pieces)
    ends = [text[:end] for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    expected = min((ends[0].removesuffix(stop) for stop in stops), key=len) if ends else text
    scanner, seen = StopChecker(stops, include_stop=False), ""
    for piece in pieces:
        seen += "" if scanner.match else scanner.add(piece)
    assert seen + scanner.held == expected
