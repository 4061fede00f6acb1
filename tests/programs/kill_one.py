"""Two nodes of two, of which rank 3 is killed in a combine. Torchrun would end the others."""

import multiprocessing
import os
import signal
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist

import hybrid_ep
from hybrid_ep._bench.cluster import take_card


def work(rank, device, path):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "4"}
    if device == "cuda":
        take_card()
    dist.init_process_group("gloo", store=dist.FileStore(path, -1), rank=rank, world_size=4)
    sizes = {"hidden_size": 8, "num_experts": 4, "top_k": 4, "max_tokens": 4}
    buffer = hybrid_ep.Buffer(dist.group.WORLD, **sizes, device=device, ranks_per_node=2, timeout=8)
    plan = buffer.plan(torch.arange(4, device=device).expand(4, 4))
    buffer.check()
    dist.barrier()
    if rank == 3:
        buffer._exchange.backend.rail_movers.sum_slots = lambda *_: signal.raise_signal(
            signal.SIGKILL
        )
    y = hybrid_ep.combine(torch.ones(16, 8, dtype=torch.bfloat16, device=device), plan)
    # The other rail needs only its push, which may or may not have run.
    assert y.isnan().all() or (rank % 2 == 0 and (y == 4).all())
    with pytest.raises(hybrid_ep.PeerTimeout) as caught:
        buffer.plan(torch.zeros(1, 1, dtype=torch.int64, device=device))
    buffer.close()
    os.write(1, f"rank {rank} lost {caught.value.ranks}\n".encode())


with tempfile.TemporaryDirectory() as folder:
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=work, args=(r, sys.argv[1], f"{folder}/store")) for r in range(4)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0, 0, -signal.SIGKILL]
