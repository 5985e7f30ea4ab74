"""Workers that die, and callers that do. The time limits only tell prompt from never."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import moiety
from checkpoints import edit_config
from moiety import LLM, SamplingParams

PROMPT = {"prompt_token_ids": [1, 2, 3]}
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)

CALLER = """
import signal, sys
from moiety import LLM, SamplingParams
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
with LLM(sys.argv[1], data_parallel_size=2) as llm:
    print(*[rank.pid for rank in llm.ranks()], flush=True)
    llm.generate({"prompt_token_ids": [1]}, SamplingParams(max_tokens=None, ignore_eos=True))
"""


@pytest.fixture
def roomy(copy_of):
    folder = copy_of("mixtral")
    edit_config(folder, max_position_embeddings=200_000)
    return folder


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(processes):
    deadline = time.monotonic() + 10
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_close_ends_the_ranks_and_leaks_nothing(roomy):
    LLM(roomy).close()
    descriptors = psutil.Process().num_fds()
    with LLM(roomy, data_parallel_size=3) as llm:
        assert [(rank.rank, rank.state) for rank in llm.ranks()] == [(0, "up"), (1, "up"), (2, "up")]
        pids = {rank.pid for rank in llm.ranks()}
        assert pids <= {child.pid for child in psutil.Process().children()}
    assert not any(map(psutil.pid_exists, pids))
    assert {rank.state for rank in llm.ranks()} == {"down"}
    llm.close()
    with pytest.raises(moiety.Error, match="closed"):
        llm.generate(PROMPT)
    del llm
    assert psutil.Process().num_fds() <= descriptors


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("fault", "words"), [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "silent")]
)
def test_a_worker_that_is_not_replaced_is_a_clear_error(roomy, victim, fault, words):
    with LLM(
        roomy, tensor_parallel_size=2, restart_workers=False, recovery_timeout=0, heartbeat_timeout=1
    ) as llm:
        worker = psutil.Process(llm.ranks()[victim].pid)
        stream = llm.stream(PROMPT, ENDLESS)
        next(stream)
        worker.send_signal(fault)
        with pytest.raises(moiety.RankError, match=rf"rank {victim} .*{words}"):
            list(stream)
        with pytest.raises(moiety.RankError):
            llm.generate(PROMPT)
        assert_all_end([worker])


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_caller(roomy, ending):
    names = set(Path("/dev/shm").iterdir())
    with subprocess.Popen([sys.executable, "-c", CALLER, roomy], stdout=subprocess.PIPE) as caller:
        try:
            workers = [psutil.Process(int(pid)) for pid in caller.stdout.readline().split()]
            assert len(workers) == 2
            assert set(Path("/dev/shm").iterdir()) == names
            workers[0].suspend()  # It cannot notice anything by itself.
            caller.send_signal(ending)
            assert caller.wait(10) == -ending
        finally:
            caller.kill()
    assert_all_end(workers)


def test_a_suspended_caller_does_not_blame_its_workers(roomy):
    with subprocess.Popen([sys.executable, "-c", CALLER, roomy], stdout=subprocess.PIPE) as caller:
        try:
            everyone = [psutil.Process(int(pid)) for pid in [caller.pid, *caller.stdout.readline().split()]]
            for process in everyone:
                process.suspend()
            time.sleep(2.5)  # Past heartbeat_timeout.
            for process in everyone:
                process.resume()
            time.sleep(0.5)
            assert all(map(is_running, everyone))
        finally:
            caller.kill()


def test_a_forked_child_leaves_the_engine_alone(roomy):
    with LLM(roomy) as llm:
        if (child := os.fork()) == 0:
            try:
                llm.close()
                llm.generate(PROMPT)
            except moiety.Error as error:
                os._exit(0 if "fork" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert llm.generate(PROMPT)[0].outputs[0].token_ids


DAEMONS = """
import sys, threading, time
import numpy as np
import moiety
llm = moiety.LLM(sys.argv[1])
layer = moiety.MoE.from_checkpoint(sys.argv[1], 0, threads=1)
def repeat(call):
    while True:
        call()
for call in (
    lambda: llm.generate({"prompt_token_ids": [1]}, moiety.SamplingParams(max_tokens=None, ignore_eos=True)),
    lambda: layer(np.zeros((4, 84), np.float32)),
    lambda: moiety.LLM(sys.argv[1]).close(),
):
    threading.Thread(target=repeat, args=(call,), daemon=True).start()
time.sleep(0.3)
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)  # So that every thread asks for the GIL while Python exits.
sys.modules["slow"] = Slow()
"""


def test_python_exits_cleanly_while_daemon_threads_are_in_the_library(roomy):
    result = subprocess.run(
        [sys.executable, "-c", DAEMONS, roomy], capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr


@pytest.mark.parametrize("setting, extra_threads, pins", [("1", 0, True), ("0", 0, False), ("1", 1, False)])
def test_threads_are_pinned_if_each_has_a_core(written, monkeypatch, setting, extra_threads, pins):
    options = {"model": written("mixtral")[0], "tensor_parallel_size": 1}
    with LLM(**options) as llm:
        cores = llm.ranks()[0].threads
    if cores < 2 or cores != psutil.cpu_count(logical=False):
        pytest.skip("this needs a whole machine of several cores")
    monkeypatch.setenv("MOIETY_PIN_THREADS", setting)
    with LLM(**options, threads=cores + extra_threads) as llm:
        threads = psutil.Process(llm.ranks()[0].pid).threads()
        cpu_sets = {frozenset(os.sched_getaffinity(thread.id)) for thread in threads}
    assert len(cpu_sets) == (cores if pins else 1)
