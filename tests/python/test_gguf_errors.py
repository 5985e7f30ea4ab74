"""Damaged GGUF files, and files of other things: each gets one line that names the file and its fault."""

import copy
import os
import struct

import numpy as np
import pytest

from gguf_files import convert, small_model
from moiety import LLM, CheckpointError
from moiety._core import read_gguf_metadata


@pytest.fixture(scope="module")
def original():
    return convert(small_model("glm4_moe"))


@pytest.fixture
def contents(original):
    return copy.deepcopy(original)


def assert_refused(path, words, named=None):
    with pytest.raises(CheckpointError) as refusal:
        LLM(path)
    message = str(refusal.value)
    assert words in message
    assert str(named or path) in message
    assert "config.json" not in message and "\n" not in message


def text(raw):
    return struct.pack("<Q", len(raw)) + raw


def header(*items, tensors=0, keys=1, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + b"".join(items)


def one_key(name, layout, *values):
    return header(text(name), struct.pack("<" + layout, *values))


def one_tensor(layout, *values):
    return header(text(b"w"), struct.pack("<" + layout, *values), tensors=1, keys=0)


def test_every_type_of_value_is_read(tmp_path):
    values = {0: ("B", 255), 1: ("b", -1), 2: ("H", 65535), 3: ("h", -2), 4: ("I", 2**32 - 1), 5: ("i", -3)}
    values |= {6: ("f", 0.5), 7: ("?", True), 10: ("Q", 2**64 - 1), 11: ("q", -(2**63)), 12: ("d", 0.1)}
    items = [text(b"%d" % kind) + struct.pack(f"<I{code}", kind, v) for kind, (code, v) in values.items()]
    items.append(
        text(b"texts") + struct.pack("<IIQ", 9, 8, 3) + text(b"\xff") + text(b"") + text("é".encode())
    )
    (tmp_path / "a.gguf").write_bytes(header(*items, keys=len(items), version=2))
    expected = {str(kind): value for kind, (_, value) in values.items()} | {"texts": ["\udcff", "", "é"]}
    assert read_gguf_metadata(tmp_path / "a.gguf") == expected


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is truncated: it ends within its header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"<!doctype html>", "is not a GGUF file: it starts with '<!do'"),
        (header(version=1), "is of GGUF version 1"),
        (header(version=3 << 24), "is big-endian"),
        (header(tensors=2**64 - 1), "18446744073709551615 as the number of tensors"),
        (header(keys=2**32), "4294967296 as the number of keys"),
        (header(struct.pack("<Q", 2**63)), "as the length of a name"),
        (one_key(b"k", "I", 13), "13 as the type of 'k'"),
        (one_key(b"k", "IQ", 8, 2**64 - 8), "as the length of a string of 'k'"),
        (one_key(b"k", "IIQ", 9, 10, 2**61), "as the number of items of 'k'"),
        (one_key(b"k", "IIQ", 9, 8, 2**24), "is truncated: it ends within its header"),
        (one_key(b"k", "IIQ", 9, 9, 1), "has arrays within the array 'k'"),
        (header(*[text(b"k") + bytes(5)] * 2, keys=2), "has the key 'k' twice"),
        (one_key(b"general.alignment", "II", 4, 0), "is not a power of two"),
        (one_key(b"split.count", "Ii", 5, -1), "split.count must be an integer from 0 to 4096"),
        (one_tensor("I", 5), "5 as the rank of 'w'"),
        (one_tensor("IQQ", 2, 2**32, 2**32), "4294967296 as the length of an axis of 'w'"),
        (one_tensor("IQIQ", 1, 1, 0, 2**64 - 32), "as the offset of 'w'"),
        (one_tensor("IQIQ", 1, 1, 0, 4), "'w' is not aligned to 32 bytes"),
        (header(keys=0), "general.architecture is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_header(data, words, tmp_path):
    (tmp_path / "a.gguf").write_bytes(data)
    assert_refused(tmp_path / "a.gguf", words)


def test_a_header_beyond_the_limit_is_not_read(tmp_path):
    (tmp_path / "a.gguf").write_bytes(one_key(b"k", "IQ", 8, 2**28))
    os.truncate(tmp_path / "a.gguf", 2**30)
    assert_refused(tmp_path / "a.gguf", "has a header above the limit of 256")


def test_a_cut_file(contents, tmp_path):
    path = contents.write(tmp_path / "a.gguf")
    size = path.stat().st_size
    os.truncate(path, size - 1)
    assert_refused(path, f"is truncated: it has {size - 1} bytes, and its tensors need {size}")


def test_faults_of_a_split_file(contents, tmp_path):
    contents.write(tmp_path / "a.gguf", tensors_per_part=20)
    first, second, third = sorted(tmp_path.iterdir())
    os.truncate(third, third.stat().st_size - 100)
    assert_refused(first, "is truncated", third)
    second.rename(third)
    assert_refused(first, "is missing: it is part 2 of 3", second)
    second.write_bytes(third.read_bytes())
    assert_refused(first, "says that it is part 2 of 3, unlike its name", third)
    (tmp_path / "b").mkdir()
    contents.write(tmp_path / "b" / "a.gguf", tensors_per_part=21)
    (tmp_path / "b" / third.name).rename(third)
    assert_refused(first, "they are not of one model")
    assert_refused(first.rename(tmp_path / "a.gguf"), "its name must end in -00001-of-00003.gguf")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"general.type": "mmproj"}, "is an mmproj file"),
        ({"general.type": "adapter"}, "is a LoRA adapter"),
        ({"general.type": "imatrix"}, "is an importance matrix"),
        ({"prism.hadamard.version": 1}, "has prism.hadamard keys"),
        ({".expert_count": None}, "only models with experts, and this one is dense"),
        ({".embedding_length": None}, "glm4moe.embedding_length is missing"),
        ({".embedding_length": 64}, "has shape [96], but the file's keys imply [64]"),
        ({".attention.head_count_kv": 4}, "_kv is 4, but it must divide glm4moe.attention.head_count = 6"),
        ({".attention.head_count_kv": [2, 2, 1]}, "_kv is [2,2,1], but moiety needs the same value"),
        ({".attention.causal": False}, "glm4moe.attention.causal is false, but moiety supports only 1"),
        (
            {".attention.value_length": 16},
            "glm4moe.attention.value_length is 16, but moiety supports only 32",
        ),
        ({".expert_gating_func": 1}, "glm4moe.expert_gating_func is 1, but moiety supports only sigmoid"),
        ({".rope.freq_base": float("nan")}, "glm4moe.rope.freq_base is 'nan', but it must be a finite"),
        ({".rope.scaling.type": "longrope"}, "glm4moe.rope.scaling.type is 'longrope'"),
        ({".attn_logit_softcapping": 50.0}, "has the key 'glm4moe.attn_logit_softcapping'"),
        ({".rope.dimension_sections": [0] * 70_000}, "more than the limit of 65536 values"),
    ],
)
def test_a_key_that_is_refused(keys, words, contents, tmp_path):
    contents.keys |= {"glm4moe" * key.startswith(".") + key: value for key, value in keys.items()}
    contents.keys = {key: value for key, value in contents.keys.items() if value is not None}
    assert_refused(contents.write(tmp_path / "a.gguf"), words)


def test_an_unknown_architecture(contents, tmp_path):
    contents.architecture, contents.keys = "dbrx", {"dbrx.expert_count": 16}
    assert_refused(contents.write(tmp_path / "a.gguf"), "is 'dbrx', but moiety supports only deepseek2, ")


@pytest.mark.parametrize(
    "name", ["token_embd.weight", "blk.1.attn_k.bias", "blk.2.ffn_up_exps.weight", "blk.1.exp_probs_b.bias"]
)
def test_a_missing_tensor_has_its_own_name(name, contents, tmp_path):
    del contents.tensors[name]
    assert_refused(contents.write(tmp_path / "a.gguf"), f"tensor {name} is missing")


def test_a_tensor_that_would_go_unread(contents, tmp_path):
    contents.tensors["blk.1.attn_sinks.weight"] = np.ones(6, np.float32), "F32"
    assert_refused(contents.write(tmp_path / "a.gguf"), "has the tensor 'blk.1.attn_sinks.weight', which")


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (35, "has the type TQ2_0, which moiety does not support"),
        (139, "has ik_llama.cpp's type IQ4_K, which"),
        (77, "has the unknown type 77, which"),
        (26, "has the type I32, which"),
        (12, "has rows that are not whole Q4_K blocks"),
    ],
)
def test_a_type_that_is_refused(kind, words, contents, tmp_path):
    path = contents.write(tmp_path / "a.gguf")
    data = bytearray(path.read_bytes())
    name = b"blk.1.attn_q.weight"
    struct.pack_into("<I", data, data.index(name) + len(name) + struct.calcsize("<IQQ"), kind)
    path.write_bytes(data)
    assert_refused(path, f"tensor {name.decode()} {words}")
