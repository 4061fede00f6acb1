"""`hybrid-ep doctor` and the soak script: healthy on a healthy machine, and not on a broken one."""

import json
import socket

import pytest
import torch

from hybrid_ep._cpu import rows as move
from hybrid_ep._tools.cli import main
from hybrid_ep._tools.doctor.stress import Stress, WrongResult
from scripts.soak import Held

from ..programs import run_ranks

ONE_MOVER = ["cpu", "cuda-tma"]
ALONE = ["doctor", "--device=cpu", "--seconds=0"]


def test_alone(capsys):
    assert main(ALONE) == 0
    output = capsys.readouterr().out
    assert torch.__version__ in output and "says nothing of any GPU" in output
    assert output.endswith("healthy\n")


@pytest.mark.ranks(backends=ONE_MOVER)
def test_under_torchrun(backend):
    options = [f"--device={backend.split('-')[0]}", "--seconds=2", "--ranks-per-node=2"]
    output = run_ranks(4, "-m", "hybrid_ep", "doctor", *options).stdout
    print(output)
    for finding in ("2 x 2 ranks, by descriptors", "within a node", "between nodes", "healthy"):
        assert output.count(finding) == 1


def test_json_has_the_hosts_the_versions_and_the_links(capsys):
    assert main([*ALONE, "--json", "--min-gbps=1e-9"]) == 0
    report, host = json.loads(capsys.readouterr().out), socket.gethostname()
    assert report["healthy"] and report["hosts"] == f"{host} has rank 0"
    assert "Megatron" in report["versions"] and "Transformer Engine" in report["versions"]
    [link] = report["links"]
    assert link["slowest_host"] == host and link["slowest"] == link["median"] > 0


def test_a_slow_link_fails_it(capsys):
    assert main([*ALONE, "--min-gbps=1e9"]) == 1
    output = capsys.readouterr().out
    assert f"rank 0 on {socket.gethostname()}" in output.partition("below --min-gbps")[2]
    assert "healthy" not in output
    assert main([*ALONE, "--min-gbps=1e9", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["healthy"] and "sockets" in report["error"]


@pytest.mark.parametrize(("torch_cuda", "built"), [("13.0", False), (None, True), (None, False)])
def test_a_cuda_build_that_finds_no_gpu_fails_it(monkeypatch, capsys, torch_cuda, built):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr("hybrid_ep._tools.doctor.command.has_extension", lambda: built)
    should_have_one = bool(torch_cuda or built)
    assert main(["doctor", "--seconds=0"]) == should_have_one
    assert ("finds no GPU" in capsys.readouterr().out) == should_have_one


def test_a_wrong_row_fails_it_with_advice(monkeypatch, capsys):
    scatter = move.scatter
    monkeypatch.setattr(move, "scatter", lambda tokens, *rest: scatter(tokens.roll(1, 0), *rest))
    assert main([*ALONE, "--seconds=30"]) == 1
    output = capsys.readouterr().out
    assert "wrong results on 1 of 1 ranks" in output and "Do not train here" in output
    assert "healthy" not in output


@pytest.mark.parametrize(
    "option", ["--seconds=nan", "--ranks-per-node=0", "--timeout=-1", "--min-gbps=-1"]
)
def test_wrong_options(capsys, option):
    assert main([*ALONE, option]) == 1
    assert "must be" in capsys.readouterr().err


@pytest.mark.ranks(3, backends=["cpu"])
def test_the_self_test_finds_a_missing_wait(me):
    """Ranks still meet at *ready*, but stage and push without waiting for the last reader."""
    buffer = me.buffer(hidden_size=256, max_tokens=64)
    barrier, waits = buffer._exchange.backend.barrier, buffer._exchange.backend.barrier.wait_done
    movers = buffer._exchange.backend.movers
    for name in ("stage", "push"):

        def early(self, *arguments, write=getattr(type(movers), name)):  # noqa: B008
            write(self, *arguments)
            waits(0)  # only now, so that the barrier itself stays sound

        me.patch(type(movers), name, early)
    me.patch(
        barrier, "wait_done", lambda signature: signature & 0xF in (1, 6, 9) and waits(signature)
    )
    stress = Stress(buffer, 0)
    with pytest.raises(WrongResult):
        for _ in range(300):
            stress.burst()


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--ranks-per-node=1"]])
def test_a_brief_soak(options):
    output = run_ranks(2, "scripts/soak.py", "--device=cpu", "--operations=600", *options).stdout
    assert "No wrong result, and memory, descriptors and threads are flat." in output


def test_the_soak_would_see_a_leak():
    before = Held.now(torch.device("cpu"))
    assert not before.exceeds(before)
    with open(__file__):
        assert Held.now(torch.device("cpu")).exceeds(before._replace(host_mb=10**6, threads=999))
    assert before._replace(host_mb=before.host_mb + 100).exceeds(before)
