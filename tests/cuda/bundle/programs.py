"""The bundle's C++ tests and benchmarks as pytest cases, one function for each stage.

Each case is a process of its own, since a fault on the GPU fails every later call of its process.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

IS_EMULATED = "MOIETY_CUDA_DRIVER" in os.environ
SANITIZER = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
HAS_AMX = "amx_int8" in Path("/proc/cpuinfo").read_text()
CHATTER = re.compile(
    r"Running main|\[(=+|  PASSED  |  SKIPPED )\]|=+ COMPUTE-SAN|.*(SUMMARY: 0 |: Skipped$)|$"
)


@functools.cache
def cases(*backends):
    """The conformance suite's cases for each pattern in turn."""
    listing = subprocess.check_output(["moiety-tests", "--gtest_list_tests"], text=True)
    names = [
        suite + case
        for suite, lines in re.findall(r"^(\S+\.)\n((?:  .*\n)+)", listing, re.MULTILINE)
        for case in re.findall(r"^  (\S+)", lines, re.MULTILINE)
    ]
    return [name for backend in backends for name in names if re.search(f"/(?:{backend})$", name)]


def run_case(case, *wrapper):
    """Its complaints go to the log at once, since it may yet hang."""
    command = [*wrapper, shutil.which("moiety-tests"), f"--gtest_filter={case}", "--gtest_brief=1"]
    output = ""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout:
            # A skip has two lines, of which the second is the reason.
            if not CHATTER.match(line) and not output.endswith(": Skipped\n"):
                os.write(2, f"{case.partition('.')[2]}: {line}".encode())
            output += line
    if process.returncode != 0:
        pytest.fail(f"its status was {process.returncode}", pytrace=False)
    if reason := re.search(": Skipped\n(.*)", output):
        # The suite skips what moiety cannot use. If the machine has it, that is a failure.
        if reason[1].startswith("no GPU") or (HAS_AMX and reason[1].endswith("lacks amx")):
            pytest.fail(f"moiety says: {reason[1]}", pytrace=False)
        pytest.skip(reason[1])


def figures(name):
    if status := subprocess.call([sys.executable, Path(__file__).with_name("figures.py"), name]):
        pytest.fail(f"its status was {status}", pytrace=False)


@pytest.mark.parametrize("case", cases("cuda_auto", "cuda_float32"))
def test_conformance(case):
    run_case(case)


@pytest.mark.parametrize("name", ["decode", "prefill", "layer"])
def test_benchmark(name):
    figures(name)


@pytest.mark.parametrize("case", cases("amx_.*", "(?!amx|cuda).*_(auto|float32)"))
def test_cpu(case):
    run_case(case)


def test_threads():
    figures("threads")


@pytest.mark.skipif(IS_EMULATED or not SANITIZER, reason="it needs a GPU and compute-sanitizer")
@pytest.mark.parametrize("case", [case for case in cases("cuda_auto") if "MoreRows" not in case])
@pytest.mark.parametrize("tool", ["memcheck", "synccheck", "racecheck"])
def test_sanitizer(tool, case):
    # API errors are expected: a kernel is looked for in each module in turn.
    run_case(
        case, SANITIZER, f"--tool={tool}", "--report-api-errors=no", "--error-exitcode=1", "--print-limit=5"
    )
