"""CUDA graphs, and the host's waits that would forbid them."""

import random
from dataclasses import replace

import pytest
import torch

import hybrid_ep

from ..cases import MIXED, Case, Group, assert_same, check_case, check_counts
from ..harness import traces
from ..programs import run_ranks
from ..reference import quantise

TMA = ["cuda-tma"]
SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 244)


class Step:
    """A static plan, dispatch, combine and their backward passes, captured for one token count."""

    def __init__(self, me, buffer, case, zero_copy=False, fp8=False):
        self.me, self.fp8 = me, fp8
        group = Group(case, me.size, me.nodes)
        self.routing = group.routings[me.rank].to(me.device)
        self.x = group.xs[me.rank].to(me.device).requires_grad_()
        self.probs = group.probs[me.rank].to(me.device).requires_grad_()
        self.y_grad, self.graph = torch.zeros_like(self.x), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            x = buffer.input_tensor(len(self.x)).copy_(self.x) if zero_copy else self.x
            self.plan = plan = buffer.plan(self.routing, **group.options[me.rank])
            self.rows, self.row_probs = hybrid_ep.dispatch(x, plan, self.probs, fp8=fp8)
            self.y = hybrid_ep.combine(self.rows, plan, self.row_probs)
            self.gradients = torch.autograd.grad(self.y, (self.x, self.probs), self.y_grad)

    @torch.no_grad()
    def check(self, group):
        """Replays it on the group's inputs."""
        rank, reference, y_grads = self.me.rank, group.reference, group.random_tokens()
        inputs = (self.routing, self.x, self.probs, self.y_grad)
        for tensor, new in zip(
            inputs, (group.routings, group.xs, group.probs, y_grads), strict=True
        ):
            tensor.copy_(new[rank])
        self.graph.replay()

        ranks = range(self.me.size)
        xs = [quantise(x)[2] for x in group.xs] if self.fp8 else group.xs
        weights = [reference.dispatch_probs(r, group.probs) for r in ranks]
        rows, spread = ([reference.dispatch(r, given) for r in ranks] for given in (xs, y_grads))
        check_counts(self.me, self.plan, reference)
        group.assert_dispatched(rank, self.rows, xs)
        assert_same(self.row_probs, weights[rank], torch.float32)
        group.assert_combined(rank, self.y, [rows[r] * weights[r][:, None] for r in ranks])
        rows_grads = [(spread[r].float() * weights[r][:, None].float()).bfloat16() for r in ranks]
        group.assert_combined(rank, self.gradients[0], rows_grads)
        dots = [(spread[r] * rows[r]).sum(1) for r in ranks]
        right = reference.return_probs(rank, dots, self.probs.shape)
        torch.testing.assert_close(self.gradients[1].cpu(), right.float(), rtol=1e-5, atol=1e-4)


def replay_at_random(me, replays):
    """Every rank replays a graph of its own choice, with eager calls and growth in between."""
    base = Case(hidden=16, pad_multiple=(4,), static=MIXED[::-1])
    buffer = base.buffer(me, max_tokens=max(SIZES))
    steps = {
        tokens: Step(me, buffer, replace(base, tokens=(tokens,)), zero_copy=number % 2)
        for number, tokens in enumerate(SIZES)
    }
    rng = random.Random(0)
    for replay in range(replays):
        tokens = tuple(rng.choice(SIZES) for _ in range(me.size))
        routing = rng.choice(("uniform", "repeats", "holes", "skewed"))
        case = replace(base, tokens=tokens, routing=routing, seed=replay)
        steps[tokens[me.rank]].check(Group(case, me.size, me.nodes))
        if replay == replays // 2:
            check_case(me, Case((900, 3), 16, top_k=(3,)), buffer)
        elif rng.random() < 0.02:
            check_case(me, replace(case, static=rng.choice((MIXED, ({},)))), buffer)
    buffer.check()


@pytest.mark.ranks(4, backends=TMA)
@pytest.mark.slow
def test_a_thousand_replays(me):
    replay_at_random(me, 1000)


@pytest.mark.ranks(1, 8, "2x2", backends=TMA)
def test_graphs_share_a_buffer(me):
    replay_at_random(me, 30)


@pytest.mark.ranks(2, "2x1", backends=TMA)
def test_a_capture_after_growth_meets_an_eager_peer(me):
    case = Case(hidden=256, static=MIXED)
    buffer = case.buffer(me)
    check_case(me, Case((2000,), 256), buffer)
    step = Step(me, buffer, case, fp8=True) if me.rank == 0 else None
    for seed in range(3):
        group = Group(replace(case, seed=seed), me.size, me.nodes)
        if step:
            step.check(group)
            continue
        x, probs = (
            part[me.rank].to(me.device).requires_grad_() for part in (group.xs, group.probs)
        )
        plan = group.plan(me, buffer)
        rows, row_probs = hybrid_ep.dispatch(x, plan, probs, fp8=True)
        y = hybrid_ep.combine(rows, plan, row_probs)
        y.backward(group.random_tokens()[me.rank].to(me.device))
    buffer.check()


@pytest.mark.ranks(1, 2, "2x1", backends=TMA)
@pytest.mark.parametrize(("options", "waits"), [({"capacity": 256}, []), ({}, ["plan"])])
def test_host_waits_in_a_profile(me, options, waits):
    """A long kernel goes before each call. One that waits for the device ends after its kernel."""
    group, buffer, calls = Group(Case(), me.size, me.nodes), me.buffer(), []
    routing, x, probs = (p[me.rank].to(me.device) for p in (group.routings, group.xs, group.probs))

    def forward_and_backward(seconds):
        def call(name, function, *arguments, **keywords):
            me.dawdle(seconds)
            calls.append(name)
            with torch.profiler.record_function(name):
                return function(*arguments, **keywords)

        plan = call("plan", buffer.plan, routing, **options)
        rows, row_probs = call("dispatch", hybrid_ep.dispatch, x.requires_grad_(), plan, probs)
        y = call("combine", hybrid_ep.combine, rows, plan, row_probs)
        call("backward", torch.autograd.grad, y, (x, probs), x.detach())
        torch.cuda.synchronize()

    probs.requires_grad_()
    forward_and_backward(0)  # fills the allocator's cache
    with torch.profiler.profile() as profile:
        forward_and_backward(0.3)
    events = traces.read(profile)
    ends = {event["name"]: event["ts"] + event["dur"] for event in events["user_annotation"]}
    sleeps = [k["ts"] + k["dur"] for k in events["kernel"] if "spin_kernel" in k["name"]]
    late = {name: ends[name] - sleep for name, sleep in zip(calls[:4], sleeps, strict=True)}
    assert [name for name, microseconds in late.items() if microseconds > -50_000] == waits, late
    during = [event["name"] for event in events["cuda_runtime"] if event["ts"] < ends["backward"]]
    assert "cudaLaunchKernelExC" in during
    assert not [name for name in during if "Synchronize" in name]
    if me.rank == 0:
        print("microseconds from the end of the kernel before each call to its return:", late)


@pytest.mark.ranks(2, "2x2", backends=TMA)
def test_a_graph_outlives_growth(me):
    group, buffer = Group(Case(), me.size, me.nodes), me.buffer(hidden_size=4096)
    plan, x = group.plan(me, buffer), group.xs[me.rank].to(me.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows, _ = hybrid_ep.dispatch(x, plan)
        y = hybrid_ep.combine(rows, plan)
    for tokens in (8, 900):
        check_case(me, Case(tokens=(tokens,)), buffer)
        xs = group.random_tokens()
        x.copy_(xs[me.rank])
        graph.replay()
        group.assert_dispatched(me.rank, rows, xs)
        assert torch.equal(y, 2 * x)


@pytest.mark.ranks("2x1", backends=TMA)
def test_a_capture_over_two_allocations_is_refused_between_nodes(me):
    buffer = me.buffer(hidden_size=4096, transport="nccl")
    group, plan = check_case(me, Case(tokens=(300,)), buffer)
    x = group.xs[me.rank].to(me.device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.mul_(1)
        with pytest.raises(hybrid_ep.HybridEPError, match="NCCL_GRAPH_REGISTER=0"):
            hybrid_ep.dispatch(x, plan)
    check_case(me, Case(), buffer)


@pytest.mark.gpu
@pytest.mark.slow
def test_exit_with_a_live_graph_between_nodes():
    assert run_ranks(2, "tests/programs/keep_graph.py").stdout.count("replayed") == 2


@pytest.mark.ranks(1, backends=TMA)
def test_what_cannot_be_captured_says_so(me):
    buffer, routing = me.buffer(), torch.zeros(4, 2, dtype=torch.int64, device=me.device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        routing.zero_()
        with pytest.raises(hybrid_ep.HybridEPError, match="a capacity"):
            buffer.plan(routing)
        with pytest.raises(hybrid_ep.HybridEPError, match="before capturing"):
            me.buffer()
    check_case(me, Case(), buffer)
