"""A complete mixture-of-experts layer without Megatron. Needs torch 2.9 or later.

python examples/moe_layer.py
torchrun --nproc-per-node 8 examples/moe_layer.py
"""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import hybrid_ep


class MoELayer(nn.Module):
    """SwiGLU experts, of which this rank holds its share. Layers can share one buffer.

    With a `capacity`, the most rows on a rank, the host never waits, and the layer can be captured
    in a CUDA graph. The router is the same on every rank, so sum its gradients over the group.
    If the buffer has `spare_experts`, idle ranks take over some of the busiest experts' rows.
    """

    def __init__(
        self,
        buffer: hybrid_ep.Buffer,
        hidden: int,
        inner: int,
        experts: int,
        local_experts: int,
        top_k: int,
        capacity: int | None = None,
    ) -> None:
        super().__init__()
        self.buffer, self.top_k, self.capacity = buffer, top_k, capacity
        self.router = nn.Linear(hidden, experts, bias=False)
        self.up = nn.Parameter(torch.randn(local_experts, hidden, 2 * inner) / hidden**0.5)
        self.down = nn.Parameter(torch.randn(local_experts, inner, hidden) / inner**0.5)

    def forward(self, x: Tensor) -> Tensor:
        """`x` is [tokens, hidden]."""
        probs, ids = self.router(x).float().softmax(1).topk(self.top_k)
        balance = self.buffer.spare_experts > 0
        # A grouped GEMM needs each expert's rows in multiples of 16 bytes for its weight gradient.
        plan = self.buffer.plan(ids, pad_multiple=16, capacity=self.capacity, balance=balance)
        up: Tensor = self.up
        down: Tensor = self.down
        if balance:
            up, down = (torch.cat([own, hybrid_ep.replicate(own, plan)]) for own in (up, down))
        rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
        gate, value = torch._grouped_mm(rows, up, offs=plan.expert_offsets).chunk(2, 1)
        rows = torch._grouped_mm(nn.functional.silu(gate) * value, down, offs=plan.expert_offsets)
        return hybrid_ep.combine(rows, plan, row_probs)


def main() -> None:
    """Teaches the layer to copy its input."""
    group, rank, ranks = None, 0, 1
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
        )
        torch.cuda.set_device(device)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")  # the buffer uses only its store
        group, rank, ranks = dist.group.WORLD, dist.get_rank(), dist.get_world_size()

    tokens, hidden, experts, top_k = 256, 64, 4 * ranks, 2
    with hybrid_ep.Buffer(
        group,
        hidden_size=hidden,
        num_experts=experts,
        top_k=top_k,
        max_tokens=tokens,
        spare_experts=1,
    ) as buffer:
        torch.manual_seed(0)
        layer = MoELayer(buffer, hidden, 128, experts, 4, top_k).to(device, torch.bfloat16)
        optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)
        torch.manual_seed(rank)
        for step in range(1, 41):
            x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device)
            loss = nn.functional.mse_loss(layer(x).float(), x.float())
            optimizer.zero_grad()
            loss.backward()
            if group is not None:
                dist.all_reduce(layer.router.weight.grad)
            optimizer.step()
            if rank == 0 and (step == 1 or step % 10 == 0):
                print(f"step {step}: loss {loss.item():.3f}")
    if group is not None:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
