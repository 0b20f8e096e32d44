"""The model that a benchmark generates with: a real one, or a configuration with random weights."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import pydoc_data.topics
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..checkpoints import (
    Checkpoint,
    Stages,
    check_options,
    check_target,
    load_weights,
    no_stages,
    open_checkpoint,
    quantized,
    with_new_skeleton,
    without_activation_format,
    write,
)
from ..display import size_text
from ..models.engine.rope import unscaled_context_length
from ..models.generation import decoder_in_use, generate
from ..models.recipe import to_recipe, to_toml
from .configs import read_config, with_layers
from .peers import llama_cpp_uses_amx
from .random_model import random_checkpoint, randomly_packed
from .servers import Script

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_RANDOM_TOKENS = 1 << 14
_ROUTED_TOKENS = 256


@dataclasses.dataclass(frozen=True)
class Options:
    """What the command line chose."""

    model: str | None = None
    config: str | None = None
    layers: int | None = None
    keep: Path | None = None
    recipes: tuple[str, ...] = ()
    activation_format: str | None = None
    device: str = "cpu"
    llama_cpp: str = "best"
    rows: tuple[str, ...] = ()
    quick: bool = False


@dataclasses.dataclass
class Subject:
    options: Options
    name: str  # What `open_checkpoint` takes.
    title: str
    recipes: dict[str, str | None]  # By the label of their weights. None loads what is stored.
    scratch: Path
    notes: list[str]

    @functools.cached_property
    def source(self) -> Checkpoint:
        return open_checkpoint(self.name)

    @property
    def first(self) -> str:
        """The label of the weights that llama.cpp runs too."""
        return next(iter(self.recipes))

    def checkpoint(self, weights: str) -> Checkpoint:
        own, recipe = with_new_skeleton(self.source, None), self.recipes[weights]
        packed = quantized(own, to_recipe(recipe), self.options.device) if recipe else own
        return without_activation_format(packed)  # Only the command's option decides it.

    def load(self, weights: str) -> Any:
        options = self.options
        model = load_weights(self.checkpoint(weights), options.activation_format, options.device)
        activations = options.activation_format or "exact"
        self.notes.append(f"{weights}: {activations} activations; {decoder_in_use(model)}.")
        return model

    def check_context(self, length: int) -> None:
        if unscaled_context_length(self.source.skeleton.config) < length:
            raise ValueError(
                f"{self.title} has too short a context for {length} tokens; try --quick"
            )

    def note_routing(self, model: Any) -> None:
        """Says how evenly random weights use the experts, since an uneven use would be faster."""
        if not (self.options.config and self.source.has_experts):
            return
        prompt = self.script(0, 32 if self.options.quick else _ROUTED_TOKENS, 0).prompt
        ids = generate(model, [prompt], 1, routed_experts=True).routed_experts[0]  # type: ignore[index]
        tensors, weights = self.source.tensors, self.source.packable.items()
        count = max(tensors[name].shape[0] for name, w in weights if w.kind == "experts")
        loads = torch.stack(
            [own.flatten().long().bincount(minlength=count) for own in ids.unbind(1)]
        )
        used, busiest = int((loads > 0).sum(1).min()), loads.max() / loads.float().mean()
        self.notes.append(
            f"{len(prompt)} tokens reach at least {used} of {count} experts in every layer, "
            f"and the busiest gets {busiest:.1f} times its share."
        )

    @functools.cached_property
    def _text(self) -> list[int]:
        if not self.options.config:
            return sample_text(self.source.tokenizer())
        vocabulary = range(self.source.skeleton.config.vocab_size)
        return random.Random(0).choices(vocabulary, k=_RANDOM_TOKENS)

    def script(self, index: int, prompt: int, answer: int) -> Script:
        """Returns a piece of the text. Its first token is `index`, so no prefix can be reused."""
        text = self._text
        tokens = [index] + [text[(577 * index + i) % len(text)] for i in range(1, prompt + answer)]
        return Script(tokens[:prompt], tokens[prompt:])

    def gguf_file(self) -> Path | None:
        """Returns the file for llama.cpp, or None if it is left out."""
        if self.options.llama_cpp == "none":
            return None
        if self.options.device != "cpu" or not importlib.util.find_spec("llama_cpp"):
            self.notes.append("On a CPU, `pip install llama-cpp-python` adds llama.cpp.")
            return None
        if llama_cpp_uses_amx():
            self.notes.append(
                "llama.cpp has AMX kernels, for dense layers in Q8_0 and other types."
            )
        if self.options.config:
            return Path(self.name)
        # Convert in another process: llama.cpp would reuse freed memory, and so look smaller.
        file, recipe = self.scratch / "peer.gguf", self.recipes[self.first]
        verb = ["quantize", "--recipe", recipe] if recipe else ["convert"]
        command = [sys.executable, "-m", "microscale", *verb, self.name, "-o", str(file)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            self.notes.append(f"No llama.cpp: {done.stderr.splitlines()[-1]}")
            return None
        return file


@contextlib.contextmanager
def open_subject(options: Options, stage: Stages = no_stages) -> Iterator[Subject]:
    check_options(None, options.activation_format, options.device, None)
    with tempfile.TemporaryDirectory() as scratch:
        if options.config:
            yield _random_subject(options, options.config, Path(scratch), stage)
            return
        name = options.model or DEFAULT_MODEL
        subject = Subject(options, name, name, {}, Path(scratch), [])
        if options.recipes or not any(t.is_packed for t in subject.source.tensors.values()):
            recipes = options.recipes or ["mxfp4_moe" if subject.source.has_experts else "mxint8"]
            subject.recipes = {Path(recipe).stem: recipe for recipe in recipes}
        else:
            subject.recipes = {"as stored": None}
        yield subject


def _random_subject(options: Options, name: str, scratch: Path, stage: Stages) -> Subject:
    whole = read_config(name)
    layers = options.layers or whole.num_hidden_layers
    config, given = with_layers(whole, layers), (*options.recipes, "mxfp4_moe")[0]
    recipe, weights = to_recipe(given), Path(given).stem
    source = randomly_packed(random_checkpoint(config, name), recipe)
    # The digest keeps a file of other widths or formats from being taken for this one.
    digest = hashlib.sha256((config.to_json_string() + to_toml(recipe)).encode()).hexdigest()[:8]
    folder = (options.keep or scratch).expanduser()
    file = folder / f"random-{config.model_type}-{layers}-{weights}-{digest}.gguf"
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write(source, check_target(file, force=False, packed=False), stage(f"Writing {file}"))
    kinds = Counter(getattr(config, "layer_types", None) or ())
    notes = [
        f"The weights are random, in the real widths of {layers} of {whole.num_hidden_layers} "
        f"layers{''.join(f', {count} {kind}' for kind, count in kinds.items())}, with the whole "
        f"output head: {size_text(file.stat().st_size)}."
    ]
    title = f"{Path(name).name} (random weights)"
    return Subject(options, str(file), title, {weights: None}, scratch, notes)


def sample_text(tokenizer: Any) -> list[int]:
    """Returns several thousand token ids of English text, from Python's own documentation."""
    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:30_000]
    return tokenizer(prose, verbose=False)["input_ids"]
