"""`microscale bench generate`: prefill, decode and memory, beside transformers and llama.cpp."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..checkpoints import Stages, dequantized, load_weights, with_new_skeleton
from ..memory import release_memory
from ..models.engine.fallback import TransformersRunner
from ..models.engine.options import default_budget
from ..models.generation import decoder_in_use
from ..models.mixins import copy_as
from ..torch_private import children_of
from .llama_server import LlamaModel, LlamaServer, settings_to_try
from .measure import Job, growth_in_megabytes, time_jobs
from .peers import llama_cpp_uses_amx
from .report import Table
from .servers import ScriptedEngine, Server, serve
from .subject import Subject

_SHORT = 16  # The tokens in a short prompt.
_PATIENCE = 45  # After this many seconds on a row, no further round starts.
_LORA_RANK, _LORA_TARGETS = 16, ["q_proj", "k_proj", "v_proj", "o_proj"]
_OURS, _ADAPTED = "microscale", "microscale, LoRA"


class _Case(NamedTuple):
    title: str
    prompt: int
    steps: int = 0  # Decode steps in one timing round. With none, the prompt is timed.
    sequences: int = 1
    rounds: int = 32  # The most timing rounds.

    @property
    def answer(self) -> int:
        """Has room for the steps that a sequence takes while the others are prefilled."""
        return self.steps * (self.rounds + 1) + self.sequences


class _Entry(NamedTuple):
    """A loaded model. `servers` makes what runs a row, by name; it may have none."""

    weights: str
    servers: Callable[[str, _Case], dict[str, Server]]
    check: Callable[[], None] = lambda: None  # It runs after the memory has been measured.
    megabytes: float | None = None


def run(subject: Subject, stage: Stages) -> Iterator[Table]:
    cases, seconds = _cases(subject), 0 if subject.options.quick else 12
    subject.check_context(max((case.prompt + case.answer for case in cases.values()), default=0))
    loaders: list[Callable[[], _Entry]] = [
        functools.partial(_ours, subject, weights) for weights in subject.recipes
    ]
    sizes = [
        sum(stored.nbytes for stored in subject.checkpoint(weights).tensors.values())
        for weights in subject.recipes
    ]
    if file := subject.gguf_file() if cases.keys() - {"lora"} else None:
        # It goes first, since it is sure to free all of its memory.
        loaders.insert(0, lambda: _llama_cpp(subject, LlamaModel(file)))
        sizes.append(file.stat().st_size)
    if has_transformers := not subject.options.config and cases.keys() & {"prefill", "decode"}:
        loaders.append(functools.partial(_transformers, subject))
        sizes.append(2 * sum(stored.count for stored in subject.source.tensors.values()))
        subject.notes.append("transformers takes an eighth of the prompt.")
    # The budget is half of the free memory. Weights may take two thirds, and caches the rest.
    turns = [loaders]
    if sum(sizes) > 4 / 3 * default_budget(torch.device(subject.options.device)):
        turns = [[loader] for loader in loaders]
        subject.notes.append("The engines do not fit in memory together, so they ran in turn.")
    elif has_transformers and file and llama_cpp_uses_amx():
        turns = [loaders[:-1], loaders[-1:]]

    rows: dict[str, list[dict[str, Any]]] = {row: [] for row in cases}
    for number, turn in enumerate(turns, 1):
        progress = stage(f"Timing, turn {number} of {len(turns)}")
        entries = [_loaded(subject, loader) for loader in turn]
        for done, (row, case) in enumerate(cases.items(), 1):
            rows[row] += _time(subject, entries, row, case, seconds)
            release_memory()
            progress(done, len(cases))
        del entries

    table = Table(f"Generating with {subject.title}", subject.notes)
    for row, results in rows.items():
        peer = max((r["tokens_per_s"] for r in results if "llama" in r["engine"]), default=None)
        plain = {r["weights"]: r["tokens_per_s"] for r in results if r["engine"] == _OURS}
        for result in sorted(results, key=lambda r: not r["engine"].startswith(_OURS)):
            speed, is_adapted = result["tokens_per_s"], result["engine"] == _ADAPTED
            table.add(
                job=cases[row].title,
                **result,
                over_llama_cpp=peer and speed / peer,
                over_no_adapter=speed / plain[result["weights"]] if is_adapted else None,
            )
    if any("over_llama_cpp" in row for row in table.rows):
        table.notes.append("Ratios are to llama.cpp's fastest setting in that job.")
    table.notes.append("Memory is the growth of this process as each is loaded and first used.")
    yield table


def _cases(subject: Subject) -> dict[str, _Case]:
    options = subject.options
    prompt, context = (16, 32) if options.quick else (512, 4096) if options.config else (256, 2048)
    steps, count, rounds = (1, 4, 5) if options.quick else (8, 32, 32)
    cases = {
        "prefill": _Case(f"a prompt of {prompt}", prompt, rounds=rounds),
        "decode": _Case("decoding", _SHORT, steps, rounds=rounds),
        "long": _Case(f"decoding after {context}", context, steps, rounds=rounds),
        "batch": _Case(f"decoding {count} together", _SHORT, 2, count, rounds),
        "lora": _Case("decoding, with an adapter and without", _SHORT, steps, rounds=rounds),
    }
    rows = set(options.rows or (("prefill", "decode", "long") if options.config else cases))
    if "lora" in rows and not importlib.util.find_spec("peft"):
        subject.notes.append("LoRA is left out: `pip install peft` adds it.")
        rows.remove("lora")
    return {row: case for row, case in cases.items() if row in rows}


def _loaded(subject: Subject, loader: Callable[[], _Entry]) -> _Entry:
    entries = []

    def load_and_use() -> None:
        entries.append(loader())
        server, *_ = entries[0].servers("decode", _Case("", _SHORT)).values()
        serve(server, [subject.script(0, _SHORT, 1)])

    subject.script(0, 1, 1)  # Loading the tokenizer is no engine's memory.
    grown = growth_in_megabytes(load_and_use)
    entries[0].check()
    return entries[0]._replace(megabytes=grown if subject.options.device == "cpu" else None)


def _time(
    subject: Subject, entries: list[_Entry], row: str, case: _Case, seconds: float
) -> list[dict[str, Any]]:
    results, jobs = [], []
    for entry in entries:
        for name, server in entry.servers(row, case).items():
            is_cut = name == "transformers" and not case.steps  # It is too slow for more.
            own = case._replace(prompt=case.prompt // 8) if is_cut else case
            jobs.append((_decoding if case.steps else _prefilling)(subject, server, own))
            megabytes = entry.megabytes if row == "decode" else None
            results.append({"engine": name, "weights": entry.weights, "megabytes": megabytes})
    times = time_jobs(jobs, seconds, case.rounds, _PATIENCE) if jobs else []
    return [r | {"tokens_per_s": 1 / each} for r, each in zip(results, times, strict=True)]


def _prefilling(subject: Subject, server: Server, case: _Case) -> Job:
    serve(server, [subject.script(0, min(_SHORT, case.prompt), 1)])
    scripts = iter([subject.script(1 + index, case.prompt, 1) for index in range(case.rounds)])
    return Job(lambda: serve(server, [next(scripts)]), case.prompt)


def _decoding(subject: Subject, server: Server, case: _Case) -> Job:
    for index in range(case.sequences):
        server.submit(subject.script(index, case.prompt, case.answer))
    while server.advance() < case.sequences:
        if not server.is_busy:
            raise ValueError(f"{case.sequences} sequences do not fit in memory together")

    def decode() -> None:
        if any(server.advance() != case.sequences for _ in range(case.steps)):
            raise ValueError("a sequence stopped decoding, as if memory had run out")

    decode()
    return Job(decode, case.steps * case.sequences)


def _ours(subject: Subject, weights: str) -> _Entry:
    model = subject.load(weights)

    def servers(row: str, case: _Case) -> dict[str, Server]:
        models = {_OURS: model}
        if row == "lora":
            try:
                models[_ADAPTED] = adapted = with_adapter(model)
            except ValueError as error:  # peft finds no layer of those names.
                subject.notes.append(f"No LoRA: {error}")
                return {}
            subject.notes.append(f"With LoRA of rank {_LORA_RANK}: {decoder_in_use(adapted)}.")
        return {name: ScriptedEngine(own) for name, own in models.items()}

    return _Entry(weights, servers, lambda: subject.note_routing(model))


def _llama_cpp(subject: Subject, model: LlamaModel) -> _Entry:
    def servers(row: str, case: _Case) -> dict[str, Server]:
        settings = settings_to_try(subject.options.llama_cpp, case.sequences, row == "prefill")
        return {
            str(setting): LlamaServer(model, setting, case.sequences, case.prompt + case.answer)
            for setting in (settings if row != "lora" else ())
        }

    return _Entry(subject.first, servers)


def _transformers(subject: Subject) -> _Entry:
    """Calls the model's forward pass with a KV cache, which is a little faster than `generate`."""
    dense = dequantized(with_new_skeleton(subject.source, None))
    model = load_weights(dense, None, subject.options.device)

    def servers(row: str, case: _Case) -> dict[str, Server]:
        if row not in ("prefill", "decode"):
            return {}
        return {"transformers": ScriptedEngine(model, runner=TransformersRunner(model))}

    return _Entry("bfloat16", servers)


def with_adapter(model: Any) -> Any:
    """Returns a model with random LoRA on q, k, v and o, which shares the weights of `model`."""
    import peft

    def copied(module: Any) -> Any:
        copy = copy_as(module, type(module))
        children = children_of(module).items()
        children_of(copy).update({name: copied(own) for name, own in children if own is not None})
        return copy

    config = peft.LoraConfig(
        r=_LORA_RANK, lora_alpha=1, target_modules=_LORA_TARGETS, init_lora_weights=False
    )
    return peft.get_peft_model(copied(model), config).eval()
