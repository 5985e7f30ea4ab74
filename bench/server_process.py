"""A `moiety serve` on loopback, and clients that are cheap enough not to disturb it."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
from prometheus_client.parser import text_string_to_metric_families

Value = TypeVar("Value")


def wait_for(condition: Callable[[], Value], seconds: float = 60) -> Value:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not so after {seconds} s")
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, model: str | Path, *flags: object, key: str | None = None) -> None:
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        words = ["serve", model, "--port", 0, *flags, *(["--api-key", key] if key else [])]
        self.process = subprocess.Popen([sys.executable, "-m", "moiety", *map(str, words)], stderr=self._log)
        try:
            wait_for(lambda: "serving on" in self.log() or self.process.poll() is not None, 600)
            if not (found := re.search(r"serving on (http://127\.0\.0\.1:(\d+))", self.log())):
                raise RuntimeError(self.log())
        except BaseException:
            self.__exit__()
            raise
        self.url, self.port = found[1], int(found[2])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self._log.close()

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def request(
        self, path: str, body: Any = None, headers: dict[str, str] | None = None
    ) -> tuple[int, bytes]:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, self._headers if headers is None else headers)
        try:
            with urllib.request.urlopen(request, timeout=600) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def json(self, path: str, body: Any = None) -> Any:
        return json.loads(self.request(path, body)[1])

    def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(self.request("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        (value,) = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return float(value)

    def resident_bytes(self) -> tuple[int, int]:
        """Of the server, and of its workers."""
        process = psutil.Process(self.process.pid)
        return process.memory_info().rss, sum(child.memory_info().rss for child in process.children())

    def post(self, fields: dict[str, Any], path: str = "/v1/completions") -> socket.socket:
        """Sends a request, and leaves the answer unread."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(self._message(fields, path))
        return connection

    async def stream(self, fields: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """The choice of each event. Closing the iterator drops the connection."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            writer.write(
                self._message(fields | {"stream": True, "return_token_ids": True}, "/v1/completions")
            )
            while (line := await reader.readline()) != b"data: [DONE]\n":
                if not line:
                    raise ConnectionError("the stream was cut short")
                if line.startswith(b"data: "):
                    yield json.loads(line[6:])["choices"][0]
        finally:
            writer.close()

    def _message(self, fields: dict[str, Any], path: str) -> bytes:
        body = json.dumps(fields)
        headers = self._headers | {
            "Host": "localhost",
            "Connection": "close",
            "Content-Length": str(len(body)),
        }
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", body]
        return "\r\n".join(lines).encode()
