"""How one decoded token's work is cut for many threads, counted on any machine.

python benchmarks/threads.py CONFIG [LAYERS] [CONTEXT]

CONFIG is as for `microscale bench generate --config`. One thread runs and times every task. A loop
then lasts as long as its busiest thread would, if each task went to the first thread that is free.
That leaves out memory bandwidth and the cost of a barrier, so it is a bound and not a speed.
"""

import heapq
import statistics
import sys
from typing import Any

import torch

from microscale.backends.cpu.native import core
from microscale.bench.servers import ScriptedEngine
from microscale.bench.subject import Options, open_subject

THREADS = (16, 64, 96)
STEPS = 9


def duration(threads: int, tasks: list[float]) -> float:
    ends = [0.0] * threads
    for seconds in tasks:
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)


def loops_of_a_step(engine: Any, threads: int) -> list[tuple[int, list[float]]]:
    """Each task's time is the median over several steps, since one may be interrupted."""
    torch.set_num_threads(threads)
    steps = []
    for _ in range(STEPS):
        core.take_census(True)
        engine.advance()
        steps.append(core.take_census(False))
    loops = [
        list(map(statistics.median, zip(*own, strict=False))) for own in zip(*steps, strict=True)
    ]
    return [(int(used), tasks) for used, *tasks in loops]


def main(config: str, layers: int = 4, context: int = 1030) -> None:
    options = Options(config=config, layers=layers, activation_format="mxint8")
    with open_subject(options) as subject:
        engine = ScriptedEngine(subject.load(subject.first))
        engine.submit(subject.script(0, context, len(THREADS) * STEPS + 2))
        while not engine.advance():
            pass
    print("threads  barriers a layer  fewest tasks in a GEMM  serial work  balance")
    for threads in THREADS:
        *loops, _head = loops_of_a_step(engine, threads)
        work = sum(sum(tasks) for _, tasks in loops)
        shared = [tasks for used, tasks in loops if used > 1]
        # Each GEMM that matters has over a tenth of a layer's work.
        fewest = min(len(tasks) for tasks in shared if sum(tasks) > work / layers / 10)
        serial = 1 - sum(map(sum, shared)) / work
        balance = work / threads / sum(duration(*loop) for loop in loops)
        print(f"{threads:7} {len(shared) / layers:17.1f} {fewest:23} {serial:12.1%} {balance:8.0%}")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
