"""Ends a process group, and logs where each of its processes was."""

import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic, sleep

import psutil

NATIVE_PROGRAMS = ("moiety-tests", "moiety-worker", "attention")


def end(leader, log):
    """`leader` is a Popen. Its Python processes must have faulthandler on, and write to `log`."""
    members, workers = [], set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == leader.pid:
                members.append(process)
                # An engine's workers have groups of their own, and die with their parent.
                workers.update(process.children())
    if leader.poll() is not None:
        members = survivors(members, 2)  # Helpers end by themselves, a moment after their parent.
    # Stopped, no process can react to another's end, and so each stack shows where it hung.
    send(leader, signal.SIGSTOP)
    try:
        with ThreadPoolExecutor(32) as pool:
            log.writelines(pool.map(native_stacks, {*members, *workers}))
        # One at a time, or their lines would mix. Not the leader, whose end would hang up the others.
        for process in (each for each in members if each.pid != leader.pid and is_alive(each)):
            with suppress(psutil.Error):
                print(f"\nProcess {process.pid}, {process.name()}:", file=log)
                process.rlimit(psutil.RLIMIT_CORE, (0, 0))
                process.send_signal(signal.SIGABRT)
                process.resume()
                survivors([process], 0.3)
    finally:
        send(leader, signal.SIGKILL)
    for process in survivors({*members, *workers}, 5):
        print(f"Process {process.pid} has not ended.", file=log)
    leader.poll()


def send(leader, number):
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, number)


def native_stacks(process):
    """The stacks of one of moiety's C++ programs, if the machine has a debugger."""
    debugger = shutil.which("gdb") or shutil.which("cuda-gdb")
    with suppress(psutil.Error, subprocess.TimeoutExpired):
        if debugger and process.name() in NATIVE_PROGRAMS:
            command = [debugger, "-nx", "-batch", f"--pid={process.pid}", "-ex", "thread apply all bt 20"]
            heading = f"\nProcess {process.pid}, {' '.join(process.cmdline())}:\n"
            return heading + subprocess.run(command, capture_output=True, text=True, timeout=8).stdout
    return ""


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def survivors(processes, seconds):
    """psutil.wait_procs would wait for zombies, whose parents are stopped."""
    deadline = monotonic() + seconds
    while (alive := list(filter(is_alive, processes))) and monotonic() < deadline:
        sleep(0.01)
    return alive
