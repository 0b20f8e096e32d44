"""Whole models: prompt and decoding speed and memory, beside transformers and llama.cpp."""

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
from ..models.decoding.fallback import TransformersRunner
from ..models.generation import Decoder, context_of, decoder_in_use
from ..models.recipe import to_recipe
from ..models.sampling import Sampling
from .memory import growth_in_megabytes
from .report import Table
from .timing import Job, race

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_SHORT_CONTEXT = 16
_MOST_STEPS = 512  # of one sequence, over all its turns


class _Sizes(NamedTuple):
    prompt: int
    context: int
    sequences: int
    steps: int  # in one turn
    seconds: float


class _Engine(Protocol):
    def prompt(self, ids: list[int]) -> Callable[[], object]:
        """Gives a function that takes the prompt in from scratch."""

    def decoding(self, prompts: list[list[int]]) -> Iterator[object]:
        """Each item is one more token of one sequence."""


class _Ours:
    def __init__(self, model: Any) -> None:
        self._model = model

    def prompt(self, ids: list[int]) -> Callable[[], object]:
        return lambda: list(Decoder(self._model).stream([ids], 1, Sampling()))

    def decoding(self, prompts: list[list[int]]) -> Iterator[object]:
        # A batch is sampled, or its sequences could fall into the same loop and share experts.
        sampling = Sampling(float(len(prompts) > 1))
        return Decoder(self._model).stream(prompts, _MOST_STEPS, sampling, [], seed=0)


class _Transformers:
    """Its forward pass with a cache, which is a little faster than its own generate."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def prompt(self, ids: list[int]) -> Callable[[], object]:
        return torch.inference_mode()(lambda: TransformersRunner(self._model, False).start([ids]))

    @torch.inference_mode()
    def decoding(self, prompts: list[list[int]]) -> Iterator[object]:
        runner = TransformersRunner(self._model, False)
        output = runner.start(prompts)
        while True:
            yield output
            output = runner.step([0], output.logits.argmax(-1).tolist())


class _LlamaCpp:
    """It is given the text's own next tokens, and so is spared sampling."""

    def __init__(self, file: Path, context: int, text: list[int], flash: bool) -> None:
        from llama_cpp import Llama

        threads, self._text = torch.get_num_threads(), text
        options: dict[str, Any] = {"n_threads": threads, "n_threads_batch": threads}
        self._peer = Llama(str(file), n_ctx=context, flash_attn=flash, verbose=False, **options)

    def prompt(self, ids: list[int]) -> Callable[[], object]:
        def run() -> None:
            self._peer.reset()
            self._peer.eval(ids)

        return run

    def decoding(self, prompts: list[list[int]]) -> Iterator[object]:
        self.prompt(prompts[0])()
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
    rounding: str | None,
    device: torch.device,
    quick: bool,
) -> Iterator[Table]:
    name = name or DEFAULT_MODEL
    source = open_checkpoint(name)
    if not recipes and not any(stored.is_packed for stored in source.tensors.values()):
        recipes = ["mxfp4_moe" if source.has_experts else "mxint8"]
    sizes = _Sizes(16, 32, 4, 1, 0) if quick else _Sizes(256, 2048, 32, 8, 12)
    if context_of(source.skeleton.config) < sizes.context + (16 if quick else _MOST_STEPS):
        raise ValueError(f"{name} has too short a context for this benchmark; try --quick")
    text = sample_text(source.tokenizer())
    table = Table(f"Generating with {name}")
    with tempfile.TemporaryDirectory() as scratch:
        entries = _entries(
            source, recipes, rounding, device, Path(scratch), text, sizes, table.notes
        )

        def measure(chosen: list[_Entry], job: Callable[[_Engine], Job]) -> dict[_Entry, float]:
            turns = _MOST_STEPS // sizes.steps - 2  # after which a sequence has ended
            times = race([job(entry.engine) for entry in chosen], sizes.seconds, turns)
            return {entry: 1 / seconds for entry, seconds in zip(chosen, times, strict=True)}

        def decoding(length: int, count: int = 1) -> Callable[[_Engine], Job]:
            prompts = [text[i * length :][:length] for i in range(count)]
            tokens = max(sizes.steps, 2 * count) if count > 1 else sizes.steps

            def job(engine: _Engine) -> Job:
                stream = engine.decoding(prompts if isinstance(engine, _Ours) else prompts[:1])
                own = tokens if isinstance(engine, _Ours) else sizes.steps
                return Job(lambda: [next(stream) for _ in range(own)], own)

            return job

        # transformers would take minutes over the long context, and even its prompt is cut short.
        fast = [entry for entry in entries if entry.name != "transformers"]
        ids, short = text[: sizes.prompt], min(_SHORT_CONTEXT, sizes.prompt)

        def prompt(engine: _Engine) -> Job:
            own = ids[: len(ids) // 8] if isinstance(engine, _Transformers) else ids
            return Job(engine.prompt(own), len(own))

        cases = {
            f"a prompt of {sizes.prompt}": (entries, prompt),
            "decoding": (entries, decoding(short)),
            f"decoding after {sizes.context}": (fast, decoding(sizes.context)),
            f"decoding {sizes.sequences} together": (fast, decoding(short, sizes.sequences)),
        }
        for case, (chosen, job) in cases.items():
            speeds = measure(chosen, job)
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
    rounding: str | None,
    device: torch.device,
    scratch: Path,
    text: list[int],
    sizes: _Sizes,
    notes: list[str],
) -> list[_Entry]:
    entries = []

    def add(name: str, weights: str, make: Callable[[], _Engine]) -> None:
        made = functools.cache(make)
        grown = growth_in_megabytes(lambda: made().prompt(text[: sizes.prompt // 8])())
        entries.append(_Entry(name, weights, made(), grown if device.type == "cpu" else None))

    def load(recipe: str | None) -> _Ours:
        own = with_new_skeleton(source, None)
        model = load_weights(
            quantized(own, to_recipe(recipe), device) if recipe else own, rounding, device
        )
        notes.append(
            f"{recipe or 'As stored'}: {rounding or 'exact'} activations; {decoder_in_use(model)}."
        )
        return _Ours(model)

    for recipe in recipes or [None]:  # type: ignore[list-item]
        add("microscale", Path(recipe or "as stored").stem, functools.partial(load, recipe))
    if device.type == "cpu" and importlib.util.find_spec("llama_cpp"):
        file, context = scratch / "peer.gguf", sizes.context + _MOST_STEPS
        # In another process, which leaves no freed memory behind for the peer to reuse unseen.
        verb = ["quantize", "--recipe", recipes[0]] if recipes else ["convert"]
        command = [sys.executable, "-m", "microscale", *verb, source.name, "-o", str(file)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            notes.append(f"No llama.cpp: {done.stderr.splitlines()[-1]}")
        else:
            for name, flash in (("llama.cpp", False), ("llama.cpp, flash attention", True)):
                add(
                    name,
                    entries[0].weights,
                    functools.partial(_LlamaCpp, file, context, text, flash),
                )
            notes.append("llama.cpp always decodes one sequence. Ratios are to its faster setting.")
    else:
        notes.append("On a CPU, `pip install llama-cpp-python` adds llama.cpp.")
    add(
        "transformers",
        "bfloat16",
        lambda: _Transformers(load_weights(dequantized(source), None, device)),
    )
    notes.append("transformers takes an eighth of the prompt.")
    notes.append("Memory is the growth of this process as each is loaded and first used.")
    return entries


def sample_text(tokenizer: Any) -> list[int]:
    """Some thousands of tokens of English that every Python has."""
    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:30_000]
    return tokenizer(prose, verbose=False)["input_ids"]
