"""FP8 on the wire: which format each setting chooses, and what the experts then get."""

from types import SimpleNamespace

import pytest
import torch

from .layers import make_config, make_layer, random_tokens
from .ranks import ONE_MOVER, RANKS, run, use_options  # noqa: F401

pytestmark = pytest.mark.megatron

BOTH = {"fp8": True}
BLOCKWISE, MXFP8 = ({"fp8": "e4m3", "fp8_recipe": name} for name in ("blockwise", "mxfp8"))
FORWARD, BACKWARD = {"moe_dispatch_fwd_dtype": "mxfp8"}, {"moe_combine_bwd_dtype": "mxfp8"}
# Options, settings, and how many values share a scale in the tokens and in the gradient.
CASES = {
    "off": ({}, BLOCKWISE, None, None),
    "no recipe": (BOTH, {}, 128, 128),
    "an unused recipe": (BOTH, {"fp8_recipe": "mxfp8"}, 128, 128),
    "blockwise": (BOTH, BLOCKWISE, 128, 128),
    "mxfp8": (BOTH | {"fp8_dispatch": True}, MXFP8, 32, 32),
    "forward type": ({}, FORWARD, 32, None),
    "backward type": ({}, BACKWARD, None, 32),
    "a type before the recipe": (BOTH, BLOCKWISE | BACKWARD, 128, 32),
}


def make_our_layer(me, **settings):
    from megatron.core.transformer import transformer_config

    me.patch(transformer_config, "is_te_min_version", lambda *_: True)
    return make_layer(me, "hybrid_ep", hidden_size=256, **settings)


def rounded(x, block):
    if block is None:
        return x
    blocks = x.unflatten(1, (-1, block))
    scales = 2 ** (blocks.abs().amax(2, keepdim=True) / 448).log2().ceil()
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)


def what_the_experts_get(me, layer):
    """Real rows, and their gradient. Tokens span so wide a range that the block's size shows."""
    seen, magnitudes = {}, torch.logspace(0, -9, 256, device=me.device)

    def experts(rows, counts, probs, **_):
        output = rows * probs[:, None]
        seen["rows"] = rows.detach()[probs != 0]
        output.register_hook(lambda gradient: seen.update(gradient=gradient[probs != 0]))
        return output, None

    layer.experts.forward = experts
    x, y_grad = (random_tokens(me, layer, 12, seed) * magnitudes for seed in (0, 1))
    layer(x.requires_grad_())[0].backward(y_grad)
    return seen["rows"], seen["gradient"]


def check(me, layer, *blocks):
    right = what_the_experts_get(me, make_layer(me, "alltoall", hidden_size=256))
    for found, exact, block in zip(what_the_experts_get(me, layer), right, blocks, strict=True):
        matches = [size for size in (None, 32, 128) if torch.equal(found, rounded(exact, size))]
        assert matches == [block]


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
@pytest.mark.parametrize("case", CASES)
def test_the_format_follows_the_option_and_the_recipe(me, case):
    options, settings, *blocks = CASES[case]
    use_options(me, **options)
    check(me, make_our_layer(me, **settings), *blocks)


@pytest.mark.ranks("2x2", backends=ONE_MOVER)
def test_between_nodes(me):
    use_options(me, fp8=True, ranks_per_node=2)
    check(me, make_our_layer(me), 128, 128)


@pytest.mark.ranks(RANKS, backends=["cpu"])
@pytest.mark.parametrize("block", [None, 128])
def test_a_layer_that_the_recipe_keeps_in_bf16_is_sent_as_it_is(me, block):
    """With a stand-in for Transformer Engine's context."""
    from megatron.core import fp8_utils

    use_options(me, fp8=True)
    settings = BLOCKWISE | {"first_last_layers_bf16": True, "num_layers": 4}
    layer = make_our_layer(me, **settings)
    me.patch(fp8_utils, "HAVE_TE", True)
    context = SimpleNamespace(is_fp8_enabled=lambda: block is not None)
    me.patch(fp8_utils, "FP8GlobalStateManager", context, False)
    check(me, layer, block, block)


@pytest.mark.ranks(RANKS, backends=["cpu"])
@pytest.mark.parametrize("setting", [*FORWARD, *BACKWARD])
def test_nvfp4_is_refused_and_other_dispatchers_keep_megatrons_rule(me, setting):
    with pytest.raises(ValueError, match=f"cannot serve {setting}='nvfp4'"):
        make_config("hybrid_ep", **{setting: "nvfp4"})
    with pytest.raises(ValueError, match="ncclep"):
        make_config("alltoall", **{setting: "mxfp8"})
