"""The speed of a disk, for the benchmarks that compare with it."""

import mmap
import os
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

READ_BYTES = 4 << 20
READERS = 8


def direct_read_seconds(places: Iterable[tuple[Path, int]]) -> float:
    """Returns the time to read READ_BYTES at each file and offset, around the page cache."""
    own = threading.local()

    def allocate() -> None:
        own.buffer = mmap.mmap(-1, READ_BYTES, flags=mmap.MAP_PRIVATE)
        own.buffer.madvise(mmap.MADV_HUGEPAGE)

    def read(place: tuple[Path, int]) -> None:
        descriptor = os.open(place[0], os.O_RDONLY | os.O_DIRECT)
        os.preadv(descriptor, [own.buffer], place[1])
        os.close(descriptor)

    with ThreadPoolExecutor(READERS, initializer=allocate) as pool:
        start = time.perf_counter()
        list(pool.map(read, places))
        return time.perf_counter() - start


def places_in(paths: Iterable[Path]) -> list[tuple[Path, int]]:
    return [(path, offset) for path in paths for offset in range(0, path.stat().st_size, READ_BYTES)]
