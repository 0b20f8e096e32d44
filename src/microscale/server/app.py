"""The routes."""

import functools
import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp

from .errors import ApiError
from .middleware import RequestMiddleware
from .protocol import Body, ChatBody, CompletionBody
from .responses import ChatWriter, CompletionWriter, Json, Vocabulary, Writer
from .service import Service
from .worker import Event

_NOT_AN_OBJECT = "the body must be a JSON object, sent with Content-Type: application/json"


def create_app(service: Service, api_key: str | None) -> ASGIApp:
    # FastAPI's pages of documentation would load scripts from other sites.
    app = FastAPI(title="microscale", docs_url=None, redoc_url=None)
    vocabulary = Vocabulary(service.tokenizer)

    def card(name: str) -> Json:
        facts = {"created": service.created, "max_model_len": service.limits.tokens}
        return {"id": name, "object": "model", "owned_by": "microscale", **facts}

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": list(map(card, service.names))}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return card(service.names[service.index_of(name)])

    @app.post("/v1/chat/completions")
    async def chat(body: ChatBody, request: Request) -> Response:
        index, plan = service.index_of(body.model), functools.partial(service.planner.chat, body)
        jobs, events = await service.start(index, body.n, plan, request.state.cleanup)
        return await _respond(
            ChatWriter(service.names[index], jobs, body, vocabulary), events, body
        )

    @app.post("/v1/completions")
    async def completions(body: CompletionBody, request: Request) -> Response:
        index, given = service.index_of(body.model), body.prompt
        is_one = isinstance(given, str) or isinstance(given[0], int)
        prompts: list[Any] = [given] if is_one else list(given)
        plan = functools.partial(service.planner.completion, body, prompts)
        jobs, events = await service.start(
            index, body.n * len(prompts), plan, request.state.cleanup
        )
        writer = CompletionWriter(service.names[index], jobs, body, vocabulary)
        return await _respond(writer, events, body)

    for kind in (ApiError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)

    def count(status: int) -> None:
        service.metrics.requests.labels(status).inc()

    return RequestMiddleware(app, api_key, service.limits.body_bytes, count)


async def _respond(writer: Writer, events: AsyncIterator[Event], body: Body) -> Response:
    if not body.stream:
        return Response(_dumps(await writer.whole(events)), media_type="application/json")

    async def lines() -> AsyncIterator[str]:
        try:
            async for chunk in writer.chunks(events, body.stream_options.include_usage):
                yield f"data: {_dumps(chunk)}\n\n"
        except ApiError as error:
            yield f"data: {_dumps(error.body())}\n\n"
        yield "data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), headers=headers, media_type="text/event-stream")


def _dumps(value: Any) -> str:
    # ASCII escapes keep out Unicode line separators such as U+2028, at which some clients split.
    return json.dumps(value, separators=(",", ":"))


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = ApiError(str(error.detail), status=error.status_code).response()
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        error = _invalid(max(error.errors(), key=lambda found: len(found["loc"])))
    assert isinstance(error, ApiError)
    return error.response()


def _invalid(found: Any) -> ApiError:
    """Turns a pydantic error into ours. Its location also names union members, left out here."""
    if found["type"] == "json_invalid":
        return ApiError(f"the body is not JSON: {found['ctx']['error']}")
    steps = [str(step) for step in found["loc"][1:]]
    if not steps:
        return ApiError(_NOT_AN_OBJECT)
    members = ("str", "constrained-str")
    path = ".".join([steps[0], *(s for s in steps[1:] if "[" not in s and s not in members)])
    if found["type"] == "extra_forbidden":
        return ApiError(
            f"{path} is not supported; leave it out", path, code="unsupported_parameter"
        )
    return ApiError(f"{path}: {found['msg']}", path)
