"""Running the server: listening, loading, serving and draining."""

import asyncio
import logging
import os
import signal
import socket
from typing import Any

import uvicorn

from moiety import _log
from moiety.llm import LLM
from moiety.server import app, connections
from moiety.server.errors import log
from moiety.server.jobs import Dispatcher
from moiety.server.metrics import Metrics
from moiety.server.model import ServedModel
from moiety.server.options import ServerOptions
from moiety.server.settings import ChatSettings
from moiety.server.status import Status

_ABORT_GRACE_SECONDS = 2  # Time to tell the clients whose requests a shutdown has ended.


def serve(model: str, options: ServerOptions, engine_options: dict[str, Any]) -> None:
    """Serve until SIGTERM or Ctrl-C, and return when the requests have ended."""
    options = options.resolved()
    _configure_logs()
    chat = ChatSettings(options)
    # A path need not be UTF-8, but a name in JSON must be.
    names = [os.fsencode(name).decode(errors="replace") for name in options.served_model_name or [model]]
    connections.raise_file_limit()
    # The port is bound before the load, so that one in use shows at once. It refuses clients until `listen`.
    with connections.bind(options) as listener, LLM(model, **engine_options) as llm:
        server = _Server(ServedModel(llm, names, options, chat))
        # When it has drained, uvicorn raises the signal again.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        connections.listen(listener, options)
        server.run([listener])


class _Server(uvicorn.Server):
    """A uvicorn server that starts the dispatcher, and drains its jobs at shutdown."""

    def __init__(self, model: ServedModel) -> None:
        self._options = model.options
        status = Status(model.llm.engine, model.names[0])
        metrics = Metrics(status)
        self._dispatcher = Dispatcher(model.llm.engine, metrics, self._options.max_num_queued_reqs)
        super().__init__(
            uvicorn.Config(
                app.create(model, self._dispatcher, status, metrics),
                lifespan="off",
                http=connections.impatient_protocol(self._options.client_timeout),
                ws="none",
                log_config=None,
                timeout_graceful_shutdown=int(self._options.shutdown_timeout) + _ABORT_GRACE_SECONDS,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._dispatcher.start()
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            log.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._options.shutdown_timeout
        log.info("draining, for %g s at most", seconds)
        asyncio.get_running_loop().call_later(
            seconds, self._dispatcher.give_up, "the server is shutting down"
        )
        try:
            await super().shutdown(sockets)
        finally:
            self._dispatcher.stop()


def _configure_logs() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[moiety] %(message)s"))
    level = _log.level()
    for name in ("moiety", "uvicorn"):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(level)
    logging.getLogger("uvicorn.error").setLevel(max(level, logging.WARNING))
    logging.getLogger("uvicorn.access").addFilter(_is_worth_logging)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Leave out of the access log the routes that monitors poll every second."""
    arguments = record.args if isinstance(record.args, tuple) else ()
    return arguments[2:3] not in (("/health",), ("/metrics",), ("/status",))
