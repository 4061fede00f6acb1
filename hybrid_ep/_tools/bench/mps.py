"""NVIDIA's Multi-Process Service (MPS), under which several processes use one GPU at once."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch

CONTROL = "nvidia-cuda-mps-control"
QUIT_SECONDS = 20


@contextmanager
def daemon() -> Iterator[dict[str, str] | None]:
    """Runs a private daemon, and yields its clients' environment variables, or None without MPS.

    No setting of the GPU changes. End the clients before leaving the block.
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
        # The daemon sees only the GPUs that we do, and numbers them from 0.
        visible = ",".join(map(str, range(torch.cuda.device_count())))
        try:
            yield variables | {"CUDA_VISIBLE_DEVICES": visible}
        finally:
            subprocess.run(
                [CONTROL],
                input=f"quit -t {QUIT_SECONDS}\n",
                text=True,
                env=environment,
                check=False,
            )
