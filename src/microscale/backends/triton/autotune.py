"""With MICROSCALE_AUTOTUNE=1, times a GEMM's candidate tiles and caches the best on disk."""

import contextlib
import hashlib
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import triton
import triton.testing

from .heuristics import Problem, Tile, candidates, choose_tile

_best: dict[Path, Tile] = {}


def find_tile(problem: Problem, device: torch.device, run: Callable[[Tile], None]) -> Tile:
    """Chooses a tile. Autotuning calls `run` many times, so `run` must be idempotent."""
    if os.environ.get("MICROSCALE_AUTOTUNE") != "1":
        return choose_tile(problem)
    round_up = triton.next_power_of_2
    problem = problem._replace(m=round_up(problem.m), max_m=round_up(problem.max_m))
    path = _cache_file(problem, device)
    if path not in _best:
        tiles = {repr(tile): tile for tile in candidates(problem)}
        with contextlib.suppress(OSError, KeyError, UnicodeError):  # A bad file is a cache miss.
            _best[path] = tiles[path.read_text()]
    if path not in _best:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return choose_tile(problem)  # Timing would break the CUDA graph capture.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            _best[path] = min(candidates(problem), key=lambda tile: _time(run, tile))
        with contextlib.suppress(OSError):  # The tile still serves this process.
            _store(path, repr(_best[path]))
    return _best[path]


def _cache_file(problem: Problem, device: torch.device) -> Path:
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    key = hashlib.sha256(repr((gpu, triton.__version__, problem)).encode()).hexdigest()
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "microscale" / "tiles" / key[:32]


def _store(path: Path, text: str) -> None:
    """Writes atomically, so that another process never reads a partial file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(text)
    Path(file.name).replace(path)


def _time(run: Callable[[Tile], None], tile: Tile) -> float:
    try:
        return float(triton.testing.do_bench(lambda: run(tile), return_mode="median"))
    except triton.OutOfResources:
        return math.inf
