"""What a report finds: who is slow, how uneven the rows are, and which of the two is the cause."""

import json
import random
import socket
import time

import pytest
import torch

import hybrid_ep
from hybrid_ep import Report, Stats
from hybrid_ep._core.counters import SAMPLES
from hybrid_ep._stragglers import Call, Record, examine

ONE_MOVER = ["cpu", "cuda-tma"]


def routing_for(me, rows):
    """Rank 0's tokens, of which each rank gets `rows[rank]`. The others have none."""
    ids = 2 * torch.arange(me.size).repeat_interleave(torch.tensor(rows))
    return ids[: len(ids) * (me.rank == 0), None].to(me.device)


def layer(me, buffer, rows, seconds=0.0, **options):
    routing = routing_for(me, rows)
    x = torch.ones(len(routing), 64, dtype=torch.bfloat16, device=me.device)
    plan = buffer.plan(routing, **options)
    received, _ = hybrid_ep.dispatch(x, plan)
    if seconds:
        buffer.check()
        time.sleep(seconds)
    hybrid_ep.combine(received, plan)


def warmed_up(me, **settings):
    buffer = me.buffer(max_tokens=512, **settings)
    layer(me, buffer, [1] * me.size)
    buffer.reset_stats()
    me.meet()
    return buffer


@pytest.mark.ranks(4, "2x2", backends=ONE_MOVER)
def test_a_hot_rank_that_changes_with_every_call_is_the_routing(me):
    buffer = warmed_up(me)
    for step in range(8):
        rows = [77 if rank == step % 4 else 10 for rank in range(4)]
        layer(me, buffer, rows, 0.003 * rows[me.rank])
    report = buffer.report()
    assert (report.cause, report.slow_ranks) == ("routing", []), str(report)
    assert report.imbalance == pytest.approx(77 * 4 / 107)
    assert "2.88 times" in str(report) and "No rank keeps" not in str(report)
    assert report.routing_imbalance == report.imbalance and "spare_experts=2" in str(report)
    assert len({stats.rows_received for stats in report.stats}) == 1  # the totals show nothing


@pytest.mark.ranks(2, "2x1", backends=["cpu"])
def test_the_advice_to_balance_fits_the_buffer(me):
    buffer = warmed_up(me, spare_experts=1)
    for step in range(6):
        rows = [77 if rank == step % 2 else 10 for rank in range(2)]
        layer(me, buffer, rows, 0.003 * rows[me.rank], balance=True, min_replica_rows=100)
    report = buffer.report()
    assert report.cause == "routing" and "spare_experts" not in str(report)
    assert ("min_replica_rows is not too high" in str(report)) == (me.nodes == 1)


@pytest.mark.ranks(4, "2x2", backends=ONE_MOVER, slow=["2x2"])
@pytest.mark.parametrize("late", [[1, 2, 3], [2, 3]])
def test_every_slow_rank_is_named(me, late):
    buffer = warmed_up(me)
    for _ in range(4):
        layer(me, buffer, [10] * 4, 0.2 * (me.rank in late))
    report = buffer.report()
    assert (report.cause, report.slow_ranks, report.imbalance) == ("machine", late, 1), str(report)
    assert all(f"for rank {rank} (" in str(report) for rank in late)


@pytest.mark.ranks(4, "2x2", backends=ONE_MOVER, slow=[4])
def test_a_few_more_rows_do_not_excuse_a_slow_machine(me):
    buffer = warmed_up(me)
    for _ in range(3):
        layer(me, buffer, [100, 100, 115, 100], 0.3 * (me.rank == 2))
    report = buffer.report()
    assert (report.cause, report.slow_ranks) == ("machine", [2]), str(report)
    assert "routing" not in str(report)


@pytest.mark.ranks(8, backends=["cpu"])
def test_a_groups_ranks_are_given_with_their_job_ranks_and_hosts(me):
    job_rank = me.rank
    if not me.regroup([0, 1], [2, 3]):
        return
    with hybrid_ep.Buffer(
        me.group, hidden_size=8, num_experts=2, top_k=1, max_tokens=4, device="cpu"
    ) as buffer:
        for _ in range(3):
            time.sleep(0.2 * (me.rank % 2))
            buffer.plan(torch.tensor([[0], [1]]))
        text = str(buffer.report())
    assert f"for rank 1 (job rank {job_rank | 1} on {socket.gethostname()})." in text
    assert text.splitlines()[1].split()[:3] == ["0", str(job_rank & 2), socket.gethostname()]


@pytest.mark.ranks(1, 2, "2x1", backends=ONE_MOVER)
def test_dropped_rows_are_counted_and_a_reset_forgets_all(me):
    buffer, wanted = warmed_up(me), [30, 10][: me.size]
    layer(me, buffer, wanted, capacity=24)
    layer(me, buffer, wanted, expert_capacity=8)
    report = buffer.report()
    assert [stats.rows_dropped for stats in report.stats] == [6 + 22, 2][: me.size]
    assert report.imbalance == pytest.approx((48 / 34 + 1) / 2 if me.size > 1 else 1)
    numbers = json.loads(json.dumps(report.as_dict(), allow_nan=False))
    assert (numbers["rows_dropped"], numbers["calls"]) == (28 + 2 * (me.size > 1), 6)
    assert {type(number) for number in numbers.values()} == {int, float}
    buffer.reset_stats()
    empty = buffer.report()
    assert (empty.imbalance, empty.cause, empty.slow_ranks) == (1, None, [])
    assert empty.as_dict().keys() == numbers.keys()


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_the_imbalance_covers_all_the_calls_of_a_long_run(me):
    buffer = warmed_up(me)
    for rows in ([2, 0], [1, 1], [1, 1]):
        plan = buffer.plan(routing := routing_for(me, rows))
        x = torch.ones(len(routing), 8, dtype=torch.bfloat16, device=me.device)
        for _ in range(SAMPLES):
            hybrid_ep.dispatch(x, plan)
    assert buffer.report().imbalance == pytest.approx(4 / 3, abs=0.06)


def modelled(rows, extra, steps=24, cost=1e-4, rest=0.0, seed=0):
    """Records of ranks whose experts take `cost` a row and `extra(step, rank)`, give or take 2%."""
    ranks, noise = range(len(rows(0))), random.Random(seed)
    calls, waits, elapsed = [[] for _ in ranks], [0.0 for _ in ranks], 0.0
    for step in range(steps):
        busy = [(cost * rows(step)[r] + extra(step, r)) * noise.uniform(0.98, 1.02) for r in ranks]
        for r in ranks:
            calls[r].append(Call(step, True, rows(step)[r], waits[r], busy[r], max(busy) - busy[r]))
            waits[r] += max(busy) - busy[r]
        elapsed += max(busy) + rest
    return [Record(waits[r], 1e-3 * steps, 1, elapsed, steps, calls[r]) for r in ranks]


def even(step):
    return [1000] * 4


def rotating(step):
    return [3000 if rank == step % 4 else 1000 for rank in range(4)]


def on_time(step, rank):
    return 0


@pytest.mark.parametrize(
    ("rows", "extra", "options", "slow", "cause"),
    [
        (even, on_time, {}, [], None),
        (rotating, on_time, {}, [], "routing"),
        (rotating, on_time, {"steps": 5}, [], "routing"),
        (rotating, on_time, {"rest": 100}, [], None),
        (rotating, on_time, {"cost": 0}, [], None),
        (lambda step: [1000, 1500, 1000, 0], on_time, {}, [0, 1, 2], "routing"),
        (rotating, lambda step, rank: 1.0 * (rank == 3), {}, [3], "machine"),
        (even, lambda step, rank: 0.2 * (rank == step % 4), {}, [], "machine"),
        # Rows that cost nothing, and a stall that falls on another rank than they do.
        (rotating, lambda step, rank: 0.2 * (rank == step // 2 % 4), {"cost": 0}, [], "machine"),
        (even, lambda step, rank: 0.1 * rank, {}, [1, 2, 3], "machine"),
        # One long stall is no slow rank, and hides neither one nor the routing.
        (even, lambda step, rank: 60 * (step == rank == 1), {}, [], None),
        (even, lambda step, rank: 60 * (step == rank == 1) + (rank == 2), {}, [2], "machine"),
        (rotating, lambda step, rank: 60 * (step == 0 and rank == 1), {}, [], "routing"),
    ],
)
def test_the_rules(rows, extra, options, slow, cause):
    for seed in range(5):
        findings = examine(modelled(rows, extra, seed=seed, **options))
        assert (findings.slow_ranks, findings.cause) == (slow, cause), findings


def test_a_report_can_be_made_of_totals():
    stats = [Stats(9, wait, 0.1, [0.0] * 3, rows, 0) for wait, rows in [(4, 5), (0, 20), (0, 5)]]
    report = Report(stats)
    assert (report.slow_ranks, report.imbalance, report.cause) == ([1, 2], 2, "machine")
    assert "for rank 2." in str(report) and report == Report(list(stats))
