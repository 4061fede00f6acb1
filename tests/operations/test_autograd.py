"""Gradients in every combination, and under activation checkpointing."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import hybrid_ep

from ..cases import Case, Group
from ..conftest import NODES

ONE_MOVER = ["cpu", "cuda-tma"]


def layer(buffer, routing, x, probs, weight):
    """Experts with no rows are skipped, so a rank that gets none saves nothing of its own."""
    plan = buffer.plan(routing, pad_multiple=4)
    rows, row_probs = hybrid_ep.dispatch(x.sin(), plan, probs)
    parts = [part @ weight if len(part) else part for part in rows.split(plan.split_sizes)]
    return hybrid_ep.combine(torch.cat(parts), plan, row_probs)


def leaves(me, group, needs=(True, True, True)):
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(me.rank))
    tensors = (group.xs[me.rank], group.probs[me.rank], weight)
    return [
        t.to(me.device, copy=True).requires_grad_(n) for t, n in zip(tensors, needs, strict=True)
    ]


def assert_equal_gradients(found, right):
    for mine, theirs in zip(found, right, strict=True):
        if mine.requires_grad and theirs.grad is not None:
            assert torch.equal(mine.grad, theirs.grad)
        else:
            assert mine.grad is None


@pytest.mark.ranks(1, backends=["cpu"])
def test_against_finite_differences(me):
    buffer = me.buffer(hidden_size=3, dtype=torch.float64)
    plan = buffer.plan(torch.tensor([[0, 1], [1, 1], [-1, 0], [-1, -1]]), pad_multiple=4)

    def both(x, probs):
        rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
        return hybrid_ep.combine(rows.exp(), plan, row_probs)

    inputs = [torch.rand(4, n, dtype=torch.float64, requires_grad=True) for n in (3, 2)]
    assert torch.autograd.gradcheck(both, inputs)


@pytest.mark.ranks(2, *NODES)
@pytest.mark.parametrize(
    "needs", [(True, False, False), (False, True, False), (False, False, True)]
)
def test_each_gradient_alone(me, needs):
    group = Group(Case(dtype=torch.float32), me.size, me.nodes)
    buffer, routing = group.case.buffer(me), group.routings[me.rank].to(me.device)
    everything, some = leaves(me, group), leaves(me, group, needs)
    for inputs in (everything, some):
        layer(buffer, routing, *inputs).sum().backward()
    assert_equal_gradients(some, everything)


@pytest.mark.ranks(2, "2x1", backends=ONE_MOVER)
def test_ranks_may_use_different_outputs(me):
    """Rank 0 uses only its rows and rank 1 only their probs; every token goes to both."""
    plan = me.buffer().plan(torch.tensor([[0, 2]] * 3, device=me.device))
    x = torch.ones(3, 8, device=me.device, requires_grad=True)
    probs = torch.ones(3, 2, device=me.device, requires_grad=True)
    hybrid_ep.dispatch(x, plan, probs)[me.rank].sum().backward()
    assert x.grad.tolist() == [[1] * 8] * 3
    assert probs.grad.tolist() == [[0, 1]] * 3


@pytest.mark.ranks(2, *NODES, backends=ONE_MOVER)
def test_gradients_with_no_memory_of_their_own(me):
    plan = me.buffer().plan(torch.tensor([[0, 2]] * 3, device=me.device))
    x = torch.ones(3, 8, device=me.device, requires_grad=True)
    y = hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan)
    (lazy_zeros,) = torch.autograd.grad(y.sgn().sum(), x, retain_graph=True)
    (negated,) = torch.autograd.grad(y, x, torch._neg_view(x.detach()), retain_graph=True)
    (pending,) = torch.autograd.grad(y, x, AsyncCollectiveTensor(x.detach()))
    assert [grad.unique().tolist() for grad in (lazy_zeros, negated, pending)] == [[0], [-2], [2]]


def selective(operations):
    contexts = partial(create_selective_checkpoint_contexts, operations)
    return partial(checkpoint, use_reentrant=False, context_fn=contexts)


ATEN = torch.ops.aten
CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "selective, GEMMs": selective([ATEN.mm.default]),
    "selective, allocations": selective([ATEN.empty.memory_format, ATEN.new_empty.default]),
}


@pytest.mark.ranks(1, 4, *NODES, backends=ONE_MOVER, slow=["2x2"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("routing", ["uniform", "expert 0"])
def test_checkpointing(me, kind, routing):
    group = Group(Case(tokens=(24, 0, 9), dtype=torch.float32, routing=routing), me.size, me.nodes)
    buffer = group.case.buffer(me, max_tokens=2)  # it grows in the forward pass only
    call = partial(layer, buffer, group.routings[me.rank].to(me.device))

    def two_layers(run_layer):
        first, (_, *second) = leaves(me, group), leaves(me, group)
        run_layer(run_layer(*first), *second).sum().backward()
        return first + second

    assert_equal_gradients(two_layers(partial(CHECKPOINTS[kind], call)), two_layers(call))


@pytest.mark.ranks(2, *NODES, backends=ONE_MOVER)
def test_recomputation_reaches_dispatch_on_a_rank_that_saved_nothing(me):
    buffer = me.buffer(dtype=torch.float32)
    routing = torch.zeros(5, 1, dtype=torch.int64, device=me.device)

    def unweighted(x):
        plan = buffer.plan(routing)
        rows, _ = hybrid_ep.dispatch(x, plan)
        return hybrid_ep.combine(rows * rows if len(rows) else rows, plan)

    x = torch.full((5, 64), 3.0, device=me.device, requires_grad=True)
    checkpoint(unweighted, x, use_reentrant=False).sum().backward()
    assert x.grad.unique().tolist() == [6]


@pytest.mark.ranks(2, *NODES, backends=ONE_MOVER)
def test_dispatch_modes_see_nothing(me):
    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, operation, *_, **__):
            raise AssertionError(f"saw {operation}")

    group, buffer = Group(Case(), me.size, me.nodes), me.buffer()
    routing, x = group.routings[me.rank].to(me.device), group.xs[me.rank].to(me.device)
    with Refuse():
        plan = buffer.plan(routing)
        rows, _ = hybrid_ep.dispatch(x, plan)
        hybrid_ep.combine(rows, plan)
    group.assert_dispatched(me.rank, rows, group.xs)


@pytest.mark.ranks(2, *NODES, backends=ONE_MOVER)
def test_a_buffer_and_plan_from_inference_mode_can_train(me):
    group = Group(Case(dtype=torch.float32), me.size, me.nodes)
    x, probs, _ = leaves(me, group)
    with torch.inference_mode():
        plan = group.plan(me, group.case.buffer(me))
        hybrid_ep.dispatch(x, plan, probs)
    hybrid_ep.combine(hybrid_ep.dispatch(x, plan, probs)[0], plan).sum().backward()
    assert x.grad.unique().tolist() == [2]


@pytest.mark.ranks(1, backends=["cpu"])
def test_forward_mode_gradients_are_refused(me):
    plan = me.buffer().plan(torch.zeros(2, 1, dtype=torch.int64))
    x = torch.ones(2, 4, requires_grad=True)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        hybrid_ep.combine(forward_ad.make_dual(x.detach(), torch.ones(2, 4)), plan)


@pytest.mark.ranks(2, backends=["cpu", "cuda-tma"])
@pytest.mark.parametrize("send", ["dispatch", "dispatch_quantized"])
def test_checkpointing_a_dispatch_with_no_gradient_when_a_rank_saves_nothing(me, send):
    buffer, weight = me.buffer(), torch.ones((), device=me.device, requires_grad=True)
    x = torch.full((4, 64), 448.0, dtype=torch.bfloat16, device=me.device)

    def layer():
        plan = buffer.plan(torch.zeros(4, 1, dtype=torch.int64, device=me.device))
        rows = getattr(hybrid_ep, send)(x, plan)[0].bfloat16()
        return hybrid_ep.combine(rows * weight if len(rows) else rows + weight, plan)

    checkpoint(layer, use_reentrant=False).sum().backward()
    assert weight.grad == (8 * 64 * 448 if me.rank == 0 else 0)
    buffer.check()


@pytest.mark.ranks(1, 3, "2x2")
@pytest.mark.parametrize("form", [torch.int64, torch.bool])
def test_combine_with_probs_is_the_backward_pass_of_dispatch(me, form):
    group = Group(
        Case((24, 0, 7), pad_multiple=(4,), form=(form,), routing="holes"), me.size, me.nodes
    )
    plan = group.plan(me, group.case.buffer(me))
    all_rows, all_probs = group.random_rows(), group.random_scalars()
    rows, row_probs = (group.soiled(me, each).requires_grad_() for each in (all_rows, all_probs))
    with pytest.raises(ValueError, match="row_probs must be"):
        hybrid_ep.combine_with_probs(rows, plan, row_probs[:, None])
    with pytest.raises(TypeError, match="row_probs must be a tensor"):
        hybrid_ep.combine_with_probs(rows, plan, None)
    y, probs = hybrid_ep.combine_with_probs(rows, plan, row_probs)
    assert not (y.requires_grad or probs.requires_grad)
    group.assert_combined(me.rank, y, all_rows)
    right = group.reference.return_probs(me.rank, all_probs, group.routings[me.rank].shape)
    assert probs.dtype is torch.float32 and torch.equal(probs.cpu().double(), right)


@pytest.mark.ranks(1, 3, "2x2", backends=ONE_MOVER)
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("static", [{}, {"capacity": 200, "zero_unused": True}])
def test_higher_derivatives(me, weighted, static):
    """Expert e multiplies the sine of its rows by e + 1, so a token's result needs no exchange."""
    case = Case((9, 0, 5), 8, pad_multiple=(4,), routing="holes", dtype=torch.float32)
    group = Group(replace(case, static=(static,)), me.size, me.nodes)
    plan, ids = group.plan(me, case.buffer(me)), group.routings[me.rank].to(me.device)
    rows = torch.arange(plan.num_rows, device=me.device)
    factors = 1 + 2 * me.rank + (rows >= plan.expert_offsets[0])[:, None]

    def ours(x, probs):
        rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
        if weighted:
            return x + hybrid_ep.combine(rows.sin() * factors, plan, row_probs.square())
        return x + hybrid_ep.combine(rows.sin() * factors * row_probs.square()[:, None], plan)

    def dense(x, probs):
        return x + x.sin() * (probs.square() * (ids + 1)).sum(1, keepdim=True)

    def derivatives(function):
        inputs, found = leaves(me, group)[:2], []
        loss = function(*inputs).square().sum()
        for _ in range(3):
            found += (gradients := torch.autograd.grad(loss, inputs, create_graph=True))
            loss = sum((1 + gradient.square()).log().sum() for gradient in gradients)
        return found

    for found, right in zip(derivatives(ours), derivatives(dense), strict=True):
        scale = float(right.detach().abs().max()) if len(right) else 0
        torch.testing.assert_close(found, right, rtol=1e-3, atol=1e-3 * scale)


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_a_collectives_result_is_waited_for_and_used(me):
    class Pending(AsyncCollectiveTensor):
        """Its values are there only once it has been waited for."""

        def trigger_wait(self):
            return self.elem.copy_(self.values)

    def pending(tensor):
        result = Pending(torch.zeros_like(tensor))
        result.values = tensor
        return result.requires_grad_(tensor.is_floating_point())

    group = Group(Case(), me.size)
    plan = group.case.buffer(me).plan(pending(group.routings[me.rank].to(me.device)))
    x, probs = (pending(each[me.rank].to(me.device)) for each in (group.xs, group.probs))
    rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
    group.assert_dispatched(me.rank, rows, group.xs)
    assert (torch.autograd.grad(rows.sum(), x)[0] == 2).all()
    rows, row_probs = rows.detach(), row_probs.detach()
    y = hybrid_ep.combine(pending(rows), plan, pending(row_probs))
    assert torch.equal(y, hybrid_ep.combine(rows, plan, row_probs))


TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "make_fx before dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "jit.trace": torch.jit.trace,
}


@pytest.mark.ranks(1, backends=ONE_MOVER)
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_that_would_replay_a_result_are_refused(me, tracer):
    buffer, ids = me.buffer(), torch.tensor([[0, 1]] * 3, device=me.device)
    x = torch.ones(3, 64, dtype=torch.bfloat16, device=me.device, requires_grad=True)
    plan = buffer.plan(ids, capacity=6)
    y = hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan)
    for function, argument in (
        (lambda ids: buffer.plan(ids, capacity=6).tokens_per_expert, ids),
        (lambda x: hybrid_ep.dispatch(x, plan)[0], x.detach()),
        (lambda rows: hybrid_ep.combine(rows, plan), x.repeat(2, 1)),
    ):
        with pytest.raises(hybrid_ep.HybridEPError, match="cannot be traced"):
            TRACERS[tracer](function, argument)
    if tracer == "make_fx":
        with pytest.raises(hybrid_ep.HybridEPError, match="combine_backward cannot be traced"):
            make_fx(lambda grad: torch.autograd.grad(y, x, grad))(y.detach())
    with torch.device(me.device):  # a mode that traces nothing
        assert (hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan) == 2).all()
