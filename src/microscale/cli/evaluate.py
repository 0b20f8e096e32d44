"""`microscale eval`."""

import contextlib
import dataclasses
import importlib.util
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..display import aligned
from . import options

if TYPE_CHECKING:
    from ..evaluation.scores import Score


def evaluate(
    models: Annotated[
        list[str], typer.Argument(help="A model, and then recipes for it or other models.")
    ],
    tasks: Annotated[
        list[str], typer.Option(help="lm-eval's task names or YAML files, with commas between.")
    ],
    include_path: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="A folder of more tasks.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Use only this many examples of each task.")
    ] = None,
    num_fewshot: Annotated[
        int | None, typer.Option(min=0, help="Solved examples in each prompt.")
    ] = None,
    apply_chat_template: Annotated[
        bool, typer.Option("--apply-chat-template", help="Put prompts in the chat template.")
    ] = False,
    as_json: options.Json = False,
    activation_format: options.ActivationFormat = None,
    kv_cache_format: options.KvCacheFormat = None,
    requantize: options.Requantize = False,
    device: options.Device = "cpu",
    experts_device: options.ExpertsDevice = None,
    revision: options.Revision = None,
    token: options.Token = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Score models side by side on the tasks of lm-evaluation-harness."""
    names = [name.strip() for given in tasks for name in given.split(",") if name.strip()]
    if not names:
        raise ValueError("--tasks is empty; name one, such as arc_easy")
    if importlib.util.find_spec("lm_eval") is None:
        raise ValueError('eval needs lm-evaluation-harness: pip install "microscale[eval]"')

    from ..checkpoints import HubOptions
    from ..evaluation.running import Models, Tasks, run_tasks
    from .progress import progress_stages, quiet_libraries

    quiet_libraries()
    hub = HubOptions(revision, token, cache_dir)
    formats = (activation_format, kv_cache_format, requantize)
    with progress_stages() as stages, contextlib.redirect_stdout(sys.stderr):
        scores = run_tasks(
            Models(models, *formats, device, hub, experts_device),
            Tasks(names, include_path, limit, num_fewshot, apply_chat_template),
            stages,
        )
    rows = [dataclasses.asdict(score) for score in scores]
    print(json.dumps(rows, indent=2) if as_json else _table(scores, len(models) > 1))


def _table(scores: "list[Score]", has_differences: bool) -> str:
    def number(value: float | None, sign: str = "") -> str:
        return "-" if value is None else f"{value:{sign}.4f}"

    rows = [["task", "metric", "model", "score", "±", "difference", "±"]] + [
        [
            *(s.task, s.metric + f" ({s.filter})" * (s.filter != "none"), s.model),
            *(number(s.score), number(s.standard_error)),
            *(number(s.difference, "+"), number(s.difference_standard_error)),
        ]
        for s in scores
    ]
    table = aligned(rows if has_differences else [row[:5] for row in rows], left=3)
    note = " Differences are from the first model, paired by example." * has_differences
    return f"{table}\n± is one standard error.{note}"
