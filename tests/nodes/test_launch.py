"""The scripts in scripts/launch. test_namespaces.py runs whole jobs through two_hosts.sh."""

import os
import socket
import sys

import pytest

from ..programs import ROOT, run_command

TWO_HOSTS = ROOT / "scripts/launch/two_hosts.sh"
SBATCH = ROOT / "scripts/launch/slurm.sbatch"

SCONTROL = """#!/usr/bin/env bash
[[ $* == "show hostnames 127.0.0.[1-2]" ]] && printf '%s\\n' 127.0.0.1 127.0.0.2
"""
SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
SLURM_NODEID=1 "$@" &
SLURM_NODEID=0 "$@"
first=$?
wait $! && exit $first
"""


@pytest.fixture
def sbatch(tmp_path):
    """Runs the script as Slurm would on the first of two nodes, both on loopback."""
    for name, text in {"scontrol": SCONTROL, "srun": SRUN}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = {"SLURM_JOB_NODELIST": "127.0.0.[1-2]", "SLURM_JOB_NUM_NODES": "2", "SLURM_NODEID": "0"}
    job |= {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "PYTHON": sys.executable}
    job |= {"MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}

    def submit(ranks, *arguments):
        return run_command(SBATCH, *arguments, **job, RANKS_PER_HOST=str(ranks)).stdout

    return submit


@pytest.mark.slow
def test_slurm_runs_the_benchmark(sbatch):
    assert "CPU, 2 ranks. Results checked." in sbatch(1)


def test_slurm_numbers_the_ranks_and_keeps_arguments_whole(sbatch):
    program = 'echo "$RANK of $WORLD_SIZE, node $SLURM_NODEID, at $MASTER_ADDR: $1"'
    output = sbatch(2, "--no-python", "sh", "-c", program, "sh", "a  $b *")
    right = [f"{rank} of 4, node {rank // 2}, at 127.0.0.1: a  $b *" for rank in range(4)]
    assert sorted(output.splitlines()) == right


def test_slurm_refuses_to_run_outside_a_job():
    result = run_command(SBATCH, check=False, SLURM_JOB_NODELIST="")
    assert result.returncode == 2 and "Submit it: sbatch" in result.stderr


def test_two_hosts_runs_the_benchmark_on_every_card_by_default():
    unset = {"RANKS_PER_HOST": "", "MASTER_PORT": ""}
    command = run_command(TWO_HOSTS, 1, "127.0.0.1", PYTHON="echo", **unset).stdout
    assert "--nproc-per-node=gpu --node-rank=1 --master-addr=127.0.0.1" in command
    assert command.endswith(" -m hybrid_ep bench\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give this host's node rank"),
        (["0"], "give this host's node rank"),
        (["2", "127.0.0.1"], "must be 0 or 1, not '2'"),
        (["127.0.0.1", "0"], "must be 0 or 1, not '127.0.0.1'"),
        (["0", "-m", "hybrid_ep", "bench"], "address of node 0, not '-m'"),
        (["0", ""], "address of node 0, not ''"),
    ],
)
def test_two_hosts_refuses_wrong_use(arguments, message):
    result = run_command(TWO_HOSTS, *arguments, check=False, PYTHON="echo")
    assert result.returncode == 2 and message in result.stderr and "usage:" in result.stderr
