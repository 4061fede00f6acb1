"""Runs each test that takes `me` on real processes, once for each back end and group.

    @pytest.mark.ranks(2, 4, "2x2")
    def test_something(me): ...

A number is one node of so many ranks, and "3x2" is three nodes of two. `NODES` are the groups of
several nodes that every test of results runs on. `backends=` on the marker narrows the back ends,
and `slow=` names the groups that CI leaves out: by default, those of `NODES` with eight ranks.
"""

import contextlib
import importlib.util
import inspect
import os

import pytest
import torch

from .harness.nursery import Nursery
from .harness.ranks import Ranks

BACKENDS = ("cpu", "cuda-tma", "cuda-vectorized")
WORLD_SIZE = 8
NODES = ("2x2", "2x4", "4x2", "3x2", "4x1")

# Makes `is_available` ask NVML, which leaves this process free to fork CUDA workers.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--part", choices=("cpu", "gpu", "alone"), help="see scripts/test.sh")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--require-gpu: torch finds no CUDA device")


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("ranks")
    names = marker.kwargs.get("backends", BACKENDS) if marker else BACKENDS

    on_all_nodes = marker and set(NODES) <= set(marker.args)
    slow = marker.kwargs.get("slow", ("2x4", "4x2") if on_all_nodes else ()) if marker else ()

    def case(value, name, label, shape=None):
        marks = [pytest.mark.gpu] * (name != "cpu") + [pytest.mark.slow] * (shape in slow)
        return pytest.param(value, id=label, marks=marks)

    if "me" in metafunc.fixturenames:
        cases = [case((n, shape), n, f"{n}-{shape}", shape) for n in names for shape in marker.args]
        metafunc.parametrize("me", cases)
    elif "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", [case(name, name, name) for name in names])


def pytest_collection_modifyitems(config, items):
    if part := config.getoption("--part"):  # apart from `-m`, which stays the caller's
        items[:] = [item for item in items if part_of(item) == part]
    items.sort(key=turn)


def part_of(item):
    return next(filter(item.get_closest_marker, ("alone", "gpu")), "cpu")


def turn(item):
    """Megatron's long training runs go first, so that no job is left with one at the end. Tests on
    its workers go last, since on the GPU those take the place of the others."""
    if not item.get_closest_marker("megatron"):
        return 1
    return 2 if {"me", "run"} & set(item.fixturenames) else 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("megatron") and not importlib.util.find_spec("megatron"):
        pytest.skip("needs megatron-core")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "me" not in pyfuncitem.funcargs:
        return None
    body = pyfuncitem.function
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(body).parameters}
    backend, shape = arguments.pop("me")
    pyfuncitem._request.getfixturevalue("run")(shape, backend, body, **arguments)
    return True


@pytest.fixture(scope="session", autouse=True)
def nursery():
    with contextlib.closing(Nursery()) as started:
        yield started


def runner(nursery, size, prepare=None, nccl=False):
    """For a `run` fixture: workers for each kind of device, started when first needed."""
    pools = {kind: Ranks(nursery, size, kind, prepare, nccl) for kind in ("cpu", "cuda")}

    def run(shape, backend, body, **arguments):
        return pools[backend.split("-")[0]].run(shape, backend, body, **arguments)

    yield run
    for pool in pools.values():
        pool.stop()


@pytest.fixture(scope="session")
def run(nursery):
    """`run(shape, backend, body, **arguments)` gives each rank's result."""
    yield from runner(nursery, WORLD_SIZE)
