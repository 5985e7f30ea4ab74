#!/usr/bin/env python3
"""Tests and times moiety on this machine's GPU and CPUs, and ends with one table.

It needs a Python with PyTorch and NumPy, and no network. `make gpu-bundle` puts it beside what it runs.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from time import monotonic

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))
# A test takes several GB of the one GPU.
JOBS = min(max(CORES // 2, 2), 8)
# Each stage's limit, the most telling stage first. Together they leave over a minute of ten to spare.
# A stage also gets the time that those before it have not used.
SECONDS = {"conformance": 40, "engine": 160, "benchmark": 110, "cpu": 30, "threads": 70, "sanitizer": 90}
TIMED = ("benchmark", "threads")
WITHOUT_GPU = ("cpu", "threads")
EMULATION_SLOWDOWN = 10


def stage_and_limit(text):
    name, _, seconds = text.partition("=")
    if name not in SECONDS:
        raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(SECONDS)}")
    return name, float(seconds) if seconds else None


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    usual = " ".join(f"{name}={seconds}" for name, seconds in SECONDS.items())
    parser.add_argument(
        "stages", nargs="*", type=stage_and_limit, metavar="STAGE[=SECONDS]", help=f"by default: {usual}"
    )
    parser.add_argument("--logs", type=Path, default="logs", help="the folder for the logs (%(default)s)")
    parser.add_argument("--jobs", type=int, default=JOBS, help="tests at once (%(default)s)")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="chooses tests, as pytest's does")
    parser.add_argument("--emulated", action="store_true", help="use the emulator, to try the bundle itself")
    return parser.parse_args()


def install(site, is_emulated):
    """Unpacks the packages and programs, and makes this process and its children use them."""
    version = (HERE / "python-version").read_text().strip()
    if version != f"{sys.version_info.major}.{sys.version_info.minor}":
        sys.exit(f"This bundle is for Python {version}. Make one with BUNDLE_PYTHON set to this version.")
    shutil.unpack_archive(HERE / "packages.tar.xz", site)
    sys.path.insert(0, site)
    for name in ("MOIETY_CUDA_DRIVER", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    if is_emulated:
        os.environ["MOIETY_CUDA_DRIVER"] = f"{site}/programs/libcuda-emulator.so"
    os.environ.update(
        PATH=f"{site}/programs:{os.environ['PATH']}",
        PYTHONPATH=f"{site}:{HERE}:{HERE}/tests/python:{HERE}/bench",
        HF_HUB_OFFLINE="1",
        TMPDIR=site,  # A stage that is killed cannot remove its own files.
    )


def require_gpu():
    """The engine's tests would skip without one."""
    probe = "import torch; print('PyTorch', torch.__version__, 'on', torch.cuda.get_device_name())"
    if subprocess.run([sys.executable, "-c", probe], timeout=60).returncode != 0:
        sys.exit("PyTorch sees no GPU. With --emulated, the bundle runs without one.")


def tests_of(name):
    if name == "engine":
        return sorted(HERE.glob("tests/python/test_cuda*.py"))
    return [f"{HERE}/programs.py::test_{name}"]


def on_stop_signals(handler):
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, handler)


def stop(*_):
    """Unwinds, which ends the stage. Later signals must not interrupt that: `timeout` sends two."""
    on_stop_signals(signal.SIG_IGN)
    sys.exit("Stopped by a signal. The logs have what has run.")


def main():
    args = parse_arguments()
    limits = dict(args.stages) or dict.fromkeys(SECONDS)
    if not args.emulated and limits.keys() - WITHOUT_GPU:
        require_gpu()
    args.logs.mkdir(parents=True, exist_ok=True)
    on_stop_signals(stop)
    outcomes = []
    with tempfile.TemporaryDirectory() as site:
        install(site, args.emulated)
        import stage  # It needs psutil, which was in the archive.

        deadline = monotonic()
        for name, seconds in limits.items():
            usual = SECONDS[name] * (EMULATION_SLOWDOWN if args.emulated else 1)
            deadline = max(deadline, monotonic()) + usual
            limit = seconds or round(deadline - monotonic())
            print(f"== {name}, for at most {limit:g} s", flush=True)
            options = [f"--numprocesses={1 if name in TIMED else args.jobs}", "-k", args.k]
            outcomes.append(stage.run([*options, *tests_of(name)], limit, args.logs / f"{name}.log"))
            with (args.logs / "summary.log").open("a") as summary:
                print(outcomes[-1].summary(), file=summary)
    print(f"\n== Summary{', emulated' * args.emulated}. The logs are in {args.logs}.")
    print(*(outcome.summary() for outcome in outcomes), sep="\n")
    return any(outcome.verdict == "FAILED" for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
