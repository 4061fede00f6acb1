"""Whole programs that the tests start, and how to start them."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryFile

from ..harness.hangs import end_with_stacks

ROOT = Path(__file__).parents[2]
SECONDS = 540


def run_command(*command, check=True, cwd=ROOT, **environment):
    usual = {"PYTHONPATH": python_path(), "OMP_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1"}
    arguments = list(map(str, command))
    options = {"cwd": cwd, "env": os.environ | usual | environment}
    # Not pipes, which would keep us waiting for any child that outlives the program.
    with TemporaryFile("a+") as out, TemporaryFile("a+") as err:
        with subprocess.Popen(arguments, stdout=out, stderr=err, **options) as process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS)
            if hung := process.returncode is None:
                end_with_stacks(process.pid)
        out.seek(0)
        err.seek(0)
        stdout, stderr = out.read(), err.read()
    assert not hung, f"did not finish within {SECONDS} s\n{stdout[-1000:]}\n{stderr}"
    assert not (check and process.returncode), f"{stdout[-1000:]}\n{stderr[-12000:]}"
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def run_python(*arguments, **options):
    return run_command(sys.executable, *arguments, **options)


def run_ranks(ranks, *arguments, **options):
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--standalone"]
    options = {"GLOO_SOCKET_IFNAME": "lo"} | options
    return run_python(*torchrun, "--local-addr=127.0.0.1", *arguments, **options)


def python_path():
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
