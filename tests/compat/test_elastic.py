"""DeepEP V2's `ElasticBuffer`."""

import itertools
import time
from dataclasses import replace

import pytest
import torch

from ..cases import Group, assert_rounded, assert_same
from ..reference import Reference, quantise
from .test_install import ONE_MOVER, import_deep_ep, without_host_wait
from .test_normal import CASE, Inputs

MOST = 40  # tokens on a rank
LAYOUTS = pytest.mark.parametrize("expand", [False, True], ids=["compact", "expanded"])
WAITS = pytest.mark.parametrize("waits", [True, False], ids=["waiting", "not waiting"])


class Expected(Inputs):
    """With the reference of either layout, and what the handle must say."""

    def __init__(self, me, case, expand, waits, alignment):
        super().__init__(me, case)
        self.expand, self.waits, self.alignment = expand, waits, alignment
        self.options = {"do_expand": expand, "do_cpu_sync": waits, "expert_alignment": alignment}
        self.options["num_experts"] = self.num_experts
        self.aligned = [count + -count % alignment for count in self.counts]
        self.most_rows = me.size * MOST * min(case.top_k[0], case.local_experts)
        self.most_rows += (alignment - 1) * case.local_experts
        self.most_rows += -self.most_rows % alignment
        if expand:
            options = {"pad_multiple": alignment, "capacity": None if waits else self.most_rows}
            self.reference = Reference(self.routings, self.num_experts, [options] * me.size)
        elif not waits:
            options = {"pad_multiple": 1, "capacity": me.size * MOST, "zero_unused": True}
            self.reference = Reference(self.in_rank, me.size, [options] * me.size)

    def inputs(self):
        return [self.mine(values).clone() for values in (self.xs, self.routings, self.probs)]

    def assert_routing(self, ids, weights):
        rank, real = self.me.rank, len(self.ids)
        if self.expand:
            assert ids is None
            assert_same(weights, self.reference.dispatch_probs(rank, self.probs), torch.float32)
        else:
            assert_same(ids[:real], self.ids.double(), self.ids.dtype)
            assert_same(weights, self.reference.dispatch(rank, self.probs), torch.float32)
            assert len(ids) == len(weights) and (ids[real:] == -1).all()

    def assert_handle(self, handle, node_size):
        me, real = self.me, len(self.ids)
        assert (handle.do_expand, handle.expert_alignment) == (self.expand, self.alignment)
        assert (handle.num_experts, handle.num_max_tokens_per_rank) == (self.num_experts, MOST)
        assert torch.equal(handle.topk_idx.cpu(), self.routings[me.rank])
        assert handle.num_recv_tokens_per_expert_list == (self.aligned if self.waits else [])
        assert handle.num_recv_tokens == (real if self.waits else me.size * MOST)
        assert handle.num_expanded_tokens == (sum(self.aligned) if self.waits else self.most_rows)

        starts = [0, *itertools.accumulate(self.aligned)]
        ends = [s + n for s, n in zip(starts, self.counts, strict=False)]
        sent = [int(in_rank[:, me.rank].sum()) for in_rank in self.in_rank]
        by_local_rank = [sum(sent[local::node_size]) for local in range(node_size)]
        for found, right in (
            (handle.num_unaligned_recv_tokens_per_expert, self.counts),
            (handle.psum_num_recv_tokens_per_expert, ends if self.expand else starts[1:]),
            (handle.psum_num_recv_tokens_per_scaleup_rank, [*itertools.accumulate(by_local_rank)]),
        ):
            assert (found.tolist(), found.dtype, found.device) == (right, torch.int32, me.device)

        metadata = handle.recv_src_metadata.cpu()
        assert metadata.shape == (handle.num_recv_tokens, 2 + self.ids.shape[1])
        numbers = self.received([r * MOST + torch.arange(len(x)) for r, x in enumerate(self.xs)])
        assert_same(metadata[:real, 0], numbers.double(), torch.int32)
        if self.expand:
            row_of = {origin: row for row, origin in enumerate(self.reference.origins[me.rank])}
            columns = range(self.ids.shape[1])
            rows = [
                [row_of.get((*divmod(n, MOST), c), -1) for c in columns] for n in numbers.tolist()
            ]
            assert metadata[:real, 2:].tolist() == rows


def make_buffer(me, **options):
    sizes = {"num_max_tokens_per_rank": MOST, "hidden": CASE.hidden}
    return import_deep_ep(me).ElasticBuffer(me.group, **sizes | options)


def check_round_trip(me, case, expand, waits, alignment=4, is_async=False, **options):
    buffer, group = make_buffer(me, **options), Expected(me, case, expand, waits, alignment)
    node_size = me.size // me.nodes
    assert buffer.get_physical_domain_size() == (me.nodes, node_size)
    if not buffer.allow_hybrid_mode:
        node_size = me.size
    assert buffer.get_logical_domain_size() == (me.size // node_size, node_size)
    assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == divmod(me.rank, node_size)

    def call(method, *arguments, **options):
        *results, event = method(
            *arguments,
            **options,
            num_sms=24,
            previous_event=buffer.capture(),
            async_with_compute_stream=is_async,
            allocate_on_comm_stream=True,
        )
        with event(release_handle=True):
            assert (event.event is not None) == is_async
        assert event.event is None
        return results

    x, ids, weights = group.inputs()
    totals = torch.ones(case.local_experts, dtype=torch.int32, device=me.device)
    rows, row_ids, row_weights, handle = call(
        buffer.dispatch, x, ids, weights, totals, **group.options
    )
    group.assert_dispatched(me.rank, rows, group.xs)
    group.assert_routing(row_ids, row_weights)
    assert totals.tolist() == [1 + count for count in group.counts]
    for overwritten in (ids, row_ids):
        if overwritten is not None:
            overwritten.fill_(0)
    group.assert_handle(handle, node_size)
    assert handle.num_sms == me.built[-1]._exchange.config.num_sms == 24

    outputs = group.random_rows()
    y, returned = call(buffer.combine, group.soiled(me, outputs), handle, row_weights)
    group.assert_combined(me.rank, y, outputs)
    assert torch.equal(returned, weights.where(group.mine(group.routings) >= 0, 0))
    biases = (x, torch.ones_like(x))
    biased, nothing = call(buffer.combine, group.soiled(me, outputs), handle, bias=biases)
    assert torch.equal(biased, (y.float() + x + 1).to(y.dtype)) and nothing is None

    values, scales, _ = zip(*map(quantise, group.xs), strict=True)
    pair, again = (group.mine(values), group.mine(scales)), {"do_expand": expand}
    fresh = call(buffer.dispatch, pair, group.mine(group.routings), **group.options)
    again |= {"do_zero_padding": expand, "use_tma_aligned_col_major_sf": True}
    cached = call(buffer.dispatch, pair, topk_weights=weights, handle=handle, **again)
    for rows, row_scales in (fresh[0], cached[0]):
        group.assert_moved(me.rank, rows, values)
        group.assert_moved(me.rank, row_scales, scales)
    assert fresh[2] is None and cached[3] is handle and fresh[0][1].is_contiguous()
    assert not len(rows) or row_scales.stride() == (1, len(rows) + -len(rows) % 4)
    group.assert_handle(fresh[3], node_size)
    group.assert_routing(*cached[1:3])
    buffer.destroy()
    with pytest.raises(RuntimeError, match="destroyed"):
        buffer.dispatch(x, ids, **group.options)
    assert not me.built[-1].nbytes


@pytest.mark.ranks(4, "2x2", backends=ONE_MOVER, slow=["cuda-tma-2x2"])
@LAYOUTS
@WAITS
def test_round_trip(me, expand, waits):
    check_round_trip(me, CASE, expand, waits, is_async=me.nodes == 1)


@pytest.mark.ranks("2x2", backends=["cpu"])
@pytest.mark.slow
@LAYOUTS
def test_without_hybrid_mode_the_group_is_one_domain(me, expand):
    check_round_trip(me, CASE, expand, True, allow_hybrid_mode=False)


@pytest.mark.ranks(1, 3, backends=ONE_MOVER, slow=["cuda-tma"])
@LAYOUTS
@WAITS
@pytest.mark.parametrize("routing", ["expert 0", "repeats"])
def test_lopsided_routing(me, routing, expand, waits):
    case = replace(CASE, routing=routing, form=(torch.int32,), top_k=(2,))
    check_round_trip(me, case, expand, waits, alignment=1, hidden=0)


@pytest.mark.ranks(4, backends=ONE_MOVER)
@LAYOUTS
def test_without_the_hosts_wait_it_follows_new_routing(me, expand):
    buffer, first = make_buffer(me), Expected(me, CASE, expand, False, 8)
    inputs = first.inputs()

    def step():
        *received, handle, event = buffer.dispatch(
            *inputs, **first.options, async_with_compute_stream=True
        )
        event.current_stream_wait()
        buffer.barrier()
        return *received, handle, *buffer.combine(received[0], handle, received[2])[:2]

    replay = without_host_wait(me, step)
    for routing in ("expert 0", "holes"):
        group = Expected(me, replace(CASE, routing=routing, seed=1), expand, False, 8)
        for tensor, new in zip(inputs, group.inputs(), strict=True):
            tensor.copy_(new)
        rows, row_ids, row_weights, handle, y, returned = replay()
        group.assert_dispatched(me.rank, rows, group.xs)
        group.assert_routing(row_ids, row_weights)
        group.assert_handle(handle, me.size)
        sent = [group.reference.dispatch(rank, group.xs) for rank in range(me.size)]
        group.assert_combined(me.rank, y, sent)
        assert torch.equal(returned, inputs[2].where(inputs[1] >= 0, 0))


@pytest.mark.ranks(2, backends=ONE_MOVER)
@LAYOUTS
def test_what_epbuffer_added(me, expand):
    """Deferred results, and sums in fp32. An odd width does not split into two halves."""
    group = Expected(me, replace(CASE, hidden=255), expand, True, 1)
    buffer = import_deep_ep(me).EPBuffer(me.group, num_max_tokens_per_rank=MOST)
    later = {"async_with_compute_stream": True, "defer_epilogue": True}
    inputs = group.inputs()
    event = buffer.dispatch(*inputs, **group.options, **later, do_handle_copy=False)
    rows, row_ids, row_weights, handle = event.current_stream_wait()
    assert event.wait() is None and handle.topk_idx is inputs[1]
    group.assert_dispatched(me.rank, rows, group.xs)
    group.assert_routing(row_ids, row_weights)
    outputs = group.random_rows()
    y, nothing = buffer.combine(group.mine(outputs), handle, **later, use_fp32_output=True).wait()
    magnitude = group.reference.combine(me.rank, [rows.abs() for rows in outputs])
    assert_rounded(y, group.reference.combine(me.rank, outputs), torch.float32, magnitude, 4)
    assert nothing is None


@pytest.mark.ranks(2, backends=["cpu"])
@LAYOUTS
@WAITS
def test_handles_outlive_larger_and_wider_batches(me, expand, waits):
    buffer, kept = make_buffer(me, num_max_tokens_per_rank=0), []
    for tokens, hidden, experts in ((3, 64, 2), (MOST, 64, 2), (5, 1024, 2), (5, 64, 1)):
        case = replace(CASE, tokens=(tokens, 1), hidden=hidden, local_experts=experts, top_k=(2,))
        group = Group(case, me.size)
        x, ids = group.xs[me.rank], group.routings[me.rank]
        options = {"do_expand": expand, "do_cpu_sync": waits, "num_experts": group.num_experts}
        rows, *_, handle, _ = buffer.dispatch(x, ids, num_max_tokens_per_rank=tokens, **options)
        ranks = (ids[:, :, None] // experts == torch.arange(me.size)).any(1)
        kept.append((rows, handle, x * (ids >= 0 if expand else ranks).sum(1, keepdim=True)))
    for rows, handle, right in kept:
        assert torch.equal(buffer.combine(rows, handle)[0], right)


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_the_barrier_waits_for_a_late_rank(me):
    buffer = make_buffer(me)
    buffer.barrier(with_cpu_sync=True)
    if me.rank == 1:
        time.sleep(0.2)
    arrived = time.monotonic()
    buffer.barrier(with_cpu_sync=True)
    times = me.gather((arrived, time.monotonic()))
    assert times[0][1] >= times[1][0]


@pytest.mark.ranks("2x2", backends=["cpu"])
def test_what_callers_ask_before_they_dispatch(me):
    deep_ep = import_deep_ep(me)
    assert deep_ep.get_physical_domain_size(me.group) == (2, 2)
    assert deep_ep.get_logical_domain_size(me.group, allow_hybrid_mode=False) == (1, 4)
    hint = deep_ep.ElasticBuffer.get_buffer_size_hint
    sizes = [hint(me.group, *sizes) for sizes in ((128, 7168, 1), (128, 7168), (256, 7168))]
    assert sizes == sorted(set(sizes)) and not any(size % 2**21 for size in sizes)
    buffer = deep_ep.ElasticBuffer(me.group, sizes[0], deterministic=True)
    assert (buffer.group, buffer.num_bytes, buffer.deterministic) == (me.group, sizes[0], True)
    sms = buffer.get_theoretical_num_sms(8, 2)
    assert sms > 0 and 0 < buffer.get_theoretical_num_qps(sms) <= buffer.num_allocated_qps


@pytest.mark.ranks(2, backends=["cuda-tma"])
def test_an_expanded_handle_may_be_read_before_its_event_is_waited_for(me):
    buffer, group = make_buffer(me), Expected(me, CASE, True, False, 1)
    inputs = group.inputs()
    buffer.dispatch(*inputs, **group.options)
    with torch.cuda.stream(buffer.get_comm_stream()):
        me.dawdle(0.05)
    *_, handle, event = buffer.dispatch(*inputs, **group.options, async_with_compute_stream=True)
    early = handle.psum_num_recv_tokens_per_scaleup_rank
    event.current_stream_wait()
    assert early.tolist() == group.ends[:, me.rank].tolist()
