"""Text for measuring and calibrating, as windows of token ids."""

import io
import itertools
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from ..checkpoints import Checkpoint, Progress, Stages, load_weights, quantized, with_new_skeleton
from ..models.generation import Decoder, context_of
from ..models.recipe import Recipe
from ..models.sampling import Sampling

# A str is the text itself, and a path names a file of it. Token ids need no tokenizer.
Text = str | os.PathLike[str] | Sequence[int] | Tensor

WINDOW = 512
_PIECE_CHARACTERS = 1 << 16
_LAST_WORD = re.compile(r".*\S(?= \w)", re.DOTALL)
_SAMPLED_TOGETHER = 32


def window_length(source: Checkpoint) -> int:
    return int(min(WINDOW, context_of(source.skeleton.config)))


def check_text(text: Text | None, max_tokens: int | None = None) -> None:
    """Finds a caller's mistakes before a model is opened."""
    if max_tokens is not None and (not isinstance(max_tokens, int) or max_tokens < 1):
        raise ValueError(f"the number of tokens is {max_tokens!r}, but must be positive")
    if isinstance(text, list | tuple) and any(isinstance(item, str) for item in text):
        raise TypeError("the text is a list of strings; join them into one")
    if isinstance(text, str | os.PathLike) and not any(piece.strip() for piece in _pieces(text)):
        raise ValueError(f"{_describe(text)} is empty; give some text")


def windows(source: Checkpoint, text: Text, max_tokens: int | None = None) -> Iterator[Tensor]:
    """Consecutive whole windows, read as they are asked for. Each starts as a text would."""
    length, vocabulary = window_length(source), source.skeleton.config.get_text_config().vocab_size
    if isinstance(text, str | os.PathLike):
        tokenizer = source.tokenizer()
        start, ids = _start_tokens(tokenizer), _token_ids(tokenizer, text)
    else:
        start, ids = [], iter(torch.as_tensor(text).flatten().tolist())
    for count in itertools.count() if max_tokens is None else range(max(max_tokens // length, 1)):
        window = start + list(itertools.islice(ids, length - len(start)))
        if len(window) < length:
            if count == 0:
                raise ValueError(_too_short(text, len(window) - len(start), length))
            return
        if not all(isinstance(token, int) and 0 <= token < vocabulary for token in window):
            raise ValueError(f"the text holds a token id outside 0 to {vocabulary - 1}")
        yield torch.tensor(window)


def _describe(text: Text) -> str:
    return os.fspath(text) if isinstance(text, os.PathLike) else "the text"


def _too_short(text: Text, tokens: int, length: int) -> str:
    hint = "; a str is taken as the text itself, so name a file by a Path" * isinstance(text, str)
    return (
        f"{_describe(text)} is too short: it has {tokens} tokens, and a window takes {length}{hint}"
    )


def _start_tokens(tokenizer: Any) -> list[int]:
    first = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def _token_ids(tokenizer: Any, text: str | os.PathLike[str]) -> Iterator[int]:
    for piece in _pieces(text):
        # Text that spells a special token, such as <s>, stays text.
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        yield from tokenizer(piece, **options)["input_ids"]


def _pieces(text: str | os.PathLike[str]) -> Iterator[str]:
    """Cut between words, where the cut changes no token."""
    rest = ""
    with _open(text) as file:
        try:
            while more := file.read(_PIECE_CHARACTERS):
                if "\0" in more:  # UTF-16 without its mark, or no text at all
                    raise UnicodeError
                whole = rest + more
                cut = match.end() if (match := _LAST_WORD.match(whole)) else len(whole)
                rest = whole[cut:]
                yield whole[:cut]
        except UnicodeError:
            raise ValueError(f"{_describe(text)} is not UTF-8 text; save it as UTF-8") from None
    yield rest


def _open(text: str | os.PathLike[str]) -> TextIO:
    if isinstance(text, str):
        return io.StringIO(text, newline=None)
    if Path(text).exists() and not Path(text).is_file():  # it is read more than once
        raise ValueError(f"{text} is a folder or a pipe; put the text in a file")
    return Path(text).open(encoding="utf-8-sig")


def gathered(
    source: Checkpoint, text: Text | None, tokens: int, device: torch.device | str, stages: Stages
) -> Tensor:
    """Up to that many tokens as [windows, length], from the text or else sampled."""
    if text is None:
        warnings.warn("no calibration text is given, so the model writes some", stacklevel=4)
        return sampled(source, tokens, device, stages("Sampling text"))
    return torch.stack(list(windows(source, text, tokens)))


def sampled(
    source: Checkpoint, tokens: int, device: torch.device | str, progress: Progress
) -> Tensor:
    """Windows that the model writes itself, the same each time.

    It is held in mxint8 meanwhile, which is several times as fast and hardly changes what it says.
    """
    source, length = with_new_skeleton(source, torch.float32), window_length(source)
    kinds = {w.kind for name, w in source.packable.items()}
    kinds -= {w.kind for name, w in source.packable.items() if source.tensors[name].is_packed}
    recipe = Recipe(**dict.fromkeys(kinds, "mxint8")) if kinds else None  # type: ignore[arg-type]
    model = (
        load_weights(quantized(source, recipe, device), "mxint8", device)
        if recipe
        else load_weights(source, None, device)
    )

    config, generator = model.config.get_text_config(), torch.Generator().manual_seed(0)
    start = [] if config.bos_token_id is None else [config.bos_token_id]
    # A common token at random starts each one, or a chat model would say much the same in all.
    firsts = torch.randint(config.vocab_size // 4, (max(tokens // length, 1),), generator=generator)
    rows = [[*start, first] for first in firsts.tolist()]
    new, done = length - len(start) - 1, 0
    for first in range(0, len(rows), _SAMPLED_TOGETHER):
        group = rows[first : first + _SAMPLED_TOGETHER]
        for token in Decoder(model).stream(group, new, Sampling(1.0), [], seed=first):
            group[token.prompt].append(token.id)
            done += 1
            progress(done, new * len(rows))
    return torch.tensor(rows)
