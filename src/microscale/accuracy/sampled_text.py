"""Text that a model writes itself, for measuring or calibrating it."""

import glob
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..checkpoints import Checkpoint, Progress, quantized
from ..models.engine.options import default_budget
from ..models.engine.scheduler import Engine
from ..models.generation import make_requests
from ..models.recipe import Recipe
from ..models.sampling import Sampling
from ..models.text.prompts import encode_chat, encode_text
from .layerwise import load_float32, without_towers
from .prompts import OPENINGS, REQUESTS
from .text import window_length

_SAMPLED_TOGETHER = 32
# Some chat templates hold today's date, which would make each day's calibration differ.
_FIXED_DATE = """{% macro strftime_now(format) %}{{ format
    | replace("%Y", "2025") | replace("%m", "03") | replace("%d", "14")
    | replace("%B", "March") | replace("%b", "Mar") }}{% endmacro %}"""
# Calibration draws from other seeds than `compare`, which must not measure on the same text.
_CALIBRATION_SEED = 1 << 20


def sample_ids(
    source: Checkpoint, tokens: int, device: torch.device | str, progress: Progress
) -> Tensor:
    """Samples windows [count, length] to measure on, with a fixed seed."""
    return _continued(source, _random_starts(source, 0), tokens, 0, device, progress)


def sample_mixed_ids(
    source: Checkpoint, tokens: int, device: torch.device | str, progress: Progress
) -> Tensor:
    """Samples windows to calibrate on: by turns a chat in the model's template, and a document."""
    if (tokenizer := _tokenizer(source)) is None:
        if source.vocabulary is not None:
            message = "sampling without chats, since the model's tokenizer cannot be loaded"
            warnings.warn(message, stacklevel=1)
        starts = _random_starts(source, _CALIBRATION_SEED)
    else:
        starts = itertools.cycle(_mixed_starts(tokenizer))
    return _continued(source, starts, tokens, _CALIBRATION_SEED, device, progress)


def chat_template(source: Checkpoint) -> object:
    return getattr(_tokenizer(source), "chat_template", None)


def has_room_to_sample(source: Checkpoint, device: torch.device | str) -> bool:
    """Whether the whole model, at a byte for each weight, fits in 3/4 of the free memory."""
    weights = sum(stored.count for stored in without_towers(source).tensors.values())
    return weights < 1.5 * default_budget(torch.device(device))


def _tokenizer(source: Checkpoint) -> Any:
    try:
        return source.tokenizer()
    except (ValueError, OSError):
        return None


def _random_starts(source: Checkpoint, seed: int) -> Iterator[list[int]]:
    """Yields random common tokens. From one start, a chat model writes the same text each time."""
    config, generator = source.skeleton.config.get_text_config(), torch.Generator()
    start = [] if config.bos_token_id is None else [config.bos_token_id]
    generator.manual_seed(seed)
    while True:
        yield [*start, int(torch.randint(config.vocab_size // 4, (), generator=generator))]


def _mixed_starts(tokenizer: Any) -> list[list[int]]:
    requests = [encode_text(tokenizer, f"{request}\n") for request in REQUESTS]
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": request}] for request in REQUESTS]
        try:
            template = _FIXED_DATE + tokenizer.get_chat_template()
            requests = [encode_chat(tokenizer, chat, chat_template=template) for chat in chats]
        except ValueError as error:
            warnings.warn(f"calibrating without chats, since {error}", stacklevel=1)
    openings = [encode_text(tokenizer, opening) for opening in OPENINGS]
    return [start for pair in zip(requests, openings, strict=True) for start in pair]


def _continued(
    source: Checkpoint,
    starts: Iterator[list[int]],
    tokens: int,
    seed: int,
    device: torch.device | str,
    progress: Progress,
) -> Tensor:
    """Lets the model continue each start to a whole window, through any end-of-text tokens.

    The model runs in mxint8, which is several times as fast and hardly changes its output.
    """
    length = window_length(source)
    packable = {name: weight for name, weight in source.packable.items() if not weight.in_tower}
    kinds = {w.kind for w in packable.values()}
    kinds -= {w.kind for name, w in packable.items() if source.tensors[name].is_packed}
    # Naming each weight in an override avoids repeating the warnings about unsupported layers.
    overrides = {glob.escape(name): "mxint8" for name, w in packable.items() if w.kind in kinds}
    if kinds:
        source = quantized(source, Recipe(overrides=overrides), device, requantize=True)
    model = load_float32(source, "mxint8" if kinds else None, device)

    # A long system prompt keeps its first token, which may be BOS, and its end, with the request.
    chosen = itertools.islice(starts, max(tokens // length, 1))
    rows = [[first, *rest[-max(length // 2 - 1, 1) :]] for first, *rest in chosen]
    done, total = 0, sum(length - len(row) for row in rows)
    for first in range(0, len(rows), _SAMPLED_TOGETHER):
        group = rows[first : first + _SAMPLED_TOGETHER]
        requests = make_requests(group, length, Sampling(1.0), (), seed + first)
        requests = [r._replace(max_new_tokens=length - len(r.prompt)) for r in requests]
        for row, token in Engine(model).stream(requests):
            group[row].append(token.id)
            done += 1
            progress(done, total)
    return torch.tensor(rows)
