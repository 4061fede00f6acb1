"""`deep_ep.Buffer` in low-latency mode."""

from dataclasses import replace

import pytest
import torch

from ..cases import Case, Group, assert_same
from ..reference import quantise
from .test_install import ONE_MOVER, import_deep_ep, without_host_wait

MOST = 8
CASE = Case(tokens=(8, 3, 0, 7), hidden=512, local_experts=3, top_k=(4,), routing="holes")


def make_buffer(me, as_size=lambda hint: hint):
    deep_ep, experts = import_deep_ep(me), CASE.local_experts * me.size
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(MOST, CASE.hidden, me.size, experts)
    return deep_ep.Buffer(me.group, num_rdma_bytes=as_size(hint), low_latency_mode=True)


def make_group(me, mosts=(MOST,), **changes):
    static = tuple({"expert_capacity": most * me.size} for most in mosts)
    return Group(replace(CASE, static=static, **changes), me.size, me.nodes)


def inputs_of(me, group):
    return [values[me.rank].to(me.device) for values in (group.xs, group.routings, group.probs)]


def check_origins(me, group, counts, handle):
    assert_same(counts, torch.tensor(group.reference.counts[me.rank]).double(), torch.int32)
    tokens, ranges, most, hidden, experts = handle
    rows = most * me.size
    assert (hidden, experts) == (CASE.hidden, group.num_experts)
    assert (tokens.dtype, tokens.shape) == (torch.int32, (CASE.local_experts, rows))
    assert (ranges.dtype, ranges.shape) == (torch.int64, (CASE.local_experts, me.size))
    for expert, (its_tokens, its_ranges) in enumerate(
        zip(tokens.tolist(), ranges.tolist(), strict=True)
    ):
        found = [
            (source, token)
            for source, (first, count) in enumerate(divmod(packed, 2**32) for packed in its_ranges)
            for token in its_tokens[first : first + count]
        ]
        origins = group.reference.origins[me.rank][expert * rows : (expert + 1) * rows]
        assert found == [origin[:2] for origin in origins if origin]


def check_weighted(me, group, y, rows):
    weights = [group.reference.dispatch_probs(rank, group.probs) for rank in range(me.size)]
    group.assert_combined(me.rank, y, [r * w[:, None] for r, w in zip(rows, weights, strict=True)])


def quantise_by_powers_of_two(x):
    blocks = x.double().unflatten(1, (-1, 128))
    scales = (blocks.abs().amax(2).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (blocks / scales[:, :, None]).flatten(1).to(torch.float8_e4m3fn), scales.float()


def check_bf16(me):
    buffer, group = make_buffer(me), make_group(me)
    x, ids, weights = inputs_of(me, group)
    totals = torch.ones(CASE.local_experts, dtype=torch.int32, device=me.device)
    for hooked in (False, True):
        mode = {"async_finish": not hooked, "return_recv_hook": hooked}
        rows, counts, handle, event, hook = buffer.low_latency_dispatch(
            x, ids, MOST, group.num_experts, totals, use_fp8=False, **mode
        )
        hook() if hooked else event.current_stream_wait()
        assert rows.shape == (CASE.local_experts, MOST * me.size, CASE.hidden)
        group.assert_dispatched(me.rank, rows.flatten(0, 1), group.xs)
        check_origins(me, group, counts, handle)

        outputs, out = group.random_rows(), torch.empty_like(x)
        given = group.soiled(me, outputs).view(rows.shape)
        if hooked:
            buffer.get_next_low_latency_combine_buffer(handle).copy_(given)
            given, mode = rows, mode | {"zero_copy": True, "out": out}
        y, event, hook = buffer.low_latency_combine(given, ids, weights, handle, **mode)
        hook() if hooked else event.current_stream_wait()
        check_weighted(me, group, y, outputs)
        assert (y is out) == hooked
    assert torch.equal(totals, 1 + 2 * counts)


@pytest.mark.ranks(4, backends=ONE_MOVER)
def test_bf16(me):
    check_bf16(me)


@pytest.mark.ranks(1, "2x2", backends=["cpu"])
def test_alone_and_between_nodes(me):
    check_bf16(me)


@pytest.mark.ranks(4, backends=ONE_MOVER)
def test_fp8_in_each_form_with_no_warm_up(me):
    buffer, group = make_buffer(me), make_group(me)
    group.xs[0][0, :128], group.xs[0][1, 128:256] = 0, 3.5
    x, ids, _ = inputs_of(me, group)
    forms = ({}, {"round_scale": True}, {"round_scale": True, "use_ue8m0": True})

    def step():
        sizes = (MOST, group.num_experts)
        return [buffer.low_latency_dispatch(x, ids, *sizes, **form) for form in forms]

    results = without_host_wait(me, step, warm_up=False)()
    for form, ((rows, row_scales), counts, handle, _, _) in zip(forms, results, strict=True):
        quantised = map(quantise_by_powers_of_two if form else quantise, group.xs)
        values, scales, *_ = zip(*quantised, strict=True)
        if "use_ue8m0" in form:
            exponents = [(theirs.log2().round() + 127).long() for theirs in scales]
            words = [(e << torch.tensor([0, 8, 16, 24])).sum(1, keepdim=True) for e in exponents]
            scales = [word.int() for word in words]
        group.assert_moved(me.rank, rows.flatten(0, 1), values)
        group.assert_moved(me.rank, row_scales.flatten(0, 1), scales)
        assert row_scales.shape[:2] == rows.shape[:2] and row_scales.mT.is_contiguous()
        check_origins(me, group, counts, handle)


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_each_graph_has_its_own_most_tokens(me):
    """From a size that does not say what it was made for. Ranks replay different graphs too."""
    buffer, steps = make_buffer(me, as_size=int), {}
    for most in (2, 8, 4, 20):
        inputs = x, ids, weights = inputs_of(me, make_group(me, (most,), tokens=(most,)))

        def step(x=x, ids=ids, weights=weights, most=most):
            rows, counts, handle, event, _ = buffer.low_latency_dispatch(
                x, ids, most, CASE.local_experts * me.size, use_fp8=False, async_finish=True
            )
            event.current_stream_wait()
            return rows, counts, handle, buffer.low_latency_combine(rows, ids, weights, handle)[0]

        if most > MOST:
            # This grows the buffer, which must leave the graphs above as they are.
            assert me.built[0].max_tokens == MOST
            step()
        else:
            steps[most] = inputs, without_host_wait(me, step)
    assert [built.max_tokens for built in me.built] == [20]
    for seed, mosts in enumerate([(8, 8), (2, 2), (4, 8), (8, 4)]):
        group = make_group(me, mosts, tokens=mosts, routing="unrouted", top_k=(4,), seed=seed)
        group.routings = [
            ids.where(torch.arange(len(ids))[:, None] < 4, -1) for ids in group.routings
        ]
        group.reroute()
        inputs, replay = steps[mosts[me.rank]]
        for tensor, new in zip(inputs, inputs_of(me, group), strict=True):
            tensor.copy_(new)
        rows, counts, handle, y = replay()
        group.assert_dispatched(me.rank, rows.flatten(0, 1), group.xs)
        check_origins(me, group, counts, handle)
        check_weighted(me, group, y, [group.reference.dispatch(r, group.xs) for r in range(2)])


@pytest.mark.ranks(1, backends=ONE_MOVER)
def test_a_dropped_route_never_looks_like_a_result(me):
    buffer, x = make_buffer(me), torch.ones(MOST, 512, dtype=torch.bfloat16, device=me.device)
    weights = torch.ones(MOST, 2, device=me.device)
    for row, finite in (([0, 1], True), ([0, 0], False), ([0, 3], False)):
        ids = torch.tensor([row] * MOST, device=me.device)
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, MOST, 3, use_fp8=False)
        y, _, _ = buffer.low_latency_combine(rows, ids, weights, handle)
        assert torch.equal(y, 2 * x) if finite else y[0].isnan().all()
