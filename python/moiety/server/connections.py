"""The listening socket, and the limits on a connection: its idle time and its headers."""

import asyncio
import resource
import socket
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from moiety._core import Error
from moiety.server.errors import ApiError
from moiety.server.options import MAX_HEADER_BYTES, ServerOptions

_WANTED_FILES = 1 << 16


def raise_file_limit() -> None:
    """Raise the limit on open files. The usual 1,024 is too few for the queue's connections alone."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_FILES)), hard))


def bind(options: ServerOptions) -> socket.socket:
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise _refusal(options, error) from None
    try:
        # Connections inherit this timeout, so the kernel drops a client that has stopped reading.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(options.client_timeout * 1000))
        try:
            listener.bind(address)
        except OSError:
            # An earlier server's connections may linger. SO_REUSEADDR is only the fallback, since sockets
            # that all have it can share a port until one listens.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
    except OSError as error:
        listener.close()
        raise _refusal(options, error) from None
    return listener


def listen(listener: socket.socket, options: ServerOptions) -> None:
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Lets the next server bind at once.
        listener.listen()
    except OSError as error:
        raise _refusal(options, error) from None


def _refusal(options: ServerOptions, error: Exception) -> Error:
    return Error(f"cannot listen on {options.host!r}, port {options.port}: {error}")


def impatient_protocol(seconds: float) -> type[asyncio.Protocol]:
    """An HTTP protocol that closes a connection which has had no request to answer for `seconds`.

    uvicorn's own timer starts only after a response, and any byte stops it. Its parser also takes in headers
    without end, so this protocol refuses those past MAX_HEADER_BYTES.
    """

    class Protocol(HttpToolsProtocol):
        """uvicorn's HTTP protocol, with the idle timeout and the limit on headers."""

        _deadline: asyncio.TimerHandle
        _header_bytes = 0  # Received since the parser last gave anything out. Trailers count as well.

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._deadline = self.loop.call_later(seconds, self._close_if_idle)

        def data_received(self, data: bytes) -> None:
            while data and not self.transport.is_closing():
                if not (room := MAX_HEADER_BYTES - self._header_bytes):
                    self._refuse_headers()
                    return
                piece, data = data[:room], data[room:]
                self._header_bytes += len(piece)
                super().data_received(piece)

        def on_headers_complete(self) -> None:
            self._header_bytes = 0
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._header_bytes = 0
            super().on_body(body)

        def _refuse_headers(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                error = ApiError(
                    f"the URL and the headers are larger than {MAX_HEADER_BYTES} bytes", status=431
                )
                response = error.response()
                headers = [b": ".join(pair) for pair in response.raw_headers]
                lines = [b"HTTP/1.1 431 Request Header Fields Too Large", *headers, b"connection: close", b""]
                self.transport.write(b"\r\n".join([*lines, response.body]))
            self.transport.close()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            self._deadline.cancel()
            self._deadline = self.loop.call_later(seconds, self._close_if_idle)

        def connection_lost(self, exc: Exception | None) -> None:
            self._deadline.cancel()
            super().connection_lost(exc)

        def _close_if_idle(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

    return Protocol
