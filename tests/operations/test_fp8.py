"""Quantising on the way, and moving what the caller has quantised."""

import pytest
import torch

import hybrid_ep

from ..cases import FORMS, MIXED, Case, Group, assert_same, check_case
from ..conftest import NODES
from ..reference import quantise

E4M3 = torch.float8_e4m3fn
CORNERS = [
    Case((9, 0, 30), 7168, top_k=(4,), pad_multiple=(4,), form=FORMS),
    # Enough wide tokens for bulk copies, with scales that they can and cannot take.
    Case((90, 0, 25), 5120, top_k=(3,), routing="unrouted", dtype=torch.float16, static=MIXED),
    Case((26,), 5008, top_k=(40,), routing="holes", dtype=torch.float32, pad_multiple=(8,)),
    Case(hidden=2880, dtype=torch.float16, routing="unrouted", static=MIXED),
    Case((7,), 4104, top_k=(40,), routing="holes", dtype=torch.float32, pad_multiple=(8,)),
    Case(hidden=391, pad_multiple=(8,), probs_dtype=torch.float64, static=MIXED[1:]),
    Case(hidden=100, dtype=torch.float32, routing="twice"),
    Case(hidden=1, dtype=torch.float16, pad_multiple=(3,), probs_dtype=torch.float64),
]


def check_quantised(me, group, plan):
    reference, rank = group.reference, me.rank
    # Blocks of very different sizes, so that a neighbour's scale will not do.
    sizes = 4.0 ** -(torch.arange(group.case.hidden) // 128 % 5)
    xs = [x * sizes.to(x.dtype) for x in group.xs]
    values, scales, restored = zip(*map(quantise, xs), strict=True)
    x = xs[rank].to(me.device).requires_grad_()
    probs = group.probs[rank].to(me.device, copy=True).requires_grad_()
    right_probs = reference.dispatch_probs(rank, group.probs)

    results = rows, row_scales, row_probs = hybrid_ep.dispatch_quantized(x, plan, probs)
    group.assert_moved(rank, rows, values)
    group.assert_moved(rank, row_scales, scales)
    assert_same(row_probs, right_probs, probs.dtype)
    assert not any(result.requires_grad for result in results)

    rows, row_probs = hybrid_ep.dispatch(x, plan, probs, fp8=True)
    group.assert_moved(rank, rows, restored)
    assert_same(row_probs, right_probs, probs.dtype)
    gradients = group.random_rows()
    rows.backward(group.soiled(me, gradients))
    group.assert_combined(rank, x.grad, gradients)


@pytest.mark.ranks(1, 2, 8, "2x2", "4x2", backends=["cpu", "cuda-tma"], slow=[8])
@pytest.mark.parametrize("case", CORNERS, ids=lambda case: f"hidden {case.hidden}")
def test_quantising(me, case):
    group = Group(case, me.size, me.nodes)
    check_quantised(me, group, group.plan(me, case.buffer(me, num_sms=1 + me.rank % 3)))


def there_and_back(me, x):
    """Each token as the next rank restores it, and its values and scales there."""
    buffer = me.buffer(hidden_size=x.shape[1], dtype=x.dtype, max_tokens=len(x))
    plan = buffer.plan(torch.full((len(x), 1), 2 * ((me.rank + 1) % me.size), device=me.device))
    restored, _ = hybrid_ep.dispatch(x.to(me.device), plan, fp8=True)
    values, scales, nothing = hybrid_ep.dispatch_quantized(x.to(me.device), plan)
    assert nothing is None
    return restored.cpu(), values.float().cpu(), scales.cpu()


@pytest.mark.ranks(1, 2, "2x1", backends=["cpu", "cuda-tma"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_special_values(me, dtype):
    info = torch.finfo(dtype)
    x = torch.linspace(-3, 3, 200).repeat(6, 1).to(dtype)
    x[0] = 0
    x[1, 5], x[1, 130], x[1, 199] = float("inf"), float("nan"), float("-inf")
    x[2, :128] = float("nan")
    x[3, 0], x[3, 150] = info.max, -info.max
    x[4] = info.smallest_normal * info.eps
    restored, values, scales = there_and_back(me, x)

    finite = x.isfinite()
    assert scales.shape == (6, 2) and scales.isfinite().all() and (scales > 0).all()
    assert restored[~finite].isnan().all() and values[~finite].isnan().all()
    assert not restored[0].any()
    # Half a step of e4m3: relative to a normal value, and to its block's scale for the rest.
    scale = scales.double().repeat_interleave(128, 1)[:, :200]
    bound = (x.double().abs() * (2**-4 + info.eps)).maximum(scale * 2**-10)
    for found in (restored.double(), values * scale):
        assert ((found - x.double()).abs() <= bound)[finite].all()
    assert torch.equal(scales[1], quantise(x[1:2].nan_to_num(0, 0, 0))[1][0])


FORMATS = {  # the type and width of values, then of scales, in a buffer for 64 of bf16
    "blocks": (E4M3, 64, torch.float32, 4),
    "MXFP8": (E4M3, 96, torch.uint8, 3),
    "NVFP4": (torch.uint8, 33, E4M3, 5),
    "no scales": (torch.int8, 128, torch.float16, 0),
    "scales that do not fit behind": (torch.bfloat16, 64, torch.float64, 1),
    "scales wider than the buffer": (torch.int16, 7, torch.int32, 75),
}


def random_bits(group, dtype, width):
    generator = torch.Generator().manual_seed(width)
    sizes = [(len(x) * width * dtype.itemsize,) for x in group.xs]
    drawn = [torch.randint(256, size, dtype=torch.uint8, generator=generator) for size in sizes]
    return [bits.view(dtype).view(len(x), width) for bits, x in zip(drawn, group.xs, strict=True)]


def check_given_scales(me, group, plan, dtype, width, scales_dtype, scales_width):
    xs, scales = random_bits(group, dtype, width), random_bits(group, scales_dtype, scales_width)
    x, probs = xs[me.rank].to(me.device), group.probs[me.rank].to(me.device)
    by_column = scales[me.rank].to(me.device).T.contiguous().T
    rows, row_scales, row_probs = hybrid_ep.dispatch_quantized(x, plan, probs, scales=by_column)
    group.assert_moved(me.rank, rows, xs)
    group.assert_moved(me.rank, row_scales, scales)
    assert_same(row_probs, group.reference.dispatch_probs(me.rank, group.probs), probs.dtype)


@pytest.mark.ranks(1, 2, 4, *NODES[:2])
def test_given_scales_move_untouched(me):
    buffer = me.buffer()
    for static in (({},), MIXED):
        group = Group(Case((24, 3, 0), pad_multiple=(8,), static=static), me.size, me.nodes)
        plan = group.plan(me, buffer)
        for form in FORMATS.values():
            check_given_scales(me, group, plan, *form)


@pytest.mark.ranks("2x1", backends=["cpu"])
def test_half_the_bytes_cross_the_network(me):
    group = Group(Case(hidden=7168), me.size, me.nodes)
    buffer, sent = group.case.buffer(me), []
    plan, rail = group.plan(me, buffer), buffer._exchange._protocol._rail
    start = rail.start
    me.patch(rail, "start", lambda *arguments: (sent.extend(arguments[2]), start(*arguments))[1])
    hybrid_ep.dispatch(group.xs[me.rank], plan)
    plain = sum(sent)
    hybrid_ep.dispatch(group.xs[me.rank], plan, fp8=True)
    assert (sum(sent) - plain) / plain == (7168 + 4 * 56) / (2 * 7168)


@pytest.mark.ranks(2, "2x1")
@pytest.mark.parametrize("difference", ["fp8", "scales", "their width"])
def test_ranks_that_differ_get_no_result(me, difference):
    buffer = me.buffer()
    plan = buffer.plan(torch.tensor([[0, 2]], device=me.device), pad_multiple=4)
    x = torch.ones(1, 64, dtype=torch.bfloat16, device=me.device)
    if difference == "fp8":
        results = hybrid_ep.dispatch(x, plan, fp8=me.rank == 1)[:1]
    elif difference == "scales" and me.rank == 0:
        results = hybrid_ep.dispatch_quantized(x, plan)[:2]
    else:
        scales = torch.ones(1, 100 + me.rank, device=me.device)
        results = hybrid_ep.dispatch_quantized(x.to(torch.uint8), plan, scales=scales)[:2]
    for result in results:
        assert result.float().isnan().all() if result.is_floating_point() else not result.any()
    with pytest.raises(
        hybrid_ep.RankMismatch, match="fp8=True" if difference == "fp8" else "scales"
    ):
        buffer.check()


@pytest.mark.ranks(1)
def test_wrong_arguments(me):
    buffer = me.buffer()
    plan = buffer.plan(torch.zeros(4, 2, dtype=torch.int64, device=me.device))
    x = torch.zeros(4, 64, dtype=torch.uint8, device=me.device)
    for scales, error, message in (
        (None, TypeError, "x must be one of"),
        ([1.0] * 4, TypeError, "scales must be a tensor"),
        (x[:3], ValueError, r"scales must be \[4, any width\]"),
        (x[:, 0], ValueError, r"scales must be \[4, any width\]"),
        (x[:, :1].expand(4, 2**17 + 1), ValueError, "past the limit"),
    ):
        with pytest.raises(error, match=message):
            hybrid_ep.dispatch_quantized(x, plan, scales=scales)
    with pytest.raises(ValueError, match="wider than the buffer"):
        hybrid_ep.dispatch_quantized(x.int(), plan, scales=x)
    with pytest.raises(TypeError, match="fp8 must be True or False"):
        hybrid_ep.dispatch(x.bfloat16(), plan, fp8="e5m2")
    check_case(me, Case(), buffer)
