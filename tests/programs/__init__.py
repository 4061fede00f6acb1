"""Whole programs that the tests start, and how to start them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SECONDS = 540


def run_command(*command, check=True, cwd=ROOT, **environment):
    environment = os.environ | {"PYTHONPATH": python_path(), "OMP_NUM_THREADS": "1"} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # torchrun passes it on to its workers
            stdout, stderr = process.communicate()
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
