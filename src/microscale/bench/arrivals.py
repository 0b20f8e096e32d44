"""`microscale bench arrivals`: requests of mixed lengths, arriving over time, beside llama.cpp."""

import collections
import itertools
import math
import random
import time
from collections.abc import Iterator
from typing import NamedTuple

from ..checkpoints import Stages
from ..memory import release_memory
from .llama_server import LlamaModel, LlamaServer, settings_to_try
from .report import Table
from .servers import Script, ScriptedEngine, Server, serve
from .subject import Subject


class _Sizes(NamedTuple):
    requests: int
    prompts: tuple[int, int]  # The shortest and the longest. Lengths are log-uniform.
    answers: tuple[int, int]


class Timing(NamedTuple):
    seconds: float
    tokens: int
    idle: float  # The seconds for which there was no request to work on.


def run(subject: Subject, stage: Stages) -> Iterator[Table]:
    options, generator = subject.options, random.Random(0)
    sizes = _Sizes(6, (4, 24), (2, 8)) if options.quick else _Sizes(32, (16, 256), (16, 128))
    longest = sizes.prompts[1] + sizes.answers[1]
    subject.check_context(longest)

    def length(bounds: tuple[int, int]) -> int:
        return round(math.exp(generator.uniform(*map(math.log, bounds))))

    count = sizes.requests
    scripts = [
        subject.script(i, length(sizes.prompts), length(sizes.answers)) for i in range(count)
    ]
    prompts, answers = (sum(map(len, parts)) for parts in zip(*scripts, strict=True))
    warm_up = [subject.script(count, sizes.prompts[0], 2)]
    file = subject.gguf_file()

    progress = stage("microscale")
    model = subject.load(subject.first)
    subject.note_routing(model)
    engine = ScriptedEngine(model)
    serve(engine, warm_up)
    # Prompts arrive as fast as we could prefill them with nothing else to do, so work piles up.
    trial = replay(engine, [(0, subject.script(count + 1, sizes.prompts[1], 1))])
    span = trial.seconds * prompts / sizes.prompts[1]
    times = [0, *itertools.accumulate(generator.expovariate(1) for _ in scripts[1:])]
    schedule = [(span * at / times[-1], script) for at, script in zip(times, scripts, strict=True)]
    timings = {"microscale": replay(engine, schedule)}
    progress(1, 1)
    del model, engine
    release_memory()

    best = math.inf
    if file:
        peer, settings = LlamaModel(file), settings_to_try(options.llama_cpp, count)
        progress = stage("llama.cpp")
        for done, setting in enumerate(settings, 1):
            server = LlamaServer(peer, setting, count, longest)
            serve(server, warm_up)
            timing = replay(server, schedule, deadline=best)
            if timing.tokens < answers:
                subject.notes.append(f"{setting} was stopped once it could not be the fastest.")
            else:
                timings[str(setting)], best = timing, min(best, timing.seconds)
            del server
            progress(done, len(settings))

    table = Table(f"{count} requests to {subject.title}", subject.notes)
    for name, timing in timings.items():
        table.add(
            engine=name,
            weights=subject.first,
            tokens_per_s=timing.tokens / timing.seconds,
            seconds=timing.seconds,
            idle_seconds=timing.idle,
            over_llama_cpp=best / timing.seconds,
        )
    table.notes += [
        f"Prompts have {prompts:,} tokens and answers {answers:,}. They arrive within {span:.1f} "
        "seconds, at the same times for each engine.",
        "Speeds are the answers' tokens over the whole time, prefill included.",
    ]
    yield table


def replay(
    server: Server, schedule: list[tuple[float, Script]], deadline: float = math.inf
) -> Timing:
    """Submits each script at its time in seconds, and serves until all end or the deadline."""
    coming, tokens, idle, start = collections.deque(schedule), 0, 0.0, time.perf_counter()
    while (coming or server.is_busy) and (now := time.perf_counter() - start) < deadline:
        while coming and coming[0][0] <= now:
            server.submit(coming.popleft()[1])
        if server.is_busy:
            tokens += server.advance()
        else:
            idle += coming[0][0] - now
            time.sleep(coming[0][0] - now)
    return Timing(time.perf_counter() - start, tokens, idle)
