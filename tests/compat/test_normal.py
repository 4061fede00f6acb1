"""`deep_ep.Buffer` in normal mode."""

from dataclasses import replace

import pytest
import torch

from hybrid_ep.compat import _buffer

from ..cases import Case, Group, assert_same
from ..reference import Reference, quantise
from .test_install import ONE_MOVER, import_deep_ep, without_host_wait

CASE = Case(tokens=(24, 7, 0, 33), hidden=256, local_experts=3, top_k=(4,), routing="holes")


class Inputs(Group):
    def __init__(self, me, case):
        super().__init__(case, me.size, me.nodes)
        self.me, local = me, case.local_experts
        owners = [(ids // local)[:, :, None] == torch.arange(me.size) for ids in self.routings]
        self.in_rank = [owner.any(1) for owner in owners]
        self.reference = Reference(self.in_rank, me.size, [{"pad_multiple": 1}] * me.size)
        self.here = torch.cat(self.in_rank)[:, me.rank]
        is_mine = torch.cat(owners)[self.here, :, me.rank]
        self.ids = (self.received(self.routings) % local).where(is_mine, -1)
        self.weights = self.received(self.probs).where(is_mine, 0)
        self.counts = [int((self.ids == expert).sum()) for expert in range(local)]
        self.ends = torch.stack([sent.sum(0) for sent in self.in_rank]).cumsum(0)

    def mine(self, values):
        return values[self.me.rank].to(self.me.device)

    def received(self, values):
        return torch.cat(values)[self.here]


def lay_out(buffer, ids, experts, **options):
    *layout, event = buffer.get_dispatch_layout(ids, experts, **options)
    names = ("num_tokens_per_rank", "num_tokens_per_rdma_rank", "num_tokens_per_expert")
    return dict(zip((*names, "is_token_in_rank"), layout, strict=True)), event


def check_round_trip(me, case, async_finish=False):
    deep_ep, group = import_deep_ep(me), Inputs(me, case)
    buffer = deep_ep.Buffer(me.group, int(2e9), 0, num_qps_per_rank=1, explicitly_destroy=True)

    def call(method, *arguments, **options):
        *results, event = method(
            *arguments,
            **options,
            config=deep_ep.Config(24, 8, 256),
            previous_event=buffer.capture(),
            async_finish=async_finish,
            allocate_on_comm_stream=async_finish,
        )
        with event:
            return results

    x, ids, weights = map(group.mine, (group.xs, group.routings, group.probs))
    layout, event = lay_out(buffer, ids, group.num_experts, async_finish=True)
    event.current_stream_wait()
    per_expert = (ids.cpu()[:, :, None] == torch.arange(group.num_experts)).sum((0, 1))
    assert_same(layout["num_tokens_per_expert"], per_expert.double(), torch.int32)
    assert_same(layout["is_token_in_rank"], group.in_rank[me.rank].double(), torch.bool)
    assert_same(layout["num_tokens_per_rank"], group.in_rank[me.rank].sum(0).double(), torch.int32)
    assert layout["num_tokens_per_rdma_rank"] is None

    rows, row_ids, row_weights, counts, handle = call(
        buffer.dispatch, x, **layout, topk_idx=ids, topk_weights=weights, expert_alignment=4
    )
    group.assert_dispatched(me.rank, rows, group.xs)
    assert_same(row_ids, group.ids.double(), ids.dtype)
    assert_same(row_weights, group.weights.double(), torch.float32)
    assert counts == [count + -count % 4 for count in group.counts]
    ends, _, _, origins, in_rank, _ = handle
    assert_same(ends, group.ends.double(), torch.int32)
    assert_same(
        origins, group.received([torch.arange(len(x)) for x in group.xs]).double(), torch.int32
    )
    assert in_rank is layout["is_token_in_rank"]

    outputs = group.random_rows()
    y, returned = call(buffer.combine, group.mine(outputs), handle, topk_weights=row_weights)
    group.assert_combined(me.rank, y, outputs)
    assert torch.equal(returned, weights.where(ids >= 0, 0))
    biases = (x, torch.ones_like(x))
    biased, nothing = call(buffer.combine, group.mine(outputs), handle, bias=biases)
    assert torch.equal(biased, (y.float() + x + 1).to(y.dtype)) and nothing is None

    values, scales, _ = zip(*map(quantise, group.xs), strict=True)
    pair = (group.mine(values), group.mine(scales).T.contiguous().T)
    fresh, cached = call(buffer.dispatch, pair, **layout), call(buffer.dispatch, pair, handle)
    assert fresh[1:4] == [None, None, group.counts] and cached[1:] == [None] * 4
    for rows, row_scales in (fresh[0], cached[0]):
        group.assert_moved(me.rank, rows, values)
        group.assert_moved(me.rank, row_scales, scales)
        assert row_scales.is_contiguous()
    assert [built._exchange.config.num_sms for built in me.built] == [24]
    buffer.destroy()
    with pytest.raises(RuntimeError, match="destroyed"):
        buffer.dispatch(x, **layout)
    assert me.built[0].nbytes == 0


@pytest.mark.ranks(4, backends=ONE_MOVER)
@pytest.mark.parametrize("async_finish", [False, True])
def test_round_trip(me, async_finish):
    check_round_trip(me, CASE, async_finish)


@pytest.mark.ranks("2x2", backends=["cpu"])
def test_between_nodes(me):
    check_round_trip(me, CASE)


@pytest.mark.ranks(1, 4, "2x2", backends=["cpu"], slow=["2x2"])
@pytest.mark.parametrize("routing", ["expert 0", "repeats"])
def test_lopsided_routing(me, routing):
    check_round_trip(me, replace(CASE, routing=routing, form=(torch.int32,), top_k=(2,)))


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_nvfp4_has_three_parts_and_comes_back_as_bf16(me):
    """Wide, so that the rows of bf16 would not fit in the room for ids and weights."""
    buffer, group = import_deep_ep(me).Buffer(me.group), Inputs(me, replace(CASE, hidden=1024))
    bits = [x.view(torch.int32) for x in group.xs]
    sent = [b[:, :128] for b in bits], [b[:, 128:144] for b in bits]
    sent += ([x[:, :1].float() for x in group.xs],)
    parts, ids = tuple(map(group.mine, sent)), group.mine(group.routings)
    layout, _ = lay_out(buffer, ids, group.num_experts)
    fresh, row_ids, *_, handle, _ = buffer.dispatch(parts, **layout, topk_idx=ids)
    assert_same(row_ids, group.ids.double(), ids.dtype)
    for received in (fresh, buffer.dispatch(parts, handle)[0]):
        for rows, values in zip(received, sent, strict=True):
            group.assert_moved(me.rank, rows, values)
    outputs = group.random_rows()
    group.assert_combined(me.rank, buffer.combine(group.mine(outputs), handle)[0], outputs)


@pytest.mark.ranks(4, backends=["cpu"])
def test_the_forms_of_several_nodes(me):
    """DeepEP's nodes have eight ranks."""
    me.patch(_buffer, "_NODE_SIZE", 2)
    buffer, group = import_deep_ep(me).Buffer(me.group), Inputs(me, CASE)
    layout, _ = lay_out(buffer, group.mine(group.routings), group.num_experts)
    in_node = group.in_rank[me.rank].view(-1, 2, 2).any(2)
    assert_same(layout["num_tokens_per_rdma_rank"], in_node.sum(0).double(), torch.int32)
    rows, *_, handle, _ = buffer.dispatch(group.mine(group.xs), **layout)
    assert len(handle) == 10 and handle[0] is layout["is_token_in_rank"]
    assert_same(handle[-4], group.ends[:, me.rank].double(), torch.int32)
    group.assert_dispatched(me.rank, rows, group.xs)


@pytest.mark.ranks(4, backends=ONE_MOVER)
def test_num_worst_tokens(me):
    buffer, first = import_deep_ep(me).Buffer(me.group), Inputs(me, CASE)
    inputs = x, ids, weights = list(map(first.mine, (first.xs, first.routings, first.probs)))

    def step(worst=64):
        layout, event = lay_out(buffer, ids, first.num_experts, async_finish=True)
        *received, handle, event = buffer.dispatch(
            x,
            **layout,
            topk_idx=ids,
            topk_weights=weights,
            num_worst_tokens=worst,
            previous_event=event,
            async_finish=True,
        )
        event.current_stream_wait()
        return *received, *buffer.combine(received[0], handle, received[2])[:2]

    replay = without_host_wait(me, step)
    for routing in ("expert 0", "holes"):
        group = Inputs(me, replace(CASE, routing=routing, seed=1))
        for tensor, new in zip(inputs, (group.xs, group.routings, group.probs), strict=True):
            tensor.copy_(new[me.rank])
        rows, row_ids, row_weights, counts, y, returned = replay()
        real = len(group.ids)
        assert counts == [] and len(rows) == len(row_ids) == len(row_weights) == 64
        group.assert_dispatched(me.rank, rows[:real], group.xs)
        assert torch.equal(row_ids[:real].cpu(), group.ids) and (row_ids[real:] == -1).all()
        assert torch.equal(row_weights[:real].cpu(), group.weights) and not row_weights[real:].any()
        sent = [group.reference.dispatch(rank, group.xs) for rank in range(me.size)]
        group.assert_combined(me.rank, y, sent)
        assert torch.equal(returned, weights.where(ids >= 0, 0))
    too_few = step(worst=4)[-2]
    assert me.rank != 0 or too_few.isnan().any()


@pytest.mark.ranks(2, backends=["cuda-tma"])
def test_an_asynchronous_call_follows_the_callers_stream_and_leaves_it_free(me):
    buffer = import_deep_ep(me).Buffer(me.group)
    x = torch.zeros(64, 256, dtype=torch.bfloat16, device=me.device)
    layout, _ = lay_out(buffer, torch.tensor([[0, 1]] * 64, device=me.device), 2)
    handle = buffer.dispatch(x, **layout, async_finish=True)[4]
    torch.cuda.synchronize()
    if me.rank == 1:
        me.meet()
    too_early = buffer.capture()
    me.dawdle(0.05)
    sent = x + (me.rank + 1)
    rows, *_, event = buffer.dispatch(sent, handle, previous_event=too_early, async_finish=True)
    if me.rank == 0:
        # Rank 1 has not called yet, so the tokens have not been read.
        address = sent.data_ptr()
        del sent
        assert x.new_empty(x.shape).data_ptr() != address
        torch.cuda.current_stream().synchronize()
        me.meet()
    event.current_stream_wait()
    assert rows[:, 0].tolist() == [1] * 64 + [2] * 64


@pytest.mark.ranks(1, backends=["cuda-tma"])
def test_a_call_follows_an_asynchronous_one_with_no_event_between(me):
    buffer = import_deep_ep(me).Buffer(me.group)
    x = torch.ones(64, 256, dtype=torch.bfloat16, device=me.device)
    for expert, expected in ((-1, 0), (-1, 0), (0, 64), (-1, 0)):
        ids = torch.full((64, 1), expert, device=me.device)
        with torch.cuda.stream(buffer.get_comm_stream()):
            me.dawdle(0.05)
        layout, _ = lay_out(buffer, ids, 1, async_finish=True)
        rows, _, _, counts, _, _ = buffer.dispatch(x, **layout)
        assert (len(rows), counts) == (expected, [expected])
