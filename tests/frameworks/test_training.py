"""Each framework trains a small MoE on 4 ranks, through `hybrid-ep run`."""

import importlib.metadata
import json
import sys

import pytest

import hybrid_ep
import hybrid_ep.transformers

from ..programs import run_python, run_ranks
from .training import STEPS

ONE_MOVER = ["cpu", "cuda-tma"]


def version_of(name):
    try:
        return tuple(map(int, importlib.metadata.version(name).split(".")[:2]))
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {name}")


def needs_transformers():
    if version_of("transformers") < (5, 27):
        pytest.skip("needs transformers 5.27 or later")


def train(framework, backend, folder, *options):
    environment = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
    if backend == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    program = ["-m", f"tests.frameworks.train_{framework}", folder]
    run_ranks(4, "-m", "hybrid_ep", "run", "--timeout=120", *options, *program, **environment)
    results = json.loads((folder / "results.json").read_text())
    print(*(f"{name}: {run['losses']}" for name, run in results.items()), sep="\n")
    return results


@pytest.mark.ranks(backends=ONE_MOVER)
@pytest.mark.slow
def test_torchtitan_follows_its_all_to_all_under_both_back_ends(backend, tmp_path):
    if version_of("torchtitan") != (0, 3):
        pytest.skip("needs torchtitan 0.3, whose configuration the program is written for")
    version_of("triton")  # which torchtitan imports, and a CPU build of torch lacks
    results = train("torchtitan", backend, tmp_path)
    right = results.pop("standard")
    assert len(right["losses"]) == STEPS and right["losses"][-1] < 0.9 * right["losses"][0]
    assert not right["buffers"] and results.keys() == {"deepep", "hybridep"}
    for run in results.values():
        assert run["buffers"] == [backend.split("-")[0]]
        assert run["losses"] == pytest.approx(right["losses"], rel=2e-3)
        assert run["gradient norms"] == pytest.approx(right["gradient norms"], rel=2e-2)


@pytest.mark.ranks(backends=ONE_MOVER)
@pytest.mark.slow
def test_transformers_follows_its_all_to_all_on_one_buffer(backend, tmp_path):
    """The program also compares every gradient."""
    needs_transformers()
    results = train("transformers", backend, tmp_path, "--transformers")
    assert results.keys() == {"fsdp", "tp"}
    for run in results.values():
        assert len(run["losses"]) == STEPS and run["losses"][-1] < 0.7 * run["losses"][0]
        assert run["losses"] == pytest.approx(run["right"], rel=1e-4 if backend == "cpu" else 2e-3)
        assert run["buffers"] == [backend.split("-")[0]]


@pytest.mark.slow
def test_importing_auto_registers_it_with_transformers():
    needs_transformers()
    program = """
import hybrid_ep.transformers
from transformers.distributed.expert_parallel import EPImplementationInterface as Registry
print("hybrid_ep" in Registry())
import hybrid_ep.transformers.auto
print("hybrid_ep" in Registry())
"""
    assert run_python("-c", program).stdout.split() == ["False", "True"]


def test_a_transformers_without_the_registry_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.distributed.expert_parallel", None)
    with pytest.raises(hybrid_ep.HybridEPError, match="needs a transformers that has ep_impl"):
        hybrid_ep.transformers.install()
