"""The events in a stage's log, and what they add up to."""

import os
import re
from collections import Counter

EVENT = re.compile(r"@@ (listed|started|passed|skipped|failed|figure): (.*)\n")
# What a test's last event means, once the stage is over.
FAULTS = {"failed": "failed", "started": "unfinished", "listed": "never ran"}


def record(event, text):
    """One write, past pytest's capture, so that processes' lines do not mix."""
    os.write(2, f"@@ {event}: {text}\n".encode())


class Outcome:
    def __init__(self, name, log, status, seconds):
        """`status` is pytest's, or None if it was still running."""
        events = EVENT.findall(log)
        self.figures = [text for event, text in events if event == "figure"]
        self.tests = {text: FAULTS.get(event, event) for event, text in events if event != "figure"}
        self.name, self.status, self.seconds = name, status, seconds
        self.verdict = "FAILED" if status != 0 else "passed" if "passed" in self.tests.values() else "skipped"

    def summary(self, most_names=4):
        counts = [f"{count} {state}" for state, count in sorted(Counter(self.tests.values()).items())]
        time = f"{'stopped after' if self.status is None else 'in'} {self.seconds:.0f} s"
        lines = [f"{self.name:13}{self.verdict:9}{', '.join(counts) or 'no test was found'}, {time}"]
        for fault in FAULTS.values():
            lines += [f"{fault}: {test}" for test, state in self.tests.items() if state == fault][:most_names]
        return "\n    ".join(lines + self.figures)
