"""Tokenization and chat templates, through the checkpoint's own tokenizer."""

import codecs
import functools
import inspect
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer

from moiety._core import CheckpointError, InvalidArgumentError, read_gguf_metadata
from moiety.text import budget, gguf_tokenizer

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json")
# Qwen4's own tokenizer and chat encoding are code. This folder has them as plain files.
_PLAIN_FOLDER = "tokenizer-compat"
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NEEDS_TRUST = "it is code that comes with the model; set trust_remote_code to let it run"

# A long text's tokens are first counted in pieces of this many characters. A cut may add a few tokens.
_PIECE_LENGTH = 1 << 13
_TOKENS_PER_CUT = 8

MAX_TRUNCATED_TOKENS = 1 << 20
"""The longest text, in tokens, from which `truncate_prompt_tokens` takes the end."""


def is_too_long(error: Exception) -> bool:
    """Whether a prompt was refused for its length, here or by the engine."""
    return str(error).startswith("the prompt is too long")


class TemplateRefusal(InvalidArgumentError):
    """The chat template cannot show a conversation as it is."""


def max_prompt_bytes(max_tokens: int) -> int:
    """The longest text that is tokenized. Tokens can be so long that a limit on them bounds no work."""
    return max(16 * max_tokens, 1 << 20)


def _tokenizer_folder(model: Path) -> Path:
    is_apart = not (model / "tokenizer.json").exists() and (model / _PLAIN_FOLDER / "tokenizer.json").exists()
    return model / _PLAIN_FOLDER if is_apart else model


def has_tokenizer(folder: Path) -> bool:
    return any(os.path.lexists(_tokenizer_folder(folder) / name) for name in _VOCABULARY_FILES)


def find_tokenizer(model: Path) -> Path | None:
    """The folder or GGUF file that has a model's tokenizer. A file with none may have one beside it."""
    if not model.is_file():
        return model if has_tokenizer(model) else None
    if gguf_tokenizer.has_vocabulary(read_gguf_metadata(model)):
        return model
    return model.parent if model.with_name("tokenizer.json").is_file() else None


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def decode_text(data: bytes) -> str:
    """Decode a text file as editors save it: UTF-8, or UTF-16 with a byte order mark."""
    return data.decode(
        "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    )


@contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """The folder, or a view of it with the marks removed: transformers refuses files that have one."""
    texts = {}
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        if path.is_file() and (data := path.read_bytes()).startswith(_BYTE_ORDER_MARKS):
            texts[path.name] = decode_text(data)
    if not texts:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="moiety-") as view:
        for path in folder.absolute().iterdir():
            if path.name in texts:
                Path(view, path.name).write_text(texts[path.name], encoding="utf-8")
            else:
                Path(view, path.name).symlink_to(path)
        yield Path(view)


def _quieten_transformers() -> None:
    """Silence the warning, on import, that torch is missing: moiety does not need torch."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def _check_split_is_known(folder: Path, settings: Mapping[str, Any], trust_remote_code: bool) -> None:
    """Raise if only the model's own code knows how to split text. transformers would guess, and wrongly."""
    if (folder / "tokenizer.json").exists():
        return
    classes = settings.get("auto_map") or {}
    has_code = "AutoTokenizer" in classes if isinstance(classes, Mapping) else True
    if has_code and not trust_remote_code:
        raise ValueError(_NEEDS_TRUST)
    if not has_code and (folder / "tiktoken.model").exists():
        raise ValueError(
            "tiktoken.model has no split pattern, and tokenizer_config.json names no code with one"
        )


def _other_template(model: Path) -> str | None:
    """A chat template in a file that transformers' tokenizers do not read, such as a processor's."""
    for path in filter(
        Path.is_file, [model / "chat_template.json", model / _PLAIN_FOLDER / "chat_template.jinja"]
    ):
        try:
            text = decode_text(path.read_bytes())
            template = json.loads(text)["chat_template"] if path.suffix == ".json" else text
        except (OSError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise CheckpointError(f"the chat template cannot be read from {path}: {error!r:.300}") from None
        if not isinstance(template, str):
            raise CheckpointError(f"{path} must have one template, as a string")
        return template
    return None


def check_template_syntax(template: str, source: str) -> None:
    """Raise unless a chat template compiles. `source` names it in the error."""
    _quieten_transformers()
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=template)
    except TemplateSyntaxError as error:
        raise InvalidArgumentError(
            f"{source} is broken at line {error.lineno}: {first_line(error)}"
        ) from None


def _load_folder(folder: Path, trust_remote_code: bool) -> tuple[Any, Mapping[str, Any]]:
    """A folder's tokenizer, and the settings that it was made from."""
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    try:
        with _without_byte_order_marks(_tokenizer_folder(folder)) as clean:
            settings = get_tokenizer_config(clean)
            _check_split_is_known(clean, settings, trust_remote_code)
            # transformers would read the config of a model that it does not know, and trip over it.
            known = PreTrainedConfig.get_config_dict(clean)[0].get("model_type") in CONFIG_MAPPING
            tokenizer = AutoTokenizer.from_pretrained(
                clean, config=None if known else PreTrainedConfig(), trust_remote_code=trust_remote_code
            )
    except Exception as error:  # transformers and tokenizers raise exceptions of every kind.
        reason = _NEEDS_TRUST if "trust_remote_code" in str(error) else first_line(error)
        raise CheckpointError(f"the tokenizer in {folder} cannot be loaded: {reason}") from error
    tokenizer.chat_template = tokenizer.chat_template or _other_template(folder)
    return tokenizer, settings


def _load_gguf(file: Path) -> tuple[Any, Mapping[str, Any]]:
    """A GGUF file's tokenizer, and the settings that it was made from."""
    from transformers import PreTrainedTokenizerFast

    metadata = read_gguf_metadata(file)
    try:
        settings = gguf_tokenizer.read_tokenizer(metadata, file.with_name("tokenizer.json"))
        # `Tokenizer.encode` adds the BOS token, and only to a text that lacks it.
        return PreTrainedTokenizerFast(**settings | {"add_bos_token": False}), settings
    except Exception as error:  # tokenizers raises plain Exceptions.
        raise CheckpointError(
            f"the tokenizer in {file} cannot be loaded: {first_line(error)}; "
            "name the original model's folder or hub id with --tokenizer"
        ) from error


class Tokenizer:
    """A Hugging Face tokenizer and its chat template, from a folder or a GGUF file, with moiety's errors."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        _quieten_transformers()
        self._tokenizer, settings = (
            _load_gguf(folder) if folder.is_file() else _load_folder(folder, trust_remote_code)
        )
        added = self._tokenizer.added_tokens_decoder
        self.special_tokens: frozenset[int] = frozenset(
            [*self._tokenizer.all_special_ids, *(token for token in added if added[token].special)]
        )
        self.piece = functools.cache(lambda token: self.decode([token]))
        """The text of one token."""
        self._special_ids = {self.piece(token): token for token in self.special_tokens}
        self.end_token: int | None = self._tokenizer.eos_token_id
        # transformers ignores `add_bos_token` beside a tokenizer.json, and DeepSeek's adds no BOS itself.
        self._start_token: int | None = (
            self._tokenizer.bos_token_id if settings.get("add_bos_token") else None
        )

    @property
    def hf_tokenizer(self) -> Any:
        """transformers' own object."""
        return self._tokenizer

    def check_fits(self, file: Path, name: str) -> None:
        """Raise unless this tokenizer has the ordinary tokens that a GGUF file lists. `name` is its own."""
        vocabulary = {number: token for token, number in self._tokenizer.get_vocab().items()}
        try:
            gguf_tokenizer.check_same_tokens(read_gguf_metadata(file), vocabulary.get, f"tokenizer {name!r}")
        except ValueError as error:
            raise CheckpointError(f"{file}: {error}") from None

    def encode(self, text: str, max_tokens: int, add_special: bool = True) -> list[int]:
        """Tokenize a prompt that passes `check_prompt`."""
        self.check_prompt(text, max_tokens)
        ids = self._encode(text, add_special)
        start = self._start_token if add_special else None
        return ids if start is None or ids[:1] == [start] else [start, *ids]

    def check_prompt(self, text: str, max_tokens: int) -> None:
        """Raise if a prompt is empty or not Unicode, or if its size or start is far beyond `max_tokens`."""
        if not text:
            raise InvalidArgumentError("the prompt is empty")
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(
                f"the prompt is not valid Unicode at character {error.start}"
            ) from None
        if size > (most := max_prompt_bytes(max_tokens)):
            raise InvalidArgumentError(
                f"the prompt is too long: it has {size} bytes, and the limit is {most} "
                f"where max_model_len is {max_tokens} tokens"
            )
        if size > max(2 * max_tokens, 1 << 16) and self._has_more_tokens(text, max_tokens):
            raise InvalidArgumentError(
                f"the prompt is too long: it has {len(text)} characters, "
                f"and max_model_len is {max_tokens} tokens"
            )

    def _encode(self, text: str, add_special: bool) -> list[int]:
        budget.check()
        return list(self._tokenizer.encode(text, add_special_tokens=add_special, verbose=False))

    def _has_more_tokens(self, text: str, max_tokens: int) -> bool:
        """Whether a text surely has more tokens. Reads it in pieces, since a long word is slow to merge."""
        count = functools.cache(lambda piece: len(self._encode(piece, add_special=False)) - _TOKENS_PER_CUT)
        counts = (count(text[at : at + _PIECE_LENGTH]) for at in range(0, len(text), _PIECE_LENGTH))
        return any(total > max_tokens for total in itertools.accumulate(counts))

    def decode(self, ids: list[int], skip_special: bool = False) -> str:
        # Cleaning up spaces would change text that has been streamed already.
        return str(
            self._tokenizer.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)
        )

    def special_ids(self, texts: Iterable[str]) -> frozenset[int]:
        """The ids of those `texts` that are special tokens."""
        return frozenset(self._special_ids[text] for text in texts if text in self._special_ids)

    def vocabulary(self, size: int, end_tokens: list[int]) -> LLTokenizer:
        """Every token's bytes, for grammars. Takes about a second. `size` is the model's vocab_size."""
        from llguidance import hf, tiktoken

        options: Any = {"n_vocab": max(size, len(self._tokenizer)), "eos_token": end_tokens or None}
        try:
            if hasattr(self._tokenizer, "backend_tokenizer"):
                return hf.from_tokenizer(self._tokenizer, **options)
            # Kimi's tokenizer is built on tiktoken.
            return tiktoken.lltokenizer_from_encoding(self._tokenizer.model, **options)
        except (AttributeError, ValueError) as error:
            raise InvalidArgumentError(
                f"this model's tokenizer does not support structured output: {first_line(error)}"
            ) from error

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def chat_template(self) -> str:
        """The chat template, or of several, the one for tools. Empty if there is none."""
        template = self._tokenizer.chat_template or ""
        return str(
            template.get("tool_use", template.get("default", "")) if isinstance(template, dict) else template
        )

    @chat_template.setter
    def chat_template(self, template: str) -> None:
        self._tokenizer.chat_template = template

    @functools.cached_property
    def render_options(self) -> frozenset[str]:
        """The keywords of `render_chat` that steer transformers, and do not reach the template."""
        from transformers import PreTrainedTokenizerBase

        # Not a subclass's method: Kimi's names a variable of its template, and passes the rest on unnamed.
        return frozenset(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        if not self.has_chat_template and not options.get("chat_template"):
            raise InvalidArgumentError("this model has no chat template; give it a plain prompt instead")
        if not messages or not all(
            isinstance(message, Mapping) and "role" in message for message in messages
        ):
            raise InvalidArgumentError(
                'a conversation must be a list of {"role": ..., "content": ...}, not empty'
            )
        try:
            options = {"add_generation_prompt": True, **options}
            with budget.checking_templates():
                return str(self._tokenizer.apply_chat_template(list(messages), tokenize=False, **options))
        except Exception as error:  # A template can raise anything.
            budget.check()  # Raises again if the error was the budget's.
            raise TemplateRefusal(f"the chat template refused the messages: {first_line(error)}") from error
