"""On two nodes: what each one's interface sends during a dispatch and a combine."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist

import hybrid_ep

TOKENS, HIDDEN, EXPERTS, TOP_K = 1536, 7168, 16, 2  # two rounds; a quarter of the tokens stay home


def bytes_sent():
    dist.barrier()
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == os.environ["GLOO_SOCKET_IFNAME"]:
            count = int(counters.split()[8])
    dist.barrier()
    return count


dist.init_process_group("gloo")
node = int(os.environ["GROUP_RANK"])
torch.manual_seed(dist.get_rank())
x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16)
probs, ids = torch.rand(TOKENS, EXPERTS).topk(TOP_K)
leaving = torch.zeros(2, dtype=torch.int64)
leaving[node] = (ids // (EXPERTS // 2) != node).any(1).sum()
dist.all_reduce(leaving)

sizes = {"hidden_size": HIDDEN, "num_experts": EXPERTS, "top_k": TOP_K, "max_tokens": TOKENS}
with hybrid_ep.Buffer(dist.group.WORLD, **sizes, device="cpu", timeout=120) as buffer:
    plan = buffer.plan(ids)
    before = bytes_sent()
    rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
    between = bytes_sent()
    y = hybrid_ep.combine(rows, plan, row_probs)
    after = bytes_sent()
torch.testing.assert_close(y.float(), x * probs.sum(1, keepdim=True), rtol=0.02, atol=0)

if os.environ["LOCAL_RANK"] == "0":
    # Combine sends back a row for each token that came.
    away, back = (int(leaving[source]) * x[0].nbytes for source in (node, 1 - node))
    ratios = {"dispatch": (between - before) / away, "combine": (after - between) / back}
    os.write(1, f"bytes sent over bytes needed: {json.dumps(ratios)}\n".encode())
dist.destroy_process_group()
