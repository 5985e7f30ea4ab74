"""Choosing among the GGUF files of a repository or a folder, by a tag such as Q4_K_M.

A set is one model: a single file, or the parts of a split one.
"""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePosixPath

from moiety._core import CheckpointError

_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_TYPE = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|BF16|FP?(?:16|32)|(?:MX|NV)FP4)\w*", re.IGNORECASE)
# The files that go with a model and are none: a vision tower, or a draft head.
_COMPANION = re.compile(r"mmproj[^/]*$|(^|/)mtp[-_./]", re.IGNORECASE)
_MOST_LISTED = 40


def find_sets(files: Iterable[str]) -> dict[str, list[str]]:
    """The parts of each set, in order, by the set's path without the ending."""
    sets: dict[str, list[str]] = {}
    for file in sorted(files):
        name, is_gguf = _ENDING.subn("", file)
        is_calibration = "imatrix" in name.lower() and not _TYPE.search(name)
        if is_gguf and not _COMPANION.search(file) and not is_calibration:
            sets.setdefault(name, []).append(file)
    return sets


def choose_set(sets: dict[str, list[str]], tag: str, place: str) -> list[str]:
    """The parts of the one set that `tag` names. `place` is the repository or the folder."""
    if not sets:
        raise CheckpointError(f"{place} has no GGUF model, so ':{tag}' names nothing")
    wanted = _ENDING.sub("", tag).lower()
    within = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?!\w)")
    # From the closest match to the loosest, so that Q4_K_M is not confused with UD-Q4_K_M.
    for matches in (
        [name for name in sets if name.lower() == wanted],
        [name for name in sets if wanted in (_tag(name).lower(), PurePosixPath(name).name.lower())],
        [name for name in sets if within.search(name.lower())],
    ):
        if len(matches) == 1:
            return sets[matches[0]]
        if matches:
            raise CheckpointError(
                f"{place} has several models that {tag!r} fits; choose from {_listed(sorted(matches))}"
            )
    raise CheckpointError(f"{place} has no {tag!r}; choose from {_listed(_shortest_tags(sets))}")


def needs_tag(sets: dict[str, list[str]], place: str) -> CheckpointError:
    """The error for a repository or a folder that has only GGUF files, of which none was chosen."""
    return CheckpointError(
        f"{place} has GGUF files and no safetensors; name one as {place}:TAG, "
        f"with a tag from {_listed(_shortest_tags(sets))}"
    )


def _tag(name: str) -> str:
    """The last weight type that a set's path names."""
    types: list[str] = _TYPE.findall(name)
    return types[-1] if types else name


def _shortest_tags(names: Iterable[str]) -> list[str]:
    """For each set its weight type, or its whole name if another set has the same type."""
    tags = {name: _tag(name) for name in names}
    uses = Counter(tag.lower() for tag in tags.values())
    return sorted(tag if uses[tag.lower()] == 1 else name for name, tag in tags.items())


def _listed(tags: list[str]) -> str:
    more = f" and {len(tags) - _MOST_LISTED} more" if len(tags) > _MOST_LISTED else ""
    return ", ".join(tags[:_MOST_LISTED]) + more
