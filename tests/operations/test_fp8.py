"""Quantising on the way, and moving what the caller has quantised."""

import importlib.util
from dataclasses import replace

import pytest
import torch

import hybrid_ep

from ..cases import FORMS, MIXED, Case, Group, assert_same, check_case, check_combine
from ..conftest import NODES
from ..reference import quantise, through_fp8

E4M3 = torch.float8_e4m3fn
RECIPES = (True, "blockwise", "mxfp8")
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


def check_both_directions(me, group, plan, recipe):
    """Dispatch, and the backward passes of a weighted combine and of a plain one."""
    xs, rank = group.uneven_tokens(), me.rank
    x, probs = xs[rank].to(me.device, copy=True).requires_grad_(), group.probs[rank].to(me.device)
    rows, row_probs = hybrid_ep.dispatch(x, plan, probs, fp8=recipe)
    group.assert_moved(rank, rows, [through_fp8(theirs, recipe) for theirs in xs])
    assert_same(row_probs, group.reference.dispatch_probs(rank, group.probs), probs.dtype)
    gradients = group.random_rows()
    rows.backward(group.soiled(me, gradients))
    group.assert_combined(rank, x.grad, gradients)
    for weighted in (False, True):
        group.case = replace(group.case, weighted=weighted)
        check_combine(me, group, plan, recipe)


def check_every_recipe(me, case):
    group, buffer = Group(case, me.size, me.nodes), case.buffer(me, num_sms=1 + me.rank % 3)
    plan, nbytes = group.plan(me, buffer), buffer.nbytes
    for recipe in RECIPES:
        check_both_directions(me, group, plan, recipe)
    assert buffer.nbytes == nbytes


@pytest.mark.ranks(1, 2, 4, "2x2", "3x2", backends=["cpu", "cuda-tma"])
@pytest.mark.parametrize("static", [({},), MIXED], ids=["exact", "static"])
def test_both_directions(me, static):
    check_every_recipe(me, Case((24, 5, 0), hidden=168, pad_multiple=(4,), static=static))


@pytest.mark.ranks(2, 8, "2x2", "4x2", backends=["cpu", "cuda-tma"], slow=[8, "cpu"])
@pytest.mark.parametrize("case", CORNERS, ids=lambda case: f"hidden {case.hidden}")
def test_both_directions_in_the_corners(me, case):
    check_every_recipe(me, case)


@pytest.mark.ranks(4, backends=["cuda-tma", "cuda-vectorized"], slow=["cuda-vectorized"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_both_directions_with_many_jobs_for_each_warp_and_random_delays(me, recipe):
    case = Case((500, 133), hidden=2304, top_k=(3,), pad_multiple=(8,))
    group, buffer = Group(case, me.size), case.buffer(me, num_sms=1 + me.rank % 2)
    buffer._exchange.backend.movers.stress(1, 20_000, 300_000 * (me.rank == 1))
    check_both_directions(me, group, group.plan(me, buffer), recipe)


@pytest.mark.ranks(2, "2x1", backends=["cpu", "cuda-tma"])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_backward_pass_that_autograd_follows_sends_fp8_too(me, weighted):
    group = Group(Case(hidden=168, pad_multiple=(4,), weighted=weighted), me.size, me.nodes)
    check_combine(me, group, group.plan(me, group.case.buffer(me)), "mxfp8", create_graph=True)


@pytest.mark.ranks(2, backends=["cpu", "cuda-tma"])
def test_each_gradient_alone(me):
    group = Group(Case(hidden=168), me.size)
    plan = group.plan(me, group.case.buffer(me))
    inputs = [group.soiled(me, each) for each in (group.random_rows(), group.random_scalars())]
    y_grad = group.uneven_tokens()[me.rank].to(me.device)

    def gradients(*needs):
        rows, weights = (t.clone().requires_grad_(n) for t, n in zip(inputs, needs, strict=True))
        hybrid_ep.combine(rows, plan, weights, fp8_backward="blockwise").backward(y_grad)
        return rows.grad, weights.grad

    rows_grad, weights_grad = gradients(True, True)
    torch.testing.assert_close(gradients(True, False), (rows_grad, None), rtol=0, atol=0)
    torch.testing.assert_close(gradients(False, True), (None, weights_grad), rtol=0, atol=0)


@pytest.mark.ranks(2, "2x1", backends=["cpu", "cuda-tma"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_zero_copy_input_as_tokens_and_as_a_gradient(me, recipe):
    group = Group(Case(hidden=168), me.size, me.nodes)
    buffer, xs = group.case.buffer(me), group.uneven_tokens()
    plan, right = group.plan(me, buffer), [through_fp8(x, recipe) for x in xs]

    def filled():
        return buffer.input_tensor(len(xs[me.rank])).copy_(xs[me.rank])

    rows, _ = hybrid_ep.dispatch(filled(), plan, fp8=recipe)
    group.assert_moved(me.rank, rows, right)
    for weights in (None, rows.new_ones(len(rows))):
        y = hybrid_ep.combine(rows.requires_grad_(), plan, weights, fp8_backward=recipe)
        group.assert_moved(me.rank, torch.autograd.grad(y, rows, filled())[0], right)


def special_values(dtype):
    info = torch.finfo(dtype)
    x = torch.linspace(-3, 3, 200).repeat(7, 1).to(dtype)
    x[0] = 0
    x[1, 5], x[1, 130], x[1, 199] = float("inf"), float("nan"), float("-inf")
    x[2, :128] = float("nan")
    x[3, 0], x[3, 150] = info.max, -info.max
    x[4] = info.smallest_normal * info.eps
    x[5] *= info.smallest_normal
    return x


def to_the_next_rank(me, x):
    buffer = me.buffer(hidden_size=x.shape[1], dtype=x.dtype, max_tokens=len(x))
    return buffer.plan(torch.full((len(x), 1), 2 * ((me.rank + 1) % me.size), device=me.device))


def three_ways(me, x, recipe):
    """`x` as the next rank gets it from a dispatch, and from each kind of backward pass."""
    plan, x = to_the_next_rank(me, x), x.to(me.device)
    found, rows = [hybrid_ep.dispatch(x, plan, fp8=recipe)[0]], torch.ones_like(x).requires_grad_()
    for weights in (None, x.new_ones(len(x))):
        y = hybrid_ep.combine(rows, plan, weights, fp8_backward=recipe)
        found += torch.autograd.grad(y, rows, x)
    return [each.cpu() for each in found]


@pytest.mark.ranks(1, 2, "2x1", backends=["cpu", "cuda-tma"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("recipe", RECIPES)
def test_special_values_in_both_directions(me, recipe, dtype):
    x = special_values(dtype)
    right = through_fp8(x.nan_to_num(0, 0, 0), recipe).where(x.isfinite(), torch.nan)
    assert right[x.isfinite()].isfinite().all()
    for found in three_ways(me, x, recipe):
        torch.testing.assert_close(found, right, rtol=0, atol=0, equal_nan=True)


@pytest.mark.ranks(2, backends=["cpu", "cuda-tma"])
@pytest.mark.parametrize(("recipe", "sharing"), [("blockwise", 128), ("mxfp8", 32)])
def test_a_scale_is_the_least_power_of_two_that_fits(me, recipe, sharing):
    """Beside 448, e4m3 just has room for 2**-9. With twice the scale, that rounds to zero."""
    powers = torch.tensor([2.0**exponent for exponent in range(-127, 120)])
    x = torch.zeros(2, len(powers), sharing + 1)
    x[:, :, 0], x[:, :, -2], x[:, :, -1] = -448 * powers, powers / 512, powers / 512
    right = x.clone()
    x[1, :, 0] = x[1, :, 0].nextafter(torch.tensor(-torch.inf))
    right[1, :, -2] = 0  # the last value has a scale of its own
    for found in three_ways(me, x.flatten(0, 1), recipe):
        assert torch.equal(found, right.flatten(0, 1))


@pytest.mark.ranks(1, backends=["cuda-tma"])
@pytest.mark.skipif(
    not importlib.util.find_spec("transformer_engine"), reason="needs Transformer Engine"
)
@pytest.mark.parametrize("recipe", RECIPES[1:])
@pytest.mark.slow
def test_transformer_engine_rounds_alike(me, recipe):
    import transformer_engine.pytorch as te
    from transformer_engine_torch import DType

    settings = {"fp8_dtype": DType.kFloat8E4M3, "rowwise": True, "columnwise": False}
    if recipe == "blockwise":
        quantizer = te.Float8BlockQuantizer(**settings, block_scaling_dim=1)
    elif te.is_mxfp8_available():
        quantizer = te.MXFP8Quantizer(**settings)
    else:
        pytest.skip("Transformer Engine's MXFP8 needs Blackwell")
    x = Group(Case((256,), hidden=1024), me.size).uneven_tokens()[0].to(me.device)
    x[0] = 0
    rows, _ = hybrid_ep.dispatch(x, to_the_next_rank(me, x), fp8=recipe)
    for quantised in (quantizer(x), quantizer(rows)):
        assert torch.equal(quantised.dequantize(), rows)


def there_and_back(me, x):
    """Each token as the next rank restores it, and its values and scales there."""
    plan = to_the_next_rank(me, x)
    restored, _ = hybrid_ep.dispatch(x.to(me.device), plan, fp8=True)
    values, scales, nothing = hybrid_ep.dispatch_quantized(x.to(me.device), plan)
    assert nothing is None
    return restored.cpu(), values.float().cpu(), scales.cpu()


@pytest.mark.ranks(1, 2, "2x1", backends=["cpu", "cuda-tma"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_special_values(me, dtype):
    info = torch.finfo(dtype)
    x = special_values(dtype)
    restored, values, scales = there_and_back(me, x)

    finite = x.isfinite()
    assert scales.shape == (len(x), 2) and scales.isfinite().all() and (scales > 0).all()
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


@pytest.mark.ranks("2x1", backends=["cpu", "cuda-tma"])
def test_the_statistics_count_the_bytes_that_were_sent(me):
    x = torch.ones(5, 7168, dtype=torch.bfloat16, device=me.device)
    buffer = me.buffer(hidden_size=7168)
    plan = buffer.plan(torch.full((5, 1), 2 * (1 - me.rank), device=me.device))

    def counted(call, *arguments, **options):
        buffer.reset_stats()
        call(*arguments, **options)
        stats = buffer.stats()
        return stats.calls, stats.rows_received, stats.network_bytes

    for recipe in (False, *RECIPES):
        nbytes = 5 * (7168 + 7168 // 32 if recipe else 2 * 7168)
        assert counted(hybrid_ep.dispatch, x, plan, fp8=recipe) == (1, 5, nbytes)
        for weights in (None, x.new_ones(5)):
            y = hybrid_ep.combine(x.clone().requires_grad_(), plan, weights, fp8_backward=recipe)
            assert counted(y.backward, x) == (1, 0, nbytes)


@pytest.mark.ranks("2x1", backends=["cpu"])
def test_half_the_bytes_cross_the_network(me):
    group = Group(Case(hidden=7168), me.size, me.nodes)
    buffer = group.case.buffer(me)
    plan = group.plan(me, buffer)
    sent = me.watch_transfers(buffer)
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


@pytest.mark.ranks(2, "2x1", backends=["cpu", "cuda-tma"])
@pytest.mark.parametrize(
    ("call", "recipes", "message"),
    [
        ("dispatch", (True, "blockwise"), 'dispatch with fp8="blockwise"'),
        ("dispatch", ("blockwise", "mxfp8"), 'dispatch with fp8="mxfp8"'),
        ("combine", (False, True), "combine with fp8_backward=True"),
        ("backward", ("mxfp8", "blockwise"), 'combine backward with fp8_backward="mxfp8"'),
        ("weighted backward", (False, True), "combine backward with fp8_backward=True"),
    ],
    ids=["fp32 scales", "block size", "combine", "backward", "weighted backward"],
)
def test_ranks_with_different_recipes_get_no_result(me, call, recipes, message):
    buffer = me.buffer()
    plan = buffer.plan(torch.tensor([[0, 2], [1, -1], [3, -1]], device=me.device))
    x = torch.ones(3, 64, dtype=torch.bfloat16, device=me.device)
    leaves = [x.new_ones(4, 64).requires_grad_()]
    if call == "dispatch":
        results = hybrid_ep.dispatch(x, plan, fp8=recipes[me.rank])[:1]
    elif call == "combine":
        results = [hybrid_ep.combine(leaves[0], plan, fp8_backward=recipes[me.rank])]
    else:
        leaves += [x.new_ones(4).requires_grad_()] * (call == "weighted backward")
        ys = [hybrid_ep.combine(leaves[0], plan, *leaves[1:], fp8_backward=r) for r in recipes]
        results = torch.autograd.grad(ys[me.rank], leaves, x)
    assert all(result.isnan().all() for result in results)
    with pytest.raises(hybrid_ep.RankMismatch, match=message):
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
    rows = x.bfloat16().repeat(2, 1)
    for wrong in ("MXFP8", "", None, 1, ["mxfp8"], x):
        with pytest.raises(TypeError, match=r'fp8_backward must be .* "blockwise" or "mxfp8", not'):
            hybrid_ep.combine(rows, plan, fp8_backward=wrong)
    check_case(me, Case(), buffer)
