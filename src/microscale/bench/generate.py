"""`microscale bench generate`: prefill, decode and memory, beside transformers and llama.cpp."""

import functools
import importlib.util
import pydoc_data.topics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from ..checkpoints import (
    Checkpoint,
    dequantized,
    load_weights,
    open_checkpoint,
    quantized,
    with_new_skeleton,
)
from ..models.engine.fallback import TransformersRunner
from ..models.engine.requests import Request
from ..models.engine.scheduler import Engine
from ..models.generation import decoder_in_use, make_requests, unscaled_context_length
from ..models.recipe import to_recipe
from ..models.sampling import Sampling
from .measure import Job, growth_in_megabytes, time_jobs
from .report import Table

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_SHORT_CONTEXT = 16
_MAX_STEPS = 512  # The most tokens that one sequence decodes, over all timing rounds.


class _Sizes(NamedTuple):
    prompt: int
    context: int
    sequences: int
    steps: int  # Decode steps in one timing round.
    seconds: float


class _Engine(Protocol):
    def prefill(self, ids: list[int]) -> Callable[[], object]:
        """Returns a function that prefills the prompt into an empty KV cache."""

    def decode(self, prompts: list[list[int]]) -> Iterator[object]:
        """Yields once for every token that any of the sequences decodes."""


class _Ours:
    def __init__(self, model: Any) -> None:
        self._engine = functools.partial(Engine, model)

    def prefill(self, ids: list[int]) -> Callable[[], object]:
        return lambda: list(self._engine().stream([Request(ids, 1)]))

    def decode(self, prompts: list[list[int]]) -> Iterator[object]:
        # Batches use temperature 1: greedy sequences could converge and then share their experts.
        sampling = Sampling(float(len(prompts) > 1))
        return self._engine().stream(make_requests(prompts, _MAX_STEPS, sampling, seed=0))


class _Transformers:
    """Calls the model's forward pass with a KV cache, which is a little faster than `generate`."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def _stream(self, ids: list[int], count: int) -> Iterator[object]:
        engine = Engine(self._model, runner=TransformersRunner(self._model))
        return engine.stream([Request(ids, count)])

    def prefill(self, ids: list[int]) -> Callable[[], object]:
        return lambda: list(self._stream(ids, 1))

    def decode(self, prompts: list[list[int]]) -> Iterator[object]:
        return self._stream(prompts[0], _MAX_STEPS)


class _LlamaCpp:
    """Decodes the sample text's own next tokens, so its times do not include sampling."""

    def __init__(self, file: Path, context: int, text: list[int], flash: bool) -> None:
        from llama_cpp import Llama

        threads, self._text = torch.get_num_threads(), text
        options: dict[str, Any] = {"n_threads": threads, "n_threads_batch": threads}
        self._peer = Llama(str(file), n_ctx=context, flash_attn=flash, verbose=False, **options)

    def prefill(self, ids: list[int]) -> Callable[[], object]:
        def run() -> None:
            self._peer.reset()
            self._peer.eval(ids)

        return run

    def decode(self, prompts: list[list[int]]) -> Iterator[object]:
        self.prefill(prompts[0])()
        for token in self._text[len(prompts[0]) :]:
            yield token
            self._peer.eval([token])


class _Entry(NamedTuple):
    name: str
    weights: str
    engine: _Engine
    megabytes: float | None


def run(
    name: str | None,
    recipes: Sequence[str],
    activation_format: str | None,
    device: torch.device,
    quick: bool,
) -> Iterator[Table]:
    name = name or DEFAULT_MODEL
    source = open_checkpoint(name)
    if not recipes and not any(stored.is_packed for stored in source.tensors.values()):
        recipes = ["mxfp4_moe" if source.has_experts else "mxint8"]
    sizes = _Sizes(16, 32, 4, 1, 0) if quick else _Sizes(256, 2048, 32, 8, 12)
    if unscaled_context_length(source.skeleton.config) < sizes.context + (
        16 if quick else _MAX_STEPS
    ):
        raise ValueError(f"{name} has too short a context for this benchmark; try --quick")
    text = sample_text(source.tokenizer())
    table = Table(f"Generating with {name}")
    with tempfile.TemporaryDirectory() as scratch:
        entries = _entries(source, recipes, activation_format, device, scratch, text, sizes, table)

        def decode(length: int, count: int = 1) -> Callable[[_Engine], Job]:
            prompts = [text[i * length :][:length] for i in range(count)]
            tokens = max(sizes.steps, 2 * count) if count > 1 else sizes.steps

            def job(engine: _Engine) -> Job:
                decoded = engine.decode(prompts if isinstance(engine, _Ours) else prompts[:1])
                own = tokens if isinstance(engine, _Ours) else sizes.steps
                return Job(lambda: [next(decoded) for _ in range(own)], own)

            return job

        # transformers is slow, so it skips the long-context and batch cases and prefills less.
        fast = [entry for entry in entries if entry.name != "transformers"]
        ids, short = text[: sizes.prompt], min(_SHORT_CONTEXT, sizes.prompt)

        def prefill(engine: _Engine) -> Job:
            own = ids[: len(ids) // 8] if isinstance(engine, _Transformers) else ids
            return Job(engine.prefill(own), len(own))

        cases = {
            f"a prompt of {sizes.prompt}": (entries, prefill),
            "decoding": (entries, decode(short)),
            f"decoding after {sizes.context}": (fast, decode(sizes.context)),
            f"decoding {sizes.sequences} together": (fast, decode(short, sizes.sequences)),
        }
        max_rounds = _MAX_STEPS // sizes.steps - 2  # More would decode past _MAX_STEPS.
        for case, (chosen, job) in cases.items():
            times = time_jobs([job(entry.engine) for entry in chosen], sizes.seconds, max_rounds)
            speeds = {entry: 1 / seconds for entry, seconds in zip(chosen, times, strict=True)}
            peer = max((s for e, s in speeds.items() if e.name.startswith("llama")), default=None)
            for entry, speed in speeds.items():
                table.add(
                    job=case,
                    engine=entry.name,
                    weights=entry.weights,
                    tokens_per_s=speed,
                    over_llama_cpp=peer and speed / peer,
                    megabytes=entry.megabytes if case == "decoding" else None,
                )
    yield table


def _entries(
    source: Checkpoint,
    recipes: Sequence[str],
    activation_format: str | None,
    device: torch.device,
    scratch: str,
    text: list[int],
    sizes: _Sizes,
    table: Table,
) -> list[_Entry]:
    entries, notes = [], table.notes

    def add(name: str, weights: str, make: Callable[[], _Engine]) -> None:
        made = functools.cache(make)
        grown = growth_in_megabytes(lambda: made().prefill(text[: sizes.prompt // 8])())
        entries.append(_Entry(name, weights, made(), grown if device.type == "cpu" else None))

    def load(recipe: str | None) -> _Ours:
        own = with_new_skeleton(source, None)
        checkpoint = quantized(own, to_recipe(recipe), device) if recipe else own
        model = load_weights(checkpoint, activation_format, device)
        label, activations = recipe or "As stored", activation_format or "exact"
        notes.append(f"{label}: {activations} activations; {decoder_in_use(model)}.")
        return _Ours(model)

    def load_dense() -> _Transformers:
        return _Transformers(load_weights(dequantized(source), None, device))

    for recipe in recipes or [None]:  # type: ignore[list-item]
        add("microscale", Path(recipe or "as stored").stem, functools.partial(load, recipe))
    if device.type == "cpu" and importlib.util.find_spec("llama_cpp"):
        file, context = Path(scratch, "peer.gguf"), sizes.context + _MAX_STEPS
        # Convert in another process: llama.cpp would reuse freed memory, and so look smaller.
        verb = ["quantize", "--recipe", recipes[0]] if recipes else ["convert"]
        command = [sys.executable, "-m", "microscale", *verb, source.name, "-o", str(file)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            notes.append(f"No llama.cpp: {done.stderr.splitlines()[-1]}")
        else:
            for name, flash in (("llama.cpp", False), ("llama.cpp, flash attention", True)):
                peer = functools.partial(_LlamaCpp, file, context, text, flash)
                add(name, entries[0].weights, peer)
            notes.append("llama.cpp always decodes one sequence. Ratios are to its faster setting.")
    else:
        notes.append("On a CPU, `pip install llama-cpp-python` adds llama.cpp.")
    add("transformers", "bfloat16", load_dense)
    notes.append("transformers takes an eighth of the prompt.")
    notes.append("Memory is the growth of this process as each is loaded and first used.")
    return entries


def sample_text(tokenizer: Any) -> list[int]:
    """Returns several thousand token ids of English text, from Python's own documentation."""
    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:30_000]
    return tokenizer(prose, verbose=False)["input_ids"]
