"""Two nodes of one, which exit with their buffer open and a graph of it alive."""

import torch
import torch.distributed as dist

import hybrid_ep
from hybrid_ep._tools.bench.cluster import take_gpu

device = take_gpu()
dist.init_process_group("gloo")
sizes = {"hidden_size": 8, "num_experts": 2, "top_k": 2, "max_tokens": 4}
buffer = hybrid_ep.Buffer(dist.group.WORLD, **sizes, ranks_per_node=1)
plan = buffer.plan(torch.arange(2, device=device).expand(4, 2))
x = torch.ones(4, 8, dtype=torch.bfloat16, device=device)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan)
graph.replay()
assert torch.equal(y, 2 * x)
print("replayed")
dist.barrier()
dist.destroy_process_group()
