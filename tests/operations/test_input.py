"""The input tensor: used in place, and never stale without an error."""

import gc
import time

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hybrid_ep

from ..cases import MIXED, Case, Group, check_case, check_combine
from ..lifecycle.test_faults import held
from ..reference import quantise

SHAPES = (1, 2, "2x2")
ONE_MOVER = ["cpu", "cuda-tma"]


def prepare(me, case=None):
    group = Group(case or Case(), me.size, me.nodes)
    buffer = group.case.buffer(me)
    return group, buffer, group.plan(me, buffer), group.xs[me.rank].to(me.device)


def filled(buffer, x):
    return buffer.input_tensor(len(x)).copy_(x)


@pytest.mark.ranks(1, backends=ONE_MOVER)
def test_the_first_call_may_be_interrupted_once_its_memory_is_mapped(me):
    group, buffer, plan, x = prepare(me)
    memory_type = type(buffer._exchange.backend.windows.local._memory)
    create, before = memory_type.create, held()

    def create_and_raise(*arguments):
        create(*arguments)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(memory_type, "create", create_and_raise)
        buffer.input_tensor(len(x))
    assert held() <= before
    group.assert_dispatched(me.rank, hybrid_ep.dispatch(filled(buffer, x), plan)[0], group.xs)


@pytest.mark.ranks(1, 4, "2x2")
@pytest.mark.parametrize("hidden", [64, 99])
def test_results_and_gradients(me, hidden):
    group, buffer, _, x = prepare(me, Case((24, 0, 7), hidden, static=MIXED))
    probs, gradients = group.probs[me.rank].to(me.device), group.random_rows()
    x.requires_grad_()
    lent = x if me.rank == 2 else filled(buffer, x)  # ranks need not agree
    assert lent.shape == x.shape and lent.is_contiguous()
    rows, row_probs = hybrid_ep.dispatch(lent, group.plan(me, buffer), probs)
    rows.backward(group.soiled(me, gradients))
    group.assert_dispatched(me.rank, rows, group.xs)
    assert row_probs.tolist() == group.reference.dispatch_probs(me.rank, group.probs).tolist()
    group.assert_combined(me.rank, x.grad, gradients)


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_peers_read_it_where_it_lies(me):
    """The mover is given other tokens, which would arrive if it staged them."""
    group, buffer = Group(Case(), me.size), me.buffer()
    group.routings = [routing % 2 + 2 * (1 - rank) for rank, routing in enumerate(group.routings)]
    group.reroute()
    plan, x, backend = group.plan(me, buffer), group.xs[me.rank], buffer._exchange.backend
    dispatch, lent = backend.dispatch, filled(buffer, x.to(me.device))
    me.patch(backend, "dispatch", lambda *a: dispatch(*a[:2], a[2]._replace(x=-lent)))
    group.assert_dispatched(me.rank, hybrid_ep.dispatch(lent, plan)[0], group.xs)


@pytest.mark.ranks(*SHAPES, backends=ONE_MOVER)
def test_it_outlasts_growth_and_a_combine(me):
    group, buffer, plan, x = prepare(me)
    lent, rows = filled(buffer, x), group.random_rows()
    larger = Group(Case((900,), top_k=(3,)), me.size, me.nodes)
    hybrid_ep.combine(larger.soiled(me, larger.random_rows()), larger.plan(me, buffer))
    group.assert_combined(me.rank, hybrid_ep.combine(group.soiled(me, rows), plan), rows)
    group.assert_dispatched(me.rank, hybrid_ep.dispatch(lent, plan)[0], group.xs)


@pytest.mark.ranks(*SHAPES, backends=ONE_MOVER)
def test_views_and_other_forms(me):
    group, buffer, plan, x = prepare(me)
    rows, _ = hybrid_ep.dispatch(filled(buffer, x)[:, 8:24], plan)
    group.assert_moved(me.rank, rows, [theirs[:, 8:24] for theirs in group.xs])
    rows, _ = hybrid_ep.dispatch(filled(buffer, x), plan, fp8=True)
    group.assert_moved(me.rank, rows, [quantise(theirs)[2] for theirs in group.xs])
    _, row_scales, _ = hybrid_ep.dispatch_quantized(-x, plan, scales=filled(buffer, x))
    group.assert_moved(me.rank, row_scales, group.xs)


@pytest.mark.ranks(2, 4, backends=ONE_MOVER)
def test_a_fill_waits_for_slow_readers(me):
    group, buffer, plan, _ = prepare(me)
    batches = [group.random_tokens() for _ in range(4)]
    mine = [xs[me.rank].to(me.device) for xs in batches]
    me.read_slowly(buffer, 0.05 * (me.rank == 1))
    results = [hybrid_ep.dispatch(filled(buffer, x), plan)[0] for x in mine]
    for rows, xs in zip(results, batches, strict=True):
        group.assert_dispatched(me.rank, rows, xs)


@pytest.mark.ranks(*SHAPES, backends=ONE_MOVER)
def test_stale_contents_are_refused(me):
    group, buffer, plan, x = prepare(me)
    for overwrite in (
        lambda lent: hybrid_ep.dispatch(lent, plan),
        lambda _: hybrid_ep.dispatch(x, plan),
        lambda _: check_combine(me, group, plan),  # whose backward pass is a dispatch
    ):
        overwrite(lent := filled(buffer, x))
        with pytest.raises(ValueError, match="before each fill"):
            hybrid_ep.dispatch(lent, plan)
    with pytest.raises(ValueError, match="past the limit of 24"):
        buffer.input_tensor(25)
    check_case(me, Case(), buffer)


@pytest.mark.ranks(*SHAPES, backends=ONE_MOVER)
@pytest.mark.parametrize("saved", ["before", "after"])
def test_a_backward_pass_that_saved_it_raises(me, saved):
    _, buffer, plan, x = prepare(me)
    lent, weight = filled(buffer, x), torch.ones_like(x, requires_grad=True)
    product = lent * weight
    hybrid_ep.dispatch(lent, plan)
    if saved == "after":
        product = lent * weight
        hybrid_ep.dispatch(x, plan)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_checkpointing_gets_right_gradients(me):
    """Its hooks would hide an overwritten tensor from autograd."""
    _, buffer, plan, x = prepare(me)
    weight = torch.ones_like(x, requires_grad=True)

    def layer(x):
        lent = filled(buffer, x)
        return lent * weight + hybrid_ep.combine(hybrid_ep.dispatch(lent, plan)[0].sin(), plan)

    checkpoint(layer, x.requires_grad_(), use_reentrant=False).sum().backward()
    assert torch.equal(weight.grad, x)


@pytest.mark.ranks(1, 2, backends=ONE_MOVER)
def test_it_outlives_the_buffer(me):
    _, buffer, plan, x = prepare(me)
    with torch.inference_mode():
        hybrid_ep.dispatch(filled(buffer, x), plan)
    part = filled(buffer, x)[3:]
    buffer.close()
    assert torch.equal(part, x[3:])
    del part
    gc.collect()
    assert buffer.nbytes == 0


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_a_fill_after_a_timeout_is_never_a_late_readers_result(me):
    me.meet()
    group, buffer = Group(Case(), me.size), me.buffer(timeout=2 if me.rank == 0 else 120)
    plan, x = group.plan(me, buffer), group.xs[me.rank].to(me.device)
    me.read_slowly(buffer, 4 * me.rank)
    rows, _ = hybrid_ep.dispatch(filled(buffer, x), plan)
    if me.rank == 0:
        buffer.input_tensor(len(x)).fill_(777).sum().item()
    else:
        assert rows.isnan().all()
    with pytest.raises(hybrid_ep.PeerTimeout) as caught:
        buffer.check()
    assert caught.value.ranks == [1]


@pytest.mark.ranks(3, backends=ONE_MOVER)
def test_a_reader_of_an_invalidated_input_is_not_blamed(me):
    _, buffer, plan, x = prepare(me)
    status = buffer._exchange.backend.status
    me.read_slowly(buffer, 3 * (me.rank == 1))
    rows, _ = hybrid_ep.dispatch(x, plan)
    if me.rank != 1:
        buffer.check()
    if me.rank == 0:
        time.sleep(1)  # until rank 2 has finished too
        status.abort = 1  # as its exit would
        buffer.input_tensor(len(x)).sum().item()
    if me.rank == 2:
        rows, _ = hybrid_ep.dispatch(filled(buffer, x), plan)
    if me.rank != 0:
        assert rows.isnan().all()
        with pytest.raises(hybrid_ep.PeerTimeout) as caught:
            buffer.check()
        assert caught.value.ranks == [0]
