"""`moe_expert_rank_capacity_factor`: static plans, overflow, and outgrowing the buffer."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megatron_integration._buffers import every_buffer

from .experts import GROUPED_TENSOR, GroupedLinear, make_budgeted_layer, use_grouped_experts
from .layers import REORDERED, assert_close, make_config, make_layer, train_step
from .ranks import ONE_MOVER, RANKS, run, use_layout, use_new_buffers, use_options  # noqa: F401

pytestmark = pytest.mark.megatron


def over_budget(me, layer):
    """On each rank."""
    flags = torch.zeros(RANKS, device=me.device)
    flags[me.rank] = layer.token_dispatcher.check_over_budget()[0]
    dist.all_reduce(flags)
    return flags.bool().tolist()


def check_static_step(me, ours, theirs, sequence, rows):
    given, results = train_step(me, ours, sequence, micro_batches=2)
    right_given, right = train_step(me, theirs, sequence, micro_batches=2)
    for (our_rows, counts, probs), (_, real, _) in zip(given, right_given, strict=True):
        assert len(our_rows) == rows and counts.device == me.device
        assert counts.tolist() == [n + -n % 256 for n in real.tolist()]
        assert not our_rows[counts.sum() :].any() and not probs[counts.sum() :].any()
    assert not any(over_budget(me, ours))
    assert_close(results, right, REORDERED)


def step_as_megatron_does(me, layer, sequence):
    """Through its own runner, which repeats a step that went over budget. Returns every attempt."""
    from megatron.core.transformer.moe.paged_stash import PagedStashRunner

    attempts = []
    model = SimpleNamespace(
        config=layer.config,
        decoder=SimpleNamespace(layers=[SimpleNamespace(mlp=layer)]),
        modules=layer.modules,
        mtp_process=False,
        zero_grad_buffer=layer.zero_grad,
    )

    def forward_backward(**_):
        attempts.append(train_step(me, layer, sequence))

    PagedStashRunner(layer.config, False, [model], None, forward_backward)(
        model=[model], data_iterator=None, num_microbatches=1, seq_length=0, forward_only=False
    )
    return attempts


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
@pytest.mark.parametrize("recompute", [[], ["moe"]])
def test_within_the_budget_as_all_ranks_outgrow_the_buffer(me, recompute):
    use_new_buffers(me)
    settings = {"recompute_granularity": "selective", "recompute_modules": recompute}
    ours, theirs = (
        make_budgeted_layer(me, 15.0, **settings),
        make_layer(me, "alltoall", **settings),
    )
    sizes = []
    for sequence, rows in ((12, 768), (30, 2048), (9, 768)):
        check_static_step(me, ours, theirs, sequence, rows)
        [(_, buffer)] = every_buffer()
        sizes.append((buffer.max_tokens, buffer.nbytes))
    assert [tokens for tokens, _ in sizes] == [24, 60, 60] and sizes[2] == sizes[1]


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_a_layer_with_more_routes_grows_the_buffer_while_the_first_awaits_its_backward_pass(me):
    use_new_buffers(me)
    results = []
    for make in (
        lambda **k: make_budgeted_layer(me, 15.0, **k),
        lambda **k: make_layer(me, "alltoall", **k),
    ):
        first, second = make(), make(moe_router_topk=5)
        first.second = second
        first.register_forward_hook(lambda layer, _, out: layer.second(out[0]))
        results.append(train_step(me, first)[1])
    assert_close(*results, REORDERED)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_megatron_repeats_a_step_that_is_over_budget(me):
    ours, theirs = make_budgeted_layer(me, 4.0), make_layer(me, "alltoall")
    (given, _), (_, results) = step_as_megatron_does(me, ours, 12)
    assert len(given[0][0]) == 256 and given[0][1].tolist() == [256, 0]
    assert_close(results, train_step(me, theirs)[1], REORDERED)
    check_static_step(me, ours, theirs, 40, rows=768)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_one_rank_outgrows_the_buffer(me):
    use_new_buffers(me)
    ours, theirs = make_budgeted_layer(me, 16.0), make_layer(me, "alltoall")
    check_static_step(me, ours, theirs, (12, 11, 10, 9)[me.rank], rows=768)
    sequence = (12, 20, 12, 12)[me.rank]
    train_step(me, ours, sequence)
    assert over_budget(me, ours) == [False, True, False, False]
    ours.token_dispatcher.reset_over_budget()
    _, (_, results) = step_as_megatron_does(me, ours, sequence)
    assert_close(results, train_step(me, theirs, sequence)[1], REORDERED)
    check_static_step(me, ours, theirs, sequence, rows=64 * sequence)


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_grouped_tensors_that_fall_back_to_a_split_get_a_count_for_every_row(me):
    """With a stand-in for Transformer Engine beside an old cuBLASLt."""
    module = SimpleNamespace(is_module_grouped_tensor_path_supported=lambda recipe, dtype: False)
    modules = me.cleanup.enter_context(pytest.MonkeyPatch.context())
    modules.setitem(sys.modules, "transformer_engine.pytorch.module", module)
    forward = GroupedLinear.forward
    me.patch(GroupedLinear, "forward", lambda self, x, counts: forward(self, x, counts.tolist()))
    use_new_buffers(me)
    make_config("hybrid_ep", **GROUPED_TENSOR)  # or skips
    with pytest.warns(match="Install a newer cuBLASLt"):
        ours = make_layer(me, "hybrid_ep", **GROUPED_TENSOR, moe_expert_rank_capacity_factor=20.0)
    [(_, counts, _)], results = train_step(me, use_grouped_experts(me, ours))
    assert counts.tolist() == [256, 768] and not any(over_budget(me, ours))
    assert_close(results, train_step(me, make_layer(me, "alltoall"))[1], REORDERED)


@pytest.mark.ranks("2x2", backends=["cpu"])
def test_outgrowing_the_buffer_between_nodes(me):
    use_options(me, ranks_per_node=2)
    test_within_the_budget_as_all_ranks_outgrow_the_buffer(me, recompute=[])
    test_one_rank_outgrows_the_buffer(me)
    assert [buffer.num_nodes for _, buffer in every_buffer()] == [2]


@pytest.mark.ranks(RANKS, backends=["cpu"])
def test_a_rank_that_is_alone_outgrows_the_buffer(me):
    alone = {"expert_model_parallel_size": 1}
    use_layout(me, **alone)
    use_new_buffers(me)
    settings = alone | {"num_moe_experts": 2}
    ours, theirs = make_budgeted_layer(me, 16.0, **settings), make_layer(me, "alltoall", **settings)
    for sequence in (12, 20):
        check_static_step(me, ours, theirs, sequence, rows=64 * sequence)


@pytest.mark.ranks(RANKS, backends=ONE_MOVER)
def test_ranks_that_are_declared_uneven_share_the_largest_budget(me):
    use_new_buffers(me)
    ours = make_budgeted_layer(me, 16.0, moe_hybridep_pad_uneven_dispatch_inputs=True)
    theirs = make_layer(me, "alltoall")
    for sequences in ((12, 1, 3, 8), (1, 20, 2, 2)):
        check_static_step(me, ours, theirs, sequences[me.rank], rows=64 * max(sequences))
