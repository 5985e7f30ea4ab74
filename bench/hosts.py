"""Several hosts on one machine, as network namespaces, and workers that are started by hand."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from moiety import LLM

PORT = 29555
KEY = "a secret for tests"


class Hosts:
    """Namespaces on one bridge, which has a namespace of its own. Nothing leads out of them."""

    def __init__(self, count: int) -> None:
        self.switch, *self.names = [f"moiety-{os.getpid()}-{name}" for name in ("switch", *range(count))]
        self.addresses = [f"10.77.0.{host + 1}" for host in range(count)]
        self._cleanup = ExitStack()
        self._workers: dict[int, tuple[int, subprocess.Popen[str]]] = {}

    def __enter__(self) -> "Hosts":
        with ExitStack() as cleanup:
            for name in (self.switch, *self.names):
                _run("ip", "netns", "add", name)
                cleanup.callback(_run, "ip", "netns", "delete", name)
            _run("ip", "-n", self.switch, "link", "add", "bridge0", "up", "type", "bridge")
            for host, name in enumerate(self.names):
                port = f"port{host}"
                _run(
                    "ip",
                    "-n",
                    name,
                    "link",
                    "add",
                    "wire",
                    "type",
                    "veth",
                    "peer",
                    port,
                    "netns",
                    self.switch,
                )
                _run("ip", "-n", self.switch, "link", "set", port, "master", "bridge0", "up")
                _run("ip", "-n", name, "address", "add", f"{self.addresses[host]}/24", "dev", "wire")
                for device in ("wire", "lo"):
                    _run("ip", "-n", name, "link", "set", device, "up")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @contextmanager
    def entered(self, host: int | None) -> Iterator[None]:
        """This thread, and the threads that it starts meanwhile, are on the host. UCX would not be.

        None stands for the switch.
        """
        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path("/run/netns", self.switch if host is None else self.names[host]).open() as there,
        ):
            _set_namespace(there.fileno())
            try:
                yield
            finally:
                _set_namespace(home.fileno())

    def start_worker(self, host: int, *flags: str, port: int = PORT) -> "subprocess.Popen[str]":
        """For a coordinator on host 0. It is killed with the hosts."""
        prefix = ("ip", "netns", "exec", self.names[host])
        process = self._cleanup.enter_context(
            worker("--master-addr", self.addresses[0], "--master-port", port, *flags, prefix=prefix)
        )
        self._workers[process.pid] = host, process
        return process

    def replace_worker(self, pid: int) -> None:
        """Waits for it to end by itself, and starts another on its host."""
        host, process = self._workers.pop(pid)
        process.communicate(timeout=30)
        self.start_worker(host)

    def start_engine(self, model: str | Path, port: int = PORT, **options: Any) -> LLM:
        """A coordinator on host 0, with a worker on each other host."""
        os.environ.setdefault("MOIETY_CLUSTER_KEY", KEY)
        for host in range(1, len(self.names)):
            self.start_worker(host, port=port)
        with self.entered(0):
            return LLM(model, master_addr=self.addresses[0], master_port=port, local_ranks=0, **options)

    def set_link(self, a: int, b: int, works: bool) -> None:
        """Drops what the two send each other, silently. Their other links are not affected."""
        for here, there in ((a, b), (b, a)):
            entry = (
                "ip",
                "-n",
                self.names[here],
                "neighbour",
                "replace",
                self.addresses[there],
                "dev",
                "wire",
            )
            _run(*entry, "lladdr", "02:00:00:00:00:01", "nud", "permanent")
            if works:
                _run(
                    "ip", "-n", self.names[here], "neighbour", "delete", self.addresses[there], "dev", "wire"
                )

    def limit_rate(self, host: int, megabits: float | None) -> None:
        """Of what the host sends, per second."""
        queue = f"tbf rate {megabits:.0f}mbit burst 64kb latency 200ms" if megabits else "pfifo"
        _run("tc", "-n", self.names[host], "qdisc", "replace", "dev", "wire", "root", *queue.split())


@contextmanager
def worker(
    *flags: object, prefix: tuple[str, ...] = (), **variables: str
) -> "Iterator[subprocess.Popen[str]]":
    command = [*prefix, sys.executable, "-m", "moiety", "worker", *map(str, flags)]
    with subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def are_possible() -> bool:
    try:
        with Hosts(0):
            return True
    except (OSError, subprocess.CalledProcessError):
        return False


def _run(*command: str) -> None:
    subprocess.run(command, check=True, capture_output=True)


def _set_namespace(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, 0) != 0:
        raise OSError(ctypes.get_errno(), "setns")
