"""Trains a small Qwen3 MoE under each `ep_implementation`. It imports nothing of the adapter."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.distributed import DistributedConfig

import hybrid_ep

from . import training

LAYOUTS = {
    "fsdp": {"fsdp_size": 4, "ep_size": 4},
    "tp": {"fsdp_size": 2, "tp_size": 2, "ep_size": 2},
}


def save_model(folder):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": training.VOCABULARY}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    sizes |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(Qwen3MoeConfig(**sizes)).save_pretrained(folder)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(folder, device, implementation, layout):
    config = DistributedConfig(ep_implementation=implementation, **layout)
    options = {"distributed_config": config, "use_kernels": False}  # which it would download
    model = AutoModelForCausalLM.from_pretrained(folder, **options).train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
    replica, losses, gradients = dist.get_rank() // config.tp_size, [], []

    def backward(tokens):
        optimiser.zero_grad()
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        return loss.item()

    def record_gradients():
        gradients.extend(whole(parameter.grad).cpu() for parameter in model.parameters())

    # Every token is the same, so they all choose two experts, and some ranks get no rows.
    backward(torch.zeros(1, 3, dtype=torch.long, device=device))
    record_gradients()
    for step in range(training.STEPS):
        # Batches grow, and differ between replicas.
        losses.append(backward(training.batch(step, replica, 20 + step + replica).to(device)))
        if step == 0:
            record_gradients()
        optimiser.step()
    return losses, gradients


def main(folder):
    device, results = training.start(), {}
    if dist.get_rank() == 0:
        save_model(folder)
    dist.barrier()
    for name, layout in LAYOUTS.items():
        before = len(hybrid_ep.buffers())
        right, right_gradients = train(folder, device, "all_to_all", layout)
        losses, gradients = train(folder, device, "hybrid_ep", layout)
        torch.testing.assert_close(gradients, right_gradients, rtol=1e-3, atol=1e-5)
        buffers = [buffer.device.type for buffer in hybrid_ep.buffers()[before:]]
        results[name] = {"losses": losses, "right": right, "buffers": buffers}
    training.finish(results, folder / "results.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
