"""The interface by which benchmarks drive an engine, and our side of it."""

from typing import Any, NamedTuple, Protocol

from ..models.engine.requests import Request, Sequence, Token
from ..models.engine.scheduler import Engine


class Script(NamedTuple):
    """A request whose answer is fixed.

    An engine pays for greedy sampling, but goes on with the script's token. So all engines do the
    same work, and none can settle on a few tokens, whose experts would stay in the cache.
    """

    prompt: list[int]
    answer: list[int]


class Server(Protocol):
    @property
    def is_busy(self) -> bool: ...

    def submit(self, script: Script) -> None: ...

    def advance(self) -> int:
        """Runs one forward pass, and returns the number of new tokens."""


def serve(server: Server, scripts: list[Script]) -> None:
    for script in scripts:
        server.submit(script)
    while server.is_busy:
        server.advance()


class ScriptedEngine(Engine):
    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        self._scripts: dict[int, list[int]] = {}

    def submit(self, script: Script) -> None:
        handle = self.add(Request(script.prompt, len(script.answer)))
        self._scripts[handle] = script.prompt + script.answer

    def advance(self) -> int:
        tokens = self.step()
        for token in tokens:
            if token.error is not None:
                raise token.error
            assert token.id == self._scripts[token.handle][token.position], "it left the script"
        return len(tokens)

    def _emit(self, sequence: Sequence, token: Token, error: Exception | None) -> None:
        scripted = token._replace(id=self._scripts[sequence.handle][token.position])
        super()._emit(sequence, scripted, error)
