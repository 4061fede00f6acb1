"""Movers that signal chunks to each other: late, far away, short of SMs, or lost half way."""

import contextlib
import time
from dataclasses import replace

import pytest
import torch

import hybrid_ep
from hybrid_ep._core.signature import Operation
from hybrid_ep._tools.bench.simulated import SimulatedGroup

from ..cases import MIXED, Case, Group, check_case
from ..harness.ranks import ONE_CHUNK
from .test_fp8 import check_quantised

BOTH = ["cuda-tma", "cuda-vectorized"]
UNEVEN = Case((150, 0, 37, 1), hidden=512, top_k=(3, 2), pad_multiple=(4,), routing="holes")
CASES = (
    UNEVEN,
    replace(UNEVEN, hidden=391, routing="skewed", weighted=False),
    replace(UNEVEN, static=MIXED, routing="repeats"),
    Case((33, 700), top_k=(4,), form=(torch.bool,), routing="expert 0"),
)


def check_every_form(me, case, buffer):
    check_quantised(me, *check_case(me, case, buffer))


def stress(buffer, *settings):
    buffer._exchange.backend.movers.stress(*settings)


@pytest.mark.ranks(2, 4, quick=[4])
@pytest.mark.parametrize("chunk_bytes", [1, 20_000])
def test_every_form_with_random_delays(me, chunk_bytes):
    for case in CASES:
        stress(buffer := case.buffer(me), chunk_bytes, 100_000, 300_000 * (me.rank == 1))
        check_every_form(me, case, buffer)


@pytest.mark.ranks(4, backends=BOTH)
@pytest.mark.parametrize("num_sms", [1, 3, 16])
def test_many_jobs_for_each_warp(me, num_sms):
    case = Case((900, 333), hidden=5120, top_k=(3,), pad_multiple=(8,), weighted=num_sms != 3)
    stress(buffer := case.buffer(me, num_sms=num_sms), 300_000, 20_000)
    check_every_form(me, case, buffer)


@pytest.mark.ranks(4, backends=BOTH)
def test_windows_in_the_hosts_memory(me):
    """Stores to it are slow, so a signal that could overtake them would."""
    from hybrid_ep._cuda.backend import _Memory

    me.patch(_Memory, "create", _Memory.create_on_host)
    for case in (replace(UNEVEN, tokens=(600, 200), hidden=5120), CASES[2]):
        buffer = case.buffer(me, num_sms=4)
        for jitter_ns in (0, 50_000):
            stress(buffer, 1, jitter_ns)
            check_every_form(me, replace(case, seed=jitter_ns), buffer)


def hold_sms(me, config, count, seconds):
    """A mover that stalls holds a whole SM with each block. Returns a call that starts it."""
    group = SimulatedGroup(replace(config, rank=0, num_sms=count, ranks_on_gpu=1, max_tokens=256))
    me.cleanup.enter_context(contextlib.closing(group))
    ids = torch.zeros(256, 2, dtype=torch.int64, device=me.device)
    x = torch.ones(256, config.hidden_size, dtype=config.dtype, device=me.device)
    plans = group.plan([ids] * 2, 1)
    payload = group.dispatch(plans, [x] * 2, [ids.float()] * 2)[0]
    me.cleanup.callback(lambda: payload)  # keeps it alive
    torch.cuda.current_stream().synchronize()
    group.backends[0].movers.stress(ONE_CHUNK, 0, int(seconds * 1e9))

    def start():
        with torch.cuda.stream(stream):
            group.backends[0].dispatch(Operation.DISPATCH, plans[0], payload)
            return stream.record_event()

    stream = torch.cuda.Stream()
    return start


@pytest.mark.ranks(2, backends=BOTH)
@pytest.mark.alone
def test_one_resident_block_is_enough(me):
    """Two SMs are left. Rank 1's only block takes one, before rank 0's mover starts."""
    group = Group(Case((400,), hidden=5120), me.size)
    buffer = group.case.buffer(me, num_sms=1 if me.rank else 32)
    plan, x = group.plan(me, buffer), group.xs[me.rank].to(me.device)
    right = hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan)  # also loads torch's kernels
    holders = []
    if me.rank == 0:
        held = torch.cuda.get_device_properties(me.device).multi_processor_count - 2
        counts = (held // 2, held - held // 2)
        holders = [hold_sms(me, buffer._exchange.config, count, 3) for count in counts]
        me.before_step(buffer, **dict.fromkeys(("pull", "push_and_sum"), lambda: time.sleep(0.2)))
    torch.cuda.synchronize()
    me.meet()
    ends = [start() for start in holders]
    time.sleep(0.1)
    rows, _ = hybrid_ep.dispatch(x, plan)
    torch.cuda.current_stream().synchronize()
    y = hybrid_ep.combine(rows, plan)
    torch.cuda.current_stream().synchronize()
    assert not any(end.query() for end in ends)
    group.assert_dispatched(me.rank, rows, group.xs)
    assert torch.equal(y, right)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("operation", ["dispatch", "dispatch_quantized", "combine"])
def test_a_peer_that_stops_in_the_middle_of_its_mover(me, operation):
    """Its peers have written half of their rows by then, and still give nothing but NaN."""
    group = Group(Case((320,), hidden=5120), me.size)
    me.meet()
    buffer = group.case.buffer(me, timeout=120 if me.rank == 1 else 1.5)
    plan, x = group.plan(me, buffer), group.xs[me.rank].to(me.device)
    probs = group.probs[me.rank].to(me.device)
    rows, _ = hybrid_ep.dispatch(x, plan)
    stress(buffer, 1, 0, 3 * 10**9 * (me.rank == 1))
    if operation == "combine":
        results = [hybrid_ep.combine(rows, plan)]
    else:
        results = getattr(hybrid_ep, operation)(x, plan, probs)
    assert all(result.float().isnan().all() for result in results)
    with pytest.raises(hybrid_ep.PeerTimeout) as caught:
        buffer.check()
    assert caught.value.ranks == [1]


@pytest.mark.ranks(1, 2, 8, backends=["cuda-tma"])
def test_a_group_leaves_room_on_the_gpu(me):
    from hybrid_ep._cuda.backend import _choose_sms

    config = me.buffer()._exchange.config
    sms = torch.cuda.get_device_properties(me.device).multi_processor_count
    assert config.ranks_on_gpu == -(-me.size // torch.cuda.device_count())
    alone = replace(config, ranks_on_gpu=1)
    usual, most = (_choose_sms(replace(alone, num_sms=wanted)) for wanted in (None, 1000))
    assert (usual, most) == ((sms, sms) if me.size == 1 else (sms // 3, sms // 2))
    assert _choose_sms(replace(config, num_sms=1000)) * config.ranks_on_gpu <= sms
