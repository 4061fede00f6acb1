"""A private daemon of NVIDIA's Multi-Process Service (MPS), under which the kernels of several processes share a card at once."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

CONTROL = "nvidia-cuda-mps-control"
QUIT_SECONDS = 20


@contextmanager
def daemon() -> Iterator[dict[str, str] | None]:
    """Run a daemon, and yield the environment variables that make a process its client, or None if MPS is not installed.

    No setting of the card changes, and other processes are not affected. End the clients before leaving the block.
    """
    if shutil.which(CONTROL) is None:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="mps-", ignore_cleanup_errors=True) as folder:
        variables = {
            "CUDA_MPS_PIPE_DIRECTORY": f"{folder}/pipes",
            "CUDA_MPS_LOG_DIRECTORY": f"{folder}/logs",
        }
        for path in variables.values():
            os.mkdir(path)
        environment = os.environ | variables
        subprocess.run([CONTROL, "-d"], env=environment, check=True)
        try:
            yield variables
        finally:
            subprocess.run(
                [CONTROL],
                input=f"quit -t {QUIT_SECONDS}\n",
                text=True,
                env=environment,
                check=False,
            )
