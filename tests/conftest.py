"""Runs each conformance test on every backend that its fixture stands for.

`backend` is any backend, `kernels` any but the reference, and `variant` a native one.
"""

import gc
import sys
import time
import warnings
from pathlib import Path

import cloudpickle
import pytest
import torch
from hypothesis import HealthCheck, settings
from mock_hub import MockHub
from ranks import Ranks
from remote_core import RemoteCore

import microscale as mx
from microscale import cli
from microscale.backends.cpu import native, panels, shortcut

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

BUILD = Path(__file__).parent.parent / "build"

# What `make test-variants` builds: the command that serves each, and the variant to select there.
FOREIGN = {
    "amx-emulated": ([BUILD / "emulated/core_server"], "amx"),  # with VNNI and VBMI beneath it
    "bf16-emulated": ([BUILD / "emulated/core_server"], "avx512_bf16"),
    "neon-qemu": (
        ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", BUILD / "arm/core_server"],
        "neon",
    ),
    "sanitized": ([BUILD / "sanitized/core_server"], "avx2"),
    "no-avx-qemu": (["qemu-x86_64", "-cpu", "Nehalem", BUILD / "local/core_server"], "scalar"),
}

# These variants add only GEMMs to another, so unless one is the default it runs only their tests.
ADDING_GEMMS = {"avx_vnni", "avx512", "avx512_vbmi", "avx512_bf16", "amx"}
GEMM_TESTS = {"test_matmuls", "test_moe", "test_int4", "test_native"}

# These choose among the CPU's kernels. On Triton they would repeat another case of their test.
REPEATS_ON_TRITON = {
    "test_linear_matches_float64_for_every_pair": ("rows", [1, 2, 3, 4]),
    "test_integer_sums_do_not_saturate": ("rows", [1, 4]),
    "test_opposite_extremes_cancel": ("rows", [1]),
}


def pytest_addoption(parser):
    parser.addoption(
        "--on",
        choices=["local", "foreign", "triton"],
        default="local",
        help="foreign: the builds of `make test-variants`; triton: its interpreter",
    )
    parser.addoption(
        "--all-models", action="store_true", help="test every MoE architecture, not a sample"
    )


def pytest_configure(config):
    if config.getoption("on") == "triton":
        from triton_interpreter import speed_up

        speed_up()


def backends(config):
    """What each conformance fixture stands for in this run."""
    on = config.getoption("on")
    if on == "triton":
        return {"backend": ["triton"], "kernels": ["triton"]}
    variants = list(FOREIGN) if on == "foreign" else native.core.available_isas()
    return {
        "backend": ["reference"] * (on == "local") + variants,
        "kernels": variants,
        "variant": variants,
    }


def pytest_generate_tests(metafunc):
    has_gemms = metafunc.definition.path.stem in GEMM_TESTS
    left_out = set() if has_gemms else ADDING_GEMMS - {native.core.available_isas()[-1]}
    if metafunc.definition.path.stem != "test_matmuls":  # Emulation is slow.
        left_out = left_out | {"bf16-emulated"}
    for fixture, names in backends(metafunc.config).items():
        if fixture in metafunc.fixturenames:
            names = [name for name in names if name not in left_out]
            metafunc.parametrize(fixture, names, indirect=True)


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "simulated":  # test_simulated_device.py gives it its own process.
        return True
    return (collection_path.name == "gpu" and config.getoption("on") != "triton") or None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports and test items live for the whole run, so the collector need not walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # At exit, nanobind would report the frozen objects as leaks.


def repeats_on_triton(item):
    name, values = REPEATS_ON_TRITON.get(item.originalname, (None, ()))
    return name is not None and item.callspec.params[name] in values


def pytest_collection_modifyitems(config, items):
    if config.getoption("on") == "triton":
        items[:] = [item for item in items if not repeats_on_triton(item)]
    if config.getoption("on") != "local":
        fixtures = backends(config).keys()
        items[:] = [
            item
            for item in items
            if fixtures & set(item.fixturenames) or item.path.parent.name == "gpu"
        ]


@pytest.fixture(scope="session")
def servers():
    started = {}
    yield started
    for server in started.values():
        server.close()


def select(name, servers):
    if name in ("reference", "triton"):
        with mx.use_backend(name):
            yield name
        return
    own_core, own_isa = native.core, native.current_isa()
    isa = name
    if name in FOREIGN:
        command, isa = FOREIGN[name]
        if name not in servers or servers[name].process.poll() is not None:
            servers[name] = RemoteCore(command)
        native.core = servers[name]
        panels.Panels.try_linear = None  # It would call the local core.
    try:
        native.select_isa(isa)
        yield name
    finally:
        native.core, panels.Panels.try_linear = own_core, shortcut.linear
        native.select_isa(own_isa)


@pytest.fixture
def backend(request, servers):
    yield from select(request.param, servers)


@pytest.fixture
def kernels(request, servers):
    yield from select(request.param, servers)


@pytest.fixture
def variant(request, servers):
    yield from select(request.param, servers)


@pytest.fixture(scope="session")
def workers():
    ranks = Ranks()
    yield ranks
    ranks.close()


@pytest.fixture
def on_ranks(workers, request):
    cloudpickle.register_pickle_by_value(sys.modules[request.module.__name__])
    return workers


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["microscale", *map(str, arguments)])
        monkeypatch.setattr(cli, "_tune_process", lambda: None)
        with pytest.raises(SystemExit) as stop, warnings.catch_warnings():
            cli.main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A local server that the real huggingface_hub takes for the Hub."""
    import huggingface_hub
    import transformers
    from huggingface_hub import constants

    server = MockHub()
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(transformers.utils.hub.hf_api(), "endpoint", server.url)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between retries
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(autouse=True)
def seeded():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
