"""Seeded inputs for a whole group, and the check of one rank's results against the reference."""

from dataclasses import dataclass

import torch

import hybrid_ep

from .reference import Reference, through_fp8

NAN = float("nan")
FORMS = (torch.int64, torch.bool, torch.int32, torch.int16)

# Values of `Case.static`. In the second, some ranks drop rows and some have rows to spare.
ROOMY = ({"capacity": 512},)
MIXED = (
    {"capacity": 24},
    {"expert_capacity": 8, "zero_unused": True},
    {"capacity": 200, "zero_unused": True},
    {"expert_capacity": 64},
)


@dataclass(frozen=True)
class Case:
    tokens: tuple = (24,)  # of each rank, repeated as needed; likewise top_k, pad_multiple, form
    hidden: int = 64
    local_experts: int = 2
    top_k: tuple = (2,)
    pad_multiple: tuple = (1,)
    form: tuple = (torch.int64,)  # the routing's type
    routing: str = "uniform"
    dtype: torch.dtype = torch.bfloat16
    probs_dtype: torch.dtype = torch.float32
    weighted: bool = True
    seed: int = 0
    static: tuple = ({},)  # each rank's further arguments to `plan`

    def buffer(self, me, **settings):
        sizes = {"hidden_size": self.hidden, "num_experts": self.local_experts * me.size}
        sizes |= {"top_k": max(1, *self.top_k), "max_tokens": max(self.tokens)}
        return me.buffer(**sizes | {"dtype": self.dtype} | settings)


def of_rank(values, rank):
    return values[rank % len(values)]


class Group:
    """Every rank's inputs. Each rank makes them all, from the seed."""

    def __init__(self, case, size, nodes=1):
        self.case = case
        # A rank's partial sum is rounded, and the total; among several nodes, a node's too.
        self._roundings = 2 if nodes == 1 else 3
        self._generator = torch.Generator().manual_seed(case.seed)
        self.num_experts = case.local_experts * size
        self.routings = [self._routing(rank) for rank in range(size)]
        self.options = [
            {"pad_multiple": of_rank(case.pad_multiple, rank), **of_rank(case.static, rank)}
            for rank in range(size)
        ]
        self.reroute()
        self.xs = self.random_tokens()
        self.probs = [self._random(routing.shape, case.probs_dtype) for routing in self.routings]

    def reroute(self):
        """After a change to `routings`."""
        self.reference = Reference(self.routings, self.num_experts, self.options)

    def plan(self, me, buffer):
        return buffer.plan(self.routings[me.rank].to(me.device), **self.options[me.rank])

    def random_tokens(self):
        shapes = [(len(routing), self.case.hidden) for routing in self.routings]
        return [self._random(shape, self.case.dtype) for shape in shapes]

    def uneven_tokens(self):
        """Each 32 values have a size of their own, so that a neighbour's FP8 scale will not do."""
        xs, runs = self.random_tokens(), torch.arange(self.case.hidden) // 32
        drawn = [torch.randint(-16, 5, x.shape, generator=self._generator) for x in xs]
        return [x * (2.0 ** e[:, runs]).to(x.dtype) for x, e in zip(xs, drawn, strict=True)]

    def random_rows(self):
        shapes = [(len(origins), self.case.hidden) for origins in self.reference.origins]
        return [self._random(shape, self.case.dtype) for shape in shapes]

    def random_scalars(self):
        return [self._random((len(o),), self.case.probs_dtype) for o in self.reference.origins]

    def soiled(self, me, rows):
        """This rank's, on its device, with NaN in the padding as a GEMM may leave it."""
        mine = rows[me.rank].clone()
        mine[~self.reference.real(me.rank)] = NAN
        return mine.to(me.device)

    def assert_dispatched(self, rank, rows, xs):
        assert_same(self.defined(rank, rows), self.reference.dispatch(rank, xs), self.case.dtype)

    def assert_moved(self, rank, rows, xs):
        """Bit for bit, in any type."""
        assert rows.dtype == xs[0].dtype
        right = self.reference.dispatch(rank, [as_bytes(x) for x in xs])
        assert_same(self.defined(rank, as_bytes(rows)), right, torch.uint8)

    def defined(self, rank, rows):
        """With zeros in the rows that may hold anything."""
        return rows.detach().cpu().where(self.reference.defined[rank][:, None], 0)

    def assert_combined(self, rank, y, rows):
        magnitude = self.reference.combine(rank, [theirs.abs() for theirs in rows])
        terms = max(routing.shape[1] for routing in self.routings)
        right = self.reference.combine(rank, rows)
        assert_rounded(y, right, self.case.dtype, magnitude, terms, roundings=self._roundings)

    def _random(self, shape, dtype):
        drawn = torch.promote_types(dtype, torch.float32)
        return torch.randn(shape, generator=self._generator, dtype=drawn).to(dtype)

    def _routing(self, rank):
        case, experts = self.case, self.num_experts
        shape = tokens, top_k = of_rank(case.tokens, rank), of_rank(case.top_k, rank)
        draw = {"generator": self._generator}
        if case.routing == "repeats" or top_k > experts:
            ids = torch.randint(experts, shape, **draw)
        else:
            ids = torch.rand(tokens, experts, **draw).topk(top_k).indices
        if case.routing == "expert 0":
            ids = torch.full(shape, -1)
            ids[:, :1] = 0
        elif case.routing == "twice":
            ids = torch.full(shape, min(3, experts - 1))
        elif case.routing == "skewed":
            ids[torch.rand(tokens, **draw) < 0.5, :1] = experts - 1
        elif case.routing == "holes":
            ids[torch.rand(shape, **draw) < 0.4] = -1
        elif case.routing == "unrouted":
            ids[::4] = -1
        form = of_rank(case.form, rank)
        if form != torch.bool:
            return ids.to(form)
        return torch.zeros(tokens, 1 + experts, dtype=form).scatter_(1, ids + 1, True)[:, 1:]


def as_bytes(matrix):
    flat = torch.empty(matrix.numel(), dtype=matrix.dtype)
    flat.view(matrix.shape).copy_(matrix.detach())
    return flat.view(torch.uint8).view(len(matrix), matrix.shape[1] * matrix.itemsize)


def assert_same(found, right, dtype):
    assert (found.dtype, found.shape) == (dtype, right.shape)
    assert torch.equal(found.detach().cpu().double(), right)


def assert_rounded(found, right, dtype, magnitude, terms, computed_in=None, roundings=2):
    """Roundings to `dtype`, after sums in fp32, of terms whose sizes add up to `magnitude`."""
    assert (found.dtype, found.shape) == (dtype, right.shape)
    wide = torch.float64 if (computed_in or dtype) == torch.float64 else torch.float32
    info = torch.finfo(dtype)
    bound = (roundings * info.eps / 2 + (terms + 1) * torch.finfo(wide).eps) * magnitude
    bound += (magnitude > 0) * (terms + 1) * info.smallest_normal * info.eps
    error = (found.detach().cpu().double() - right).abs()
    assert (error <= bound).all(), f"{(~(error <= bound)).sum()} wrong, by up to {error.max()}"


def check_counts(me, plan, reference):
    padded = reference.padded_counts[me.rank]
    assert plan.tokens_per_expert.tolist() == reference.counts[me.rank]
    assert plan.padded_tokens_per_expert.tolist() == plan.split_sizes == padded
    assert plan.expert_offsets.tolist() == reference.offsets[me.rank]
    assert plan.num_rows == len(reference.origins[me.rank])
    assert plan.overflowed.item() is reference.overflowed[me.rank]
    tensors = (plan.tokens_per_expert, plan.padded_tokens_per_expert, plan.expert_offsets)
    assert [tensor.dtype for tensor in tensors] == [torch.int64, torch.int64, torch.int32]
    assert {tensor.device for tensor in (*tensors, plan.overflowed)} == {me.device}


def check_dispatch(me, group, plan):
    case, reference, rank = group.case, group.reference, me.rank
    x = group.xs[rank].to(me.device, copy=True).requires_grad_()
    probs = group.probs[rank].to(me.device, copy=True).requires_grad_()
    rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
    rows_grads, probs_grads = group.random_rows(), group.random_scalars()
    gradients = [group.soiled(me, rows_grads), group.soiled(me, probs_grads)]
    torch.autograd.backward([rows, row_probs], gradients)

    group.assert_dispatched(rank, rows, group.xs)
    assert_same(row_probs, reference.dispatch_probs(rank, group.probs), case.probs_dtype)
    group.assert_combined(rank, x.grad, rows_grads)
    assert_same(probs.grad, reference.return_probs(rank, probs_grads, probs.shape), probs.dtype)


def check_combine(me, group, plan, fp8_backward=False, create_graph=False):
    case, rank = group.case, me.rank
    all_rows, all_weights = group.random_rows(), group.random_scalars()
    sent = group.uneven_tokens() if fp8_backward else group.random_tokens()
    y_grads = [through_fp8(y_grad, fp8_backward) for y_grad in sent]
    rows = group.soiled(me, all_rows).requires_grad_()
    weights = group.soiled(me, all_weights).requires_grad_() if case.weighted else None
    y = hybrid_ep.combine(rows, plan, weights, fp8_backward=fp8_backward)
    leaves = [rows] if weights is None else [rows, weights]
    grads = torch.autograd.grad(y, leaves, sent[rank].to(me.device), create_graph=create_graph)

    if weights is None:
        group.assert_combined(rank, y, all_rows)
        group.assert_dispatched(rank, grads[0], y_grads)
        return
    pairs = zip(all_rows, all_weights, strict=True)
    group.assert_combined(rank, y, [r.double() * w.double()[:, None] for r, w in pairs])
    spread = group.reference.dispatch(rank, y_grads)
    scaled, products = spread * all_weights[rank].double()[:, None], spread * all_rows[rank]
    assert_rounded(group.defined(rank, grads[0]), scaled, case.dtype, scaled.abs(), 1)
    magnitude = products.abs().sum(1)
    assert_rounded(grads[1], products.sum(1), weights.dtype, magnitude, case.hidden, case.dtype)


def check_case(me, case, buffer=None):
    """Counts, dispatch, combine and every gradient, with NaN in all the padding that goes in."""
    buffer = buffer or case.buffer(me)
    group = Group(case, me.size, me.nodes)
    plan = group.plan(me, buffer)
    check_counts(me, plan, group.reference)
    check_dispatch(me, group, plan)
    check_combine(me, group, plan)
    buffer.check()
    return group, plan
