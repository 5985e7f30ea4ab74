"""Hides torch from the `moiety` commands that the tests start. conftest.py puts this folder on their path.

transformers imports torch wherever it finds it, which takes most of a command's start.
Users need not have it.
"""

import sys

if sys.orig_argv[1:3] == ["-m", "moiety"]:
    sys.modules["torch"] = None
