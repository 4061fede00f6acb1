"""Waiting apart from transfer, and who is named for it."""

import socket
import time

import pytest
import torch

import hybrid_ep
from hybrid_ep import Report, Stats

from ..cases import MIXED, Case, Group, check_case
from ..harness import traces

ONE_MOVER = ["cpu", "cuda-tma"]


@pytest.mark.ranks(1, 3, "2x2")
def test_what_is_counted(me):
    buffer = me.buffer()
    for case in (Case(), Case((700, 9), weighted=False), Case(static=MIXED)):
        buffer.reset_stats()
        group, plan = check_case(me, case, buffer)  # a plan, and both functions both ways
        x = group.xs[me.rank].to(me.device)
        hybrid_ep.dispatch(x, plan, fp8=True)
        hybrid_ep.dispatch_quantized(x, plan, scales=x)
        stats = buffer.stats()
        assert (stats.calls, stats.rows_received) == (7, 3 * sum(group.reference.counts[me.rank]))
        assert 0 < stats.transfer_seconds < 60 and (stats.network_bytes > 0) == (me.nodes > 1)
        assert len(stats.waited_for) == me.size and stats.waited_for[me.rank] == 0
        assert max(stats.waited_for) <= stats.wait_seconds < 60
    buffer.reset_stats()
    assert buffer.stats() == Stats(0, 0, 0, [0] * me.size, 0, 0)


@pytest.mark.ranks("2x2", backends=ONE_MOVER)
def test_network_bytes_are_what_was_sent(me):
    group, buffer = Group(Case((24, 5, 17)), me.size, me.nodes), me.buffer()
    plan, x = group.plan(me, buffer), group.xs[me.rank].to(me.device)
    sent = me.watch_transfers(buffer) if me.backend == "cpu" else None
    hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan)

    def tokens_to(rank, node):
        return int((group.routings[rank] // (2 * 2) == node).any(1).sum())

    tokens = tokens_to(me.rank, 1 - me.rank // 2) + tokens_to(me.rank ^ 2, me.rank // 2)
    assert buffer.stats().network_bytes == tokens * x[0].nbytes > 0
    assert sent is None or sum(sent) == tokens * x[0].nbytes


@pytest.mark.ranks(4, "2x2", "3x2", backends=ONE_MOVER)
@pytest.mark.parametrize("cause", ["routing", "machine"])
def test_the_report_names_a_rank_with_slow_experts(me, cause):
    slow, delay, steps = me.size - 1, 0.5, 3
    buffer = me.buffer()
    routing = torch.arange(2 * me.size).repeat(2).view(-1, 2).to(me.device)
    if cause == "routing":
        routing[:, 0] = 2 * slow
    x = torch.ones(len(routing), 64, dtype=torch.bfloat16, device=me.device)
    plan = buffer.plan(routing)
    hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan)
    buffer.reset_stats()
    me.meet()
    for _ in range(steps):
        rows, _ = hybrid_ep.dispatch(x, plan)
        buffer.check()
        time.sleep(delay * (me.rank == slow))
        hybrid_ep.combine(rows, plan)
    report = buffer.report()

    stats = report.stats[me.rank]
    assert stats == buffer.stats() and report.slowest_rank == slow, str(report)
    assert (report.slow_ranks, report.cause) == ([slow], cause), str(report)
    assert f"for rank {slow} (job rank {slow} on {socket.gethostname()})." in str(report)
    assert cause in str(report) and ("routing" in str(report)) == (cause == "routing")
    if me.rank != slow:
        assert stats.wait_seconds > 0.5 * steps * delay, str(report)
        node_size = me.size // me.nodes
        met = me.rank // node_size == slow // node_size or me.rank % node_size == slow % node_size
        assert stats.waited_for[slow] > 0.5 * steps * delay if met else stats.waited_for[slow] == 0
        # Had the delay been taken for transfer, this would be all of it.
        extra = stats.transfer_seconds - report.stats[slow].transfer_seconds
        assert extra < 0.5 * steps * delay, str(report)


@pytest.mark.ranks(1, 2, "2x1", backends=["cuda-tma"])
def test_replays_are_counted(me):
    group, buffer = Group(Case(static=MIXED), me.size, me.nodes), me.buffer()
    routing, x = group.routings[me.rank].to(me.device), group.xs[me.rank].to(me.device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan = buffer.plan(routing, **group.options[me.rank])
        hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan)
        with pytest.raises(hybrid_ep.HybridEPError, match="cannot be captured"):
            buffer.stats()
    assert buffer.stats().calls == 0
    graph.replay()
    buffer.reset_stats()
    me.meet()
    for _ in range(4):
        time.sleep(0.4 * (me.rank == 1))
        graph.replay()
    report = buffer.report()
    stats = report.stats[me.rank]
    assert (stats.calls, stats.rows_received) == (12, 4 * sum(group.reference.counts[me.rank]))
    assert report.slowest_rank == (1 if me.size > 1 else None), str(report)
    assert (report.slow_ranks, report.cause) == (([1], "machine") if me.size > 1 else ([], None))
    rows = [sum(counts) for counts in group.reference.counts]
    assert report.imbalance == pytest.approx(max(rows) * me.size / sum(rows))


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_they_can_be_read_after_a_failure(me):
    me.meet()
    buffer = me.buffer(timeout=2)
    if me.rank == 0:
        with pytest.raises(hybrid_ep.PeerTimeout):
            Group(Case(), me.size).plan(me, buffer)
        assert buffer.stats().waited_for[1] >= 2
    me.meet()


@pytest.mark.parametrize(
    ("waits", "transfer", "slowest"),
    [
        ([5.0, 4.6, 5.3], 1.0, None),
        ([0.01, 0.0, 0.01], 9.0, None),
        ([0, 0], 0, None),
        ([4, 1, 5], 1, 1),
    ],
)
def test_only_a_rank_that_stands_out_is_named(waits, transfer, slowest):
    report = Report([Stats(9, wait, transfer, [0.0] * len(waits), 7, 0) for wait in waits])
    assert report.slowest_rank == slowest
    assert ("No rank keeps" in str(report)) == (slowest is None)


@pytest.mark.ranks(1, backends=ONE_MOVER)
def test_operations_have_names_in_profilers(me):
    buffer, ranges = me.buffer(), []
    me.patch(torch.cuda.nvtx, "range_push", ranges.append)
    me.patch(torch.cuda.nvtx, "range_pop", lambda: ranges.append(None))
    with torch.profiler.profile() as profile:
        check_case(me, Case(), buffer)
    operations = ("plan", "dispatch", "dispatch_backward", "combine", "combine_backward")
    names = [f"hybrid_ep::{operation}" for operation in operations]
    assert [e["name"] for e in traces.read(profile)["cpu_op"] if "hybrid_ep" in e["name"]] == names
    on_gpu = me.device.type == "cuda"
    assert ranges == [each for name in names for each in (name, None)] * on_gpu
