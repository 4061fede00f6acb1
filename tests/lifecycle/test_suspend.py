"""Giving the memory back, and taking it again."""

import os
import time

import pytest
import torch

import hybrid_ep
from hybrid_ep import HybridEPError

from ..cases import MIXED, Case, Group, check_case, check_combine, check_dispatch
from ..operations.test_graphs import Step

ONE_MOVER = ["cpu", "cuda-tma"]
TMA = ["cuda-tma"]


@pytest.mark.ranks(1, 4, "2x2", backends=ONE_MOVER)
def test_plans_and_statistics_survive(me):
    buffer = me.buffer(hidden_size=4096)
    made = [check_case(me, case, buffer) for case in (Case(), Case((400,)), Case(static=MIXED))]
    for _ in range(2):
        x = made[0][0].xs[me.rank].to(me.device)
        lent, before = buffer.input_tensor(len(x))[:, :64].copy_(x), (buffer.nbytes, buffer.stats())
        buffer.suspend()
        buffer.suspend()
        assert (buffer.nbytes, buffer.stats()) == (0, before[1])
        buffer.resume()
        buffer.resume()
        assert (buffer.nbytes, buffer.stats()) == before
        with pytest.raises(ValueError, match="before each fill"):
            hybrid_ep.dispatch(lent, made[0][1])
        for group, plan in made:
            check_dispatch(me, group, plan)
            check_combine(me, group, plan)
    check_case(me, Case((900,)), buffer)


@pytest.mark.ranks(1, 2, backends=ONE_MOVER)
def test_a_call_in_between_raises_and_harms_nothing(me):
    buffer = me.buffer()
    group, plan = check_case(me, Case(), buffer)
    x = group.xs[me.rank].to(me.device).requires_grad_()
    rows, _ = hybrid_ep.dispatch(x, plan)
    buffer.suspend()
    for call in (
        lambda: group.plan(me, buffer),
        lambda: hybrid_ep.dispatch(x, plan),
        lambda: hybrid_ep.combine(rows, plan),
        lambda: rows.sum().backward(retain_graph=True),
        lambda: buffer.input_tensor(1),
        buffer.check,
        buffer.report,
    ):
        with pytest.raises(HybridEPError, match=r"suspended\. Call resume"):
            call()
    buffer.resume()
    rows.sum().backward()
    assert (x.grad == 2).all()
    buffer.suspend()
    buffer.close()
    with pytest.raises(HybridEPError, match="closed"):
        buffer.resume()


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_it_waits_for_a_peer_that_is_still_reading(me):
    group, buffer = Group(Case(), me.size), me.buffer()
    plan = group.plan(me, buffer)
    me.read_slowly(buffer, 0.2 * me.rank)
    rows, _ = hybrid_ep.dispatch(group.xs[me.rank].to(me.device), plan)
    buffer.suspend()
    time.sleep(0.1 * me.rank)
    buffer.resume()
    group.assert_dispatched(me.rank, rows, group.xs)
    check_case(me, Case(), buffer)


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_a_plan_from_before_is_not_taken_for_one_from_after(me):
    group, buffer = Group(Case(), me.size), me.buffer()
    plans = [group.plan(me, buffer)]
    buffer.suspend()
    buffer.resume()
    plans.append(group.plan(me, buffer))
    assert hybrid_ep.dispatch(group.xs[me.rank].to(me.device), plans[me.rank])[0].isnan().all()
    with pytest.raises(hybrid_ep.RankMismatch):
        buffer.suspend()


@pytest.mark.ranks(2, backends=ONE_MOVER)
@pytest.mark.parametrize("other", ["report", "nothing"])
def test_a_rank_that_does_something_else(me, other):
    me.meet()
    buffer = me.buffer(timeout=2 if other == "nothing" else 60)
    if me.rank == 0 or other == "report":
        error = hybrid_ep.RankMismatch if other == "report" else hybrid_ep.PeerTimeout
        for call in (buffer.report if me.rank else buffer.suspend, buffer.check):
            with pytest.raises(error, match=r"suspend.*rank 1|rank 1.*suspend"):
                call()
    me.meet()


@pytest.mark.ranks(1, 4, "2x2", backends=TMA)
def test_a_graph_survives(me):
    case = Case(hidden=256, static=MIXED)
    buffer = case.buffer(me)
    step, first = Step(me, buffer, case, zero_copy=True), buffer._exchange.backend.windows.nbytes
    check_case(me, Case((3000,), 256), buffer)
    for seed in range(2):
        buffer.suspend()
        # NCCL may have registered the first allocation.
        assert buffer.nbytes == (first if me.nodes > 1 and buffer.transport == "nccl" else 0)
        buffer.resume()
        step.check(Group(Case(hidden=256, static=MIXED, seed=seed), me.size, me.nodes))


@pytest.mark.ranks(8, backends=TMA)
@pytest.mark.alone
def test_the_driver_gets_the_memory_back_at_the_deepseek_v3_shape(me):
    """With a graph captured before, and a forked child that lives throughout."""
    buffer = me.buffer(hidden_size=7168, num_experts=256, top_k=8, max_tokens=4096)
    ids = torch.rand(4096, 256, device=me.device).topk(8).indices
    x = torch.randint(-7, 8, (4096, 7168), device=me.device).bfloat16()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan = buffer.plan(ids, capacity=40960)
        y = hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan)
    graph.replay()
    buffer.check()
    waiting, release = os.pipe()
    if (child := os.fork()) == 0:
        os.close(release)
        os.read(waiting, 1)
        os._exit(0)

    def free():
        me.meet()
        found = torch.cuda.mem_get_info()[0]
        me.meet()
        return found

    before, nbytes = free(), buffer.nbytes * len(range(0, me.size, torch.cuda.device_count()))
    buffer.suspend()
    freed = free() - before
    buffer.resume()
    os.write(release, b"!")
    os.waitpid(child, 0)
    os.close(waiting), os.close(release)
    assert freed >= 0.99 * nbytes
    x.neg_()
    graph.replay()
    assert torch.equal(y, 8 * x)
    if me.rank == 0:
        print(f"freed {freed:,} of {nbytes:,} bytes")
    me.cleanup.callback(torch.cuda.empty_cache)
