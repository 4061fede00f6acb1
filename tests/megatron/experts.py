"""Megatron's own `TEGroupedMLP`, with plain torch in place of Transformer Engine's operators.

They compute in full precision, but insist on what the real ones need of rows and counts.
"""

import torch

from megatron_integration import _transformer_engine

from .layers import make_layer

GROUPED_TENSOR = {"moe_grouped_gemm": True, "moe_use_grouped_tensor": True}


class GroupedLinear(torch.nn.Module):
    def __init__(self, weights, multiple):
        super().__init__()
        self._weights, self._multiple = weights, multiple

    def forward(self, rows, counts):
        if isinstance(counts, list):
            assert not any(count % self._multiple for count in counts), counts
            parts = zip(rows.split(counts), self._weights, strict=True)
            return torch.cat([part @ weight.T for part, weight in parts]), None
        # With no wait for the device. It reads every row, so NaN in an unused one would show.
        assert counts.device == rows.device and counts.dtype == torch.int64
        assert len(rows) % self._multiple == 0
        index = torch.arange(len(rows), device=rows.device)[:, None]
        ends = counts.cumsum(0)
        owned = (index >= ends - counts) & (index < ends)
        return sum(rows @ w.T * owned[:, e, None] for e, w in enumerate(self._weights)), None


class NoPadding:
    """0.16's experts pad for themselves, which must find nothing left to do."""

    def __init__(self, *_, **__):
        pass

    def __call__(self, rows, counts):
        return rows, counts


class NoUnpadding(NoPadding):
    def __call__(self, rows, counts):
        return rows


def use_grouped_experts(me, layer):
    """On the weights of the layer's `SequentialMLP`, so that they keep their names."""
    from megatron.core.transformer.moe import experts
    from megatron.core.transformer.moe.moe_utils import (
        get_align_size_for_quantization,
        get_default_pg_collection,
    )

    me.patch(experts, "HAVE_TE", True)
    me.patch(experts, "Fp8Padding", NoPadding, False)
    me.patch(experts, "Fp8Unpadding", NoUnpadding, False)
    multiple = get_align_size_for_quantization(layer.config)

    def builder(name):
        weights = [getattr(expert, name).weight for expert in layer.experts.local_experts]

        class Built(GroupedLinear):
            def __init__(self, *_, **__):
                super().__init__(weights, multiple)

        return Built

    submodules = getattr(experts, "GroupedMLPSubmodules", None) or experts.MLPSubmodules
    builders = submodules(linear_fc1=builder("linear_fc1"), linear_fc2=builder("linear_fc2"))
    grouped = experts.TEGroupedMLP(
        layer.num_local_experts, layer.config, builders, get_default_pg_collection()
    )
    layer.experts.forward = grouped.forward
    return layer


def make_budgeted_layer(me, factor, **settings):
    settings |= GROUPED_TENSOR | {"moe_expert_rank_capacity_factor": factor}
    me.patch(_transformer_engine, "splits_on_the_host", lambda _: False)  # as these experts do not
    return use_grouped_experts(me, make_layer(me, "hybrid_ep", **settings))
