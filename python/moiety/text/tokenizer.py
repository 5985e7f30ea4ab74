"""Tokenization and chat templates, through the checkpoint's own tokenizer."""

import codecs
import functools
import inspect
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer

from moiety._core import CheckpointError, InvalidArgumentError

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def has_tokenizer(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in _VOCABULARY_FILES)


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


class Tokenizer:
    """A Hugging Face tokenizer and its chat template, with moiety's errors."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        # Silences transformers' warning that torch is missing: moiety does not need torch.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

        try:
            with _without_byte_order_marks(folder) as clean:
                # transformers would read the config of a model that it does not know, and trip over it.
                known = PreTrainedConfig.get_config_dict(clean)[0].get("model_type") in CONFIG_MAPPING
                self._tokenizer = AutoTokenizer.from_pretrained(
                    clean, config=None if known else PreTrainedConfig(), trust_remote_code=trust_remote_code
                )
        except Exception as error:  # transformers and tokenizers raise exceptions of every kind.
            reason = first_line(error)
            if "trust_remote_code" in str(error):
                reason = "it is code that comes with the model; set trust_remote_code to let it run"
            raise CheckpointError(f"the tokenizer in {folder} cannot be loaded: {reason}") from error
        added = self._tokenizer.added_tokens_decoder
        self.special_tokens: frozenset[int] = frozenset(
            [*self._tokenizer.all_special_ids, *(token for token in added if added[token].special)]
        )
        self.piece = functools.cache(lambda token: self.decode([token]))
        """The text of one token."""
        self._special_ids = {self.piece(token): token for token in self.special_tokens}

    def encode(self, text: str, max_tokens: int, add_special: bool = True) -> list[int]:
        """Tokenize a prompt. Text far beyond `max_tokens` is refused from its start alone."""
        if not text:
            raise InvalidArgumentError("the prompt is empty")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(
                f"the prompt is not valid Unicode at character {error.start}"
            ) from None
        length = max(8 * max_tokens, 1 << 16)
        while True:
            ids: list[int] = self._tokenizer.encode(
                text[:length], add_special_tokens=add_special, verbose=False
            )
            if length >= len(text):
                return ids
            if len(ids) > max_tokens + 64:  # The margin is for tokens that the cut split.
                raise InvalidArgumentError(
                    f"the prompt is too long: it has {len(text)} characters, "
                    f"and max_model_len is {max_tokens} tokens"
                )
            length *= 2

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
        return frozenset(inspect.signature(self._tokenizer.apply_chat_template).parameters)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        if not self.has_chat_template:
            raise InvalidArgumentError("this model has no chat template; give it a plain prompt instead")
        if not messages or not all(
            isinstance(message, Mapping) and "role" in message for message in messages
        ):
            raise InvalidArgumentError(
                'a conversation must be a list of {"role": ..., "content": ...}, not empty'
            )
        try:
            options = {"add_generation_prompt": True, **options}
            return str(self._tokenizer.apply_chat_template(list(messages), tokenize=False, **options))
        except Exception as error:  # A template can raise anything.
            raise InvalidArgumentError(
                f"the chat template refused the messages: {first_line(error)}"
            ) from error
