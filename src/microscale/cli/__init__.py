"""The command line. Commands import torch only when they run, so that --help is quick."""

import gc
import os
import signal
import sys
import warnings
from typing import Annotated

import typer

from ..display import printable
from .bench import bench
from .check import check
from .compare import compare
from .convert import convert
from .evaluate import evaluate
from .inspect import inspect
from .quantize import quantize
from .run import run
from .serve import serve

_LONGEST_LINE = 1500

app = typer.Typer(
    help="Microscaling number formats for mixture-of-experts models.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (run, serve, quantize, compare, convert, inspect, bench, check):
    app.command()(command)
app.command("eval")(evaluate)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"microscale {version('microscale')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def _say(kind: str, message: object) -> None:
    line = " ".join(str(message).split())
    if len(line) > _LONGEST_LINE:  # cut the middle, since a message ends with its remedy
        line = f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
    print(f"microscale: {kind}: {printable(line)}", file=sys.stderr)


def _tune_process() -> None:
    # Collect garbage rarely: it takes a third of the time spent importing transformers. The last
    # collection, at exit, must still run, or Triton's bindings print a page of leaks.
    gc.set_threshold(1_000_000)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages speed up large tensors
    for number in (signal.SIGTERM, signal.SIGHUP):  # SystemExit lets partial output be removed
        # Leave an ignored signal ignored, as SIGHUP is under nohup.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def main() -> None:
    _tune_process()
    warnings.showwarning = lambda message, *details, **more: _say("warning", message)
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="microscale", standalone_mode=False)
    except typer.TyperException as error:
        _say("error", f"{error.format_message()} (see --help)")
        status = error.exit_code
    except BrokenPipeError:  # the reader closed the pipe, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except (ValueError, OSError) as error:
        _say("error", error)
        status = 1
    sys.exit(status)
