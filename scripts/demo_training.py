"""One rank of the demo. scripts/demo.py starts these, through the launcher."""

from __future__ import annotations

import logging
import mmap
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from demo import EXPERTS, SEQUENCE, parse_options
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from hybrid_ep._tools.bench.cluster import take_gpu
from megatron_integration import HybridEPTokenDispatcher, install

BATCH = 4
LAST_STEPS = 10
# Rounding differs between the two, and sends a few tokens to other experts.
TOLERANCE = 0.02
FP8_TOLERANCE = 0.01


class Trainer:
    """A byte-level GPT whose experts are spread over all ranks, with fp32 master weights."""

    def __init__(self, dispatcher: str, device: torch.device) -> None:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        config = TransformerConfig(
            num_layers=2,
            hidden_size=128,
            num_attention_heads=4,
            num_moe_experts=EXPERTS,
            moe_ffn_hidden_size=128,
            moe_router_topk=2,
            moe_router_dtype="fp32",
            moe_aux_loss_coeff=0.01,
            moe_token_dispatcher_type=dispatcher,
            expert_model_parallel_size=dist.get_world_size(),
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            params_dtype=dtype,
            bf16=dtype is torch.bfloat16,
        )
        torch.manual_seed(0)
        model_parallel_cuda_manual_seed(0)
        spec = get_gpt_layer_local_spec(num_experts=EXPERTS)
        self.model = GPTModel(config, spec, vocab_size=256, max_sequence_length=SEQUENCE)
        self.model.to(device, dtype)
        self.losses: list[float] = []
        self._masters = {p: p.detach().float().clone() for p in self.model.parameters()}
        self._shared = [p for name, p in self.model.named_parameters() if ".experts." not in name]
        self._optimizer = torch.optim.AdamW(self._masters.values(), lr=2e-3)

    def step(self, batch: Tensor) -> None:
        ranks = dist.get_world_size()
        positions = torch.arange(SEQUENCE, device=batch.device).expand(BATCH, -1)
        future = (positions[0] > positions[0, :, None])[None, None]
        loss = self.model(batch[:, :-1], positions, future, labels=batch[:, 1:]).mean()
        self.model.zero_grad()
        loss.backward()

        # An expert's gradient already covers every rank's tokens; the rest have to be summed.
        for parameter, master in self._masters.items():
            unused = parameter.grad is None
            master.grad = torch.zeros_like(master) if unused else parameter.grad.float() / ranks
        parts = [loss.detach().view(1) / ranks, *(self._masters[p].grad for p in self._shared)]
        flat = torch.cat([part.view(-1) for part in parts])
        dist.all_reduce(flat)
        for part, summed in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
            part.copy_(summed.view_as(part))
        self.losses.append(float(parts[0]))

        self._optimizer.step()
        with torch.no_grad():
            for parameter, master in self._masters.items():
                parameter.copy_(master)


def open_text(path: Path | None) -> bytes | mmap.mmap:
    """Bytes are the tokens, so any encoding will do."""
    if path is None:
        return "\n".join(topics.values()).encode()
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> int:
    options = parse_options()
    logging.getLogger("megatron").setLevel(logging.ERROR)
    device = torch.device("cpu") if options.cpu else take_gpu()
    dist.init_process_group("gloo" if options.cpu else "nccl")
    parallel_state.initialize_model_parallel(expert_model_parallel_size=dist.get_world_size())
    install(ranks_per_node=options.ranks_per_node, transport=options.transport)
    ours, theirs = Trainer("hybrid_ep", device), Trainer("alltoall", device)
    for layer in ours.model.decoder.layers:
        assert isinstance(layer.mlp.token_dispatcher, HybridEPTokenDispatcher)
    trainers = {"hybrid_ep": ours, "alltoall": theirs}
    if options.fp8:
        install(fp8=True)
        trainers["with FP8"] = Trainer("hybrid_ep", device)

    text = open_text(options.data)
    source = options.data or "Python's manual"
    say(f"{EXPERTS} experts, top-2, learning {len(text):,} bytes of {source}.")
    say(f"{'step':>6}" + "".join(f"{name:>12}" for name in trainers))
    generator = torch.Generator().manual_seed(dist.get_rank())
    for step in range(1, options.steps + 1):
        starts = torch.randint(len(text) - SEQUENCE, (BATCH,), generator=generator).tolist()
        batch = torch.tensor([list(text[at : at + SEQUENCE + 1]) for at in starts], device=device)
        for trainer in trainers.values():
            trainer.step(batch)
        if step in (1, options.steps) or step % 10 == 0:
            say(f"{step:6}" + "".join(f"{each.losses[-1]:12.4f}" for each in trainers.values()))

    ends = [statistics.mean(trainer.losses[-LAST_STEPS:]) for trainer in trainers.values()]
    gap = max(abs(a - b) / max(b, 1.0) for a, b in zip(ours.losses, theirs.losses, strict=True))
    follows = gap <= TOLERANCE and abs(ends[0] - ends[1]) <= TOLERANCE * max(ends[1], 1.0)
    last = min(LAST_STEPS, options.steps)
    say(f"Mean loss of the last {last} steps: hybrid_ep {ends[0]:.4f}, alltoall {ends[1]:.4f}.")
    verdict = "follows" if follows else "DOES NOT follow"
    say(f"hybrid_ep {verdict} alltoall: the largest gap at any step is {gap:.2%}.")
    if options.fp8:
        gap = abs(ends[2] - ends[0]) / ends[0]
        follows &= gap <= FP8_TOLERANCE
        verdict = "within" if gap <= FP8_TOLERANCE else "NOT within"
        say(
            f"With FP8 both ways it is {ends[2]:.4f}: {gap:.2%} off, {verdict} {FP8_TOLERANCE:.0%}."
        )
    dist.barrier()
    dist.destroy_process_group()
    return 0 if follows else 1


if __name__ == "__main__":
    sys.exit(main())
