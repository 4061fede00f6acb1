"""Static plans: what is kept and dropped, in counts, rows, combine and every gradient."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hybrid_ep

from ..cases import (
    FORMS,
    MIXED,
    ROOMY,
    Case,
    Group,
    check_case,
    check_combine,
    check_counts,
    check_dispatch,
)
from ..conftest import NODES
from ..strategies import CASES, seeded

CORNERS = {
    "stale tail": Case(pad_multiple=(8,), static=ROOMY),
    "ranks differ": Case((64, 17, 1, 0), form=FORMS, pad_multiple=(8, 1, 4), static=MIXED),
    "an expert over its capacity": Case(routing="skewed", weighted=False, static=MIXED[1:]),
    "no room at all": Case(static=({"capacity": 0}, {"expert_capacity": 0})),
    "a large batch": Case((700, 40), 8, 5, (7,), form=FORMS, static=({"capacity": 2000}, *MIXED)),
    "many experts": Case(
        (9,), 8, 1030, (8,), (2,), static=({"expert_capacity": 2}, {"capacity": 40})
    ),
}


@pytest.mark.ranks(1, 2, 4, 8, *NODES)
@pytest.mark.parametrize("corner", CORNERS)
def test_corner(me, corner):
    case = CORNERS[corner]
    check_case(me, replace(case, local_experts=min(case.local_experts, 8192 // me.size)))


@st.composite
def static_cases(draw):
    case = draw(CASES)
    static = []
    for multiple in case.pad_multiple:
        name = draw(st.sampled_from(("capacity", "expert_capacity")))
        rows = draw(st.integers(0, 400 if name == "capacity" else 60))
        static.append({name: rows + -rows % multiple, "zero_unused": draw(st.booleans())})
    return replace(case, static=tuple(static))


def check_static_case(me, case, num_sms):
    check_case(me, case, case.buffer(me, num_sms=num_sms))


@pytest.mark.parametrize(
    ("shape", "examples"),
    [(1, 40), (2, 15), (4, 8), ("2x2", 8), pytest.param("3x2", 8, marks=pytest.mark.slow)],
)
def test_random_cases(run, backend, shape, examples):
    @seeded(examples)
    @given(static_cases(), st.sampled_from((None, 1, 3)))
    def check(case, num_sms):
        run(shape, backend, check_static_case, case=case, num_sms=num_sms)

    check()


@pytest.mark.ranks(1, 2, "2x2")
def test_growth_changes_nothing(me):
    buffer = me.buffer()
    group, plan = check_case(me, Case(static=MIXED), buffer)
    check_case(me, Case(tokens=(300,), top_k=(3,)), buffer)
    check_dispatch(me, group, plan)
    check_case(me, Case(tokens=(32, 5), static=MIXED, seed=1), buffer)
    for shape in ((33, 2), (32, 3)):
        with pytest.raises(ValueError, match="max_tokens=32 and top_k=2"):
            buffer.plan(torch.zeros(shape, dtype=torch.int64, device=me.device), capacity=8)
    check_combine(me, group, plan)


@pytest.mark.ranks(1, 4, "2x2")
@pytest.mark.parametrize("form", [torch.int64, torch.bool])
def test_a_bad_route_is_dropped_and_only_its_own_rank_hears(me, form):
    group = Group(Case(local_experts=4, form=(form,), static=ROOMY), me.size, me.nodes)
    buffer, guilty = group.case.buffer(me), me.size - 1
    right = group.routings[guilty]
    wrong = right.clone()
    if form is torch.bool:
        right[20], wrong[20] = torch.arange(len(right[20])) < 2, torch.arange(len(right[20])) < 4
        message = rf"rank {guilty} \(job rank {guilty} on .*\) routed a token to 4 experts"
    else:
        right[20, 0] = right[21, 1] = -1
        wrong[20, 0], wrong[21, 1] = 2**40, -2
        message = rf"rank {guilty} \(job rank {guilty} on .*\) routed a token to expert {2**40}"
    group.reroute()
    group.reference.overflowed[guilty] = True
    routing = wrong if me.rank == guilty else group.routings[me.rank]

    plan = buffer.plan(routing.to(me.device), **group.options[me.rank])
    check_counts(me, plan, group.reference)
    check_dispatch(me, group, plan)
    check_combine(me, group, plan)
    if me.rank == guilty:
        with pytest.raises(hybrid_ep.RoutingError, match=message):
            buffer.check()
    check_case(me, group.case, buffer)


@pytest.mark.ranks(2, "2x2")
def test_static_and_exact_do_not_mix(me):
    buffer, routing = me.buffer(), torch.zeros(4, 2, dtype=torch.int64, device=me.device)
    if me.rank == 0:
        plan = buffer.plan(routing, capacity=64)
        counts = (plan.tokens_per_expert, plan.padded_tokens_per_expert, plan.expert_offsets)
        assert not any(tensor.any() for tensor in (*counts, plan.overflowed))
    with pytest.raises(hybrid_ep.RankMismatch, match="static plan"):
        buffer.check() if me.rank == 0 else buffer.plan(routing)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity": 8, "expert_capacity": 8}, ValueError, "not both"),
        ({"capacity": 12, "pad_multiple": 8}, ValueError, "multiple of pad_multiple=8"),
        ({"expert_capacity": 12, "pad_multiple": 8}, ValueError, "multiple of pad_multiple=8"),
        ({"capacity": -1}, ValueError, "at least 0"),
        ({"capacity": 2**29 + 1}, ValueError, "past the limit"),
        ({"expert_capacity": 2**28 + 1}, ValueError, "past the limit"),
        ({"capacity": 8.0}, TypeError, "integer"),
        ({"capacity": 8, "zero_unused": "no"}, TypeError, "True or False"),
    ],
)
def test_wrong_arguments(me, options, error, message):
    buffer = me.buffer()
    with pytest.raises(error, match=message):
        buffer.plan(torch.zeros(4, 2, dtype=torch.int64, device=me.device), **options)
    check_case(me, Case(static=ROOMY), buffer)
