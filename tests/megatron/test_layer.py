"""A Megatron `MoELayer` on hybrid_ep against its twin on `alltoall`."""

import pytest
import torch

import hybrid_ep
import megatron_integration

from .layers import (
    assert_close,
    make_config,
    make_layer,
    make_twins,
    random_tokens,
    train_step,
)
from .ranks import ONE_MOVER, RANKS, run, use_new_buffers  # noqa: F401

pytestmark = pytest.mark.megatron

SETTINGS = {
    "fp32": {},
    "bf16": {"dtype": torch.bfloat16, "moe_router_dtype": "fp32"},
    "bf16 probs": {"dtype": torch.bfloat16},
    "top-6 of 16": {"num_moe_experts": 16, "moe_router_topk": 6},
    "one expert a rank": {"num_moe_experts": 4},
    "capacity factor": {"moe_expert_capacity_factor": 0.75},
    "drop by position": {"moe_expert_capacity_factor": 0.75, "moe_token_drop_policy": "position"},
    "recompute": {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
    "shared expert": {"moe_shared_expert_intermediate_size": 32},
}


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
@pytest.mark.parametrize("setting", SETTINGS)
def test_same_as_alltoall(me, setting):
    ours, theirs = (make_layer(me, name, **SETTINGS[setting]) for name in ("hybrid_ep", "alltoall"))
    assert isinstance(ours.token_dispatcher, megatron_integration.HybridEPTokenDispatcher)
    assert not isinstance(theirs.token_dispatcher, megatron_integration.HybridEPTokenDispatcher)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    sequence = (12, 31, 1, 8)[me.rank]
    given, results = train_step(me, ours, sequence, micro_batches=2)
    right_given, right_results = train_step(me, theirs, sequence, micro_batches=2)
    for (rows, counts, probs), right in zip(given, right_given, strict=True):
        assert torch.equal(rows, right[0])
        assert counts.device.type == "cpu" and counts.tolist() == right[1].tolist()
        assert torch.equal(probs, right[2])
    assert_close(results, right_results)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_quantised_experts_get_padded_rows_and_counts(me):
    from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization

    ours, theirs = make_layer(me, "hybrid_ep"), make_layer(me, "alltoall")
    # For the dispatcher alone: real FP8 experts need Transformer Engine.
    config = ours.token_dispatcher._comm_manager._config = make_config("hybrid_ep")
    config.fp8, config.fp8_recipe = "e4m3", "mxfp8"
    multiple = get_align_size_for_quantization(config)
    [(rows, counts, _)], results = train_step(me, ours)
    [(_, real_counts, _)], right_results = train_step(me, theirs)
    assert multiple == 32 and counts.tolist() == [n + -n % 32 for n in real_counts.tolist()]
    assert len(rows) == counts.sum()
    assert_close(results, right_results)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_index_routing_and_a_padding_mask(me):
    """Through the dispatcher itself: Megatron's router gives ids only with Transformer Engine."""
    layer = make_layer(me, "hybrid_ep")
    manager, x = layer.token_dispatcher._comm_manager, random_tokens(me, layer, 6, 0).view(12, -1)
    probs = torch.rand(12, 8, device=me.device)
    ids = probs.topk(2).indices
    boolean = torch.zeros_like(probs, dtype=torch.bool).scatter_(1, ids, True)
    mask = torch.zeros(2, 6, dtype=torch.bool, device=me.device)
    mask[1, 4:] = True  # tokens 9 and 11, sequence-first
    right = x * (probs * boolean).sum(1, keepdim=True)
    right[[9, 11]] = 0
    for routing in (ids.short(), boolean):
        manager.setup_metadata(routing, probs, padding_mask=mask)
        rows, row_probs = manager.get_permuted_hidden_states_by_experts(manager.dispatch(x))
        torch.testing.assert_close(manager.combine(rows * row_probs[:, None]), right)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
@pytest.mark.parametrize("setting", ["moe_hybridep_num_sms", "moe_flex_dispatcher_num_sms"])
def test_layers_share_one_buffer_with_the_users_num_sms(me, setting):
    use_new_buffers(me)
    built, build = [], hybrid_ep.Buffer
    hybrid_ep.Buffer = lambda *args, **kwargs: built.append(kwargs) or build(*args, **kwargs)
    me.cleanup.callback(setattr, hybrid_ep, "Buffer", build)
    for hidden, sequence in ((64, 4), (64, 40), (32, 4)):
        ours, theirs = make_twins(me, hidden_size=hidden, **{setting: 5})
        assert_close(train_step(me, ours, sequence)[1], train_step(me, theirs, sequence)[1])
    assert [(kwargs["num_sms"], kwargs["device"]) for kwargs in built] == [(5, me.device)]


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_every_buffer_is_suspended_and_resumed(me):
    from megatron_integration._buffers import every_buffer

    layers = [make_layer(me, "hybrid_ep", num_moe_experts=experts) for experts in (4, 8)]
    before = [train_step(me, layer)[1]["outputs"] for layer in layers]
    megatron_integration.suspend()
    assert len(every_buffer()) >= 2 and not any(buffer.nbytes for _, buffer in every_buffer())
    megatron_integration.resume()
    for layer, right in zip(layers, before, strict=True):
        assert torch.equal(train_step(me, layer)[1]["outputs"], right)
