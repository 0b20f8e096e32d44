"""`microscale bench mixed`: one long prompt among many short ones, beside the two parts apart."""

import dataclasses
import json
import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from ..checkpoints import Stages
from .measure import growth_in_megabytes
from .report import Table
from .servers import Script, ScriptedEngine, serve
from .subject import Subject

_SHORT, _ANSWER = 8, 8
_REPEATS, _PATIENCE = 3, 20  # A batch is not run again after this many seconds.


def run(subject: Subject, stage: Stages) -> Iterator[Table]:
    length, count = (48, 7) if subject.options.quick else (2000, 255)
    subject.check_context(length + _ANSWER)
    long = [subject.script(count, length, _ANSWER)]
    short = [subject.script(index, _SHORT, _ANSWER) for index in range(count)]
    batches = {
        f"1 prompt of {length}": long,
        f"{count} prompts of {_SHORT}": short,
        "together": short[: count // 2] + long + short[count // 2 :],
    }
    table, progress = Table(f"A mixed batch with {subject.title}"), stage("Batches")
    for job, scripts in batches.items():
        # In one process, a batch would reuse the memory that the last one freed.
        arguments = pickle.dumps((dataclasses.replace(subject), scripts))
        done = subprocess.run(
            [sys.executable, "-m", __name__], input=arguments, capture_output=True
        )
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ValueError(f"the process for {job!r} ended with {done.returncode}: {reason}")
        result = json.loads(done.stdout.splitlines()[-1])
        table.notes = result.pop("notes")
        table.add(job=job, weights=subject.first, **result)
        progress(len(table.rows), len(batches))
    *parts, together = table.rows
    for key, ratio in (("seconds", "time_over_parts"), ("megabytes", "memory_over_parts")):
        if total := sum(part.get(key, 0) for part in parts):
            together[ratio] = together[key] / total
    table.notes += [
        f"Each prompt gets {_ANSWER} tokens. Ratios are to the sum of the two parts.",
        "Each row is a fresh process. Memory is its peak growth, beyond the loaded model.",
    ]
    yield table


def _measure(subject: Subject, scripts: list[Script]) -> dict[str, Any]:
    model, times = subject.load(subject.first), list[float]()
    serve(ScriptedEngine(model), [subject.script(0, 2, 2)])

    def once() -> None:
        start = time.perf_counter()
        serve(ScriptedEngine(model), scripts)
        times.append(time.perf_counter() - start)

    grown = growth_in_megabytes(once, at_peak=True)
    while len(times) < _REPEATS and sum(times) < _PATIENCE:
        once()
    megabytes = grown if subject.options.device == "cpu" else None
    return {"seconds": statistics.median(times), "megabytes": megabytes, "notes": subject.notes}


if __name__ == "__main__":
    print(json.dumps(_measure(*pickle.load(sys.stdin.buffer))))
