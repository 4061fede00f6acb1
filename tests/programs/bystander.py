"""Ranks 0 and 1 share a buffer as two nodes, and rank 1 is killed. Ranks 0 and 2 then go on in a
group of their own. The argument is the device. Torchrun would end the survivors."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time

import pytest
import torch
import torch.distributed as dist

import hybrid_ep
from hybrid_ep._tools.bench.cluster import take_gpu
from tests.harness import transport_on


def lose_a_peer(rank, group, device):
    routing, environment = torch.tensor([[0, 1]], device=device), dict(os.environ)
    sizes = {"hidden_size": 8, "num_experts": 2, "top_k": 2, "max_tokens": 4}
    options = {"device": device, "ranks_per_node": 1, "transport": transport_on(device)}
    with hybrid_ep.Buffer(group, **sizes, **options, timeout=15) as buffer:
        buffer.plan(routing)
        buffer.check()
        assert os.environ == environment
        if rank == 1:
            time.sleep(0.5)  # for its last handshake to arrive
            signal.raise_signal(signal.SIGKILL)
        with pytest.raises(hybrid_ep.PeerTimeout) as caught:
            buffer.plan(routing)
    os.write(1, f"rank {rank} lost {caught.value.ranks}\n".encode())


def work(rank, path, device):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "3"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCH_NCCL_TRACE_BUFFER_SIZE": "100"}
    if device == "cuda":
        take_gpu()
    store, backend = dist.FileStore(path, -1), "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=3)
    pair, survivors = dist.new_group([0, 1]), dist.new_group([0, 2])
    if rank < 2:
        lose_a_peer(rank, pair, device)
    dist.all_reduce(ones := torch.ones(1, device=device), group=survivors)
    assert ones.item() == 2
    if device == "cuda":
        # Torch sets this key when one of its communicators fails. Minutes later, it ends them all.
        assert not dist.distributed_c10d._get_default_store().check(["exception_dump"])
        entries = pickle.loads(torch._C._distributed_c10d._dump_nccl_trace())["entries"]
        assert [entry["profiling_name"] for entry in entries] == ["nccl:all_reduce"]
    os.write(1, f"rank {rank} lives on\n".encode())


with tempfile.TemporaryDirectory() as folder:
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=work, args=(n, f"{folder}/store", sys.argv[1])) for n in range(3)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, -signal.SIGKILL, 0]
