"""Dispatch, combine and their gradients against the dense reference."""

from contextlib import closing

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hybrid_ep
from hybrid_ep._core.config import Config
from hybrid_ep._tools.bench.simulated import SimulatedGroup

from ..cases import FORMS, Case, Group, assert_same, check_case
from ..conftest import NODES
from ..strategies import CASES, seeded

CORNERS = {
    "uneven ranks": Case(tokens=(64, 17, 1, 0), pad_multiple=(8,)),
    "nothing received": Case(routing="expert 0", pad_multiple=(32,)),
    "no tokens anywhere": Case(tokens=(0,), pad_multiple=(32,)),
    "no columns": Case(top_k=(0,)),
    "672 tokens": Case(tokens=(672,), hidden=16, form=(torch.bool,)),
    "hidden 2880": Case(hidden=2880, top_k=(4,)),
    "hidden 1024": Case(hidden=1024),
    "hidden 7168": Case(tokens=(7,), hidden=7168),
    "hidden 100": Case(hidden=100, pad_multiple=(4,)),
    "hidden 1": Case(hidden=1, pad_multiple=(3,)),
    "rows wider than a stage": Case(tokens=(5,), hidden=20008, dtype=torch.float32),
    "unrouted tokens": Case(routing="unrouted", weighted=False),
    "an expert named twice": Case(routing="twice", local_experts=4),
    "dirty padding": Case(tokens=(1,), pad_multiple=(32,), weighted=False),
    "ranks differ in form, top-k and padding": Case(
        form=FORMS, top_k=(2, 3, 1), pad_multiple=(1, 16, 5), routing="holes"
    ),
    "more routes than a warp": Case(tokens=(9,), top_k=(70,), routing="holes", hidden=264),
    "many experts": Case(local_experts=300, top_k=(8,), form=FORMS, pad_multiple=(2,)),
    "several sorting batches a block": Case(
        tokens=(700, 40, 3, 0), hidden=8, local_experts=5, top_k=(7,), routing="repeats", form=FORMS
    ),
    "fp16 with fp64 probs": Case(dtype=torch.float16, probs_dtype=torch.float64),
    "fp32 with bf16 probs": Case(dtype=torch.float32, probs_dtype=torch.bfloat16),
}


@pytest.mark.ranks(1, 2, 4, 8, *NODES, slow=["cpu-8"])
@pytest.mark.parametrize("corner", CORNERS)
def test_corner(me, corner):
    case = CORNERS[corner]
    check_case(me, case, case.buffer(me, num_sms=2 if corner.startswith("several") else None))


@pytest.mark.ranks(3, 5, 6, 7, backends=["cpu"])
def test_other_group_sizes(me):
    check_case(me, Case(tokens=(31, 0, 12), top_k=(4,), pad_multiple=(8,), form=FORMS))


@pytest.mark.ranks(1, 3, "2x2", backends=["cpu"])
def test_float64(me):
    check_case(me, Case(dtype=torch.float64, probs_dtype=torch.float64, top_k=(3,)))


@pytest.mark.ranks(1)
def test_no_group(me):
    check_case(me, Case(), me.buffer(alone=True))


def check_any_case(me, case, num_sms, grows):
    small = {"max_tokens": 3, "top_k": 1} if grows else {}
    check_case(me, case, case.buffer(me, num_sms=num_sms, **small))


@pytest.mark.parametrize(
    ("shape", "examples"),
    [(1, 60), (2, 30), (8, 12), pytest.param(4, 15, marks=pytest.mark.slow)]
    + [pytest.param(shape, 12, marks=pytest.mark.slow) for shape in NODES],
)
def test_random_cases(run, backend, shape, examples):
    @seeded(examples)
    @given(CASES, st.sampled_from((None, 1, 3)), st.booleans())
    def check(case, num_sms, grows):
        run(shape, backend, check_any_case, case=case, num_sms=num_sms, grows=grows)

    check()


@pytest.mark.ranks(1, slow=["cpu"])
@pytest.mark.parametrize(("ranks", "local_experts"), [(33, 3), (72, 4), (128, 64)])
def test_groups_up_to_the_limits(me, ranks, local_experts):
    case = Case((5, 0, 9), 24, local_experts, (8, 40), (4,), FORMS, "holes")
    group = Group(case, ranks)
    first = Config(0, ranks, case.hidden, group.num_experts, 40, 9, case.dtype, me.device)

    def on_device(tensors):
        return [tensor.to(me.device) for tensor in tensors]

    with closing(SimulatedGroup(first)) as simulated:
        for backend in simulated.backends:
            me.choose_mover(backend)
        plans = simulated.plan(on_device(group.routings), 4)
        dispatched = simulated.dispatch(plans, on_device(group.xs), on_device(group.probs))
        all_rows = group.random_rows()
        ys = simulated.combine(plans, on_device(all_rows))
    for rank in (0, 31, 32, ranks // 2, ranks - 1):
        rows, row_probs = dispatched[rank].rows, dispatched[rank].row_probs
        group.assert_dispatched(rank, rows, group.xs)
        assert_same(row_probs, group.reference.dispatch_probs(rank, group.probs), torch.float32)
        group.assert_combined(rank, ys[rank], all_rows)


@pytest.mark.ranks(2, "2x2")
def test_top_k_at_the_limit(me):
    check_case(me, Case(tokens=(3,), hidden=8, local_experts=512, top_k=(1024,), form=FORMS))


STRIDES = {
    "column slice": lambda t: torch.cat([t, t], 1)[:, : t.shape[1]],
    "misaligned": lambda t: torch.cat([t[:, :1], t], 1)[:, 1:],
    "every other row": lambda t: t.repeat_interleave(2, 0)[::2],
    "transposed": lambda t: t.T.contiguous().T,
}


@pytest.mark.ranks(1, 2, *NODES)
@pytest.mark.parametrize("strides", STRIDES)
def test_any_strides(me, strides):
    def strided(tensor):
        return STRIDES[strides](tensor.to(me.device))

    group = Group(Case(), me.size, me.nodes)
    plan = me.buffer().plan(strided(group.routings[me.rank]))
    x, probs = strided(group.xs[me.rank]), strided(group.probs[me.rank])
    rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
    group.assert_dispatched(me.rank, rows, group.xs)
    assert_same(row_probs, group.reference.dispatch_probs(me.rank, group.probs), torch.float32)
    y = hybrid_ep.combine(strided(rows), plan, strided(row_probs[:, None])[:, 0])
    assert torch.equal(y, hybrid_ep.combine(rows, plan, row_probs))


@pytest.mark.ranks(2, *NODES)
def test_narrower_rows_share_the_buffer(me):
    buffer = me.buffer(hidden_size=200, dtype=torch.float32)
    nbytes = buffer.nbytes
    for hidden, dtype in ((200, torch.float32), (7, torch.float16), (200, torch.bfloat16)):
        check_case(me, Case(hidden=hidden, dtype=dtype), buffer)
    assert buffer.nbytes == nbytes


@pytest.mark.ranks(2, *NODES)
def test_dispatch_moves_bits(me):
    """NaN payloads, signed zeros and 8-bit probs included."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=me.device).view(256, 256)
    prob_patterns = torch.arange(256, dtype=torch.uint8, device=me.device)[:, None]
    to_the_other = torch.full((256, 1), 2 * (me.size - 1 - me.rank), device=me.device)
    plan = me.buffer(hidden_size=256).plan(to_the_other)
    rows, row_probs = hybrid_ep.dispatch(
        patterns.view(torch.bfloat16), plan, prob_patterns.view(torch.float8_e4m3fn)
    )
    assert torch.equal(rows.view(torch.int16), patterns)
    assert torch.equal(row_probs.view(torch.uint8), prob_patterns[:, 0])


@pytest.mark.ranks(1, 2, *NODES)
def test_sums_run_in_fp32(me):
    """In bf16, 256 + 1 is 256."""
    plan = me.buffer().plan(torch.zeros(1, 9, dtype=torch.int64, device=me.device))
    column = torch.tensor([256.0] + [1.0] * 8, dtype=torch.bfloat16, device=me.device)
    rows = column.repeat(me.size)[: plan.num_rows, None].expand(-1, 64)
    assert hybrid_ep.combine(rows, plan).unique().tolist() == [264]


@pytest.mark.ranks(2, *NODES)
def test_results_do_not_alias_the_buffer_or_the_plan(me):
    buffer = me.buffer()
    group = Group(Case(pad_multiple=(8,)), me.size, me.nodes)
    routing = group.routings[me.rank].to(me.device, copy=True)
    plan = buffer.plan(routing, pad_multiple=8)
    for exposed in (routing, plan.tokens_per_expert, plan.expert_offsets):
        exposed.fill_(1 << 20)
    plan.split_sizes.clear()
    rows, _ = hybrid_ep.dispatch(group.xs[me.rank].to(me.device), plan)
    check_case(me, Case(seed=1), buffer)
    buffer.close()
    group.assert_dispatched(me.rank, rows, group.xs)
    assert sum(plan.split_sizes) == plan.num_rows
