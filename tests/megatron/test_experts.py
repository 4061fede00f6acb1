"""What Transformer Engine's grouped experts need: aligned blocks, and counts in the right place."""

import pytest
import torch

from .experts import GROUPED_TENSOR, use_grouped_experts
from .layers import REORDERED, assert_close, make_layer, train_step
from .ranks import RANKS, run  # noqa: F401

pytestmark = pytest.mark.megatron

FP8 = {"fp8": "e4m3", "fp8_recipe": "tensorwise"}
RECIPES = {
    "fp8": (FP8, 16),
    "mxfp8": ({"fp8": "e4m3", "fp8_recipe": "mxfp8"}, 32),
    "fp4": ({"fp4": "e2m1"}, 128),
    "router padding": (FP8 | {"moe_router_padding_for_quantization": True}, 16),
    "grouped tensor": (GROUPED_TENSOR, 256),
}


@pytest.mark.ranks(RANKS, backends=["cpu"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_grouped_experts_get_aligned_blocks(me, recipe):
    from megatron.core.transformer import transformer_config
    from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization

    me.patch(transformer_config, "is_te_min_version", lambda *_: True)
    settings, multiple = RECIPES[recipe]
    ours = use_grouped_experts(me, make_layer(me, "hybrid_ep", **settings))
    assert get_align_size_for_quantization(ours.config) == multiple
    sequence = (12, 31, 1, 8)[me.rank]
    [(rows, counts, probs)], results = train_step(me, ours, sequence)
    [(real_rows, real, _)], right = train_step(me, make_layer(me, "alltoall"), sequence)
    assert counts.device.type == "cpu" and counts.dtype == torch.int64
    assert counts.tolist() == [n + -n % multiple for n in real.tolist()]
    blocks = zip(rows.split(counts.tolist()), probs.split(counts.tolist()), strict=True)
    for (block, block_probs), tokens in zip(blocks, real_rows.split(real.tolist()), strict=True):
        assert torch.equal(block[: len(tokens)], tokens)
        assert not block[len(tokens) :].any() and not block_probs[len(tokens) :].any()
    assert_close(results, right, REORDERED)


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_the_op_fuser_gets_blocks_of_256(me):
    settings = {"moe_grouped_gemm": True, "use_transformer_engine_op_fuser": True}
    [(_, counts, _)], results = train_step(me, make_layer(me, "hybrid_ep", **settings))
    assert counts.tolist() == [256, 256]
    assert_close(results, train_step(me, make_layer(me, "alltoall"))[1], REORDERED)
