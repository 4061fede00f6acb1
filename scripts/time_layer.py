"""Times a whole Megatron MoE layer, forward and backward, with hybrid_ep and with alltoall.

One GPU holds one rank's experts of EP8, which get as many rows as they would there. So it shows
the permutes and the host's share beside the GEMMs, and nothing of a link. The experts are
Transformer Engine's, and alltoall uses its fused permute.
"""

from __future__ import annotations

import argparse
import warnings
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import megatron_integration
from hybrid_ep._tools.bench.cluster import Cluster

TOP_K = 8


class Model(NamedTuple):
    hidden: int
    inner: int
    experts: int


MODELS = {"Qwen3-30B": Model(2048, 768, 16), "DeepSeek-V3": Model(7168, 2048, 32)}
TINY = {"A tiny model, on the CPU": Model(64, 32, 16)}


class GroupedExperts(nn.Module):
    """SwiGLU on `torch._grouped_mm`, called as Megatron calls its experts."""

    def __init__(self, model: Model, device: torch.device) -> None:
        super().__init__()

        def weights(rows: int, columns: int) -> nn.Parameter:
            shape = (model.experts, rows, columns)
            return nn.Parameter(torch.randn(shape, dtype=torch.bfloat16, device=device) / rows**0.5)

        self.up = weights(model.hidden, 2 * model.inner)
        self.down = weights(model.inner, model.hidden)

    def forward(self, rows: Tensor, counts: Tensor, probs: Tensor, **_: Any) -> tuple[Tensor, None]:
        ends = counts.cumsum(0, dtype=torch.int32).to(rows.device, non_blocking=True)
        gate, value = torch._grouped_mm(rows, self.up, offs=ends).chunk(2, 1)
        inner = nn.functional.silu(gate) * value * probs[:, None].to(rows.dtype)
        return torch._grouped_mm(inner, self.down, offs=ends), None


def layer_spec(config: Any) -> Any:
    from megatron.core.models.gpt import gpt_layer_specs as specs

    if not config.moe_grouped_gemm:
        return specs.get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    return specs.get_gpt_layer_with_transformer_engine_spec(
        num_experts=config.num_moe_experts, moe_grouped_gemm=True
    )


def make_layer(model: Model, dispatcher: str, kind: str, routing: Tensor) -> Any:
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_layer import TransformerLayer

    uses_te = kind != "torch"
    config = TransformerConfig(
        num_layers=1,
        hidden_size=model.hidden,
        ffn_hidden_size=model.inner,
        num_attention_heads=model.hidden // 64,
        num_moe_experts=model.experts,
        moe_router_topk=TOP_K,
        moe_ffn_hidden_size=model.inner if uses_te else 8,  # torch's replace these
        moe_router_dtype="fp32",
        moe_token_dispatcher_type=dispatcher,
        moe_grouped_gemm=uses_te,
        moe_permute_fusion=uses_te,
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        bias_activation_fusion=uses_te,
        add_bias_linear=False,
        params_dtype=torch.bfloat16,
        bf16=True,
        **({"fp8": "e4m3", "fp8_recipe": kind} if kind == "blockwise" else {}),
    )
    layer = TransformerLayer(config, layer_spec(config).submodules).mlp.to(routing.device)
    if not uses_te:
        layer.experts = GroupedExperts(model, routing.device)
    layer.router.routing = lambda logits, *_, **__: (
        logits.flatten(0, 1).softmax(1) * routing,
        routing,
    )
    return layer


def even_routing(tokens: int, experts: int, device: torch.device) -> Tensor:
    """alltoall does not pad, and a grouped GEMM's weight gradient needs aligned counts."""
    shuffled = torch.rand(tokens * TOP_K // experts, experts, device=device).argsort(1)
    routing = torch.zeros(tokens, experts, dtype=torch.bool, device=device)
    return routing.scatter_(1, shuffled.view(tokens, TOP_K), True)


def time_layers(model: Model, kind: str, tokens: int, cluster: Cluster) -> dict[str, float]:
    """Microseconds, by dispatcher."""
    from megatron.core.fp8_utils import get_fp8_context

    routing = even_routing(tokens, model.experts, cluster.device)
    x = torch.randn(tokens, 1, model.hidden, dtype=torch.bfloat16, device=cluster.device)
    x.requires_grad_()
    layers = {name: make_layer(model, name, kind, routing) for name in ("hybrid_ep", "alltoall")}
    with torch.no_grad():
        for ours, theirs in zip(*(layer.parameters() for layer in layers.values()), strict=True):
            theirs.copy_(ours)

    def step(layer: Any) -> tuple[Tensor, ...]:
        with get_fp8_context(layer.config):
            y = layer(x)[0]
        return y, *torch.autograd.grad(y, (x, *layer.parameters()), x)

    for ours, theirs in zip(*map(step, layers.values()), strict=True):
        if not (ours - theirs).abs().max() <= 0.05 * theirs.abs().max():
            raise SystemExit("The two dispatchers' results differ.")
    return {name: cluster.time(partial(step, layer)) for name, layer in layers.items()}


def start_megatron(on_cpu: bool, needs_transformer_engine: bool) -> None:
    """As a job of one rank."""
    warnings.simplefilter("ignore")  # Megatron's, of what is not installed
    if on_cpu:
        from megatron_integration import _cpu_stand_ins

        _cpu_stand_ins.apply()
    megatron_integration.install()
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.extensions.transformer_engine import HAVE_TE

    if needs_transformer_engine and not HAVE_TE:
        raise SystemExit('This needs Transformer Engine: pip install ".[transformer-engine]"')
    dist.init_process_group(
        "gloo" if on_cpu else "nccl", store=dist.HashStore(), rank=0, world_size=1
    )
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="only try the script, on a tiny model")
    parser.add_argument(
        "--torch-experts", action="store_true", help="torch._grouped_mm, and alltoall unfused"
    )
    options = parser.parse_args()
    kinds = ["torch"] if options.cpu or options.torch_experts else ["bf16", "blockwise"]
    cluster = Cluster("cpu" if options.cpu else "cuda", repeats=20)
    start_megatron(options.cpu, needs_transformer_engine=kinds != ["torch"])
    tokens = 32 if options.cpu else 4096
    print(f"{cluster.describe()['device']}, {tokens} tokens, top-{TOP_K}, evenly routed.")
    for (name, model), kind in product((TINY if options.cpu else MODELS).items(), kinds):
        times = time_layers(model, kind, tokens, cluster)
        found = ", ".join(f"{dispatcher} {us / 1e3:.2f} ms" for dispatcher, us in times.items())
        print(f"{name} ({model.experts} {kind} experts of {model.hidden} x {model.inner}): {found}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
