"""Compiles the CPU kernels in the background, for a checkout that has not been installed."""

import contextlib
import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

_PACKAGE = __name__.partition(".")[0]
_CHECKOUT = Path(__file__).parents[3]
_FOLDER = _CHECKOUT / "build" / "gpu-check"
_LOG_TAIL = 2000


def _is_installed() -> bool:
    return importlib.util.find_spec(f"{_PACKAGE}._core") is not None


def use_built_core() -> None:
    """Lets this process import the core that `CoreBuild` made."""
    if not _is_installed():
        sys.modules[_PACKAGE].__path__.append(str(_FOLDER))


class CoreBuild:
    """Runs CMake from the start of a `with` block until, at the latest, its end."""

    def __init__(self, is_needed: bool) -> None:
        self._process, self._log = None, _FOLDER / "log.txt"
        if is_needed and not _is_installed():
            python, source, folder = map(
                shlex.quote, map(str, (sys.executable, _CHECKOUT, _FOLDER))
            )
            script = (
                f"cmake -S {source} -B {folder} -DSKBUILD=ON -DCMAKE_BUILD_TYPE=Release "
                f'-DPython_EXECUTABLE={python} -Dnanobind_DIR="$({python} -m nanobind --cmake_dir)"'
                f" && nice cmake --build {folder} --target _core --parallel {os.cpu_count() or 1}"
            )
            _FOLDER.mkdir(parents=True, exist_ok=True)
            with self._log.open("w") as log:
                self._process = subprocess.Popen(
                    script, shell=True, stdout=log, stderr=log, start_new_session=True
                )

    def wait(self, deadline: float) -> str | None:
        """Returns why there is no core by `deadline`, on the monotonic clock, or else None."""
        try:
            if self._process is None or not self._process.wait(deadline - time.monotonic()):
                return None
        except subprocess.TimeoutExpired:
            return "the CPU kernels were not built in time"
        log = self._log.read_text(errors="replace")[-_LOG_TAIL:]
        return f"building the CPU kernels needs CMake, nanobind and a C++ compiler, and said: {log}"

    def __enter__(self) -> "CoreBuild":
        return self

    def __exit__(self, *error: object) -> None:
        if self._process is not None and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGTERM)
