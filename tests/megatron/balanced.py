"""Models with a skewed router and each kind of experts, with spare experts and on `alltoall`."""

import functools
from collections import deque
from types import SimpleNamespace

import pytest
import torch

import hybrid_ep

from .layers import is_at_least, seeded_spec
from .models import make_model
from .ranks import use_options

SKEW = (4.0, 2.0, 0.0, 0.0, 0.0, 0.0, -2.0, -2.0)  # added to the logits; the first rank is hot
BF16 = {"dtype": torch.bfloat16, "moe_router_dtype": "fp32"}
ENGINE = BF16 | {"hidden_size": 256, "moe_ffn_hidden_size": 128, "init_method_std": 0.05}
BLOCKWISE = ENGINE | {"fp8": "e4m3", "fp8_recipe": "blockwise"}
# The settings that each kind of experts brings. The first two need no Transformer Engine.
KINDS = {
    "sequential": {},
    "stand-in": {},
    "TE": ENGINE,
    "TE blockwise": BLOCKWISE,
    "TE fp8 params": BLOCKWISE | {"fp8_param": True},
}


class StandIn(torch.nn.Module):
    """A grouped linear that treats weight gradients as Transformer Engine's does.

    It can add them to `main_grad`, which it overwrites on the first micro-batch. It can leave them
    for `backward_dw`, which then calls DDP's hooks.
    """

    def __init__(self, count, inputs, outputs, *, config, init_method, **_):
        super().__init__()
        self.config, self.is_first_microbatch = config, True
        self._delayed, self._hooks = deque(), []
        for index in range(count):
            weight = torch.nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
            if config.perform_initialization:
                own_stream = torch.Generator().manual_seed(
                    100 * torch.distributed.get_rank() + index
                )
                weight.data.normal_(std=config.init_method_std, generator=own_stream)
            weight.data = weight.data.to(torch.cuda.current_device())
            weight.allreduce, weight.skip_backward_post_hook = False, config.delay_wgrad_compute
            self.register_parameter(f"weight{index}", weight)

    def forward(self, rows, counts):
        is_first, self.is_first_microbatch = self.is_first_microbatch, False
        return _StandInGemms.apply(self, is_first, counts, rows, *self.parameters()), None

    def register_wgrad_accumulation_and_reduce_hooks(self, hook):
        self._hooks.append(hook)

    def backward_dw(self):
        for weight, gradient in zip(self.parameters(), self._delayed.popleft()(), strict=True):
            weight.grad = gradient
        for hook in self._hooks:
            hook()


class _StandInGemms(torch.autograd.Function):
    @staticmethod
    def forward(ctx, linear, is_first, counts, rows, *weights):
        ctx.save_for_backward(rows, *weights)
        ctx.given = linear, is_first, counts
        return torch.cat([part @ w.T for part, w in zip(rows.split(counts), weights, strict=True)])

    @staticmethod
    def backward(ctx, gradient):
        (linear, is_first, counts), (rows, *weights) = ctx.given, ctx.saved_tensors
        parts = gradient.split(counts)

        @torch.no_grad()
        def of_weights():
            found = [part.T @ given for part, given in zip(parts, rows.split(counts), strict=True)]
            if not linear.config.gradient_accumulation_fusion:
                return found
            for weight, own in zip(weights, found, strict=True):
                weight.main_grad.copy_(own if is_first else weight.main_grad + own)
                weight.grad_added_to_main_grad = True
            return [torch.full_like(weight, torch.nan) for weight in weights]  # which DDP ignores

        of_rows = torch.cat([part @ w for part, w in zip(parts, weights, strict=True)])
        if not linear.config.delay_wgrad_compute:
            return None, None, None, of_rows, *of_weights()
        linear._delayed.append(of_weights)
        return None, None, None, of_rows, *[None] * len(weights)


def with_experts(linears, config):
    """Megatron's local layers, but for `TEGroupedMLP` on these two classes."""
    from megatron.core.transformer.moe import experts
    from megatron.core.transformer.spec_utils import ModuleSpec

    spec = seeded_spec(config)
    mlp = spec.submodules.mlp
    of_layer = mlp.submodules if isinstance(mlp, ModuleSpec) else mlp.keywords["submodules"]
    submodules = getattr(experts, "GroupedMLPSubmodules", None) or experts.MLPSubmodules
    builder = functools.partial if is_at_least("0.17") else ModuleSpec
    of_layer.experts = builder(
        experts.TEGroupedMLP, submodules=submodules(linear_fc1=linears[0], linear_fc2=linears[1])
    )
    return spec


def engines_linears(me, kind):
    from megatron.core.extensions import transformer_engine as extension

    if not extension.HAVE_TE:
        pytest.skip("needs Transformer Engine")
    if "fp8" in KINDS[kind]:
        is_supported, reason = extension.te.pytorch.is_fp8_block_scaling_available(True)
        if not is_supported:
            pytest.skip(reason)
    # It leaves some of what it allocates unwritten, which this mode would fill with NaN.
    torch.set_deterministic_debug_mode("default")
    me.cleanup.callback(torch.set_deterministic_debug_mode, "warn")
    return extension.TEColumnParallelGroupedLinear, extension.TERowParallelGroupedLinear


def allow_fusion(me):
    """Megatron's local linears fuse the accumulation with a kernel of Apex's."""
    from megatron.core.tensor_parallel import layers

    def accumulate(rows, gradient, main_grad):
        main_grad += gradient.T.to(main_grad.dtype) @ rows.to(main_grad.dtype)

    kernels = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate)
    me.patch(layers, "_grad_accum_fusion_available", True)
    me.patch(layers, "fused_weight_gradient_mlp_cuda", kernels, False)


def moe_layers(model):
    return [module for module in model.modules() if hasattr(module, "token_dispatcher")]


def make_skewed(me, dispatcher, kind="sequential", skew=SKEW, **settings):
    make_spec = seeded_spec
    if kind != "sequential":
        linears = (StandIn, StandIn) if kind == "stand-in" else engines_linears(me, kind)
        make_spec = functools.partial(with_experts, linears)
        settings |= {"moe_grouped_gemm": True}
    if settings.get("gradient_accumulation_fusion"):
        allow_fusion(me)
    model = make_model(me, dispatcher, make_spec, **KINDS[kind] | settings)
    for number, layer in enumerate(moe_layers(model)):
        # Each layer has other hot experts, so that a slot's stale weights would be wrong ones.
        bias = torch.tensor(skew, device=me.device).roll(3 * number)
        layer.router.gating = functools.partial(_skewed, layer.router.gating, bias)
    return model


def _skewed(gating, bias, tokens):
    logits = gating(tokens)
    return logits + bias.to(logits.dtype)


def make_balanced_twins(me, kind="sequential", spare_experts=2, **settings):
    use_options(me, spare_experts=spare_experts, min_replica_rows=0)
    return [make_skewed(me, name, kind, **settings) for name in ("hybrid_ep", "alltoall")]


def watch_replicas(me):
    """Returns a function that gives how many rows replicas have had, in the whole job."""
    rows, plan = [], hybrid_ep.Buffer.plan

    def watched(buffer, *arguments, **options):
        made = plan(buffer, *arguments, **options)
        rows.append(sum(made.split_sizes[len(made.split_sizes) - buffer.spare_experts :]))
        return made

    me.patch(hybrid_ep.Buffer, "plan", watched)
    return lambda: sum(me.gather(sum(rows)))
