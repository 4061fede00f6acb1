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
    return me.buffer(**sizes, max_tokens=job.tokens, dtype=dtype)


def count_ours(me, job):
    buffer, (_, inputs), counts = buffer_of(me, job), inputs_of(me, job), Counter()
    plan = buffer.plan(inputs.routing)
    base, position = buffer._exchange.backend.windows.base, me.rank % job.node_size
    peers = set(range(job.node_size)) - {position}

    def count_if_remote(window, rows):
        # The CPU's movers touch a row once for each route; the kernels, once in all.
        if (window.data_ptr() - base) // WINDOW_STRIDE in peers:
            counts[step, "nvlink"] += len(rows.unique()) * window.shape[1] * window.itemsize

    def spy(owner, name, count):
        real = getattr(owner, name)
        me.patch(owner, name, lambda *arguments: (count(*arguments), real(*arguments))[1])

    def count_transfer(source, target, sent, received):
        counts[step, "network"] += source.nbytes
        counts[step, "transfers"] += 1

    spy(move, "scatter", lambda tokens, arrivals, _: count_if_remote(tokens, arrivals.tokens))
    spy(move, "push", lambda _, __, arrivals, slots: count_if_remote(slots, arrivals.slots))
    if job.nodes > 1:
        spy(buffer._exchange._protocol._rail, "start", count_transfer)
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
    notes = 2 if job.nodes > 1 else 0
    for step in ("dispatch", "combine"):
        assert {counts[step, "transfers"] for counts in counted} == {cost.rounds + notes}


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


def test_the_rounds_hide_all_but_one_of_the_faster_link():
    job, free = Job(64), {"memory": 1e30, "call": 0}
    both = cost_model.hybrid_ep(job, Machine(**free))
    network = cost_model.hybrid_ep(job, Machine(nvlink=1e30, **free)).seconds
    nvlink = cost_model.hybrid_ep(job, Machine(network=1e30, **free)).seconds
    assert network == pytest.approx((both.dispatch.network + both.combine.network) / 50e9)
    assert nvlink == pytest.approx(2 * both.dispatch.nvlink / 372e9)
    assert both.seconds == pytest.approx(network + nvlink / both.rounds)


def test_the_page_has_the_scripts_output():
    assert run_python(SCRIPT).stdout in (ROOT / "docs/cost-model.md").read_text()


def test_every_option_reaches_the_model():
    shape = "--ranks 12 --ranks-per-node 4 --tokens 999 --hidden 640 --experts 48 --top-k 3"
    speeds = "--dtype fp32 --nvlink 100 --network 12.5 --memory 900 --call 20"
    right = cost_model.report([Job(12, 4, 999, 640, 48, 3, "fp32")], Machine(100, 12.5, 900, 20))
    assert run_python(SCRIPT, *shape.split(), *speeds.split()).stdout == right + "\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tokens 0", "--tokens: must be an integer from 1"),
        ("--hidden wide", "--hidden: must be an integer from 1"),
        ("--network 0", "--network: must be a positive number"),
        ("--nvlink nan", "--nvlink: must be a positive number"),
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
