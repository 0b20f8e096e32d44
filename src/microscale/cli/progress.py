"""What a command shows on standard error while it works."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import rich.console
import rich.progress


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Gives update(done, total). Where there is no terminal, prints a line at each quarter."""
    console = rich.console.Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        shown = 0

        def print_quarters(done: int, total: int) -> None:
            nonlocal shown
            if (quarters := 4 * done // max(total, 1)) > shown:
                shown = quarters
                console.print(f"{title}: {25 * quarters}%")

        yield print_quarters
        return
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    with rich.progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def quiet_libraries() -> None:
    """torchao, which transformers imports if it is installed, logs its missing GPU libraries."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
