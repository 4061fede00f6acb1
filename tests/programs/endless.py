"""A job of four ranks that does a bit of everything, checks each result, and waits to be killed."""

import ctypes
import os
import random
import threading
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import hybrid_ep
from hybrid_ep._tools.bench.cluster import take_gpu
from tests.harness import transport_on

RANKS = 4


def take_device(rank, device):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(RANKS)}
    if device == "cuda":
        take_gpu()


def join(rank, store):
    patience = timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=patience)


def build(group, device, nodes, timeout):
    sizes = {"hidden_size": 16, "num_experts": RANKS, "top_k": 2, "max_tokens": 8}
    options = {"device": device, "ranks_per_node": RANKS // nodes, "timeout": timeout}
    options["transport"] = transport_on(device)
    return hybrid_ep.Buffer(group, **sizes, dtype=torch.float32, **options)


def step(buffer, rank, number):
    """Raises the buffer's error, or has given the right results."""
    shared, own = random.Random(number), torch.Generator().manual_seed(RANKS * number + rank)
    tokens = int(torch.randint(9 + 4 * (number % 16), (), generator=own))
    ids = torch.rand(tokens, RANKS, generator=own).argsort()[:, :2].to(buffer.device)
    x = torch.randint(9, (tokens, 16), generator=own).to(buffer.device).float().requires_grad_()
    options = {}
    if shared.random() < 0.3:
        buffer.reserve(max_tokens=tokens)
        options = {"capacity": RANKS * buffer.max_tokens}
    plan = buffer.plan(ids, **options)
    y = hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0] * (rank + 1), plan)
    factor = (ids + 1).sum(1, keepdim=True)
    assert y.isnan().all() or y.equal(x * factor), "a wrong row"
    y.sum().backward()
    assert x.grad.isnan().all() or (x.grad == factor).all(), "a wrong gradient"
    buffer.check()
    assert not (y.isnan().any() or x.grad.isnan().any()), "NaN, but no error"
    if (extra := shared.random()) < 0.15:
        buffer.report()
    elif extra < 0.3:
        buffer.suspend()
        buffer.resume()


def held(device):
    """Descriptors, threads, shared mappings, and megabytes of the host and of the device.

    An aborted NCCL keeps sockets and threads of its own, as docs/faults.md says. So on a GPU this
    counts only Python's threads, and no sockets; ours are the same there as on the CPU.
    """
    ctypes.CDLL(None).malloc_trim(0)
    process = psutil.Process()
    with open("/proc/self/maps") as maps:
        shared = sum("memfd:" in line for line in maps)
    counts, free, total = (process.num_fds(), process.num_threads()), 0, 0
    if device == "cuda":
        others = sum(not path.is_socket() for path in Path("/proc/self/fd").iterdir())
        counts, (free, total) = (others, threading.active_count()), torch.cuda.mem_get_info()
    return [*counts, shared, process.memory_info().rss >> 20, (total - free) >> 20]


def host_store(context):
    """In a process of its own, as under a launcher. Returns the process and the port."""
    ours, theirs = context.Pipe()

    def serve():
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        theirs.send(store.port)
        theirs.recv()

    process = context.Process(target=serve, daemon=True)
    process.start()
    return process, ours.recv()


def connect(port, prefix):
    return dist.PrefixStore(str(prefix), dist.TCPStore("127.0.0.1", port))
