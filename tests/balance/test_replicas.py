"""`replicate` and its gradient, alone and in a layer."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hybrid_ep
from hybrid_ep import PeerTimeout, RankMismatch
from hybrid_ep._core import layout

from ..cases import Case, Group, as_bytes
from ..operations.test_compile import COMPILERS
from .checks import assert_returned, borrowed_by, check_replicas, random_experts

ONE_MOVER = ["cpu", "cuda-tma"]
SHARE, SPARE, HIDDEN = 3, 2, 16


def balanced(me, **settings):
    """A plan in which each node's first rank lends two experts, and one of them several times."""
    buffer = me.buffer(num_experts=SHARE * me.size, spare_experts=SPARE, **settings)
    first = me.rank // buffer.ranks_per_node * buffer.ranks_per_node * SHARE
    ids = torch.tensor([[first + 2]] * 11 + [[first]] * 9 + [[first + 1]] * 4, device=me.device)
    plan = buffer.plan(ids, balance=True)
    return buffer, plan, me.gather(plan.expert_ids.tolist())


def use_small_passes(me):
    me.patch(layout, "_REPLICA_BYTES", 5 * SPARE * layout.REPLICA_PIECE_BYTES)


@pytest.mark.ranks(1, 4, 8, "2x2", "2x4", "4x1", slow=["cpu-8", "cuda-vectorized"])
def test_any_size_passes_through_the_same_window(me):
    use_small_passes(me)
    buffer, plan, ids = balanced(me)
    nbytes = buffer.nbytes
    for number, shape in enumerate([(), (0, 4), (1,), (3, 7), (6, 1024), (40, 4001), (512, 520)]):
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            check_replicas(me, plan, ids, shape, dtype, listed=number % 2, seed=number)
    assert buffer.nbytes == nbytes
    buffer.check()


@pytest.mark.ranks(4, backends=ONE_MOVER)
def test_any_type_and_any_strides(me):
    _, plan, ids = balanced(me)
    mine = slice(me.rank * SHARE, (me.rank + 1) * SHARE)
    for dtype in (torch.uint8, torch.bool, torch.int64, torch.float8_e4m3fn, torch.complex64):
        weights = random_experts(me.size * SHARE, (7, 9), dtype, 0)
        found = hybrid_ep.replicate(weights[mine].to(me.device), plan)
        right = borrowed_by(me.rank, ids, weights, SPARE)
        assert (found.dtype, found.shape) == (dtype, right.shape)
        assert torch.equal(as_bytes(found.flatten(1)), as_bytes(right.flatten(1)))

    weights = random_experts(me.size * SHARE, (64, 200), torch.bfloat16, 0)
    own, right = weights[mine].to(me.device), borrowed_by(me.rank, ids, weights, SPARE)
    # Ranks may differ in the form, and in how their weights are aligned.
    flat = torch.cat([own.new_zeros(SHARE, 1 + me.rank), own.flatten(1)], 1)
    forms = [
        own.mT.contiguous().mT,
        flat[:, 1 + me.rank :].unflatten(1, (64, 200)),
        tuple(own),
        torch.nn.ParameterList(each.mT.contiguous().mT for each in own),
    ]
    for turn in range(len(forms)):
        found = hybrid_ep.replicate(forms[(turn + me.rank) % len(forms)], plan)
        assert torch.equal(found.detach().cpu(), right)


@pytest.mark.ranks(4, backends=ONE_MOVER)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.float8_e5m2])
def test_the_gradient_of_another_type(me, dtype):
    _, plan, ids = balanced(me)
    own = torch.ones(SHARE, 5, device=me.device).to(dtype).requires_grad_()
    gradient = torch.full((SPARE, 5), 1 + 2j if dtype.is_complex else 1, device=me.device)
    hybrid_ep.replicate(own, plan).backward(gradient.to(dtype))
    copies = [sum(t[SHARE:].count(expert) for t in ids) for expert in ids[me.rank][:SHARE]]
    right = torch.tensor(copies, device=me.device)[:, None] * gradient[0]
    assert own.grad.dtype == dtype and torch.equal(own.grad.to(right.dtype), right)


@pytest.mark.ranks(4, "2x2", backends=ONE_MOVER)
def test_shared_slots_and_gradients_in_place(me):
    use_small_passes(me)
    _, plan, ids = balanced(me)
    shape, mine = (90, 1001), slice(me.rank * SHARE, (me.rank + 1) * SHARE)
    weights = random_experts(me.size * SHARE, shape, torch.float32, 0)
    whole = torch.full((SHARE + SPARE, *shape), torch.nan, device=me.device)
    whole[:SHARE], slots = weights[mine], whole[SHARE:]
    assert hybrid_ep.replicate(whole[:SHARE], plan, out=slots) is slots
    assert torch.equal(slots.cpu(), borrowed_by(me.rank, ids, weights, SPARE))

    gradients = random_experts(me.size * SPARE, shape, torch.float32, 1).unflatten(0, (-1, SPARE))
    stacked, listed = whole[:SHARE], [each.clone() for each in whole[:SHARE]]
    for into in (stacked, listed):
        assert hybrid_ep.return_gradients(gradients[me.rank].to(me.device), plan, into=into) is None
    assert_returned(me, stacked, ids, gradients, start=weights[mine])
    assert torch.equal(torch.stack(listed), stacked)

    # Autograd notices that what it has saved has been overwritten.
    loss = (slots * torch.ones(1, device=me.device, requires_grad=True)).sum()
    hybrid_ep.replicate(stacked, plan, out=slots)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_the_zero_copy_input_is_left_alone(me):
    buffer, plan, ids = balanced(me)
    x = buffer.input_tensor(24).fill_(3)
    check_replicas(me, plan, ids, (300, 1000))
    assert (hybrid_ep.dispatch(x, plan)[0] == 3).all()


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_a_second_derivative(me):
    _, plan, ids = balanced(me)
    own = torch.full((SHARE, 4), 2.0, device=me.device, requires_grad=True)
    (first,) = torch.autograd.grad(
        hybrid_ep.replicate(own, plan).pow(3).sum(), own, create_graph=True
    )
    (second,) = torch.autograd.grad(first.sum(), own)
    copies = [sum(t[SHARE:].count(expert) for t in ids) for expert in ids[me.rank][:SHARE]]
    assert first[:, 0].tolist() == second[:, 0].tolist() == [12 * count for count in copies]


def layer(buffer, options, x, probs, weights, ids):
    """Each row times its expert's matrix, with no shape that depends on the routing."""
    plan = buffer.plan(ids, pad_multiple=4, balance=True, **options)
    borrowed = hybrid_ep.replicate(weights, plan)
    weights = torch.cat([weights if torch.is_tensor(weights) else torch.stack(weights), borrowed])
    rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
    numbers = torch.arange(plan.num_rows, device=x.device)
    blocks = (numbers[:, None] >= plan.expert_offsets[:-1]).sum(1)
    is_in = blocks[:, None] == torch.arange(len(weights), device=x.device)
    # Not `@`, whose choice of kernel depends on whether its inputs need gradients.
    products = (torch.bmm(rows.expand(len(weights), -1, -1), weights) * is_in.T[..., None]).sum(0)
    return hybrid_ep.combine(products.tanh(), plan, row_probs)


class Step:
    """A layer's inputs, and what a dense one in float64 makes of them."""

    def __init__(self, me, seed=0):
        case = Case((24, 0, 9), HIDDEN, SHARE, routing="skewed", dtype=torch.float32, seed=seed)
        group = Group(case, me.size, me.nodes)
        weights = random_experts(me.size * SHARE, (HIDDEN, HIDDEN), torch.float32, seed) / 4
        mine = slice(me.rank * SHARE, (me.rank + 1) * SHARE)
        own = group.xs[me.rank], group.probs[me.rank], weights[mine]
        self.leaves = [tensor.to(me.device, copy=True).requires_grad_() for tensor in own]
        self.ids = group.routings[me.rank].to(me.device)

        xs, probs = ([t.double().requires_grad_() for t in ts] for ts in (group.xs, group.probs))
        weights = weights.double().requires_grad_()
        ys = [
            (torch.einsum("th,tkhg->tkg", x, weights[ids]).tanh() * p[..., None]).sum(1)
            for x, p, ids in zip(xs, probs, group.routings, strict=True)
        ]
        torch.cat(ys).square().sum().backward()
        right = ys[me.rank], xs[me.rank].grad, probs[me.rank].grad, weights.grad[mine]
        self.right = [tensor.detach().float().to(me.device) for tensor in right]

    def run(self, function):
        for leaf in self.leaves:
            leaf.grad = None
        y = function(*self.leaves, self.ids)
        y.square().sum().backward()
        return [y.detach(), *(leaf.grad for leaf in self.leaves)]

    def check(self, found):
        torch.testing.assert_close(found, self.right, rtol=1e-4, atol=1e-4)


STATIC = {"capacity": 96, "zero_unused": True}


def layer_buffer(me):
    sizes = {"num_experts": SHARE * me.size, "spare_experts": SPARE, "hidden_size": HIDDEN}
    return me.buffer(**sizes, dtype=torch.float32, timeout=400)


@pytest.mark.ranks(2, 1, 4, "2x2", "2x4", backends=ONE_MOVER, slow=[1, "cpu-2x2"])
@pytest.mark.parametrize("options", [{}, STATIC], ids=["exact", "static"])
def test_a_layer_equals_a_dense_one_and_repeats(me, options):
    step, plain = Step(me), partial(layer, layer_buffer(me), options)
    first = step.run(plain)
    step.check(first)
    repeats = [partial(checkpoint, plain, use_reentrant=reentrant) for reentrant in (True, False)]
    for function in (plain, *repeats):
        torch.testing.assert_close(step.run(function), first, rtol=0, atol=0)


@pytest.mark.compile
@pytest.mark.ranks(2, "2x2", backends=ONE_MOVER, slow=["2x2"])
@pytest.mark.parametrize(
    "compiler", [COMPILERS[0], pytest.param(COMPILERS[1], marks=pytest.mark.slow)]
)
def test_a_compiled_layer(me, compiler):
    torch.compiler.reset()
    me.cleanup.enter_context(torch._inductor.config.patch(compile_threads=1))
    buffer = layer_buffer(me)

    def listed_and_checkpointed(x, probs, weights, ids):
        return checkpoint(layer, buffer, STATIC, x, probs, [*weights], ids, use_reentrant=False)

    for function in (partial(layer, buffer, STATIC), listed_and_checkpointed):
        compiled = torch.compile(function, backend=compiler, fullgraph=True)
        for step in (Step(me, 0), Step(me, 1)):
            step.check(step.run(compiled))
    step.check(step.run(torch.compile(partial(layer, buffer, {}), backend=compiler)))


@pytest.mark.ranks(4, "2x2", backends=["cuda-tma"])
def test_a_graph_follows_the_routing(me):
    captured, function = Step(me), partial(layer, layer_buffer(me), STATIC)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        captured.run(function)  # cuBLAS needs it
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        found = captured.run(function)
    for step in (Step(me, seed) for seed in range(1, 6)):
        with torch.no_grad():
            for old, new in zip(
                (*captured.leaves, captured.ids), (*step.leaves, step.ids), strict=True
            ):
                old.copy_(new)
        graph.replay()
        step.check(found)


@pytest.mark.ranks(2, "2x2", backends=["cuda-tma"])
def test_weights_travel_on_another_stream_and_the_host_never_waits(me):
    buffer, _, _ = balanced(me)
    routing = torch.zeros(24, 1, dtype=torch.int64, device=me.device)
    own = torch.full((SHARE, 2**20), me.rank + 1.0, device=me.device, requires_grad=True)
    x, side = torch.ones(24, 64, dtype=buffer.dtype, device=me.device), torch.cuda.Stream()
    for delay in (0, 2):  # the first loads torch's kernels
        me.dawdle(delay)
        plan = buffer.plan(routing, capacity=64, balance=True)
        with torch.cuda.stream(side):
            borrowed = hybrid_ep.replicate(own, plan)
            borrowed.backward(borrowed.detach())
        y = hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert (y == 1).all() and (borrowed[0] == (me.rank == 1)).all() and not borrowed[1].any()
    assert (own.grad[0] == 2 * (me.rank == 0)).all() and not own.grad[1:].any()


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_wrong_arguments(me):
    buffer, plan, ids = balanced(me)
    weights, slots = (torch.ones(n, 4, 6, device=me.device) for n in (SHARE, SPARE))
    plain = buffer.plan(torch.zeros(1, 1, dtype=torch.int64, device=me.device))
    replicate, give_back = hybrid_ep.replicate, hybrid_ep.return_gradients
    for error, message, call in [
        (ValueError, "balance=True", lambda: replicate(weights, plain)),
        (TypeError, "Buffer.plan", lambda: replicate(weights, buffer)),
        (TypeError, "or a sequence", lambda: replicate(None, plan)),
        (TypeError, "must be a tensor", lambda: replicate([1, 2, 3], plan)),
        (ValueError, "3 local experts, but has 2", lambda: replicate(weights[:2], plan)),
        (ValueError, "but has 0", lambda: replicate([], plan)),
        (ValueError, "but has 0", lambda: replicate(weights.sum(), plan)),
        (ValueError, "must be alike", lambda: replicate([*weights[:2], weights[0].T], plan)),
        (ValueError, "is on meta", lambda: replicate(weights.to("meta"), plan)),
        (ValueError, r"out must be \[2, 4, 6\]", lambda: replicate(weights, plan, out=weights)),
        (TypeError, "float32", lambda: replicate(weights, plan, out=slots.half())),
        (ValueError, "contiguous", lambda: replicate(weights.mT, plan, out=slots.mT)),
        (ValueError, "contiguous", lambda: give_back(slots, plan, into=slots[0].expand(3, 4, 6))),
        (TypeError, "bfloat16", lambda: give_back(slots.int(), plan, into=weights.int())),
        (ValueError, "autograd", lambda: give_back(slots, plan, into=weights.requires_grad_())),
    ]:
        with pytest.raises(error, match=message):
            call()
    check_replicas(me, plan, ids)


@pytest.mark.ranks(2, "2x2", backends=ONE_MOVER)
@pytest.mark.parametrize("returns", [False, True])
def test_ranks_whose_experts_differ(me, returns):
    buffer, plan, _ = balanced(me)
    me.meet()
    size = 8 if me.rank < me.size // 2 else 9
    # With a result that starts on no whole word.
    weights = torch.ones(SHARE * size + 1, device=me.device)[1:].view(SHARE, size)
    if returns:
        hybrid_ep.return_gradients(weights[:SPARE].clone(), plan, into=weights)
    assert (weights if returns else hybrid_ep.replicate(weights, plan)).isnan().all()
    with pytest.raises(RankMismatch, match=r"experts of 9 x torch\.float32"):
        buffer.check()


@pytest.mark.ranks(2, "2x2", backends=ONE_MOVER)
def test_a_rank_that_stops_between_two_passes(me):
    use_small_passes(me)
    buffer, plan, _ = balanced(me)
    weights, passes = torch.ones(SHARE, 2**18, device=me.device), [None]
    if me.rank == 1:
        me.before_step(buffer, replicate=passes.pop)
        with pytest.raises(IndexError):
            hybrid_ep.replicate(weights, plan)
    else:
        assert hybrid_ep.replicate(weights, plan).isnan().all()
        with pytest.raises(PeerTimeout) as caught:
            buffer.check()
        assert caught.value.ranks == [1]
    me.meet()
