"""ASGI middleware: checks the API key and the body's size, and notices a client that leaves."""

import contextlib
import secrets
from collections.abc import Callable

import anyio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError

_BODY_SECONDS = 60  # A client that stalls must not hold memory, or a shutdown, for ever.
_CLIENT_LEFT = 499


class RequestMiddleware:
    """ASGI middleware. It cancels the handler of a client that leaves.

    A handler puts what it holds into `request.state.cleanup`, which closes however the request
    ends. A stream's own `finally` would not run if the stream were never started.
    """

    def __init__(
        self, app: ASGIApp, api_key: str | None, max_bytes: int, count: Callable[[int], None]
    ) -> None:
        self._app, self._api_key, self._max_bytes, self._count = app, api_key, max_bytes, count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_LEFT

        async def sending(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_key(scope)
            if (body := await self._read(scope, receive)) is not None:
                await self._run(scope, body, receive, sending)
        except ApiError as error:
            await error.response()(scope, receive, sending)
        finally:
            self._count(status)

    def _check_key(self, scope: Scope) -> None:
        if self._api_key is None or scope["path"] == "/health":
            return
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not secrets.compare_digest(key, self._api_key.encode()):
            message = "the API key is wrong or missing; send it as Authorization: Bearer KEY"
            raise ApiError(message, status=401, code="invalid_api_key")

    async def _read(self, scope: Scope, receive: Receive) -> bytes | None:
        """Returns the body, or None if the client has left."""
        stated, body = int(dict(scope["headers"]).get(b"content-length", 0)), bytearray()
        with anyio.move_on_after(_BODY_SECONDS):
            while max(stated, len(body)) <= self._max_bytes:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return None
                body += message.get("body", b"")
                if not message.get("more_body") and len(body) <= self._max_bytes:
                    return bytes(body)
            raise ApiError(f"the body is over the limit of {self._max_bytes} bytes", status=413)
        raise ApiError(f"the body did not arrive within {_BODY_SECONDS} seconds", status=408)

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            if not unread:
                await anyio.sleep_forever()
            return unread.pop()

        async def watch(handling: anyio.CancelScope) -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            handling.cancel()

        with contextlib.ExitStack() as cleanup:
            scope["state"] = {"cleanup": cleanup}
            async with anyio.create_task_group() as group:
                group.start_soon(watch, group.cancel_scope)
                await self._app(scope, replay, send)
                group.cancel_scope.cancel()
