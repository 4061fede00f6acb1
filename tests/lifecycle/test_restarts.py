"""Whole jobs that lose a rank at a random moment: whom they blame, and how they start again."""

import json
import socket

import pytest

from ..programs import run_python

ONE_MOVER = ["cpu", "cuda-tma"]
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def lines_of(*arguments):
    # Or glibc keeps up to 64 MB that has been freed, for each of NCCL's short-lived threads.
    output = run_python(*arguments, **ON_LOOPBACK, MALLOC_TRIM_THRESHOLD_="131072").stdout
    return [json.loads(line) for line in output.splitlines() if line.startswith(("[", "{"))]


def assert_flat(attempts):
    """Each is what `endless.held` gave. The first has yet to meet every path."""
    counts = {tuple(held[:3]) for held in attempts}
    assert len(counts) == 1, attempts
    host, device = zip(*(held[3:] for held in attempts[1:]), strict=True)
    assert max(host) - host[0] <= 16 and max(device) - device[0] <= 64, attempts


@pytest.mark.ranks(backends=ONE_MOVER)
@pytest.mark.alone
@pytest.mark.parametrize("losses", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_a_job_restarts_in_its_processes(backend, losses):
    device = backend.partition("-")[0]
    lines = lines_of("-m", "tests.programs.restart_in_process", device, losses)
    assert len(lines) == 4 * (losses + 1)
    assert_flat([held for _, rank, held in sorted(lines) if rank == 0])


@pytest.mark.ranks(backends=ONE_MOVER)
@pytest.mark.alone
@pytest.mark.slow
@pytest.mark.parametrize("losses", [2, 20])
def test_torchrun_restarts_a_job(backend, losses):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # With a fixed address, torchrun keeps one store through all the attempts.
    torchrun = ["--nproc-per-node=4", "--master-addr=127.0.0.1", f"--master-port={port}"]
    lines = lines_of(
        *["-m", "torch.distributed.run", *torchrun, f"--max-restarts={losses}"],
        *["-m", "tests.programs.restart_by_torchrun", backend.partition("-")[0], losses],
    )
    assert len(lines) == 4 * (losses + 1)
    assert_flat([held for _, rank, held in sorted(lines) if rank == 0])


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(0, 200, 20))
def test_the_survivors_name_the_victim_and_nobody_else(first_seed):
    trials = lines_of("-m", "tests.programs.blame", first_seed, 20)
    wrong = [t for t in trials if [ranks for ranks, _ in t["said"]] != [[t["victim"]]] * 3]
    assert len(trials) == 20 and not wrong
