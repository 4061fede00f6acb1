"""Starts the benchmark's own ranks on this host: one on each GPU, or several on one under MPS."""

import contextlib
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from ... import HybridEPError
from . import mps
from .cluster import Cluster

_HOST = "127.0.0.1"
_GRACE_SECONDS = 2  # for the other ranks to report their own errors

T = TypeVar("T")


def launch(work: Callable[[Cluster], T], ranks: int, device_type: str, repeats: int) -> T:
    """Runs `work` on every rank, and returns rank 0's result. No process outlives the call."""
    # The ranks are forks of one process that has imported torch, and has not touched CUDA.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with contextlib.ExitStack() as stack:
        variables = None
        if device_type == "cuda" and ranks > torch.cuda.device_count():
            variables = stack.enter_context(mps.daemon())
        result = Path(stack.enter_context(tempfile.TemporaryDirectory()), "result")
        listener = socket.create_server((_HOST, 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            _HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        environment = {
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
            **os.environ,
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
            **(variables or {}),
        }
        running = {}
        for rank in range(ranks):
            theirs = environment | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            arguments = (pickle.dumps(work), theirs, store.port, device_type, repeats, result)
            process = context.Process(target=_run_rank, args=arguments)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            running[process.sentinel] = rank, process
        while running:
            rank, process = running.pop(wait(running)[0])  # type: ignore[arg-type]
            process.join()
            if process.exitcode:
                wait(running, _GRACE_SECONDS if running else 0)
                raise HybridEPError(f"rank {rank} ended with status {process.exitcode}")
        found: T = pickle.loads(result.read_bytes())
        return found


def _run_rank(
    work: bytes, environment: dict[str, str], port: int, device: str, repeats: int, result: Path
) -> None:
    os.environ.update(environment)
    os.dup2(sys.stderr.fileno(), 1)  # libraries' chatter must not mix with the JSON
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(1)  # as under torchrun
    try:
        with Cluster(device, repeats, store=dist.TCPStore(_HOST, port)) as cluster:
            found = pickle.loads(work)(cluster)
    except (ValueError, TypeError, HybridEPError) as error:
        sys.exit(f"hybrid-ep bench, rank {environment['RANK']}: {error}")
    if cluster.rank == 0:
        result.write_bytes(pickle.dumps(found))
