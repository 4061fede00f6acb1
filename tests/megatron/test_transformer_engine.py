"""Transformer Engine's own experts. test_training.py has its recipes as whole runs."""

import pytest
import torch

from .experts import GROUPED_TENSOR
from .layers import assert_close, make_config, train_step
from .ranks import RANKS, run, use_new_buffers, use_options  # noqa: F401

pytestmark = [pytest.mark.megatron, pytest.mark.ranks(RANKS, backends=["cuda-tma"])]

SEQUENCE = 64
# Settings, and Transformer Engine's function that says whether the GPU can run them.
RECIPES = {
    "bf16": ({}, None),
    "tensorwise": ({"fp8": "e4m3", "fp8_recipe": "tensorwise"}, "is_fp8_available"),
    "blockwise": ({"fp8": "e4m3", "fp8_recipe": "blockwise"}, "is_fp8_block_scaling_available"),
    "mxfp8": ({"fp8": "e4m3", "fp8_recipe": "mxfp8"}, "is_mxfp8_available"),
    "grouped tensor": (GROUPED_TENSOR, None),
}


def make_real_layer(me, dispatcher, recipe, layer_number=-1, **settings):
    from megatron.core.extensions.transformer_engine import HAVE_TE
    from megatron.core.fp8_utils import get_fp8_context
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer.transformer_layer import TransformerLayer

    if not HAVE_TE:
        pytest.skip("needs Transformer Engine")
    import transformer_engine.pytorch as te

    of_recipe, question = RECIPES[recipe]
    is_supported, reason = getattr(te, question)(return_reason=True) if question else (True, "")
    if not is_supported:
        pytest.skip(reason)
    # It leaves some of what it allocates unwritten, which this mode would fill with NaN.
    torch.set_deterministic_debug_mode("default")
    me.cleanup.callback(torch.set_deterministic_debug_mode, "warn")
    settings |= of_recipe | {"moe_grouped_gemm": True, "moe_router_dtype": "fp32"}
    config = make_config(
        dispatcher, torch.bfloat16, hidden_size=256, moe_ffn_hidden_size=128, **settings
    )
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    spec = get_gpt_layer_with_transformer_engine_spec(num_experts=8, moe_grouped_gemm=True)
    layer = TransformerLayer(config, spec.submodules).mlp.to(me.device)
    assert type(layer.experts).__name__ == "TEGroupedMLP"
    forward = layer.forward

    def quantised(x):
        with get_fp8_context(config, layer_number):
            return forward(x)

    layer.forward = quantised
    return layer


@pytest.mark.parametrize("recipe", RECIPES)
def test_same_as_alltoall(me, recipe):
    ours, theirs = (make_real_layer(me, name, recipe) for name in ("hybrid_ep", "alltoall"))
    assert_close(train_step(me, ours, SEQUENCE)[1], train_step(me, theirs, SEQUENCE)[1])


def test_a_rank_capacity_with_whichever_cublaslt_there_is(me):
    use_new_buffers(me)
    ours = make_real_layer(me, "hybrid_ep", "grouped tensor", moe_expert_rank_capacity_factor=4.0)
    theirs = make_real_layer(me, "alltoall", "grouped tensor")
    [(rows, _, _)], results = train_step(me, ours, SEQUENCE)
    assert len(rows) == 1024 and not ours.token_dispatcher.check_over_budget()
    assert_close(results, train_step(me, theirs, SEQUENCE)[1])


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8"])
def test_fp8_on_the_wire_changes_no_bit_of_the_output(me, recipe):
    [(exact, _, _)], right = train_step(me, make_real_layer(me, "hybrid_ep", recipe), SEQUENCE)
    use_options(me, fp8=True)
    [(rows, _, _)], results = train_step(me, make_real_layer(me, "hybrid_ep", recipe), SEQUENCE)
    assert not torch.equal(rows, exact)
    for name in ("outputs", "inputs"):
        assert torch.equal(results[name], right[name]), name
    # Weight gradients quantise down the columns, so there the rounding on the wire shows.
    for name, gradient in right.items():
        assert (results[name] - gradient).float().norm() <= 0.1 * gradient.float().norm(), name


@pytest.mark.parametrize("layer_number", [0, 1])
def test_only_the_recipes_fp8_layers_send_fp8(me, layer_number):
    settings = {"first_last_layers_bf16": True, "num_layers": 4}
    rows = []
    for fp8 in (False, True):
        use_options(me, fp8=fp8)
        layer = make_real_layer(me, "hybrid_ep", "blockwise", layer_number, **settings)
        rows.append(train_step(me, layer, SEQUENCE)[0][0][0])
    assert torch.equal(*rows) == (layer_number == 0)
