"""Finding a model: a folder, or a repository on the Hugging Face hub."""

import contextlib
import glob
import json
import os
import re
from pathlib import Path

from moiety._core import CheckpointError
from moiety.text.tokenizer import decode_text, first_line

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SETTINGS = ["*.json", "*.jinja", "*.model", "*.txt"]
_INDEX = "model.safetensors.index.json"


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and os.path.isfile(path)  # noqa: PTH113


def find_settings(model: str, with_code: bool = False) -> Path:
    """The model's folder. For a hub model, everything but the weights is downloaded."""
    return _find(model, [*_SETTINGS, "*.py"] if with_code else _SETTINGS)


def find_weights(model: str, settings: Path | None = None) -> Path:
    """The model's folder, with the weights that the engine will read, and no other copies of them.

    `settings` is what `find_settings` returned, if that has been called.
    """
    settings = settings or find_settings(model)
    if is_gguf(settings):
        return settings
    shards = _indexed_shards(settings / _INDEX)
    folder = _find(
        model, ["model.safetensors", *map(glob.escape, shards)] if shards else ["model*.safetensors"]
    )
    if shards or any(folder.glob("model*.safetensors")):
        return folder
    return _find(model, ["*.safetensors"], ignored=["*/*"])


def _indexed_shards(index: Path) -> list[str]:
    """The files that an index names. The engine reports an index that is broken."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return sorted(set(map(str, json.loads(decode_text(index.read_bytes()))["weight_map"].values())))
    return []


def _find(model: str, patterns: list[str], ignored: list[str] | None = None) -> Path:
    # Path's own methods raise for an unknown user, a forbidden folder or an overlong name.
    folder = os.path.expanduser(model)  # noqa: PTH111
    if os.path.isdir(folder) or is_gguf(Path(folder)):  # noqa: PTH112
        return Path(folder)
    if not _HUB_ID.fullmatch(model) or os.path.lexists(folder):
        raise CheckpointError(f"{model[:200]!r} is neither a folder, a GGUF file nor a hub id (owner/name)")
    return _download(model, patterns, ignored)


def _download(repository: str, patterns: list[str], ignored: list[str] | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=patterns, ignore_patterns=ignored))
    except Exception as error:  # The hub client lets HTTP and file system errors through.
        raise CheckpointError(
            f"{repository!r} is not a folder, and cannot be downloaded: {_explain(repository, error)}"
        ) from error


def _explain(repository: str, error: BaseException) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    log_in = "run `hf auth login`, or set HF_TOKEN"
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, GatedRepoError):
            return f"it is gated. Request access at https://huggingface.co/{repository}, and then {log_in}"
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, RepositoryNotFoundError) or status in (401, 403):
            return f"it does not exist, or it needs a token with access (HTTP {status}). For that, {log_in}"
        cause = cause.__cause__
    return first_line(error)
