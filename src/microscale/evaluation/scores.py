"""Each model's scores, and their differences from the first model's.

Models answer the same examples, so a difference's error comes from pairs of answers. That is far
smaller than the two scores' own errors would suggest.
"""

import math
import numbers
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm_eval.api.metrics import mean

_RESAMPLES = 200


class Run(NamedTuple):
    model: str
    results: dict[str, dict[str, Any]]  # For each task or group, {"metric,filter": value}.
    samples: dict[str, list[dict[str, Any]]]  # For each task, an entry for each example and filter.


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    filter: str
    model: str
    score: float | None
    standard_error: float | None
    difference: float | None
    difference_standard_error: float | None


def side_by_side(runs: list[Run], tasks: dict[str, Any], groups: dict[str, Any]) -> list[Score]:
    first, scores = runs[0], []
    for name in (*groups, *tasks):
        keys = [key for key in first.results.get(name, ()) if "," in key and "_stderr," not in key]
        for key in keys:
            metric, filter = key.split(",", 1)
            for run in runs:
                own, base = (_number(r.results[name].get(key)) for r in (run, first))
                error = _number(run.results[name].get(f"{metric}_stderr,{filter}"))
                difference = spread = None
                if run is not first and own is not None and base is not None:
                    difference = own - base
                    if name in groups:
                        spread = _group_error(groups[name], metric, filter, first, run)
                    else:
                        spread = _task_error(tasks[name], metric, filter, first, run)
                scores.append(
                    Score(name, metric, filter, run.model, own, error, difference, spread)
                )
    return scores


def paired_error(
    first: list[Any], second: list[Any], aggregate: Callable[[list[Any]], float]
) -> float | None:
    """The standard error of aggregate(second) - aggregate(first), by bootstrap unless a mean."""
    count = len(first)
    if count < 2:
        return None
    if aggregate is mean:
        gaps = [float(b) - float(a) for a, b in zip(first, second, strict=True)]
    else:
        generator = random.Random(0)
        draws = (generator.choices(range(count), k=count) for _ in range(_RESAMPLES))
        gaps = [
            float(aggregate([second[i] for i in draw])) - float(aggregate([first[i] for i in draw]))
            for draw in draws
        ]
    if not all(map(math.isfinite, gaps)):
        return None
    return statistics.stdev(gaps) / (math.sqrt(count) if aggregate is mean else 1)


def _values(run: Run, task: str, metric: str, filter: str) -> list[Any]:
    samples = sorted(run.samples[task], key=lambda sample: sample["doc_id"])
    return [s[metric] for s in samples if s["filter"] == filter and metric in s["metrics"]]


def _task_error(task: Any, metric: str, filter: str, first: Run, run: Run) -> float | None:
    before, after = (_values(own, task.task_name, metric, filter) for own in (first, run))
    aggregate = task.aggregation().get(metric, mean)
    return paired_error(before, after, aggregate) if len(before) == len(after) else None


def _group_error(group: Any, metric: str, filter: str, first: Run, run: Run) -> float | None:
    """A group's score is a weighted mean of those of its tasks, which are independent."""
    by_size = next(c.weight_by_size for c in group.aggregate_metric_list if c.metric == metric)
    weights, variance = 0, 0.0
    for task in group.get_all_tasks():
        if count := len(_values(first, task.task_name, metric, filter)):
            if (error := _task_error(task, metric, filter, first, run)) is None:
                return None
            weight = count if by_size else 1
            weights, variance = weights + weight, variance + (weight * error) ** 2
    return math.sqrt(variance) / weights


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None
