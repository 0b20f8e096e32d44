"""Decorators for tests, whose conditions are evaluated at each call."""

import functools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

from .._settings import get_arch_major

__all__ = ["get_arch_major", "ignore_env", "test_filter"]

_Test = Callable[..., Any]


def test_filter(condition: Callable[[], bool]) -> Callable[[_Test], _Test]:
    """Runs a test only if `condition()` holds."""

    def decorate(test: _Test) -> _Test:
        @functools.wraps(test)
        def run(*arguments: Any, **options: Any) -> Any:
            if not condition():
                return print(f"{test.__name__} is skipped")
            return test(*arguments, **options)

        return run

    return decorate


def ignore_env(name: str, condition: Callable[[], bool]) -> Callable[[_Test], _Test]:
    """Hides an environment variable from a test if `condition()` holds."""

    def decorate(test: _Test) -> _Test:
        @functools.wraps(test)
        def run(*arguments: Any, **options: Any) -> Any:
            with mock.patch.dict(os.environ):
                if condition():
                    os.environ.pop(name, None)
                return test(*arguments, **options)

        return run

    return decorate
