"""The cost model's bytes and memory against real runs, and its page against its output."""

from collections import Counter
from statistics import mean

import pytest
import torch
import torch.distributed as dist

import hybrid_ep
from hybrid_ep._core.config import Config
from hybrid_ep._core.layout import lay_out
from hybrid_ep._core.limits import HEADER_BYTES, WINDOW_STRIDE
from hybrid_ep._cpu import rows as move
from hybrid_ep._cpu.layout import place
from hybrid_ep._tools.bench.cluster import Cluster
from hybrid_ep._tools.bench.contenders import AllToAll
from hybrid_ep._tools.bench.workload import Workload
from scripts import cost_model
from scripts.cost_model import Job, Machine

from ..programs import ROOT, run_python

SCRIPT = "scripts/cost_model.py"
# Narrow rows, so that probs and rounding are a large part of the bytes.
SMALL = {"tokens": 4096, "hidden": 60, "experts": 24, "top_k": 4}
# Over five standard deviations of the noisiest mean. Routing with replacement is up to 5% off.
SAMPLING = 0.02


def job_of(shape, **sizes):
    nodes, node_size = map(int, shape.split("x"))
    return Job(nodes * node_size, node_size, **sizes)


def inputs_of(me, job):
    workload = Workload(job.tokens, job.hidden, job.experts, job.top_k, torch.bfloat16, 1)
    return workload, workload.inputs(me.rank, me.device)


def buffer_of(me, job):
    me.use_rounds(1)
    me.patch("hybrid_ep._core.layout.CPU_ROUND_BYTES", 2**62)  # the rounds of a GPU
    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}[job.dtype]
    sizes = {"hidden_size": job.hidden, "num_experts": job.experts, "top_k": job.top_k}
    return me.buffer(**sizes, max_tokens=job.max_tokens or job.tokens, dtype=dtype)


def count_ours(me, job, capacity=None):
    buffer, (_, inputs), counts = buffer_of(me, job), inputs_of(me, job), Counter()
    base, position = buffer._exchange.backend.windows.base, me.rank % job.node_size
    peers = set(range(job.node_size)) - {position}

    def count_if_remote(window, rows):
        # The CPU's movers touch a row once for each route; the kernels, once in all.
        if (window.data_ptr() - base) // WINDOW_STRIDE in peers:
            counts[step, "nvlink"] += len(rows.unique()) * window.shape[1] * window.itemsize

    def spy(owner, name, count):
        real = getattr(owner, name)
        me.patch(owner, name, lambda *arguments: (count(*arguments), real(*arguments))[1])

    def count_transfer(source, *_):
        counts[step, "network"] += source.nbytes
        counts[step, "transfers"] += 1

    spy(move, "scatter", lambda tokens, arrivals, _: count_if_remote(tokens, arrivals.tokens))
    spy(move, "push", lambda _, __, arrivals, slots: count_if_remote(slots, arrivals.slots))
    if job.nodes > 1:
        spy(buffer._exchange._lifetime.rail.engine, "start", count_transfer)
    step = "plan"
    plan = buffer.plan(inputs.routing, capacity=capacity)
    step = "dispatch"
    rows, row_probs = hybrid_ep.dispatch(inputs.x, plan, inputs.probs)
    step = "combine"
    hybrid_ep.combine(rows, plan, row_probs)
    return counts


def count_all_to_all(me, job):
    (workload, inputs), counts, real = inputs_of(me, job), Counter(), dist.all_to_all_single
    cluster = Cluster("cpu", 1)
    cluster.rank, cluster.ranks, cluster.group = me.rank, me.size, me.group
    contender = AllToAll(workload, cluster)
    rows, _, plan = contender.plan_and_dispatch(inputs)

    def send(target, source, received, sent, group):
        for peer, part in enumerate(source.split(sent)):
            if peer != me.rank:
                near = peer // job.node_size == me.rank // job.node_size
                counts[step, "nvlink" if near else "network"] += part.nbytes
        counts["memory"] = max(counts["memory"], source.nbytes + target.nbytes)
        real(target, source, received, sent, group=group)

    me.patch(dist, "all_to_all_single", send)
    step = "dispatch"
    contender.dispatch(inputs, plan)
    step = "combine"
    contender.combine(rows, plan)
    return counts


def assert_traffic(counted, cost):
    for step in ("dispatch", "combine"):
        for link in ("nvlink", "network"):
            modelled = getattr(getattr(cost, step), link)
            found = mean(counts[step, link] for counts in counted)
            assert found == pytest.approx(modelled, rel=SAMPLING), (step, link)


SHAPES = ["1x8", "2x2", "2x4", "4x2", "3x2", "8x1"]


@pytest.mark.parametrize("shape", SHAPES)
def test_our_bytes(run, shape):
    job = job_of(shape, **SMALL)
    counted, cost = run(shape, "cpu", count_ours, job=job), cost_model.hybrid_ep(job, Machine())
    assert_traffic(counted, cost)
    assert_transfers(counted, cost, job)


def assert_transfers(counted, cost, job):
    for counts in counted:
        transfers = sum(counts[step, "transfers"] for step in ("plan", "dispatch", "combine"))
        assert transfers == cost.handshakes + 2 * cost.rounds + (job.nodes > 1)
        # The CPU's all-to-all also counts the part that a rank keeps.
        leaving = counts["plan", "network"] * (job.nodes - 1) / job.nodes
        assert leaving == pytest.approx(cost.metadata, rel=0.01)


@pytest.mark.parametrize("is_static", [False, True])
def test_our_bytes_in_a_buffer_that_is_partly_full(run, is_static):
    job = job_of("4x2", **SMALL, max_tokens=4 * SMALL["tokens"])
    capacity = job.ranks * job.tokens if is_static else None
    counted = run("4x2", "cpu", count_ours, job=job, capacity=capacity)
    cost = cost_model.hybrid_ep(job, Machine(), "nccl", is_static)
    assert_traffic(counted, cost)
    assert_transfers(counted, cost, job)


def test_a_static_plan_puts_only_real_rows_but_runs_every_round():
    job = Job(64, tokens=1024, max_tokens=4096)
    exact, static = (cost_model.hybrid_ep(job, Machine(), "gin", kind) for kind in (False, True))
    assert static.dispatch == exact.dispatch == cost_model.hybrid_ep(job, Machine()).dispatch
    assert (exact.rounds, static.rounds) == (2, 8)
    # Two for each operation, and one for each round from the third.
    assert (exact.handshakes, static.handshakes) == (6, 6 + 2 * 6)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_bytes_and_memory_of_all_to_all(run, shape):
    job = job_of(shape, **SMALL)
    counted = run(shape, "cpu", count_all_to_all, job=job)
    cost = cost_model.all_to_all(job, Machine())
    assert_traffic(counted, cost)
    assert mean(counts["memory"] for counts in counted) == cost.memory


@pytest.mark.ranks(2, 8, "2x2", "2x4", "4x2", "8x1", backends=["cpu"])
def test_our_memory(me):
    narrow = {"tokens": 8192, "hidden": 2048, "top_k": 2, "dtype": "fp32"}
    for sizes in ({}, {"tokens": 512}, narrow):
        job = Job(me.size, me.size // me.nodes, **sizes)
        modelled = cost_model.hybrid_ep(job, Machine()).memory
        # The model leaves out the control block, and in one node the probs and planning.
        assert modelled < buffer_of(me, job).nbytes < 1.01 * modelled


@pytest.mark.parametrize("ranks", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("tokens", [8, 128, 4096])
def test_groups_too_large_to_run_have_the_librarys_layout(ranks, tokens):
    shape = (7168, 256, 8, tokens, torch.bfloat16, torch.device("cuda"))
    config = Config(0, ranks, *shape, nodes=ranks // 8)
    layout = lay_out(config, tokens, 8, lambda sizes: place(config, sizes))
    cost = cost_model.hybrid_ep(Job(ranks, tokens=tokens), Machine())
    assert cost.rounds == layout.sizes.rounds.most
    # The model leaves out the control block.
    assert cost.memory == pytest.approx(layout.nbytes - HEADER_BYTES, rel=1e-3)


FREE = {"memory": 1e30, "call": 0, "latency": 0, "step": 0, "send": 0}


@pytest.mark.parametrize("transport", cost_model.TRANSPORTS)
def test_the_rounds_hide_all_but_one_of_the_faster_link(transport):
    both, network, nvlink = (
        cost_model.hybrid_ep(Job(64), Machine(**FREE, **speed), transport)
        for speed in ({}, {"nvlink": 1e30}, {"network": 1e30})
    )
    sent = both.metadata + both.dispatch.network + both.combine.network
    assert network.seconds == pytest.approx(sent / 50e9)
    assert nvlink.seconds == pytest.approx(2 * both.dispatch.nvlink / 372e9)
    assert both.seconds == pytest.approx(network.seconds + nvlink.seconds / both.rounds)


@pytest.mark.parametrize(
    ("transport", "tokens", "latencies"),
    [
        ("nccl", 128, 9),  # each operation's two handshakes and one round
        ("gin", 128, 9),
        ("nccl", 4096, 3 + 2 * (2 + 8)),
        # Two rounds go at once. Each later one waits for a handshake, which hides the round before.
        ("gin", 4096, 3 + 2 * (2 + 8)),
    ],
)
def test_latencies_when_nothing_hides_them(transport, tokens, latencies):
    job, machine = Job(64, tokens=tokens), Machine(1e30, 1e30, **FREE | {"latency": 1000})
    assert cost_model.hybrid_ep(job, machine, transport).seconds == pytest.approx(latencies / 1e3)
    assert cost_model.exposed_latencies(job, machine, transport) == latencies


def test_only_sends_cost_the_host_more_than_a_launch():
    job, machine = Job(64), Machine(1e30, 1e30, **FREE | {"send": 1000})
    sends, puts = (cost_model.hybrid_ep(job, machine, each) for each in ("nccl", "gin"))
    assert sends.seconds == pytest.approx((sends.handshakes + 1 + 2 * sends.rounds) / 1e3)
    assert puts.seconds == pytest.approx(0)


def test_the_page_has_the_scripts_output():
    assert run_python(SCRIPT).stdout in (ROOT / "docs/cost-model.md").read_text()


def test_every_option_reaches_the_model():
    shape = "--ranks 12 --ranks-per-node 4 --tokens 999 --hidden 640 --experts 48 --top-k 3"
    speeds = "--dtype fp32 --nvlink 100 --network 12.5 --memory 900 --call 20"
    more = "--max-tokens 2000 --latency 7 --step 3 --send 30"
    job = Job(12, 4, 999, 640, 48, 3, "fp32", 2000)
    right = cost_model.report([job], Machine(100, 12.5, 900, 20, 7, 3, 30))
    assert run_python(SCRIPT, *f"{shape} {speeds} {more}".split()).stdout == right + "\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tokens 0", "--tokens: must be an integer from 1"),
        ("--hidden wide", "--hidden: must be an integer from 1"),
        ("--network 0", "--network: must be a positive number"),
        ("--nvlink nan", "--nvlink: must be a positive number"),
        ("--max-tokens 100", "--tokens 4096 is more than --max-tokens 100"),
        ("--top-k 300", "more than the 256 experts"),
        ("--experts 64", "64 experts do not divide among 128 ranks"),
        ("--ranks-per-node 6", "8 ranks are not whole nodes of 6"),
        ("--ranks-per-node 1", "256 nodes of 1 is past the limit"),
        ("--ranks 1", "uses no link"),
    ],
)
def test_bad_options(options, message):
    result = run_python(SCRIPT, *options.split(), check=False)
    assert result.returncode == 2 and message in result.stderr
