"""Ranks at different speeds, plans in any order, and a buffer that grows."""

import gc
import random
import weakref

import pytest
import torch

import hybrid_ep

from ..cases import Case, Group, check_case, check_combine, check_dispatch
from ..conftest import NODES


@pytest.mark.ranks(2, 4, *NODES)
def test_one_rank_outgrows_the_buffer(me):
    buffer = me.buffer(max_tokens=512, hidden_size=2048)
    early_group, early_plan = check_case(me, Case(tokens=(40,)), buffer)
    before = buffer.nbytes
    check_case(me, Case(tokens=(513, 100), seed=1), buffer)
    check_case(me, Case(tokens=(100, 1100), top_k=(2, 4), seed=2), buffer)
    sizes = me.gather(buffer.nbytes)
    assert len(set(sizes)) == 1 and sizes[0] > before
    check_dispatch(me, early_group, early_plan)
    check_combine(me, early_group, early_plan)


@pytest.mark.ranks(1, 4, *NODES)
def test_a_map_outgrows_top_k_and_tokens_at_once(me):
    case = Case(tokens=(70, 5), local_experts=6, top_k=(6, 1), form=(torch.bool,))
    check_case(me, case, case.buffer(me, top_k=1, max_tokens=0))


@pytest.mark.ranks(2, "2x1")
def test_sizes_become_the_largest_of_the_group(me):
    buffer = me.buffer(max_tokens=(9000, 1)[me.rank], top_k=(1, 3)[me.rank], hidden_size=256)
    before = buffer.nbytes
    buffer.plan(torch.zeros(9000, 3, dtype=torch.int64, device=me.device))
    assert buffer.nbytes == before


def slow_down_reads(me, buffer, rng):
    """Pauses between the writes and the reads: where a fast peer could overwrite the window."""

    def pause():
        me.read_slowly(buffer, rng.choice((0, 0.02)))
        me.dawdle(rng.choice((0, 0.02)))

    me.before_step(buffer, pull=pause, push_and_sum=pause)


@pytest.mark.ranks(2, 4, *NODES)
def test_a_fast_rank_overwrites_nothing(me):
    buffer = me.buffer()
    rng = random.Random(me.rank)
    slow_down_reads(me, buffer, rng)
    group = Group(Case(), me.size, me.nodes)
    plan = group.plan(me, buffer)
    steps = []
    for step in "ddccdcpdpcddcc":
        inputs = group.random_rows() if step == "c" else group.random_tokens()
        steps.append((step, inputs, inputs[me.rank].to(me.device)))
    results = []
    for step, _, mine in steps:
        me.dawdle(rng.choice((0, 0, 0.01)))
        if step == "p":
            plan = group.plan(me, buffer)
        results.append((hybrid_ep.combine if step == "c" else hybrid_ep.dispatch)(mine, plan))
    for (step, inputs, _), result in zip(steps, results, strict=True):
        if step == "c":
            group.assert_combined(me.rank, result, inputs)
        else:
            group.assert_dispatched(me.rank, result[0], inputs)


@pytest.mark.ranks(4, *NODES)
def test_old_plans_work_in_any_order(me):
    buffer = me.buffer()
    groups = [Group(Case(tokens=(9 + 7 * n, 20), seed=n), me.size, me.nodes) for n in range(4)]
    plans = [group.plan(me, buffer) for group in groups]
    for n in (2, 0, 3, 0, 1):
        check_combine(me, groups[n], plans[n])
        check_dispatch(me, groups[n], plans[n])
    with pytest.raises(ValueError, match=f"the plan has {plans[0].num_rows} rows"):
        hybrid_ep.combine(torch.ones(plans[0].num_rows + 1, 64, device=me.device), plans[0])


@pytest.mark.ranks(1, 2, *NODES)
def test_plans_larger_and_smaller_than_the_one_before(me):
    """On the GPU, tables are first filled at a size guessed from earlier plans."""
    buffer = me.buffer(max_tokens=90, top_k=4)
    for seed, (tokens, top_k) in enumerate([(20, 4), (20, 4), (70, 1), (0, 1), (9, 2), (90, 4)]):
        check_case(me, Case((tokens,), top_k=(top_k,), pad_multiple=(4,), seed=seed), buffer)


@pytest.mark.ranks(2, *NODES)
def test_a_plan_dropped_while_its_kernels_are_queued(me):
    buffer = me.buffer()
    group = Group(Case(), me.size, me.nodes)
    x = group.xs[me.rank].to(me.device)
    plan = group.plan(me, buffer)
    gone = weakref.ref(plan)
    me.dawdle(0.05)
    rows, _ = hybrid_ep.dispatch(x, plan)
    gc.disable()
    del plan
    gc.enable()
    assert gone() is None
    litter = [torch.full((n,), -7, dtype=torch.int32, device=me.device) for n in range(1, 600, 9)]
    group.assert_dispatched(me.rank, rows, group.xs)
    assert all((tensor == -7).all() for tensor in litter)


@pytest.mark.ranks(1, 2, *NODES)
def test_the_same_bits_every_time(me):
    """At the size where a ring stage handed back early has shown up in other dispatchers."""
    tokens, hidden, repeats = (1024, 7168, 100) if me.device.type == "cuda" else (64, 512, 5)
    if me.nodes > 1:
        repeats = 5  # the ring is the same, and ranks that share a GPU take seconds over each
    generator = torch.Generator(me.device).manual_seed(me.rank)
    draw = {"generator": generator, "device": me.device}
    buffer = me.buffer(hidden_size=hidden, num_experts=48, top_k=8, max_tokens=tokens)
    ids = torch.rand(tokens, 48, **draw).topk(8).indices
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16, **draw)
    probs = torch.rand(tokens, 8, **draw)
    first = None
    for _ in range(repeats):
        plan = buffer.plan(ids, pad_multiple=32)
        rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
        results = (rows, hybrid_ep.combine(rows, plan, row_probs))
        first = first or results
        assert all(map(torch.equal, results, first))
    right = x.float() * probs.sum(1, keepdim=True)
    torch.testing.assert_close(
        first[1].float(), right, rtol=(2 if me.nodes == 1 else 3) * 2**-8, atol=0
    )


@pytest.mark.ranks(8, "8x1", backends=["cpu", "cuda-tma"], slow=["cuda-tma-8x1"])
def test_groups_build_their_buffers_without_the_others(me):
    """Rank means rank in the group, and those outside it take no part."""
    if me.regroup([1, 6], [2, 3, 7]):
        me.nodes = min(me.nodes, me.size)
        for seed in range(me.size):
            check_case(me, Case(seed=seed))
