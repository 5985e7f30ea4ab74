"""Runs one stage of the bundle: pytest in a process group of its own, with a limit and a log."""

import os
import re
import subprocess
import sys
from time import monotonic, sleep

import process_group
from stage_log import EVENT, Outcome

PYTEST = [
    *(sys.executable, "-m", "pytest", "-qq", "--no-summary", "--tb=short", "--continue-on-collection-errors"),
    *("-p", "xdist.plugin", "-p", "stage_plugin", "-p", "no:cacheprovider"),
    "--maxschedchunk=1",  # Keeps the tests' order, and leaves only one waiting behind a test that hangs.
    "--capture=sys",  # What child processes write goes to the log at once.
    "-Wignore::pytest.PytestConfigWarning",  # pyproject.toml has a setting for pytest-timeout.
]
# These would push the failures off the screen.
FOR_THE_LOG = re.compile(rf"{EVENT.pattern}|(\[moiety info\]|bringing up nodes).*\n+")


def run(arguments, seconds, path):
    """Runs pytest with these arguments, and prints its failures as they come. Returns an Outcome."""
    variables = {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    path.write_text("")
    with path.open("a", buffering=1) as log, path.open(errors="replace") as news:
        start = monotonic()
        process = subprocess.Popen(
            [*PYTEST, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | variables,
            process_group=0,
        )
        try:
            while (is_running := process.poll() is None) and monotonic() - start < seconds:
                sleep(0.05)
                print(FOR_THE_LOG.sub("", news.read()), end="", flush=True)
        finally:
            # Read before the processes are ended, so that a test that hangs is not taken for a failure.
            outcome = Outcome(
                path.stem, path.read_text(errors="replace"), process.poll(), monotonic() - start
            )
            print(FOR_THE_LOG.sub("", news.read()), end="", flush=True)
            process_group.end(process, log)
            print(outcome.summary(most_names=None), file=log)
    if is_running:
        print(f"The limit has passed. {path} has the stacks.", flush=True)
    return outcome
