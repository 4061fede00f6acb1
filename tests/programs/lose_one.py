"""Groups of four side by side, each of which loses rank 3 in its own way, in a combine.

The arguments are the device and the number of nodes. Torchrun would end the survivors.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hybrid_ep
from hybrid_ep._tools.bench.cluster import take_gpu
from tests.harness import transport_on

FATES = ("killed", "stopped", "raises", "leaves")


def work(rank, fate, path, device, nodes):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "4"}
    if device == "cuda":
        take_gpu()
    # Torch's own limit would wait half an hour for a rank that could not start.
    store, timeout = dist.FileStore(path, -1), timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=4, timeout=timeout)
    routing = torch.arange(4, device=device).expand(4, 4).contiguous()
    rows = torch.ones(16, 8, dtype=torch.bfloat16, device=device)
    dist.barrier()
    sizes = {"hidden_size": 8, "num_experts": 4, "top_k": 4, "max_tokens": 4}
    options = {"ranks_per_node": 4 // int(nodes), "timeout": 20 if device == "cuda" else 6}
    options["transport"] = transport_on(device)
    buffer = hybrid_ep.Buffer(dist.group.WORLD, **sizes, device=device, **options)
    plan = buffer.plan(routing)
    buffer.check()
    dist.barrier()
    if rank == 3:
        if fate == "raises":
            raise ZeroDivisionError("in its experts")
        if fate == "leaves":
            return buffer.close()
        number = signal.SIGKILL if fate == "killed" else signal.SIGSTOP
        movers = buffer._exchange.backend.movers
        movers.before_step = lambda name: name == "push_and_sum" and signal.raise_signal(number)
    y = hybrid_ep.combine(rows, plan)
    assert y.isnan().all()
    with pytest.raises(hybrid_ep.PeerTimeout) as caught:
        buffer.plan(routing)
    buffer.close()
    os.write(1, f"{fate}: rank {rank} lost {caught.value.ranks}\n".encode())


with tempfile.TemporaryDirectory() as folder:
    context = multiprocessing.get_context("fork")
    ranks = {
        (rank, fate): context.Process(
            target=work, args=(rank, fate, f"{folder}/{fate}", *sys.argv[1:])
        )
        for rank in range(4)
        for fate in FATES
    }
    for process in ranks.values():
        process.start()
    for (rank, _), process in ranks.items():
        if rank == 3:
            process.kill()
        process.join()
    assert all(rank == 3 or process.exitcode == 0 for (rank, _), process in ranks.items())
