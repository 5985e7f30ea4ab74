"""Building a tokenizer from the metadata of a GGUF file."""

import re
import reprlib
from collections.abc import Callable, Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from moiety.text.gguf_splits import SPLITS

Metadata = Mapping[str, Any]
Value = TypeVar("Value")

_TEMPLATE = "tokenizer.chat_template"
_SPACE = "\u2581"  # SentencePiece's.
_LONGEST_PIECE = 512  # SentencePiece trains none longer. It bounds the search for merges.

# The converter calls a token "control" by its look, and Gemma's markers anything but that. These two patterns
# restore the publishers' choice, which decides what `skip_special_tokens` leaves in a reply.
_SHOWN = re.compile("<\uff5ctool.+\uff5c>" r"|<\|tool_calls?_\w+\|>|</?think>")
_GEMMA_SPECIAL = re.compile(r"<\|[^<>]+>|<[^<>]+\|>|<(bos|eos|pad|unk|mask)>")


class _Kind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


def has_vocabulary(metadata: Metadata) -> bool:
    return metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")


def read_tokenizer(metadata: Metadata, substitute: Path) -> dict[str, Any]:
    """The keywords of transformers' tokenizer for a file. Raises ValueError if the file's cannot be built.

    `substitute` is a tokenizer.json. If it exists, it stands in for a tokenizer that moiety does not know.
    """
    try:
        core = _build(metadata, *_tokens_and_kinds(metadata))
    except ValueError:
        if not substitute.is_file():
            raise
        core = Tokenizer.from_file(str(substitute))
        # A folder may hold the files of many models.
        check_same_tokens(metadata, core.id_to_token, f"moiety cannot build it, and {substitute}")

    adds_start = _single(metadata, "add_bos_token", bool, metadata["tokenizer.ggml.model"] != "gpt2")
    start, end = (_named_token(metadata, name, core) for name in ("bos_token_id", "eos_token_id"))
    # A model with no BOS token may get the id of an ordinary word for one, which must not become special.
    if not adds_start and start not in {token.content for token in core.get_added_tokens_decoder().values()}:
        start = None
    return {
        "tokenizer_object": core,
        "bos_token": start,
        "eos_token": end,
        "add_bos_token": adds_start and start is not None,
        "add_eos_token": _single(metadata, "add_eos_token", bool, False) and end is not None,
        "chat_template": _chat_templates(metadata),
    }


def check_same_tokens(metadata: Metadata, token_of: Callable[[int], str | None], name: str) -> None:
    """Raise ValueError unless another tokenizer has the ordinary tokens of a file, if that lists any."""
    if not has_vocabulary(metadata):
        return
    for number, (token, kind) in enumerate(zip(*_tokens_and_kinds(metadata), strict=True)):
        if kind == _Kind.NORMAL and token_of(number) != token:
            raise ValueError(f"{name} is another model's: token {number} differs")


def _tokens_and_kinds(metadata: Metadata) -> tuple[list[str], list[int]]:
    tokens = _array(metadata, "tokens", str)
    return tokens, _array(metadata, "token_type", int, [_Kind.NORMAL.value] * len(tokens))


def _single(metadata: Metadata, name: str, kind: type, default: Value) -> Value:
    value: Value = metadata.get(f"tokenizer.ggml.{name}", default)
    if value is not default and type(value) is not kind:
        raise ValueError(f"tokenizer.ggml.{name} is {reprlib.repr(value)}, but it must be a {kind.__name__}")
    return value


def _array(
    metadata: Metadata, name: str, kind: type[Value], default: list[Value] | None = None
) -> list[Value]:
    """An array that is not empty. One with a default has an item for each token, as the default has."""
    items = metadata.get(f"tokenizer.ggml.{name}", default)
    if not isinstance(items, list) or not items or type(items[0]) is not kind:
        raise ValueError(f"tokenizer.ggml.{name} is missing, or no array of {kind.__name__}")
    if default and len(items) != len(default):
        raise ValueError(f"tokenizer.ggml.{name} has {len(items)} items for {len(default)} tokens")
    return items


def _named_token(metadata: Metadata, name: str, core: Tokenizer) -> str | None:
    number: int | None = _single(metadata, name, int, None)
    if number is None or number in (-1, 2**32 - 1):  # Some writers' way to say that there is none.
        return None
    token: str | None = core.id_to_token(number) if 0 <= number < 2**32 else None
    if token is None:
        raise ValueError(f"tokenizer.ggml.{name} is {number}, which is no token")
    return token


def _chat_templates(metadata: Metadata) -> str | dict[str, str] | None:
    """The chat template, or several by their names, as transformers keeps them."""
    templates = {}
    for key, template in metadata.items():
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."):
            if not isinstance(template, str):
                raise ValueError(f"{key} is not a string")
            templates[key[len(_TEMPLATE) + 1 :] or "default"] = template
    return templates if templates.keys() - {"default"} else templates.get("default")


def _build(metadata: Metadata, tokens: list[str], kinds: list[int]) -> Tokenizer:
    vocabulary = _vocabulary(tokens, kinds)
    model = metadata["tokenizer.ggml.model"]
    if model == "gpt2":
        core = _byte_level(metadata, vocabulary)
    elif model == "llama":
        scores = _array(metadata, "scores", float, [0.0] * len(tokens))
        merges = _merges_by_score(vocabulary, scores, kinds)
        core = _sentencepiece(vocabulary, merges, _single(metadata, "add_space_prefix", bool, True))
    elif model == "gemma4":
        core = _sentencepiece(vocabulary, _merges(metadata), adds_space=False)
        kinds = [
            _Kind.CONTROL if _GEMMA_SPECIAL.fullmatch(token) else kind
            for token, kind in zip(tokens, kinds, strict=True)
        ]
    else:
        raise ValueError(f"moiety does not know its kind, {reprlib.repr(model)}")
    core.add_tokens(
        [
            AddedToken(
                token, normalized=False, special=kind != _Kind.USER_DEFINED and not _SHOWN.fullmatch(token)
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)
        ]
    )
    return core


def _vocabulary(tokens: list[str], kinds: list[int]) -> dict[str, int]:
    """Each token's id. The names that pad the list to the embedding's size are left out, and have no text."""
    count = len(tokens)
    while count and kinds[count - 1] == _Kind.UNUSED:
        count -= 1
    vocabulary: dict[str, int] = {}
    for number, token in enumerate(tokens[:count]):
        if vocabulary.setdefault(token, number) != number:
            raise ValueError(f"the tokens {vocabulary[token]} and {number} are both {reprlib.repr(token)}")
        try:
            token.encode()
        except UnicodeEncodeError:
            raise ValueError(f"token {number} is not UTF-8") from None
    return vocabulary


def _merges(metadata: Metadata) -> list[tuple[str, str]]:
    """The file's merges. Each is two tokens with a space between them."""
    return [(left, right) for left, _, right in (m.partition(" ") for m in _array(metadata, "merges", str))]


def _merges_by_score(
    vocabulary: dict[str, int], scores: list[float], kinds: list[int]
) -> list[tuple[str, str]]:
    """The merges of SentencePiece, which joins the two neighbours that make the token with the best score."""

    def rank(merge: tuple[str, str]) -> tuple[float, int, int]:
        token = "".join(merge)
        number = vocabulary[token]
        # Runs of spaces share the worst score, so the leftmost one grows. Other ties, as in a file whose
        # scores are all the same, go to the token that was learnt first.
        return -scores[number], number if token.strip(_SPACE) else len(scores), -len(merge[0])

    merges = [
        (token[:cut], token[cut:])
        for token, number in vocabulary.items()
        if kinds[number] == _Kind.NORMAL and len(token) <= _LONGEST_PIECE
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return sorted(merges, key=rank)


def _bpe(vocabulary: dict[str, int], merges: list[tuple[str, str]], **options: Any) -> Tokenizer:
    # Checked here, since the library panics if a merge is longer than every token.
    for left, right in merges:
        if left not in vocabulary or right not in vocabulary or left + right not in vocabulary:
            raise ValueError(
                f"the merge of {reprlib.repr(left)} and {reprlib.repr(right)} has an unknown token"
            )
    return Tokenizer(models.BPE(vocabulary, merges, **options))


def _byte_level(metadata: Metadata, vocabulary: dict[str, int]) -> Tokenizer:
    name = _single(metadata, "pre", str, "")
    if name not in SPLITS:
        raise ValueError(
            f"moiety does not know the split pattern {reprlib.repr(name)}"
            if name not in ("", "default")
            else "the file does not name its split pattern"
        )
    split = SPLITS[name]
    core = _bpe(vocabulary, _merges(metadata), ignore_merges=split.whole_words)
    if split.composes:
        core.normalizer = normalizers.NFC()
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    return core


def _sentencepiece(vocabulary: dict[str, int], merges: list[tuple[str, str]], adds_space: bool) -> Tokenizer:
    """BPE over characters, with no words. A character that is no token falls back to its bytes."""
    core = _bpe(vocabulary, merges, byte_fallback=True)
    core.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first" if adds_space else "never", split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if adds_space else steps)
    return core
