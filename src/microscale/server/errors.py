"""Errors in the form that OpenAI's clients read."""

import json
from typing import Any

from starlette.responses import Response

_LONGEST = 600  # A message can quote the request.
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        param = self.param and self.param[:_LONGEST]
        fields = {"message": str(self)[:_LONGEST], "type": kind, "param": param, "code": self.code}
        return {"error": fields}

    def response(self) -> Response:
        # Escapes keep a lone surrogate from the request from breaking the response.
        text = json.dumps(self.body(), ensure_ascii=True)
        return Response(text, self.status, _HEADERS.get(self.status), "application/json")
