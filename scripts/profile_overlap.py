"""Shows from a profile whether our movers run beside Transformer Engine's GEMMs.

One rank steps a GPT through Megatron's own schedules, with as many rows for its experts as at EP8.
So it shows how the two share the SMs, and nothing of a link. Kernels overlap only while the host
launches them ahead of the GPU, so it also shows how long the GPU idles.
"""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from time_layer import layer_spec, start_megatron
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from hybrid_ep._tools.bench.cluster import Cluster
from megatron_integration._options import OVERLAP_SMS

MICRO_BATCHES = 8  # the first forward pass and the last backward pass overlap with nothing
VOCABULARY = 256
MARGIN = "NVTE_EXT_MARGIN_SM"
# The names of our movers and of the GEMMs. On the CPU they are operations, not kernels.
NAMES = {
    "cuda": (r"hybrid_ep.*(scatter|sum)_\w+_kernel", r"gemm|nvjet"),
    "cpu": (r"hybrid_ep::(dispatch|combine)", r"aten::mm"),
}

Span = tuple[float, float]


class Setting(NamedTuple):
    overlaps: bool
    num_sms: int | None = None
    margin: int | None = None


SETTINGS = {
    "No overlap": Setting(False),
    "1F1B overlap on every SM": Setting(True, num_sms=1024),
    "1F1B overlap": Setting(True),
    f"1F1B overlap with {MARGIN}={OVERLAP_SMS}": Setting(True, margin=OVERLAP_SMS),
}


def share_beside(ours: list[Span], others: Iterable[Span]) -> float:
    """Of the time in our spans, the share in which at least one of the others runs too."""
    merged: list[Span] = []
    for start, end in sorted(others):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    both = sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a in ours for b in merged)
    return both / sum(end - start for start, end in ours)


def make_model(device: torch.device, seq_length: int) -> Any:
    from megatron.core.enums import ModelType
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig

    on_gpu = device.type == "cuda"
    hidden, inner = (7168, 2048) if on_gpu else (64, 32)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=hidden,
        num_attention_heads=hidden // 64,
        num_moe_experts=16,
        moe_router_topk=8,
        moe_ffn_hidden_size=inner,
        moe_router_dtype="fp32",
        moe_token_dispatcher_type="hybrid_ep",
        moe_hybridep_num_sms=None,
        moe_grouped_gemm=on_gpu,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=torch.bfloat16,
        bf16=True,
    )
    model = GPTModel(config, layer_spec(config), VOCABULARY, seq_length).to(device, torch.bfloat16)
    model.model_type = ModelType.encoder_or_decoder
    return model


def step(model: Any, micro_batch_size: int, device: torch.device) -> None:
    from megatron.core.pipeline_parallel import get_forward_backward_func

    seq_length = model.max_sequence_length
    texts = torch.randint(VOCABULARY, (MICRO_BATCHES, micro_batch_size, seq_length), device=device)
    positions = torch.arange(seq_length, device=device).repeat(micro_batch_size, 1)
    future = (positions[0] > positions[0, :, None])[None, None]

    def forward(batches: Iterator[Tensor], model: Any, return_schedule_plan: bool = False) -> Any:
        text, call = next(batches), model.build_schedule_plan if return_schedule_plan else model
        return call(text, positions, future, labels=text), lambda losses: (losses.mean(), {})

    model.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(texts),
        model=model,
        num_microbatches=MICRO_BATCHES,
        seq_length=seq_length,
        micro_batch_size=micro_batch_size,
        forward_only=False,
    )


def measure(model: Any, micro_batch_size: int, setting: Setting, cluster: Cluster) -> str:
    # After Megatron's validation, which wants several ranks for an overlap.
    model.config.overlap_moe_expert_parallel_comm = setting.overlaps
    model.config.moe_flex_dispatcher_num_sms = setting.num_sms
    os.environ.pop(MARGIN, None)
    if setting.margin:
        os.environ[MARGIN] = str(setting.margin)  # which each GEMM reads
    device = cluster.device
    one_step = partial(step, model, micro_batch_size, device)
    microseconds = cluster.time(one_step)
    with profile(activities=[getattr(ProfilerActivity, device.type.upper())]) as profiled:
        one_step()
        cluster.synchronize()
    events = [
        (event.name, (event.time_range.start, event.time_range.end))
        for event in profiled.events()
        if event.device_type == getattr(DeviceType, device.type.upper())
    ]
    ours, gemms = (
        [span for name, span in events if re.search(pattern, name)]
        for pattern in NAMES[device.type]
    )
    if not (ours and gemms):
        raise SystemExit(f"The profile lacks movers or GEMMs: {sorted(dict(events))}")
    moving = sum(end - start for start, end in ours)
    spans = [span for _, span in events]
    whole = min(start for start, _ in spans), max(end for _, end in spans)
    return (
        f"a step takes {microseconds / 1e3:,.1f} ms. Our movers run for {moving / 1e3:,.1f} ms, "
        f"{share_beside(ours, gemms):.0%} beside a GEMM. "
        f"The device idles for {1 - share_beside([whole], spans):.0%} of the profiled step."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="only try the script, on a tiny model")
    parser.add_argument("--seq-length", type=int, help="default: 4096, or 16 with --cpu")
    parser.add_argument("--micro-batch-size", type=int, default=1, help="default: 1 sequence")
    options = parser.parse_args()
    on_cpu, micro_batch_size = options.cpu, options.micro_batch_size
    seq_length = (16 if on_cpu else 4096) if options.seq_length is None else options.seq_length
    if min(seq_length, micro_batch_size) < 1:
        parser.error("--seq-length and --micro-batch-size must be at least 1")
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # as Megatron advises
    cluster = Cluster("cpu" if on_cpu else "cuda", repeats=3)
    start_megatron(on_cpu, needs_transformer_engine=not on_cpu)
    model = make_model(cluster.device, seq_length)
    batches = f"{MICRO_BATCHES} micro-batches of {micro_batch_size} x {seq_length} tokens"
    print(f"{cluster.describe()['device']}, {batches} through 2 layers.")
    for name, setting in SETTINGS.items():
        print(f"{name}: {measure(model, micro_batch_size, setting, cluster)}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
