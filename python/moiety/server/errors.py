"""Errors as OpenAI's and Anthropic's clients expect them."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from moiety._core import Error, InvalidArgumentError, RankError
from moiety.text.tokenizer import is_too_long

log = logging.getLogger("moiety.server")

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 503: "overloaded_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """An error with its HTTP status, and OpenAI's `param` and `code`."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.detail, status=error.status_code)
        if isinstance(error, InvalidArgumentError):
            # Agents look for this code, to shorten their history and try again.
            too_long = is_too_long(error)
            return cls(str(error), code="context_length_exceeded" if too_long else None)
        if isinstance(error, Error):
            return cls(str(error), status=503 if isinstance(error, RankError) else 500)
        log.error("a request has failed", exc_info=error)
        return cls("the server has failed; its log says why", status=500)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, path: str = "") -> JSONResponse:
        """The error in the protocol of the route at `path`."""
        body = self.anthropic_body() if path.startswith("/v1/messages") else self.body()
        return JSONResponse(body, self.status, _HEADERS.get(self.status))
