"""Finding a model: a folder, or a repository on the Hugging Face hub."""

import re
from collections.abc import Callable
from pathlib import Path

from moiety._core import CheckpointError
from moiety.tokenizer import first_line

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SETTINGS = ["*.json", "*.jinja", "*.model", "*.txt"]
_WEIGHTS = ["model*.safetensors"]


def find_model(model: str, check_config: Callable[[Path], None], with_code: bool) -> Path:
    """Return the model's folder. `check_config` sees a hub model's folder before its weights are fetched."""
    folder = Path(model).expanduser()
    if model and folder.is_dir():
        return folder
    if not _HUB_ID.fullmatch(model) or folder.exists():
        raise CheckpointError(f"{model!r} is neither a folder nor a hub id of the form owner/name")
    check_config(_download(model, [*_SETTINGS, "*.py"] if with_code else _SETTINGS))
    return _download(model, _WEIGHTS)


def _download(repository: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=patterns))
    except Exception as error:  # The hub client passes on those of its HTTP library and of the file system.
        raise CheckpointError(
            f"{repository!r} is not a folder, and cannot be downloaded: {first_line(error)}"
        ) from error
