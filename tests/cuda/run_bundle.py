#!/usr/bin/env python3
"""Runs moiety's GPU tests, compute-sanitizer and the layer benchmark, and ends with one table.

It needs a Python with PyTorch and NumPy, and no network. `make gpu-bundle` puts it beside what it runs.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARIES = {"LD_LIBRARY_PATH": f"{HERE / 'lib'}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
# The stages' limits add up to less than 8 minutes.
SECONDS = {"conformance": 40, "engine": 150, "parts": 90, "sanitizer": 30, "benchmark": 90}


def unpack(site):
    version = (HERE / "python-version").read_text().strip()
    if version != f"{sys.version_info.major}.{sys.version_info.minor}":
        sys.exit(f"This bundle is for Python {version}. Make one with PYTHON set to this version.")
    shutil.unpack_archive(HERE / "packages.tar.xz", site)


def run(stage, command, summary, **variables):
    """(verdict, the last match of `summary` in the output, all of the output)"""
    print("==", *command, flush=True)
    try:
        result = subprocess.run(
            command,
            cwd=HERE,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=SECONDS[stage],
        )
    except subprocess.TimeoutExpired as error:
        print((output := (error.stdout or b"").decode(errors="replace"))[-4000:])
        return "FAILED", f"not done after {error.timeout:.0f} s", output
    print(result.stdout[-4000:] if result.returncode else "", flush=True)
    found = re.findall(summary, result.stdout)
    return (
        "passed" if result.returncode == 0 and found else "FAILED",
        found[-1] if found else "see above",
        result.stdout,
    )


def benchmark():
    import gpu_layer
    import gpus

    gpus.stand_in()
    shape = gpu_layer.Shape() if gpus.IS_REAL else gpu_layer.Shape(16, 64, 32, (1, 8), 40, 1)
    for row in gpu_layer.measure(shape, gpus.DEVICE):
        verdict = (
            ("met" if row.is_met else "missed", row.figures)
            if gpus.IS_REAL
            else ("ran", "emulated on a tiny layer: no figure")
        )
        print("ROW", row.name, *verdict, sep="|", flush=True)


def stages(is_emulated):
    suite = [str(HERE / "bin" / "moiety-tests"), "--gtest_filter=*/cuda_*", "--gtest_brief=1"]
    yield "Conformance suite", *run("conformance", suite, r"PASSED  \] ([1-9]\d* tests)", **LIBRARIES)[:2]

    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    pytest += [
        "-W",
        "ignore::pytest.PytestConfigWarning",
    ]  # The stages have limits, and so no pytest-timeout.
    for stage, name, file in [
        ("engine", "Engine", "test_cuda.py"),
        ("parts", "route, MoE and Buffers", "test_cuda_parts.py"),
    ]:
        yield name, *run(stage, [*pytest, f"tests/python/{file}"], r"(.*\d+ passed.*) in ")[:2]

    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path="/usr/local/cuda/bin"
    )
    for tool in ("memcheck", "racecheck", "synccheck"):
        if is_emulated or sanitizer is None:
            yield (
                f"compute-sanitizer {tool}",
                "skipped",
                "it needs a GPU" if is_emulated else "it is not installed",
            )
            continue
        command = [
            sanitizer,
            "--tool",
            tool,
            "--report-api-errors=no",  # A kernel is looked for in each module in turn.
            "--error-exitcode",
            "1",
            *suite,
            "--gtest_filter=*/cuda_auto:-*MoreRows*",
        ]
        yield f"compute-sanitizer {tool}", *run("sanitizer", command, r"SUMMARY: (.*)", **LIBRARIES)[:2]

    verdict, detail, output = run("benchmark", [sys.executable, "-c", "import run; run.benchmark()"], r"ROW")
    yield from re.findall(r"ROW\|(.*)\|(.*)\|(.*)", output)
    if verdict != "passed":
        yield "Benchmark", verdict, detail


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--emulated", action="store_true", help="use the emulator, which tests the bundle itself"
    )
    is_emulated, start = parser.parse_args().emulated, time.monotonic()
    os.environ.pop("MOIETY_CUDA_DRIVER", None)
    if is_emulated:
        os.environ.update(LIBRARIES, MOIETY_CUDA_DRIVER=str(HERE / "bin" / "libcuda-emulator.so"))
        SECONDS.update({stage: 4 * seconds for stage, seconds in SECONDS.items()})
    else:
        import torch

        if not torch.cuda.is_available():
            sys.exit("PyTorch sees no GPU. With --emulated, the bundle runs without one.")
    with tempfile.TemporaryDirectory() as site:
        unpack(site)
        os.environ.update(
            PYTHONPATH=f"{site}:{HERE}/tests/python:{HERE}/bench",
            HF_HUB_OFFLINE="1",
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        )
        rows = list(stages(is_emulated))
    where = "the emulator" if is_emulated else torch.cuda.get_device_name()
    print(f"\nOn {where}, in {time.monotonic() - start:.0f} s:\n")
    for name, verdict, detail in rows:
        print(f"{name:32}{verdict:9}{detail}")
    return any(verdict == "FAILED" for _, verdict, _ in rows)


if __name__ == "__main__":
    sys.exit(main())
