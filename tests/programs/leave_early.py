"""Rank 0 exits without `close()`, on a GPU with a barrier still waiting for rank 1."""

import atexit
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist

import hybrid_ep
from hybrid_ep._tools.bench.cluster import take_gpu
from tests.harness import transport_on

device, buffer_is, nodes = sys.argv[1:]
if device == "cuda":
    take_gpu()
dist.init_process_group("gloo")
sizes = {"hidden_size": 8, "num_experts": 2, "top_k": 1, "max_tokens": 4}
buffer = hybrid_ep.Buffer(
    dist.group.WORLD,
    **sizes,
    device=device,
    ranks_per_node=2 // int(nodes),
    transport=transport_on(device),
)
x = torch.ones(4, 8, dtype=torch.bfloat16, device=device)
plan = buffer.plan(torch.ones(4, 1, dtype=torch.int64, device=device))
# Not by a collective: gloo's thread aborts a process that exits while it is freeing its tensors.
store = dist.distributed_c10d._get_default_store()
store.set(f"pid {dist.get_rank()}", str(os.getpid()))
pids = [int(store.get(f"pid {rank}")) for rank in range(2)]
if dist.get_rank() == 0:
    if device == "cuda":
        hybrid_ep.dispatch(x, plan)
    if buffer_is == "dropped":
        del buffer, plan
    sys.exit()

if not os.fork():
    # A child that exits in the usual way must leave its parent's buffer alone.
    atexit._run_exitfuncs()
    os._exit(0)
assert os.wait()[1] == 0

deadline = time.monotonic() + 60
while os.path.exists(f"/proc/{pids[0]}"):
    assert time.monotonic() < deadline, "rank 0 is waiting for rank 1"
    time.sleep(0.1)
if device == "cuda":
    assert hybrid_ep.dispatch(x, plan)[0].isnan().all()
    with pytest.raises(hybrid_ep.PeerTimeout, match=r"rank 0 \(job rank 0 .*which has exited"):
        buffer.plan(torch.ones(4, 1, dtype=torch.int64, device=device))
print("rank 0 left while rank 1 was still away")
