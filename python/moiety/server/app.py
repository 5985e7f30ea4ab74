"""The FastAPI application: routes, the API key and error handlers."""

import asyncio
import base64
import hashlib
import os
import re
import secrets
from collections.abc import Callable
from importlib import resources

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from moiety._core import VERSION, Error
from moiety.server import body, messages, tokens
from moiety.server.answer import Answer, JobResponse
from moiety.server.chat import ChatAnswer
from moiety.server.completions import CompletionAnswer
from moiety.server.errors import ApiError
from moiety.server.jobs import Dispatcher, Job
from moiety.server.metrics import Metrics
from moiety.server.model import ServedModel
from moiety.server.preparation import Preparer, Result
from moiety.server.protocol import Object
from moiety.server.responses import ResponsesAnswer
from moiety.server.status import Status


def create(model: ServedModel, dispatcher: Dispatcher, status: Status, metrics: Metrics) -> FastAPI:
    # Bodies are read by hand, to enforce the limits, so FastAPI's own description would be empty.
    app = FastAPI(openapi_url=None)
    app.include_router(_open_routes(status, metrics))
    app.include_router(
        _api_routes(model, dispatcher, status), dependencies=[Depends(_key_check(model.options.api_key))]
    )
    if origins := model.options.allowed_origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])

    async def refuse(request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        if isinstance(error, HTTPException) and error.status_code in (404, 405):
            error = ApiError(f"there is no route {request.method} {path[:200]!r}", status=error.status_code)
        return ApiError.of(error).response(path)

    for kind in (ApiError, Error, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def _key_check(keys: list[str] | None) -> Callable[[Request], object]:
    wanted = [os.fsencode(key) for key in keys or ()]

    async def check(request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        known = any(
            secrets.compare_digest(each.encode("latin-1").strip(), key) for each in given for key in wanted
        )
        if wanted and not known:
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    return check


def _open_routes(status: Status, metrics: Metrics) -> APIRouter:
    routes = APIRouter()
    page = resources.files("moiety.server").joinpath("status.html").read_text("utf-8")

    def digest(tag: str) -> str:
        (source,) = re.findall(f"<{tag}>(.*)</{tag}>", page, re.DOTALL)
        return f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"

    policy = f"default-src 'none'; connect-src 'self'; img-src data:; {digest('script')}; {digest('style')}"

    @routes.get("/")
    async def show_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    @routes.api_route("/health", methods=["GET", "HEAD"])
    async def show_health() -> Response:
        health = status.health()
        return JSONResponse(health, 503 if health["status"] == "down" else 200)

    @routes.get("/version")
    async def show_version() -> Response:
        return JSONResponse({"version": VERSION})

    @routes.get("/metrics")
    async def show_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return routes


def _api_routes(model: ServedModel, dispatcher: Dispatcher, status: Status) -> APIRouter:
    routes = APIRouter()
    preparer = Preparer(model.options.max_num_queued_reqs)

    async def prepare(request: Request, job: Job, function: Callable[[Object], Result]) -> Result:
        data = await body.receive(request, model.options)
        watcher = asyncio.create_task(dispatcher.abort_on_disconnect(job, request.receive))
        try:
            return await preparer.run(job, data, function)
        finally:
            watcher.cancel()

    async def generate(request: Request, kind: Callable[[ServedModel, Object], Answer]) -> Response:
        job = dispatcher.open()
        try:
            answer = await prepare(request, job, lambda fields: kind(model, fields))
            dispatcher.submit(job, answer.take_samples(), answer.is_slow_to_read)
        except BaseException:
            dispatcher.close(job)
            raise
        return JobResponse(dispatcher, job, answer)

    async def convert(request: Request, function: Callable[[ServedModel, Object], Object]) -> Response:
        job = dispatcher.open()
        try:
            return await prepare(request, job, lambda fields: JSONResponse(function(model, fields)))
        finally:
            dispatcher.close(job)

    def card(name: str) -> Object:
        fields = {"id": name, "object": "model", "created": model.created, "owned_by": "moiety"}
        return fields | {"max_model_len": model.llm.engine.max_model_len}

    @routes.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, ChatAnswer)

    @routes.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await generate(request, CompletionAnswer)

    @routes.post("/v1/responses")
    async def respond(request: Request) -> Response:
        return await generate(request, ResponsesAnswer)

    @routes.post("/v1/messages")
    async def message(request: Request) -> Response:
        return await generate(request, messages.MessagesAnswer)

    @routes.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        return await convert(request, messages.count_tokens)

    @routes.get("/tokenizer_info")
    async def show_tokenizer() -> Response:
        return JSONResponse(tokens.tokenizer_info(model))

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await convert(request, tokens.tokenize)

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await convert(request, tokens.detokenize)

    @routes.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(card, model.names))})

    @routes.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        model.require_name(name)
        return JSONResponse(card(name))

    @routes.get("/status")
    async def show_status() -> Response:
        return JSONResponse(status.report())

    return routes
