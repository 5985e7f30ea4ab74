"""Faults of a disk and of the files on it, for the tests of the caches there."""

import ctypes
import mmap
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from moiety import LLM, InvalidArgumentError
from moiety.engine import client


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def cached_bytes(path):
    """How much of a file is in the page cache."""
    data = np.memmap(path, mode="r")
    pages = np.zeros(-(-data.size // mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mincore(data.ctypes, ctypes.c_size_t(data.size), pages.ctypes) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


def same_bits(first, second):
    return np.array_equal(first.view(np.uint32), second.view(np.uint32))


def least_expert_bytes(**options):
    """The `expert_memory_bytes` that one expert needs, as the refusal of less says."""
    with pytest.raises(InvalidArgumentError, match=r"must hold one expert, which takes \d+$") as refusal:
        LLM(**options, expert_memory_bytes=1)
    return int(str(refusal.value).split()[-1])


def _flip_the_last_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def _swap_with_a_neighbour(path):
    """Both stay whole, and have the wrong names."""
    size = path.stat().st_size
    other = next(
        (each for each in files_in(path.parent) if each != path and each.stat().st_size == size), path
    )
    mine, theirs = path.read_bytes(), other.read_bytes()
    path.write_bytes(theirs)
    other.write_bytes(mine)


DAMAGE = {
    "altered": _flip_the_last_bit,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "swapped": _swap_with_a_neighbour,
    "deleted": Path.unlink,
    # What a process leaves that is killed while it writes.
    "unfinished": lambda path: os.truncate(path.rename(f"{path}.part"), 5000),
}


@contextmanager
def small_disk(folder, size):
    """Mounts a file system of `size` bytes, and yields a function that makes it read-only."""
    folder.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], capture_output=True
    ).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        yield lambda: subprocess.run(["mount", "-o", "remount,ro", folder], check=True)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def another_build(folder, monkeypatch):
    """Engines that start in the block have a worker program that differs by a byte."""

    program = Path(shutil.copy(client.WORKER, folder / "moiety-worker"))
    with program.open("ab") as file:
        file.write(b"\0")
    with monkeypatch.context() as patch:
        patch.setattr(client, "WORKER", program)
        yield
