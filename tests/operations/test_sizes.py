"""`reserve`, the read-only sizes, and the list of a process's buffers."""

import gc
from dataclasses import replace

import pytest
import torch

import hybrid_ep

from ..cases import MIXED, Case, Group, check_case, check_combine, check_dispatch
from .test_compile import assert_agree, inputs, make_layer, prepare
from .test_graphs import Step

ONE_MOVER = ["cpu", "cuda-tma"]
SMALL = Case(hidden=1024, static=MIXED)
LARGE = Case((300, 7), 1024, top_k=(3, 1), static=({"capacity": 900}, *MIXED[1:]), seed=1)


@pytest.mark.ranks(1, 2, "2x2", backends=ONE_MOVER)
def test_the_sizes_are_the_groups_and_read_only(me):
    buffer = me.buffer(max_tokens=5 + me.rank, top_k=me.size - me.rank, dtype=torch.float16)
    sizes = {"max_tokens": 4 + me.size, "top_k": me.size, "hidden_size": 64}
    sizes |= {"num_experts": 2 * me.size, "dtype": torch.float16, "device": me.device}
    sizes |= {"num_nodes": me.nodes, "ranks_per_node": me.size // me.nodes}
    check_case(me, Case((300,), top_k=(5,)), buffer)  # an exact plan's growth changes none
    for name, value in sizes.items():
        assert getattr(buffer, name) == value
        with pytest.raises(AttributeError):
            setattr(buffer, name, value)


@pytest.mark.ranks(1, 3, "2x2", "3x1", backends=ONE_MOVER)
def test_static_plans_get_the_largest_that_any_rank_asks_for(me):
    buffer = SMALL.buffer(me)
    before = [check_case(me, case, buffer) for case in (SMALL, Case((50,), 1024, top_k=(4,)))]
    with pytest.raises(ValueError, match=r"max_tokens=24 .* reserve\(\)"):
        buffer.plan(torch.zeros(25, 1, dtype=torch.int64, device=me.device), capacity=8)
    is_last = me.rank == me.size - 1
    buffer.reserve(max_tokens=300 if me.rank == 0 else 30, top_k=3 if is_last else None)
    assert (buffer.max_tokens, buffer.top_k) == (300, 3)
    nbytes = buffer.nbytes
    buffer.reserve(max_tokens=1, top_k=1)
    buffer.reserve()
    assert (buffer.max_tokens, buffer.top_k) == (300, 3)
    check_case(me, LARGE, buffer)
    check_case(me, replace(LARGE, static=({},)), buffer)
    assert buffer.nbytes == nbytes
    for group, plan in before:
        check_dispatch(me, group, plan)
        check_combine(me, group, plan)


@pytest.mark.ranks(2, "2x1", backends=ONE_MOVER)
def test_a_reservation_that_is_refused_changes_nothing(me):
    buffer = SMALL.buffer(me)
    for sizes, error in ({"top_k": 0}, ValueError), ({"max_tokens": 1.5}, TypeError):
        with pytest.raises(error, match=next(iter(sizes))):
            buffer.reserve(**sizes)
    with pytest.raises(ValueError, match=r"1,025 experts .* limit of 1,024"):
        buffer.reserve(max_tokens=100, top_k=1025 if me.rank else 2)
    buffer.suspend()
    with pytest.raises(hybrid_ep.HybridEPError, match="suspended"):
        buffer.reserve(max_tokens=100)
    buffer.resume()
    assert (buffer.max_tokens, buffer.top_k) == (24, 2)
    check_case(me, SMALL, buffer)


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_a_reserved_input_tensor_outlasts_an_earlier_plans_combine(me):
    buffer = SMALL.buffer(me)
    early, early_plan = check_case(me, SMALL, buffer)
    buffer.reserve(max_tokens=300, top_k=3)
    group = Group(LARGE, me.size)
    x = buffer.input_tensor(len(group.xs[me.rank])).copy_(group.xs[me.rank])
    hybrid_ep.combine(early.soiled(me, early.random_rows()), early_plan)
    group.assert_dispatched(me.rank, hybrid_ep.dispatch(x, group.plan(me, buffer))[0], group.xs)


@pytest.mark.ranks(1, 2, "2x2", backends=["cuda-tma"])
def test_graphs_from_before_and_after_replay_in_turn(me):
    buffer = SMALL.buffer(me)
    cases = [SMALL, replace(SMALL, tokens=(100,)), LARGE]
    steps = []
    for case in cases:
        buffer.reserve(max_tokens=max(case.tokens), top_k=max(case.top_k))
        steps.append(Step(me, buffer, case))
    check_case(me, Case((500,), 1024), buffer)
    for seed in range(2):
        for step, case in zip(steps, cases, strict=True):
            step.check(Group(replace(case, seed=seed), me.size, me.nodes))
        buffer.suspend()
        buffer.resume()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        steps[0].y_grad.zero_()
        with pytest.raises(hybrid_ep.HybridEPError, match=r"reserve\(\) needs the host"):
            buffer.reserve(max_tokens=1)


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_a_compiled_backward_pass_outlasts_a_reservation(me):
    buffer = prepare(me)
    layer = make_layer(buffer, capacity=200, zero_unused=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x, *rest = inputs(me)
    pending = [function(x, *rest)[0].sum() for function in (layer, compiled)]
    buffer.reserve(max_tokens=100)
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in pending))
    assert_agree(compiled, layer, *inputs(me, (100, 9)))


@pytest.mark.ranks(1, backends=ONE_MOVER)
def test_buffers_lists_the_open_ones_oldest_first(me):
    gc.collect()
    others = hybrid_ep.buffers()
    sizes = {"hidden_size": 8, "num_experts": 2, "top_k": 1, "max_tokens": 4, "device": me.device}
    made = [hybrid_ep.Buffer(None, **sizes) for _ in range(4)]
    assert hybrid_ep.buffers() == others + made
    made[0].suspend()
    made[1].close()
    plan = made[2].plan(torch.zeros(1, 1, dtype=torch.int64, device=me.device))
    kept = [id(made[0]), id(made[2])]
    del made[2:]
    assert [id(buffer) for buffer in hybrid_ep.buffers()[len(others) :]] == kept
    del plan, made
    assert hybrid_ep.buffers() == others


@pytest.mark.ranks("2x1", backends=["cuda-tma"])
def test_sizes_that_creep_upwards_strand_memory_only_once(me):
    buffer = me.buffer(hidden_size=7168, max_tokens=64)
    first, tokens = buffer.nbytes, 64
    while tokens < 2000:
        buffer.reserve(max_tokens=(tokens := tokens * 9 // 8))
    assert buffer.nbytes < first + 1.02 * me.buffer(hidden_size=7168, max_tokens=tokens).nbytes
