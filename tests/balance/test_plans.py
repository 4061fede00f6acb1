"""What a balanced plan guarantees, and how even it makes a real router's choices."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hybrid_ep
from hybrid_ep import RankMismatch, RoutingError
from hybrid_ep._cpu.balance import choose_replicas

from ..cases import FORMS, Case, Group, check_case
from ..conftest import NODES
from ..strategies import CASES, seeded
from .checks import check_balanced

ONE_MOVER = ["cpu", "cuda-tma"]
CAPACITIES = ({"capacity": 24}, {"capacity": 400, "zero_unused": True})

# Each is a case, the spare slots, and the fewest rows of a replica.
CORNERS = {
    "skewed": (Case(routing="skewed", pad_multiple=(8,)), 2, 0),
    "one expert takes everything": (Case(routing="expert 0", seed=1), 1, 0),
    "an expert named twice": (Case(routing="twice", local_experts=4, top_k=(3,)), 4, 0),
    "uneven and empty ranks": (Case(tokens=(0, 64, 1, 17), routing="skewed", form=FORMS), 3, 5),
    "no tokens anywhere": (Case(tokens=(0,), pad_multiple=(32,)), 2, 0),
    "static, with drops": (Case(routing="skewed", pad_multiple=(4,), static=CAPACITIES), 2, 0),
    "replicas begin in later slices": (
        Case(tokens=(1500, 700), hidden=8, top_k=(3,), routing="skewed", weighted=False),
        2,
        0,
    ),
    "more experts than one launch lists": (
        Case(tokens=(60,), hidden=8, local_experts=300, routing="skewed", top_k=(4,)),
        40,
        0,
    ),
}


@pytest.mark.ranks(1, 4, 2, 8, *NODES, slow=["cpu-8", "cuda-vectorized"])
@pytest.mark.parametrize("corner", CORNERS)
def test_corner(me, corner):
    case, spare, least = CORNERS[corner]
    me.use_rounds(3)
    buffer = case.buffer(me, spare_experts=spare, num_sms=2 if "slices" in corner else None)
    _, ids = check_balanced(me, case, spare, least, buffer)
    has_replicas = any(expert >= 0 for theirs in ids for expert in theirs[-spare:])
    assert has_replicas == (me.size > me.nodes and any(case.tokens))


def check_drawn(me, case, spare, least):
    check_balanced(me, case, spare or case.local_experts, least)


@pytest.mark.ranks(backends=ONE_MOVER)
@pytest.mark.parametrize("examples", [8, pytest.param(150, marks=pytest.mark.slow)])
def test_random_routings(run, backend, examples):
    @seeded(examples)
    @given(
        st.sampled_from([4, 3, 2, 8, "2x2", "2x3", "2x4", "3x2"]),
        CASES,
        st.integers(0, 4),
        st.just(0) | st.integers(0, 60),
        st.booleans(),
    )
    def check(shape, case, spare, least, is_static):
        if is_static:
            case = replace(case, pad_multiple=(4,), static=CAPACITIES)
        run(shape, backend, check_drawn, case=case, spare=spare, least=least)

    check()


def loads_after(counts, ranks, spare, least):
    share, kept = len(counts) // ranks, list(counts)
    loads = [0] * ranks
    for expert, first, rank, _ in reversed(choose_replicas(counts, ranks, spare, least)):
        assert kept[expert] - first >= max(1, least) and rank != expert // share
        loads[rank], kept[expert] = loads[rank] + kept[expert] - first, first
    return [load + sum(kept[r * share : (r + 1) * share]) for r, load in enumerate(loads)]


@seeded(500)
@given(st.data(), st.integers(1, 16), st.integers(1, 6), st.integers(1, 7), st.integers(0, 50))
def test_the_choice_on_any_counts(data, ranks, share, spare, least):
    count = st.just(0) | st.integers(0, 30) | st.integers(0, 3000)
    counts = data.draw(st.lists(count, min_size=ranks * share, max_size=ranks * share))
    before = torch.tensor(counts).view(ranks, share).sum(1).tolist()
    after = loads_after(counts, ranks, spare, least)
    assert sum(after) == sum(before) and max(after) <= max(before)
    assert max(loads_after(counts, ranks, max(spare, share), 0)) == -(-sum(before) // ranks)


@pytest.mark.ranks(4, 8, "2x4", backends=ONE_MOVER, slow=[8])
def test_a_real_routers_choices(me):
    before, target = {(4, 1): (1.26, 1.02), (8, 1): (1.57, 1.02), (8, 2): (1.57, 1.10)}[
        me.size, me.nodes
    ]
    lines = Path(__file__).with_name("granite_counts.txt").read_text().splitlines()
    layers = [list(map(int, line.split())) for line in lines if not line.startswith("#")]
    tokens = sum(layers[0]) // me.size
    buffer = me.buffer(hidden_size=1, num_experts=32, top_k=1, max_tokens=tokens, spare_experts=2)
    ratios = []
    for counts in layers:
        ids = torch.arange(32).repeat_interleave(torch.tensor(counts))[me.rank :: me.size, None]
        plan = buffer.plan(ids.to(me.device), balance=True)
        hybrid_ep.dispatch(torch.zeros(tokens, 1, dtype=buffer.dtype, device=me.device), plan)
        ratios.append(max(me.gather(plan.num_rows)) / tokens)
    report = buffer.report()
    assert report.imbalance == pytest.approx(fmean(ratios)) and report.imbalance <= target
    assert round(report.routing_imbalance, 2) == before
    assert report.as_dict()["routing_imbalance"] == report.routing_imbalance
    assert f"Without balancing it would get {before} times" in str(report)


@pytest.mark.ranks(4, backends=ONE_MOVER)
def test_a_capacity_of_the_mean_never_drops(me):
    for routing in ("expert 0", "twice", "skewed", "holes"):
        case = Case(tokens=(31, 7), routing=routing, top_k=(3,))
        ids = Group(case, me.size).routings
        mean = -(-sum(int((theirs >= 0).sum()) for theirs in ids) // me.size)
        plan, _ = check_balanced(me, replace(case, static=({"capacity": mean},)), spare=2)
        assert not plan.overflowed


@pytest.mark.ranks(2, "2x2", backends=ONE_MOVER)
def test_both_kinds_of_plan_share_a_buffer_that_grows(me):
    buffer = me.buffer(max_tokens=4, spare_experts=2)
    assert buffer.spare_experts == 2
    small = Case(tokens=(4,), routing="expert 0")
    early, _ = check_balanced(me, small, 2, buffer=buffer)
    _, plain = check_case(me, Case(routing="skewed"), buffer)
    assert plain.expert_ids.tolist() == [2 * me.rank, 2 * me.rank + 1]
    assert (plain.expert_ids.dtype, plain.expert_ids.device) == (torch.int64, me.device)
    check_balanced(me, Case(tokens=(90, 200), top_k=(5,), routing="skewed"), 2, buffer=buffer)
    weights = torch.arange(2.0, device=me.device) + 2 * me.rank + 1
    assert torch.equal(hybrid_ep.replicate(weights, early), early.expert_ids[2:] + 1.0)


@pytest.mark.ranks("2x2", "3x2", backends=ONE_MOVER)
def test_no_more_bytes_cross_the_network(me):
    case, sent = Case(routing="skewed"), []
    buffer, group = case.buffer(me, spare_experts=2), Group(case, me.size, me.nodes)
    for balance in (False, True):
        buffer.reset_stats()
        plan = buffer.plan(group.routings[me.rank].to(me.device), balance=balance)
        if balance:
            hybrid_ep.replicate(torch.ones(2, 100, device=me.device), plan)
        hybrid_ep.combine(hybrid_ep.dispatch(group.xs[me.rank].to(me.device), plan)[0], plan)
        sent.append((buffer.stats().network_bytes, buffer.stats().calls))
    assert sent[0] == sent[1] and sent[0][0] > 0


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_wrong_arguments(me):
    with pytest.raises(ValueError, match="spare_experts must be the same on every rank"):
        me.buffer(spare_experts=me.rank)
    with pytest.raises(ValueError, match="past the limit of 8,192 in all"):
        me.buffer(spare_experts=4095)
    with pytest.raises(ValueError, match="spare_experts must be at least 0"):
        me.buffer(spare_experts=-1)
    ids, buffer = torch.zeros(8, 2, dtype=torch.int64, device=me.device), me.buffer(spare_experts=1)
    with pytest.raises(ValueError, match="spare_experts=2"):
        me.buffer().plan(ids, balance=True)
    with pytest.raises(ValueError, match="not expert_capacity"):
        buffer.plan(ids, balance=True, expert_capacity=8)
    with pytest.raises(TypeError, match="balance must be True or False"):
        buffer.plan(ids, balance=2)
    with pytest.raises(ValueError, match="min_replica_rows must be at least 0"):
        buffer.plan(ids, balance=True, min_replica_rows=-1)
    with pytest.raises(RoutingError, match="expert 4,"):
        buffer.plan(ids + 4, balance=True)  # a block of the plan, but no expert
    assert buffer.plan(ids, balance=True, min_replica_rows=10**12).expert_ids[-1] == -1
    assert buffer.plan(ids, balance=True).num_rows == 16


@pytest.mark.ranks(2, "2x2", backends=ONE_MOVER)
@pytest.mark.parametrize("odd", [{"balance": False}, {"min_replica_rows": 7}])
@pytest.mark.parametrize("capacity", [None, 64])
def test_ranks_that_differ(me, odd, capacity):
    buffer, ids = me.buffer(spare_experts=1), torch.zeros(8, 2, dtype=torch.int64, device=me.device)
    options = {"balance": True, "capacity": capacity} | (odd if me.rank == 1 else {})
    with pytest.raises(RankMismatch, match="balance=True and min_replica_rows=0"):
        plan = buffer.plan(ids, **options)
        assert not plan.tokens_per_expert.any()
        assert (
            plan.expert_ids.tolist() == [2 * me.rank, 2 * me.rank + 1, -1][: len(plan.split_sizes)]
        )
        buffer.check()
