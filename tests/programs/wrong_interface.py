"""Two nodes of one. Rank 1 names a network interface that does not exist."""

import os

import pytest
import torch.distributed as dist

import hybrid_ep

dist.init_process_group("gloo")
if dist.get_rank() == 1:
    os.environ["GLOO_SOCKET_IFNAME"] = "nowhere0"
sizes = {"hidden_size": 8, "num_experts": 2, "top_k": 1, "max_tokens": 4}
with pytest.raises(hybrid_ep.HybridEPError) as caught:
    hybrid_ep.Buffer(dist.group.WORLD, **sizes, device="cpu", ranks_per_node=1, timeout=3600)
print(caught.value)
dist.barrier()
dist.destroy_process_group()
