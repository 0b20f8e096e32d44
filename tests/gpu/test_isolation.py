"""What `make gpu-check` does with parts that fail, and with rows that are wrong."""

import math
import os
import signal
import time
from functools import partial

from microscale.bench.gpu_check import wrong_rows
from microscale.bench.isolation import Ended, Job, run_isolated
from microscale.bench.report import Table


def test_a_job_that_fails_spoils_no_other():
    jobs = [
        Job("hangs", partial(time.sleep, 600), 1),
        Job("crashes", partial(map, signal.raise_signal, [signal.SIGCHLD, signal.SIGKILL]), 60),
        Job("raises", partial(map, math.sqrt, [4, -1]), 60),
        Job("exits", partial(os._exit, 3), 60),
        Job("works", partial(range, 2), 60),
    ]
    results = {job.name: [] for job in jobs}
    for job, result in run_isolated(jobs, 2, math.inf):
        results[job.name].append(result)
    assert results["hangs"] == [Ended("it did not end within 1 s")]
    assert results["crashes"] == [None, Ended("its process crashed, with status -9")]
    assert results["raises"][0] == 2 and "ValueError" in results["raises"][1].failure
    assert results["exits"] == [Ended("its process crashed, with status 3")]
    assert results["works"] == [0, 1, Ended()]


def test_nothing_runs_past_the_deadline():
    jobs = [Job("slow", partial(time.sleep, 600), 600), Job("later", partial(range, 2), 60)]
    assert list(run_isolated(jobs, 1, time.monotonic() + 0.5)) == []


def test_a_row_must_have_been_checked():
    right = [{"sqnr_db": 19}, {"diff": 0.007}, {"sqnr_db": 45, "least_db": 40}]
    wrong = [{}, {"sqnr_db": math.nan}, {"diff": math.nan}, {"sqnr_db": 19, "least_db": 40}]
    assert wrong_rows(Table("t", rows=right + wrong)) == [f"t: {row}" for row in wrong]
