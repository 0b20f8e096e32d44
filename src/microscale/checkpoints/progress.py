"""How long work reports its progress."""

from collections.abc import Callable

# Called with the number of weights done so far, and their total.
Progress = Callable[[int, int], None]


# Called with the title of each part of some work.
Stages = Callable[[str], Progress]


def no_progress(done: int, total: int) -> None:
    pass


def no_stages(title: str) -> Progress:
    return no_progress
