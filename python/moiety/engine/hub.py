"""Finding a model: a folder, a GGUF file, or either in a repository on the Hugging Face hub."""

import contextlib
import glob
import json
import os
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from moiety._core import CheckpointError
from moiety.engine.gguf_header import copy_header
from moiety.engine.gguf_sets import choose_set, find_sets, needs_tag
from moiety.engine.progress import DownloadBar
from moiety.text.tokenizer import decode_text, first_line, has_tokenizer

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SETTINGS = ["*.json", "*.jinja", "*.model", "*.txt"]
_INDEX = "model.safetensors.index.json"
_RANGE_BYTES = 2 << 20  # A header has some 10 MB in the first part, and little in the others.
_PARALLEL_HEADERS = 8


class Download(NamedTuple):
    """Which version of a repository is wanted, and the cache that it goes to. None is the hub's default."""

    revision: str | None = None
    cache_dir: str | os.PathLike[str] | None = None

    @property
    def folder(self) -> Path | None:
        return None if self.cache_dir is None else Path(os.path.expanduser(self.cache_dir))  # noqa: PTH111


USUAL = Download()


class _Listing(NamedTuple):
    """The files of a repository."""

    commit: str
    files: list[str]
    is_cached: bool
    """Whether the hub is out of reach, so that the files are only those in the cache."""


def is_gguf(path: str | Path) -> bool:
    """Whether a path is a GGUF file, by its name or else by its start: Ollama names files by their hashes."""
    if not os.path.isfile(path):  # noqa: PTH113
        return False
    with contextlib.suppress(OSError), Path(path).open("rb") as file:
        if file.read(4) == b"GGUF":
            return True
    return Path(path).suffix.lower() == ".gguf"


@contextlib.contextmanager
def preview(model: str, with_code: bool = False, how: Download = USUAL) -> Iterator[Path]:
    """The model's folder or GGUF file, with no weights downloaded.

    A GGUF model that is only on the hub is shown by temporary sparse files, which have its headers.
    """
    place, tag = _split_tag(model)
    if tag is None or _local(place):
        yield find_settings(model, with_code, how)
        return
    commit, parts = _find_parts(place, tag, how)
    if cached := _cached(place, commit, parts, how):
        yield cached
        return
    with tempfile.TemporaryDirectory(prefix="moiety-") as folder:
        _fetch_headers(place, commit, parts, Path(folder))
        try:
            yield Path(folder, parts[0])
        except CheckpointError as error:
            if folder not in str(error):
                raise
            raise CheckpointError(str(error).replace(folder, place)) from None


def find_settings(model: str, with_code: bool = False, how: Download = USUAL) -> Path:
    """The model's folder, or its GGUF file. Of a folder on the hub, all but the weights is downloaded."""
    place, tag = _split_tag(model)
    if path := _local(place):
        return path if path.is_file() else _within(path, tag, place)
    if tag is not None:
        parts = _find_parts(place, tag, how)[1]
        return _download(place, how, list(map(glob.escape, parts))) / parts[0]
    # A repository of GGUF files may have the original's config.json, which does not describe them.
    if sets := _only_sets(_list_files(place, how).files):
        raise needs_tag(sets, place)
    return _download_settings(place, with_code, how)


@contextlib.contextmanager
def preview_tokenizer(name: str, with_code: bool, how: Download = USUAL) -> Iterator[Path]:
    """As `preview`, but a tokenizer's own files come before any GGUF files beside them."""
    place, tag = _split_tag(name)
    path = _local(place)
    if tag is None and path and path.is_dir() and has_tokenizer(path):
        yield path
    elif tag is None and not path and "tokenizer.json" in _list_files(place, how).files:
        yield _download_settings(place, with_code, how)
    else:
        with preview(name, with_code, how) as path:
            yield path


def find_weights(model: str, settings: Path | None = None, how: Download = USUAL) -> Path:
    """The model's folder or GGUF file, with the weights that the engine will read and no other copies.

    `settings` is what `find_settings` or `preview` gave, if one has been called.
    """
    if _split_tag(model)[1] is not None:
        return find_settings(model, how=how)
    folder = settings or find_settings(model, how=how)
    if _local(model):
        return folder
    shards = _indexed_shards(folder / _INDEX)
    folder = _download(
        model, how, ["model.safetensors", *map(glob.escape, shards)] if shards else ["model*.safetensors"]
    )
    if not shards and not any(folder.glob("model*.safetensors")):
        folder = _download(model, how, ["*.safetensors"], ignored=["*/*"])
    return folder


def _indexed_shards(index: Path) -> list[str]:
    """The files that an index names. The engine reports an index that is broken."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return sorted(set(map(str, json.loads(decode_text(index.read_bytes()))["weight_map"].values())))
    return []


def _local(name: str) -> Path | None:
    # Path's own methods raise for an unknown user, a forbidden folder or an overlong name.
    path = os.path.expanduser(name)  # noqa: PTH111
    return Path(path) if os.path.isdir(path) or is_gguf(path) else None  # noqa: PTH112


def _split_tag(model: str) -> tuple[str, str | None]:
    """The path or hub id in `model`, and the tag after its colon. Raises if it has neither."""
    if _local(model):
        return model, None
    place, _, tag = model.rpartition(":") if ":" in model else (model, "", "")
    if tag and not _local(place):
        place = place.removeprefix("hf.co/")  # As Ollama names a repository.
    path = os.path.expanduser(place)  # noqa: PTH111
    is_repository = _HUB_ID.fullmatch(place) and not os.path.lexists(path)
    if place.lower().endswith(".gguf") and not tag and not os.path.lexists(path):
        raise CheckpointError(
            f"the file {model[:200]!r} does not exist; a model on the hub is owner/name:TAG"
        )
    if not is_repository and not (tag and os.path.isdir(path)):  # noqa: PTH112
        raise CheckpointError(f"{model[:200]!r} is neither a folder, a GGUF file nor a hub id (owner/name)")
    return place, tag if ":" in model else None


def _files_in(folder: Path) -> list[str]:
    """The names in a folder and its subfolders, where large sets are kept."""
    return [*glob.glob("*", root_dir=folder), *glob.glob("*/*", root_dir=folder)]  # noqa: PTH207


def _within(folder: Path, tag: str | None, place: str) -> Path:
    """The GGUF file that a tag names, or the only one where there is no checkpoint. Else the folder."""
    if tag is not None:
        return folder / choose_set(find_sets(_files_in(folder)), tag, place)[0]
    sets = _only_sets(_files_in(folder))
    if len(sets) > 1:
        raise needs_tag(sets, place)
    return folder / sets.popitem()[1][0] if sets else folder


def _only_sets(files: list[str]) -> dict[str, list[str]]:
    """The sets of GGUF files, if they are the only weights."""
    return {} if any(name.endswith(".safetensors") for name in files) else find_sets(files)


def _find_parts(repository: str, tag: str, how: Download) -> tuple[str, list[str]]:
    """A repository's commit, and the files of the set that a tag names."""
    commit, files, is_cached = _list_files(repository, how)
    place = f"the hub is out of reach, and the cache of {repository}" if is_cached else repository
    return commit, choose_set(find_sets(files), tag, place)


def _list_files(repository: str, how: Download) -> _Listing:
    from huggingface_hub import HfApi, constants

    with _hub_errors(repository):
        try:
            info = HfApi().model_info(
                repository, revision=how.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
            return _Listing(info.sha or "main", [file.rfilename for file in info.siblings or ()], False)
        except Exception:
            with contextlib.suppress(OSError):
                folder = _snapshot(repository, how, allow_patterns=[], local_files_only=True)
                return _Listing(
                    folder.name, [str(path.relative_to(folder)) for path in folder.rglob("*")], True
                )
            raise


def _cached(repository: str, commit: str, parts: list[str], how: Download) -> Path | None:
    """The first part, if the cache has them all."""
    from huggingface_hub import try_to_load_from_cache

    paths = [try_to_load_from_cache(repository, part, how.folder, revision=commit) for part in parts]
    return Path(str(paths[0])) if all(isinstance(path, str) for path in paths) else None


def _fetch_headers(repository: str, commit: str, parts: list[str], folder: Path) -> None:
    """Write a sparse file for each part, which has the part's size and its header."""
    from huggingface_hub import HfFileSystem

    hub = HfFileSystem(skip_instance_cache=True)

    def fetch(part: str) -> None:
        if not (path := folder / part).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"it lists a file outside itself, {part!r}")
        path.parent.mkdir(parents=True, exist_ok=True)
        remote = hub.open(f"{repository}/{part}", revision=commit, block_size=_RANGE_BYTES)
        with remote as source, path.open("wb") as copy:
            copy_header(source, copy)
            copy.truncate(source.size)

    with _hub_errors(repository):
        fetch(parts[0])  # Alone, so that the others find the listing of their folder cached.
        with ThreadPoolExecutor(_PARALLEL_HEADERS) as pool:
            list(pool.map(fetch, parts[1:]))


def _download_settings(repository: str, with_code: bool, how: Download) -> Path:
    return _download(repository, how, [*_SETTINGS, "*.py"] if with_code else _SETTINGS)


def _download(repository: str, how: Download, patterns: list[str], ignored: list[str] | None = None) -> Path:
    with _hub_errors(repository):
        return _snapshot(repository, how, allow_patterns=patterns, ignore_patterns=ignored)


def _snapshot(repository: str, how: Download, **options: Any) -> Path:
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            repository, revision=how.revision, cache_dir=how.folder, tqdm_class=DownloadBar, **options
        )
    )


@contextlib.contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub client lets HTTP and file system errors through.
        raise CheckpointError(
            f"{repository!r} is not a folder, and cannot be downloaded: {_explain(repository, error)}"
        ) from error


def _explain(repository: str, error: BaseException) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    log_in = "run `hf auth login`, or set HF_TOKEN"
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, GatedRepoError):
            return f"it is gated. Request access at https://huggingface.co/{repository}, and then {log_in}"
        if isinstance(cause, RevisionNotFoundError):
            return "it has no such revision"
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, RepositoryNotFoundError) or status in (401, 403):
            return f"it does not exist, or it needs a token with access (HTTP {status}). For that, {log_in}"
        cause = cause.__cause__
    return first_line(error)
