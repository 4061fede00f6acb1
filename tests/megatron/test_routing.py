"""The forms that tokens and their routes take in Megatron, each against `alltoall`."""

import pytest
import torch

from ..operations.test_arguments import Forwarding
from .layers import (
    REORDERED,
    assert_close,
    make_layer,
    make_twins,
    needs,
    train_step,
)
from .ranks import ONE_MOVER, RANKS, run, use_layout  # noqa: F401

pytestmark = pytest.mark.megatron


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
@pytest.mark.parametrize("factor", [0.75, 5.0])
def test_drop_and_pad(me, factor):
    """Padding gives some tokens more routes than top-k, and at 5.0 every token all eight."""
    settings = {"moe_expert_capacity_factor": factor, "moe_pad_expert_input_to_capacity": True}
    ours = make_layer(me, "hybrid_ep", **settings)
    # alltoall cannot pad past the number of tokens.
    theirs = make_layer(me, "alltoall", **settings if factor < 4 else {})
    for sequence in (12, 40):
        [(_, counts, _)], results = train_step(me, ours, sequence)
        assert counts.tolist() == [RANKS * min(-(-factor * sequence // 2), 2 * sequence)] * 2
        assert_close(results, train_step(me, theirs, sequence)[1], REORDERED)


@pytest.mark.ranks(RANKS, backends=["cpu"])
@pytest.mark.parametrize("form", ["map", "ids"])
def test_expert_tensor_parallelism(me, form):
    sizes = {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 2}
    use_layout(me, **sizes, expert_tensor_parallel_size=2)
    ours, theirs = make_twins(me, **sizes)
    for layer in (ours, theirs):
        layer.eval()  # training needs sequence parallelism, and that needs fused layer norms
    if form == "ids":
        route_by_ids(ours)
    [(rows, counts, _)], results = train_step(me, ours)
    [(right_rows, right_counts, _)], right_results = train_step(me, theirs)
    assert counts.tolist() == right_counts.tolist()
    # Here alltoall takes an expert's sources in another order.
    blocks = (given.detach().split(counts.tolist()) for given in (rows, right_rows))
    for block, right in zip(*blocks, strict=True):
        assert sorted(block.tolist()) == sorted(right.tolist())
    assert_close(results, right_results)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_latent_tokens(me):
    from megatron.core.transformer.moe import moe_layer

    class Projection(torch.nn.Linear):
        """For Transformer Engine's."""

        def __init__(self, inputs, outputs, **_):
            super().__init__(inputs, outputs, bias=False)

        def forward(self, x):
            return super().forward(x), None

    me.patch(moe_layer, "HAVE_TE", True)
    me.patch(moe_layer, "TELinear", Projection, False)
    ours, theirs = make_twins(me, moe_latent_size=24)
    [(rows, _, _)], results = train_step(me, ours)
    assert rows.shape[1] == 24
    assert_close(results, train_step(me, theirs)[1])


def route_by_ids(layer):
    """As Megatron's router does with Transformer Engine: ids, but probs for every expert."""
    needs("0.20")
    k = layer.config.moe_router_topk
    layer.router.register_forward_hook(lambda _, __, out: (out[0], out[0].topk(k).indices.short()))


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
@pytest.mark.parametrize(("form", "masked"), [("ids", False), ("ids", True), ("map", True)])
def test_ids_and_padding_masks_in_the_layer(me, form, masked):
    needs("0.20")
    ours, theirs = make_twins(me)
    if form == "ids":
        route_by_ids(ours)
    mask = torch.zeros(2, 12, dtype=torch.bool, device=me.device)
    mask[1, 9 - me.rank :] = masked
    # alltoall sends masked tokens like any others, so their outputs are zeroed here.
    theirs.register_forward_hook(lambda _, __, out: (out[0] * ~mask.T[..., None], None))
    [(rows, _, _)], results = train_step(me, ours, padding_mask=mask if masked else None)
    routes = torch.tensor([len(rows), 2 * int((~mask).sum())], device=me.device)
    torch.distributed.all_reduce(routes)
    assert routes[0] == routes[1]
    assert_close(results, train_step(me, theirs)[1], REORDERED)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_an_expert_named_twice_counts_once(me):
    """As in replayed padding, whose ids are all 0, with probs for every expert."""
    needs("0.20")
    # alltoall takes a token to have exactly top-k experts, so the map goes through ours too.
    ours, theirs = make_layer(me, "hybrid_ep"), make_layer(me, "hybrid_ep")

    def replay(_, __, out):
        ids = out[0].topk(2).indices
        ids[-5:] = 0
        return out[0] + 0.25, ids

    def as_a_map(_, __, out):
        return out[0], torch.zeros_like(out[0], dtype=torch.bool).scatter_(1, out[1], True)

    for layer in (ours, theirs):
        layer.router.register_forward_hook(replay)
    theirs.router.register_forward_hook(as_a_map)
    assert_close(train_step(me, ours)[1], train_step(me, theirs)[1], REORDERED)


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_a_routers_integer_map_is_refused(me):
    layer = make_layer(me, "hybrid_ep")
    layer.router.register_forward_hook(lambda _, __, out: (out[0], out[1].int()))
    with pytest.raises(ValueError, match="boolean map"):
        train_step(me, layer)


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_a_wrapped_group(me):
    from megatron.core import parallel_state

    theirs = make_layer(me, "alltoall")
    name = "_EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP"
    me.patch(parallel_state, name, Forwarding(getattr(parallel_state, name), me.rank, me.size))
    ours = make_layer(me, "hybrid_ep")
    assert isinstance(ours.token_dispatcher.tp_ep_group, Forwarding)
    assert_close(train_step(me, ours)[1], train_step(me, theirs)[1])


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_experts_that_return_a_wider_type(me):
    # No other test has so many experts, so no earlier layer has built a wider buffer.
    ours, theirs = make_twins(me, dtype=torch.bfloat16, num_moe_experts=20)
    for layer in (ours, theirs):
        layer.experts.register_forward_hook(lambda _, __, out: (out[0].float(), out[1]))
    found, right = train_step(me, ours)[1], train_step(me, theirs)[1]
    assert found["outputs"].dtype is torch.float32
    assert_close(*({name: t.bfloat16() for name, t in each.items()} for each in (found, right)))
