"""What a command shows on standard error while it works."""

import contextlib
import datetime
import logging
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

_Update = Callable[[int, int], None]
_SECONDS_BETWEEN_LINES = 30


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[_Update]:
    """Shows a progress bar, and yields update(done, total)."""
    console = rich.console.Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        yield _Lines(console, title)
        return
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    # One layer can take minutes, so the remaining time is estimated from the last hour.
    options = {"transient": True, "speed_estimate_period": 3600}
    with rich.progress.Progress(*columns, console=console, **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextlib.contextmanager
def progress_stages() -> Iterator[Callable[[str], _Update]]:
    """Yields stage(title), which ends the previous bar and starts a new one."""
    with contextlib.ExitStack() as stack:

        def stage(title: str) -> _Update:
            stack.close()
            return stack.enter_context(progress_bar(title))

        yield stage


class _Lines:
    """Prints progress for a log file: a line every 25%, and every 30 seconds in slow work."""

    def __init__(self, console: rich.console.Console, title: str) -> None:
        self._console, self._title, self._quarters = console, title, 0
        self._start = self._last = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        share, now = done / max(total, 1), time.monotonic()
        if int(4 * share) > self._quarters or (done and now > self._last + _SECONDS_BETWEEN_LINES):
            self._quarters, self._last = int(4 * share), now
            left = datetime.timedelta(seconds=round((now - self._start) * (1 / share - 1)))
            self._console.print(f"{self._title}: {share:.0%}" + f", {left} left" * (share < 1))


def quiet_libraries() -> None:
    """Silences torchao, which transformers imports and which logs its missing GPU libraries."""
    from ..torch_private import PYTREE_LOGGER

    for name in ("torchao", PYTREE_LOGGER):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
