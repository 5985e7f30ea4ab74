"""Lines for standard error, in the form of the engine's and under its MOIETY_LOG_LEVEL."""

import logging
import os
import sys

_LEVELS = {"warning": logging.WARNING, "off": logging.CRITICAL}


def level() -> int:
    """The lowest level that is shown."""
    return _LEVELS.get(os.environ.get("MOIETY_LOG_LEVEL", ""), logging.INFO)


def info(message: str) -> None:
    if level() <= logging.INFO:
        # On a terminal, a progress bar may stand to the right of the cursor.
        erase = "\x1b[K" if sys.stderr.isatty() else ""
        print(f"{erase}[moiety info] {message}", file=sys.stderr)
