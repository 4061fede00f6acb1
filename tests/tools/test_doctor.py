"""`hybrid-ep doctor` and the soak script: healthy on a healthy machine, and not on a broken one."""

import json
import os
import re
import socket
import weakref

import pytest
import torch

from hybrid_ep._core.signature import Operation
from hybrid_ep._cpu import rows as move
from hybrid_ep._cpu.replicas import Pass
from hybrid_ep._tools.cli import main
from hybrid_ep._tools.doctor import network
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
        assert len(re.findall(f"{finding}(?!, by)", output)) == 1
    if backend != "cpu":
        assert re.search(r"NCCL's Socket, which is not RDMA .*; 8 channels for each peer", output)
        assert "--transport gin is " in output


@pytest.mark.ranks(backends=ONE_MOVER)
@pytest.mark.slow
@pytest.mark.alone  # its ranks take turns on the GPU, with every other test's too
def test_a_checkup_writes_one_file(backend, tmp_path):
    options = [f"--device={backend.split('-')[0]}", "--seconds=0", "--ranks-per-node=1"]
    path = tmp_path / "report.json"
    output = run_ranks(2, "-m", "hybrid_ep", "checkup", path, *options, NCCL_IB_DISABLE="1").stdout
    report = json.loads(path.read_text())
    assert report["healthy"] and str(path) in output and torch.__version__ in report["versions"]
    assert report["environment"]["NCCL_IB_DISABLE"] == "1"
    assert list(report["transports"]) == (["gloo"] if backend == "cpu" else ["nccl", "gin"])
    first, *others = report["transports"].values()
    assert "all right" in first["doctor"]["self-test"] and first["doctor"]["links"]
    assert [section["nodes"] for section in first["bench"]["workloads"]] == [2, 2, 2]
    assert all(other.keys() in ({"unavailable"}, first.keys()) for other in others)


def test_a_checkup_that_fails_keeps_what_it_has_found(monkeypatch, tmp_path, capsys):
    def burst(*_, **__):
        raise WrongResult("a row is wrong")

    monkeypatch.setattr(Stress, "burst", burst)
    path = tmp_path / "report.json"
    assert main(["checkup", str(path), *ALONE[1:]]) == 1
    report = json.loads(path.read_text())
    assert not report["healthy"] and "Do not train here" in report["error"]
    assert report["transports"]["gloo"]["doctor"]["links"]
    assert main(["checkup", str(tmp_path / "no" / "report.json"), *ALONE[1:]]) == 1
    assert "No such file or directory" in capsys.readouterr().err


def test_nccls_log_is_read_and_only_its_warnings_are_shown(monkeypatch, capsys):
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    monkeypatch.delenv("NCCL_DEBUG_FILE", raising=False)
    channels = "{} coll channels, 0 nvls channels, {} p2p channels, {} p2p channels per peer"
    lines = ["INFO Using network Socket", f"INFO {channels.format(2, 2, 2)}", "WARN No such file"]
    lines += ["INFO Using network IB", f"INFO {channels.format(8, 8, 4)}"]
    with network.nccl_log() as log:
        assert os.environ["NCCL_DEBUG"] == "INFO" and os.environ["NCCL_DEBUG_FILE"] == str(log)
        log.write_text("".join(f"vm:7:7 [0] NCCL {line}\n" for line in lines))
        assert network.describe_nccl(log.read_text()) == "NCCL's IB; 4 channels for each peer, of 8"
    assert capsys.readouterr().err == "vm:7:7 [0] NCCL WARN No such file\n"
    assert os.environ["NCCL_DEBUG"] == "WARN" and "NCCL_DEBUG_FILE" not in os.environ
    monkeypatch.setenv("NCCL_DEBUG", "info")
    with network.nccl_log() as log:
        assert log is None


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
@pytest.mark.parametrize("wait", ["meet", "await_chunk", "acquire_input"])
def test_the_self_test_finds_a_missing_wait(me, wait):
    """Plans keep all their waits."""
    buffer = me.buffer(hidden_size=256, max_tokens=64)
    barrier = buffer._exchange.backend.barrier
    real = getattr(barrier, wait)

    def unsafely(signature, *arguments):
        if signature & 0xF in (Operation.PLAN, Operation.STATIC_PLAN):
            return real(signature, *arguments)
        barrier._header.epoch += wait == "meet"
        return True

    me.patch(barrier, wait, unsafely)
    stress = Stress(buffer, 0)
    with pytest.raises(WrongResult):
        for _ in range(300):
            stress.burst()


@pytest.mark.ranks(3, backends=["cpu"])
@pytest.mark.parametrize("returns", [False, True], ids=["weights", "gradients"])
def test_the_self_test_finds_a_stale_replica(me, returns):
    write = Pass.write
    me.patch(Pass, "write", lambda it, chunk: it._moved.returns == returns or write(it, chunk))
    stress = Stress(me.buffer(hidden_size=256, max_tokens=64, spare_experts=1), 0)
    with pytest.raises(WrongResult, match="balanced layer"):
        for _ in range(300):
            stress.burst()


@pytest.mark.ranks(1, backends=["cpu", "cuda-tma"])
def test_a_buffer_does_not_keep_its_self_test_alive(me):
    buffer = me.buffer()
    stress = weakref.ref(Stress(buffer, 0))
    assert stress() is None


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
