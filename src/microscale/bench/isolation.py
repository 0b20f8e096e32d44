"""Runs each job in a process of its own, since a trapped kernel poisons its whole CUDA context."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple


class Job(NamedTuple):
    name: str
    run: Callable[[], Iterable[Any]]  # It is pickled, and so are the results that it yields.
    seconds: float  # A job that takes longer is killed.


class Ended(NamedTuple):
    failure: str | None = None


def _work(job: Job, pipe: Connection) -> None:
    try:
        for result in job.run():
            pipe.send(result)
        pipe.send(Ended())
    except Exception:
        pipe.send(Ended(traceback.format_exc()))


def run_isolated(jobs: Sequence[Job], workers: int, deadline: float) -> Iterator[tuple[Job, Any]]:
    """Yields each result as it comes, and then an `Ended` for its job.

    At `deadline`, on the monotonic clock, all stop, and the jobs that are left get no `Ended`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])  # Importing it starts no CUDA context.
    waiting, running = list(jobs), dict[Any, tuple[Job, Any, float]]()
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < workers:
                job, (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
                process: Any = context.Process(target=_work, args=(job, theirs))
                process.start()
                theirs.close()
                running[ours] = job, process, time.monotonic() + job.seconds
            soonest = min(deadline, *(limit for _, _, limit in running.values()))
            ready = wait(list(running), max(soonest - time.monotonic(), 0))
            for pipe, (job, process, limit) in list(running.items()):
                if pipe in ready:
                    result = _receive(pipe, process)
                elif time.monotonic() >= limit:
                    result = Ended(f"it did not end within {job.seconds:g} s")
                else:
                    continue
                if isinstance(result, Ended):
                    process.join(5 if pipe in ready else 0)  # It may be cleaning up.
                    _stop(running.pop(pipe)[1])
                yield job, result
    finally:
        for _, process, _ in running.values():
            _stop(process)


def _receive(pipe: Connection, process: Any) -> Any:
    try:
        return pipe.recv()
    except (EOFError, OSError):
        process.join(5)
        return Ended(f"its process crashed, with status {process.exitcode}")


def _stop(process: Any) -> None:
    process.kill()
    process.join(5)  # The next job is timed, so this one must have left the GPU.
