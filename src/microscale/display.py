"""Sizes, names and tables as text."""

from collections.abc import Iterable

_MOST_NAMES, _LONGEST_NAME = 5, 200


def aligned(rows: list[list[str]], left: int) -> str:
    """Formats a table whose first `left` columns are flush left, and the others flush right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
    return "\n".join(lines)


def size_text(nbytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{nbytes} B"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def listed(names: Iterable[str]) -> str:
    """Lists the first few names and counts the rest, since a checkpoint can have 100,000."""
    ordered = sorted(names)
    shown = [n[:_LONGEST_NAME] + "..." * (len(n) > _LONGEST_NAME) for n in ordered[:_MOST_NAMES]]
    rest = len(ordered) - len(shown)
    return printable(", ".join(shown)) + (f" and {rest:,} more" if rest else "")


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
