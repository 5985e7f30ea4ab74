"""Showing the progress of downloads and loads on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn
from tqdm import tqdm

from moiety import _log

LOG_SECONDS = 10.0
"""The time between two lines of progress in a log file."""
_QUIET_SECONDS = 1.0

Show = Callable[[int, int], None]


def _log_lines(action: str) -> Show:
    last = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal last
        if total and time.monotonic() - last >= LOG_SECONDS:
            last = time.monotonic()
            _log.info(f"{action}: {done / total:.0%} of {decimal(total)}")

    return show


@contextmanager
def loading() -> Iterator[Show]:
    """A function of the bytes that are loaded and of all. It draws a bar on a terminal, and else logs."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _log_lines("loading")
        return
    columns = ("Loading", BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=None)

        def show(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total or None, refresh=True)
            # A log line of any process then starts at the margin, and erases the bar.
            print(end="\r", file=console.file, flush=True)

        show(0, 0)
        yield show


class DownloadBar(tqdm):  # type: ignore[misc]
    """The hub client's bar. It shows only after a second, so never for files in the cache."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        from huggingface_hub.utils.tqdm import are_progress_bars_disabled

        self._start = time.monotonic()
        self._log = _log_lines("downloading") if options.get("unit") == "B" else None
        self._draws = Console(stderr=True).is_terminal and not are_progress_bars_disabled()
        super().__init__(*arguments, **options | {"disable": False, "leave": False, "delay": _QUIET_SECONDS})

    def display(self, *arguments: Any, **options: Any) -> bool:
        if not self._draws and self._log:
            self._log(self.n, self.total)
        is_due = self._draws and time.monotonic() - self._start >= _QUIET_SECONDS
        return is_due and super().display(*arguments, **options)
