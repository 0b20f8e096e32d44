"""The table in docs/models.md. Running this file checks every architecture and rewrites it."""

import multiprocessing
import re
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import transformers
import zoo
from zoo_checks import REFUSED, check

PAGE = Path(__file__).parent.parent / "docs/models.md"
_TABLE = re.compile(r"(?<=make models-table` writes this table\. -->\n\n).*", re.DOTALL)


def heading():
    count = len(zoo.architectures())
    passing = len(set(zoo.architectures()) - REFUSED.keys())
    return f"On transformers {transformers.__version__}, {passing} of {count} architectures pass."


def published():
    """The table's lines, or None if it is for another release of transformers."""
    lines = _TABLE.search(PAGE.read_text(encoding="utf-8"))[0].splitlines()
    version = re.fullmatch(r"On transformers (\S+), .*", lines[0])[1]
    return lines if version == transformers.__version__ else None


def _row(model_type):
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            return check(model_type, Path(folder))
        except (Exception, pytest.fail.Exception) as error:
            raise RuntimeError(f"{model_type} fails, so the table is left as it is") from error


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(min(multiprocessing.cpu_count(), 8)) as pool:
        rows = list(pool.imap(_row, zoo.architectures()))
    head = [heading(), "", "| `model_type` | Loads as | Towers | Result |", "|---|---|---|---|"]
    table = "\n".join(head + rows) + "\n"
    PAGE.write_text(_TABLE.sub(lambda _: table, PAGE.read_text(encoding="utf-8")), encoding="utf-8")
