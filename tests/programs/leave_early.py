"""Rank 0 exits without `close()`, on a GPU with a barrier still waiting for rank 1."""

import os
import sys
import time

import torch
import torch.distributed as dist

import hybrid_ep

device = sys.argv[1]
dist.init_process_group("gloo")
buffer = hybrid_ep.Buffer(
    dist.group.WORLD, hidden_size=8, num_experts=2, top_k=1, max_tokens=4, device=device
)
x = torch.ones(4, 8, dtype=torch.bfloat16, device=device)
plan = buffer.plan(torch.ones(4, 1, dtype=torch.int64, device=device))
pids = [None, None]
dist.all_gather_object(pids, os.getpid())
if dist.get_rank() == 0:
    if device == "cuda":
        hybrid_ep.dispatch(x, plan)
    sys.exit()

deadline = time.monotonic() + 60
while os.path.exists(f"/proc/{pids[0]}"):
    assert time.monotonic() < deadline, "rank 0 is waiting for rank 1"
    time.sleep(0.1)
if device == "cuda":
    # Rank 0 had staged its tokens, and its window outlives it.
    assert hybrid_ep.dispatch(x, plan)[0].tolist() == [[1] * 8] * 8
print("rank 0 left while rank 1 was still away")
