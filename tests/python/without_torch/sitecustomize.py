"""Hides torch from the `moiety` commands that the tests start. conftest.py puts this folder on their path.

transformers imports torch wherever it finds it, which takes most of a command's start, and the hub's
client does so with trio, which comes with selenium. Users need have neither.
"""

import sys

if sys.orig_argv[1:3] == ["-m", "moiety"]:
    sys.modules["torch"] = sys.modules["trio"] = None
