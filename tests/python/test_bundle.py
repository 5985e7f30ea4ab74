"""A stage of the GPU bundle, run on tests of its own."""

import time
from pathlib import Path

import psutil

TESTS = """
import subprocess, sys, time
from pathlib import Path

def test_fails():
    assert 6 * 7 == 41

def test_hangs():
    child = subprocess.Popen(["sh", "-c", "trap '' TERM ABRT HUP; echo from a child >&2; exec sleep 60"])
    Path("child.new").write_text(str(child.pid))
    Path("child.new").rename("child")
    time.sleep(60)

def test_waits():
    pass

def test_passes(gpu):
    pass

import pytest
gpu = pytest.fixture(lambda: None, name="gpu")
"""


def test_a_stage_that_hangs_leaves_its_log_and_no_process(tmp_path, monkeypatch, capsys):
    bundle = Path(__file__).parents[1] / "cuda/bundle"
    monkeypatch.syspath_prepend(bundle)
    import stage

    monkeypatch.setenv("PYTHONPATH", str(bundle))
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.chdir(tmp_path)
    Path("test_it.py").write_text(TESTS)
    log, printed = tmp_path / "it.log", []

    def clock():
        """Passes the limit once the hang has begun, however slow the machine is."""
        printed.append(capsys.readouterr().out)
        hangs = Path("child").exists() and "from a child" in "".join(printed) and "41" in "".join(printed)
        return time.monotonic() + 1000 * (hangs and "started: test_it.py::test_hangs" in log.read_text())

    monkeypatch.setattr(stage, "monotonic", clock)
    outcome = stage.run(["--numprocesses=1", "test_it.py"], 30, log)

    assert outcome.verdict == "FAILED" and outcome.seconds > 1000
    assert "assert (6 * 7) == 41" in "".join(printed[:-1]), "the failure must show while the stage runs"
    text = log.read_text()
    assert "assert (6 * 7) == 41" in text and "from a child" in text and " in test_hangs\n" in text
    assert "1 failed, 1 never ran, 1 passed, 1 unfinished, stopped after" in text
    assert text.split()[-7:] == [
        *("failed:", "test_it.py::test_fails"),
        *("unfinished:", "test_it.py::test_hangs"),
        *("never", "ran:", "test_it.py::test_waits"),
    ]
    child = int(Path("child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
