"""Runs each test that takes `me` on real processes, once for each back end and group.

    @pytest.mark.ranks(2, 4, "2x2")
    def test_something(me): ...

A number is one node of so many ranks, and "3x2" is three nodes of two. `NODES` are the groups of
several nodes that every test of results runs on. `backends=` on the marker narrows the back ends.
`is_slow` has the rule for which cases are left to `make test-all`.
"""

import contextlib
import importlib.util
import inspect
import os
import time

import pytest
import torch

from . import programs
from .harness import TRANSPORT, ranks
from .harness.nursery import Nursery
from .nodes import gin

BACKENDS = ("cpu", "cuda-tma", "cuda-vectorized")
WORLD_SIZE = 8
NODES = ("2x2", "2x4", "4x2", "3x2", "4x1")
LONGEST_DELAY_S = 0.002  # of a put
QUICK_GPU_SECONDS = 120  # after which a GPU test that is not slow is taken to hang

# Makes `is_available` ask NVML, which leaves this process free to fork CUDA workers.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# Torch's store asks the resolver for the name of each client, and answers nobody meanwhile.
os.environ["RES_OPTIONS"] = "attempts:0"
# Under MPS, as many as without it. With fewer, a waiting kernel holds up other streams' kernels.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "8")
torch.set_num_threads(1)


def is_slow(backend, group, groups, quick=(), slow=()):
    """The quick tiers take 8 ranks, and the first that a test lists of each kind of group: a lone
    rank, one node, and several nodes. Between nodes they leave out the vectorised movers.

    On the marker, `quick=` names more groups for them, on every back end, and `slow=` names groups,
    back ends, or pairs such as "cuda-tma-2x2", that they leave out.
    """

    def kind(group):
        return "several nodes" if isinstance(group, str) else "lone" if group == 1 else "one node"

    if {backend, group, f"{backend}-{group}"} & set(slow):
        return True
    if group in (None, 8, *quick):
        return False
    if kind(group) == "several nodes" and backend == "cuda-vectorized":
        return True
    return group != next(other for other in groups if kind(other) == kind(group))


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--no-mps", action="store_true", help="let ranks take turns on a shared GPU")
    parser.addoption(
        "--transport",
        choices=("gin",),
        help="run only the GPU's tests between nodes, with puts that overtake each other",
    )
    parser.addoption("--part", choices=("cpu", "gpu", "alone"), help="see scripts/test.sh")
    parser.addoption("--until", type=float, help="skip what has not begun by this Unix time")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--require-gpu: torch finds no CUDA device")
    if transport := config.getoption("--transport"):
        os.environ |= {TRANSPORT: transport} | gin.environment(longest_delay_s=LONGEST_DELAY_S)


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("ranks") or pytest.mark.ranks.mark
    tiers = dict(marker.kwargs)
    names = tiers.pop("backends", BACKENDS)
    if unknown := set(names) - set(BACKENDS):
        raise ValueError(f"{metafunc.definition.nodeid}: {unknown} is not among {BACKENDS}")

    def case(value, name, label, shape=None):
        marks = [pytest.mark.gpu] * (name != "cpu")
        marks += [pytest.mark.slow] * is_slow(name, shape, marker.args, **tiers)
        return pytest.param(value, id=label, marks=marks)

    if "me" in metafunc.fixturenames:
        cases = [case((n, shape), n, f"{n}-{shape}", shape) for n in names for shape in marker.args]
        metafunc.parametrize("me", cases)
    elif "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", [case(name, name, name) for name in names])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    """After `--lf` has chosen, or it would run the whole of a part that had no failure."""
    if part := session.config.getoption("--part"):  # apart from `-m`, which stays the caller's
        session.items[:] = [item for item in session.items if part_of(item) == part]


def pytest_collection_modifyitems(config, items):
    if config.getoption("--transport"):
        items[:] = [item for item in items if is_between_gpu_nodes(item)]
    items.sort(key=turn)


def is_between_gpu_nodes(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    shape = parameters.get("me", (None, None))[1]
    is_between = isinstance(shape, str) or parameters.get("nodes") == 2
    return item.get_closest_marker("gpu") and is_between


def part_of(item):
    if not item.get_closest_marker("gpu"):
        return "cpu"
    return "alone" if item.get_closest_marker("alone") else "gpu"


def turn(item):
    """Whole programs go first, so that no job is left with a long one at the end. Tests on other
    workers than the usual go last, since on the GPU those take the place of the usual ones."""
    if not {"me", "run"} & set(item.fixturenames):
        return 0
    return 3 if part_of(item) == "alone" else 2 if item.get_closest_marker("megatron") else 1


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadScopeScheduling

    class ByWorkers(LoadScopeScheduling):
        """Tests that share Megatron's workers go to one job, so that those start only once."""

        def _split_scope(self, nodeid):
            path = nodeid.partition("::")[0]
            if path.startswith("tests/megatron/") and not path.endswith("test_training.py"):
                return "tests/megatron"
            return path if path == "tests/compat/test_megatron.py" else nodeid

    return ByWorkers(config, log)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("megatron") and not importlib.util.find_spec("megatron"):
        pytest.skip("needs megatron-core")
    if (until := item.config.getoption("--until")) and time.time() > until:
        pytest.skip("out of time")


def pytest_runtest_logreport(report):
    """Says why at once, in case the run does not live to print its summary. It prints all of the
    report, whose end may be only the stacks of a rank that waited for the one that failed."""
    if report.failed:
        print(f"\n{report.nodeid} failed:\n{report.longreprtext}")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "me" not in pyfuncitem.funcargs:
        return None
    body = pyfuncitem.function
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(body).parameters}
    backend, shape = arguments.pop("me")
    pyfuncitem._request.getfixturevalue("run")(shape, backend, body, **arguments)
    return True


@pytest.fixture(autouse=True)
def follow_the_markers(request):
    marked = request.node.get_closest_marker
    with pytest.MonkeyPatch.context() as patch:
        if marked("gpu") and not marked("slow"):
            patch.setattr(ranks, "CASE_SECONDS", QUICK_GPU_SECONDS)
            patch.setattr(programs, "SECONDS", QUICK_GPU_SECONDS)
        if marked("alone") or request.config.getoption("--no-mps"):
            patch.setattr(ranks, "USE_MPS", False)
        yield


@pytest.fixture(scope="session", autouse=True)
def nursery():
    with contextlib.closing(Nursery()) as started:
        yield started


def runner(nursery, size, prepare=None, nccl=False):
    """For a `run` fixture: workers for each kind of device, started when first needed."""
    pools = {kind: ranks.Ranks(nursery, size, kind, prepare, nccl) for kind in ("cpu", "cuda")}

    def run(shape, backend, body, **arguments):
        return pools[backend.split("-")[0]].run(shape, backend, body, **arguments)

    yield run
    for pool in pools.values():
        pool.stop()


@pytest.fixture(scope="session")
def run(nursery):
    """`run(shape, backend, body, **arguments)` gives each rank's result."""
    yield from runner(nursery, WORLD_SIZE)
