import importlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from microscale import compat


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    for name in [name for name in sys.modules if name.split(".")[0] in ("deep_gemm", "deep_ep")]:
        del sys.modules[name]


def test_the_names_reach_our_modules():
    assert compat.install() == compat.install() == ["deep_gemm", "deep_ep", "mslk"]
    inner = ("", ".utils", ".utils.math", ".utils.layout", ".testing", ".testing.bench")
    for name in ("deep_ep", "deep_ep.utils", *(f"deep_gemm{own}" for own in inner)):
        assert importlib.util.find_spec(name)  # Engines ask this before they import.
        assert importlib.import_module(name) is sys.modules[f"microscale.compat.{name}"]


def test_the_documented_example():
    page = (Path(__file__).parents[2] / "docs/compat.md").read_text(encoding="utf-8")
    exec(re.search("```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["y"].shape == (8, 64)
    names["deep_gemm"].fp8_fp4_gemm_nt(names["a"], names["b"], d := names["d"].clone().zero_())
    assert d.any() and d.equal(names["d"])


def test_the_layout():
    compat.install()
    compat.install(layout="ascend")
    compat.install()
    assert importlib.import_module("deep_ep").__name__ == "microscale.compat.deep_ep_ascend"
    for child, name in (("buffer", "Buffer"), ("utils", "EventOverlap")):
        module = importlib.import_module(f"deep_ep.{child}")
        assert getattr(sys.modules["deep_ep"], child) is module and hasattr(module, name)
    assert sys.modules["deep_ep.buffer"].Buffer._LAYOUT == "ascend"
    with pytest.raises(ValueError, match="'deepep' or 'ascend'"):
        compat.install(layout="other")


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_real_package_is_shadowed_only_on_request(tmp_path, monkeypatch, is_imported):
    for name in ("deep_gemm", "deep_ep"):  # The second stays a bare folder.
        (tmp_path / name).mkdir()
    for name in ("__init__", "legacy"):
        (tmp_path / f"deep_gemm/{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    if is_imported:
        importlib.import_module("deep_gemm.legacy")
    assert compat.install() == ["deep_ep", "mslk"]
    assert importlib.util.find_spec("deep_gemm").origin.startswith(str(tmp_path))
    assert "deep_gemm" in compat.install(force=True)
    assert importlib.import_module("deep_gemm").__name__ == "microscale.compat.deep_gemm"
    assert "deep_gemm.legacy" not in sys.modules


REAL_MSLK = """
import torch
library = torch.library.Library("mslk", "FRAGMENT")
library.define("mx8mx4bf16(Tensor XQ, Tensor WQ, Tensor a, Tensor b, Tensor? out=None) -> Tensor")
library.impl("mx8mx4bf16", lambda *arguments: torch.zeros(1, 1), "CPU")
"""
PROGRAM = """
import sys
import microscale.compat as compat
assert "torch" not in sys.modules
assert "mslk" not in compat.install() and "mslk" not in sys.modules
import torch
assert not hasattr(torch.ops.mslk, "mx8mx4bf16")
assert "mslk" in compat.install(force=True)
import mslk
x, w = torch.ones(1, 32).to(torch.float8_e4m3fn), torch.full((1, 16), 0x22, dtype=torch.uint8)
ones = torch.full((512,), 127, dtype=torch.uint8)
assert torch.ops.mslk.mx8mx4bf16(x, w, ones, ones).item() == 32
"""


def test_a_real_mslk_and_a_light_import(tmp_path):
    """This needs a process of its own, since operators cannot be unregistered."""
    (tmp_path / "mslk.py").write_text(REAL_MSLK)
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, check=True)
