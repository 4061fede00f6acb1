"""Rank 0 waits for a rank that never comes, and gets Ctrl-C. Its arguments: device, nodes."""

import asyncio
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import hybrid_ep
from hybrid_ep._tools.bench.cluster import take_gpu
from tests.harness import transport_on

device, nodes = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with none
if device == "cuda":
    take_gpu()
dist.init_process_group("gloo")
sizes = {"hidden_size": 8, "num_experts": 2, "top_k": 1, "max_tokens": 4}
x = torch.ones(4, 8, dtype=torch.bfloat16, device=device)
routing = torch.zeros(4, 1, dtype=torch.int64, device=device)
x.sum().item()  # loads its kernel, which could not be done during a wait
if device == "cuda":
    torch.cuda._sleep(1)


def dispatch_after_the_signal():
    if device == "cuda":
        torch.cuda._sleep(2 * 10**9)
    hybrid_ep.dispatch(x, plan)[0].sum().item()


WAITS = {
    "in plan": lambda: buffer.plan(routing),
    "in torch, for the device": lambda: hybrid_ep.dispatch(x, plan)[0].sum().item(),
    "in torch, before the device has begun to wait": dispatch_after_the_signal,
    "in suspend": lambda: buffer.suspend(),
}
for place, wait in WAITS.items():
    options = {"device": device, "ranks_per_node": 2 // int(nodes), "timeout": 60}
    options["transport"] = transport_on(device)
    buffer = hybrid_ep.Buffer(dist.group.WORLD, **sizes, **options)
    plan = buffer.plan(routing)
    buffer.check()
    if dist.get_rank() == 0:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt), buffer:
            wait()
        assert time.monotonic() - start < 30
        print("ended", place)
    dist.barrier()
    buffer.close()
    asyncio.run(asyncio.sleep(0))  # which replaces the handler, and puts Python's back
dist.destroy_process_group()
