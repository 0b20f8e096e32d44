"""Runs each test that asks for `backend` or `variant` on every backend or native variant."""

from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from remote_core import RemoteCore

import microscale as mx
from microscale.backends.cpu import native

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
    "avx512-emulated": ([BUILD / "emulated/core_server"], "avx512"),
    "neon-qemu": (
        ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", BUILD / "arm/core_server"],
        "neon",
    ),
    "sanitized": ([BUILD / "sanitized/core_server"], "avx2"),
    "no-avx-qemu": (["qemu-x86_64", "-cpu", "Nehalem", BUILD / "strict/core_server"], "scalar"),
}


def pytest_addoption(parser):
    parser.addoption(
        "--foreign",
        action="store_true",
        help="run only the conformance tests, on the builds of `make test-variants`",
    )


def pytest_generate_tests(metafunc):
    foreign = metafunc.config.getoption("foreign")
    variants = list(FOREIGN) if foreign else native.core.available_isas()
    if "backend" in metafunc.fixturenames:
        names = variants if foreign else ["reference", *variants]
        metafunc.parametrize("backend", names, indirect=True)
    if "variant" in metafunc.fixturenames:
        metafunc.parametrize("variant", variants, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("foreign"):
        items[:] = [item for item in items if {"backend", "variant"} & set(item.fixturenames)]


@pytest.fixture(scope="session")
def servers():
    started = {}
    yield started
    for server in started.values():
        server.close()


def select(name, servers):
    if name == "reference":
        with mx.use_backend("reference"):
            yield name
        return
    own_core, own_isa = native.core, native.current_isa()
    isa = name
    if name in FOREIGN:
        command, isa = FOREIGN[name]
        if name not in servers or servers[name].process.poll() is not None:
            servers[name] = RemoteCore(command)
        native.core = servers[name]
    try:
        native.select_isa(isa)
        yield name
    finally:
        native.core = own_core
        native.select_isa(own_isa)


@pytest.fixture
def backend(request, servers):
    yield from select(request.param, servers)


@pytest.fixture
def variant(request, servers):
    yield from select(request.param, servers)


@pytest.fixture(autouse=True)
def seeded():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
