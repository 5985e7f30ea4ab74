"""The speed of a disk, for the benchmarks that compare with it."""

import mmap
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

READ_BYTES = 4 << 20
READERS = 8


def _new_memory(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def direct_read_seconds(places: Sequence[tuple[Path, int]], keeps: bool = False) -> float:
    """Returns the time to read READ_BYTES at each file and offset, around the page cache.

    With `keeps`, the bytes stay in new memory, as weights must. Otherwise a few buffers are used in turn.
    """
    sizes = [min(READ_BYTES, path.stat().st_size - offset) for path, offset in places]
    ends = list(accumulate(-(-size // mmap.PAGESIZE) * mmap.PAGESIZE for size in sizes))
    memory = _new_memory(ends[-1] if keeps else READERS * READ_BYTES)

    def read(reader: int) -> None:
        for i in range(reader, len(places), READERS):
            start, end = (
                (ends[i - 1] if i else 0, ends[i])
                if keeps
                else (reader * READ_BYTES, (reader + 1) * READ_BYTES)
            )
            descriptor = os.open(places[i][0], os.O_RDONLY | os.O_DIRECT)
            os.preadv(descriptor, [memory[start:end]], places[i][1])
            os.close(descriptor)

    with ThreadPoolExecutor(READERS) as pool:
        begin = time.perf_counter()
        list(pool.map(read, range(READERS)))
        return time.perf_counter() - begin


def places_in(paths: Iterable[Path]) -> list[tuple[Path, int]]:
    return [(path, offset) for path in paths for offset in range(0, path.stat().st_size, READ_BYTES)]
