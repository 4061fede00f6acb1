"""A compiled layer gives what the eager one does."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import hybrid_ep

from ..cases import Case, Group

ONE_MOVER = ["cpu", "cuda-tma"]
STATIC = {"capacity": 40, "zero_unused": True, "pad_multiple": 4}


def prepare(me):
    torch.compiler.reset()
    # The ranks are daemons, which may have no children.
    me.cleanup.enter_context(torch._inductor.config.patch(compile_threads=1))
    # On a busy machine, one rank may compile for minutes longer than another.
    return me.buffer(dtype=torch.float32, timeout=400)


def inputs(me, tokens=(24, 9), seed=0):
    group = Group(Case(tokens, dtype=torch.float32, seed=seed), me.size, me.nodes)
    x, probs, ids = (
        part[me.rank].to(me.device) for part in (group.xs, group.probs, group.routings)
    )
    return x.requires_grad_(), probs.requires_grad_(), ids


def make_layer(buffer, fp8=False, weighted=True, **options):
    def layer(x, probs, ids):
        plan = buffer.plan(ids, **options)
        rows, row_probs = hybrid_ep.dispatch(2 * x, plan, probs, fp8=fp8)
        if weighted:
            y = hybrid_ep.combine(rows.sin(), plan, row_probs)
        else:
            y = hybrid_ep.combine(rows.sin() * row_probs[:, None], plan)
        return y + x, plan.tokens_per_expert, plan.expert_offsets, plan.overflowed

    return layer


def assert_agree(compiled, layer, *arguments):
    outcomes = []
    for function in (layer, compiled):
        results = function(*arguments)
        leaves = [tensor for tensor in arguments[:2] if tensor.requires_grad]
        outcomes.append((results, torch.autograd.grad(results[0].square().sum(), leaves)))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


@pytest.mark.ranks(2, "2x1", backends=ONE_MOVER, slow=["2x1"])
def test_exact_plans(me):
    layer = make_layer(prepare(me), pad_multiple=4)
    compiled = torch.compile(layer, backend="aot_eager")
    for seed, tokens in enumerate([(24, 9), (24, 9), (50, 0)]):
        assert_agree(compiled, layer, *inputs(me, tokens, seed))


@pytest.mark.ranks(2, "2x1", backends=ONE_MOVER)
def test_static_plans_make_one_graph_for_any_number_of_tokens(me):
    buffer = prepare(me)
    layer = make_layer(buffer, fp8=True, weighted=False, expert_capacity=16, zero_unused=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for tokens in [(24, 9), (20, 10)]:
        assert_agree(compiled, layer, *inputs(me, tokens))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_agree(compiled, layer, *inputs(me, (32, 5)))
    buffer.check()


@pytest.mark.ranks(1, 2, backends=ONE_MOVER)
@pytest.mark.parametrize("options", [STATIC, {}], ids=["static", "exact"])
@pytest.mark.slow
def test_inductor(me, options):
    layer = make_layer(prepare(me), **options)
    compiled = torch.compile(layer, fullgraph=bool(options))
    for seed in range(2):
        assert_agree(compiled, layer, *inputs(me, seed=seed))


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_plans_cross_the_edges_of_graphs(me):
    buffer = prepare(me)
    x, probs, ids = inputs(me)

    def make_plan():
        return buffer.plan(ids, **STATIC)

    def use(x, probs, plan):
        lent = buffer.input_tensor(len(x)).copy_(x)
        rows, row_probs = hybrid_ep.dispatch(lent, plan, probs)
        values, scales, _ = hybrid_ep.dispatch_quantized(x, plan)
        moved = hybrid_ep.dispatch_quantized(ids, plan, probs, scales=x)
        return hybrid_ep.combine(rows, plan, row_probs), values.float(), scales, moved

    options = {"backend": "aot_eager", "fullgraph": True}
    for plan in (make_plan(), torch.compile(make_plan, **options)()):
        assert plan.split_sizes == make_plan().split_sizes
        assert_agree(torch.compile(use, **options), use, x.detach(), probs, plan)


@pytest.mark.ranks(2, backends=["cpu"])
def test_a_call_whose_result_is_unused_is_still_made(me):
    buffer = prepare(me)
    x, _, ids = inputs(me)

    def layer(x):
        rows, _ = hybrid_ep.dispatch(x, buffer.plan(ids, **STATIC))
        return rows if me.rank == 0 else x + 1

    torch.compile(layer, backend="aot_eager", fullgraph=True)(x.detach())
    assert_agree(*[make_layer(buffer)] * 2, *inputs(me))


def save_ours(context, operator, *arguments, **keywords):
    ours = operator.namespace == "hybrid_ep"
    return CheckpointPolicy.MUST_SAVE if ours else CheckpointPolicy.PREFER_RECOMPUTE


SAVING_OURS = partial(create_selective_checkpoint_contexts, save_ours)


@pytest.mark.ranks(2, backends=["cpu"])
def test_checkpointing(me):
    layer = make_layer(prepare(me), **STATIC)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)

    def outside(*arguments):
        return checkpoint(compiled, *arguments, use_reentrant=False)

    def inside(*arguments):
        return checkpoint(layer, *arguments, use_reentrant=False, context_fn=SAVING_OURS)

    assert_agree(outside, layer, *inputs(me))
    assert_agree(torch.compile(inside, backend="aot_eager", fullgraph=True), layer, *inputs(me))


@pytest.mark.ranks(1, backends=["cpu"])
def test_an_input_tensor_from_outside_is_refused(me):
    buffer = prepare(me)
    x, _, ids = inputs(me)
    plan = buffer.plan(ids, **STATIC)
    compiled = torch.compile(lambda x: hybrid_ep.dispatch(x, plan), backend="aot_eager")
    with pytest.raises(ValueError, match="cannot take an input tensor"):
        compiled(buffer.input_tensor(len(x)))


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_combine_with_probs(me):
    buffer = prepare(me)

    def round_trip(x, probs, ids):
        plan = buffer.plan(ids, capacity=100)
        rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
        return hybrid_ep.combine_with_probs(rows, plan, row_probs)

    x, probs, ids = inputs(me)
    y, returned = torch.compile(round_trip, fullgraph=True, backend="aot_eager")(x, probs, ids)
    assert torch.equal(y, 2 * x) and torch.equal(returned, probs) and not y.requires_grad
