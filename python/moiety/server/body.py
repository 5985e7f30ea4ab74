"""Reading a request's body within the limits."""

import asyncio
from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from moiety.server.errors import ApiError
from moiety.server.options import (
    MAX_JSON_DEPTH,
    MAX_JSON_VALUES,
    MAX_SCHEMA_DEPTH,
    MAX_SCHEMA_VALUES,
    ServerOptions,
)
from moiety.text.tokenizer import decode_text


async def receive(request: Request, options: ServerOptions) -> bytes:
    def check_size(size: int) -> None:
        if size > options.max_body_bytes:
            raise ApiError(
                f"the body is larger than {options.max_body_bytes} bytes (max_body_bytes)", status=413
            )

    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(options.client_timeout):
            async for piece in request.stream():
                body += piece
                check_size(len(body))
    except (TimeoutError, ClientDisconnect):
        raise ApiError(
            f"the body has not arrived within {options.client_timeout:g} s (client_timeout)", status=408
        ) from None
    return bytes(body)


def parse(body: bytes) -> dict[str, Any]:
    """Parse a JSON body. Unlike the standard library's parser, pydantic's refuses lone surrogates."""
    try:
        fields = from_json(decode_text(body), allow_inf_nan=False)
    except ValueError as error:
        if "recursion" in str(error):
            raise ApiError(f"the body is nested more than {MAX_JSON_DEPTH} levels deep") from None
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError("the body must be a JSON object")
    _check_extent(fields, None, MAX_JSON_DEPTH, MAX_JSON_VALUES)
    return fields


def check_schema(schema: Any, param: str) -> None:
    _check_extent(schema, param, MAX_SCHEMA_DEPTH, MAX_SCHEMA_VALUES)


def _check_extent(value: Any, param: str | None, max_depth: int, max_values: int) -> None:
    level, values = [value], 0
    for _ in range(max_depth):
        values += sum(map(len, level))
        if values > max_values:
            raise ApiError(f"{param or 'the body'} has more than {max_values} values", param)
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, dict | list)
        ]
        if not level:
            return
    raise ApiError(f"{param or 'the body'} is nested more than {max_depth} levels deep", param)
