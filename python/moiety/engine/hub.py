"""Finding a model: a folder, or a repository on the Hugging Face hub."""

import os
import re
from pathlib import Path

from moiety._core import CheckpointError
from moiety.text.tokenizer import first_line

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SETTINGS = ["*.json", "*.jinja", "*.model", "*.txt"]
_WEIGHTS = ["model*.safetensors"]


def find_settings(model: str, with_code: bool = False) -> Path:
    """The model's folder. For a hub model, everything but the weights is downloaded."""
    return _find(model, [*_SETTINGS, "*.py"] if with_code else _SETTINGS)


def find_weights(model: str) -> Path:
    return _find(model, _WEIGHTS)


def _find(model: str, patterns: list[str]) -> Path:
    # Path's own methods raise for an unknown user, a forbidden folder or an overlong name.
    folder = os.path.expanduser(model)  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        return Path(folder)
    if not _HUB_ID.fullmatch(model) or os.path.lexists(folder):
        raise CheckpointError(f"{model[:200]!r} is neither a folder nor a hub id of the form owner/name")
    return _download(model, patterns)


def _download(repository: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=patterns))
    except Exception as error:  # The hub client lets HTTP and file system errors through.
        raise CheckpointError(
            f"{repository!r} is not a folder, and cannot be downloaded: {first_line(error)}"
        ) from error
