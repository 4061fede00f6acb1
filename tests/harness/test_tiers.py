"""The quick tiers leave out what the rule says, and their ranks really share a GPU under MPS."""

import os
import subprocess

import pytest

from hybrid_ep._tools.bench import mps

from ..conftest import BACKENDS, NODES, is_slow


@pytest.mark.parametrize(
    ("groups", "options", "on_cpu", "vectorized"),
    [
        ((1, 2, 4, 8, *NODES), {}, [1, 2, 8, "2x2"], [1, 2, 8]),
        ((3, 5, "3x1", "2x2"), {}, [3, "3x1"], [3]),
        ((2, *NODES), {"quick": ["3x2"]}, [2, "2x2", "3x2"], [2, "3x2"]),
        ((1, 8), {"slow": [8]}, [1], [1]),
        ((1, 8), {"slow": ["cpu"]}, [], [1, 8]),
        ((1, 8), {"slow": ["cpu-8"]}, [1], [1, 8]),
    ],
)
def test_which_cases_are_quick(groups, options, on_cpu, vectorized):
    cpu, _, last = (
        [group for group in groups if not is_slow(backend, group, groups, **options)]
        for backend in BACKENDS
    )
    assert (cpu, last) == (on_cpu, vectorized)


@pytest.mark.ranks(2, backends=["cuda-tma"])
def test_workers_are_clients_of_their_daemon(me):
    """A process that cannot reach the daemon goes on without MPS, in silence."""
    if not me.under_mps:
        pytest.skip("the workers are not under MPS")
    me.buffer().check()
    me.meet()
    if me.rank:
        return  # the daemon turns away a second question at the same moment

    def ask(question):
        options = {"input": f"{question}\n", "text": True, "timeout": 30}
        return subprocess.check_output([mps.CONTROL], **options).split()

    servers = ask("get_server_list")
    assert servers, os.environ["CUDA_MPS_PIPE_DIRECTORY"]
    assert len(ask(f"get_client_list {servers[0]}")) >= me.size
