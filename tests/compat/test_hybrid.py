"""`deep_ep.HybridEPBuffer`."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

import hybrid_ep
from hybrid_ep.compat import _cache

from ..cases import Case, Group, assert_same
from ..reference import Reference
from .test_install import ONE_MOVER, import_deep_ep, without_host_wait

CASE = Case(tokens=(24, 7, 0, 33), hidden=128, local_experts=3, top_k=(3,), routing="holes")


def make_buffer(me, case=CASE, tokens=16, **options):
    deep_ep = import_deep_ep(me)
    return deep_ep.HybridEPBuffer(me.group, case.hidden, tokens, case.local_experts, **options)


def by_expert(ids, values, experts):
    dense = torch.zeros(len(ids), experts + 1, dtype=values.dtype)
    return dense.scatter_(1, ids.long() + 1, values)[:, 1:].contiguous()


class Inputs(Group):
    """Each rank's routing and probs in both forms, and 8-bit tokens with their scales."""

    def __init__(self, me, case):
        super().__init__(case, me.size, me.nodes)
        self.me, experts = me, self.num_experts
        self.maps = [by_expert(ids, ids >= 0, experts) for ids in self.routings]
        self.dense = [by_expert(*p, experts) for p in zip(self.routings, self.probs, strict=True)]
        self.bytes = [x.to(torch.float8_e4m3fn).view(torch.uint8) for x in self.xs]
        self.scales = [x[:, :3].float() for x in self.random_tokens()]

    def mine(self, values):
        return values[self.me.rank].to(self.me.device)

    def forms(self):
        ids = {"topk_idx": self.mine(self.routings), "num_of_experts": self.num_experts}
        probs = self.mine(self.dense)
        yield {"routing_map": self.mine(self.maps), "probs": probs}
        yield {**ids, "topk_weights": self.mine(self.probs)}
        yield {**ids, "topk_idx": ids["topk_idx"].short(), "probs": probs}

    def check_permuted(self, rows, row_probs, counts):
        rank = self.me.rank
        self.assert_dispatched(rank, rows, self.xs)
        assert_same(row_probs, self.reference.dispatch_probs(rank, self.probs), torch.float32)
        assert counts.dtype == torch.int64
        assert counts.tolist() == self.reference.padded_counts[rank]

    def returned(self, row_probs):
        ids = self.routings[self.me.rank]
        returned = self.reference.return_probs(self.me.rank, row_probs, ids.shape)
        return by_expert(ids, returned, self.num_experts)


def check_permute(me, deterministic):
    torch.set_deterministic_debug_mode("warn" if deterministic else "default")
    me.cleanup.callback(torch.set_deterministic_debug_mode, "warn")
    buffer, group = make_buffer(me), Inputs(me, replace(CASE, pad_multiple=(4,)))
    x, scales = group.mine(group.xs).requires_grad_(), group.mine(group.scales)
    for form in group.forms():
        rows, row_probs, row_scales, counts, handle = buffer.dispatch_with_permute(
            hidden=x, scaling_factor=scales, pad_multiple=4, fuse_permute_dispatch=True, **form
        )
        group.check_permuted(rows, row_probs, counts)
        assert row_scales is None and not rows.requires_grad and counts.device.type == "cpu"
        assert isinstance(handle, tuple) and handle[-1].tolist() == [0]
        assert len(handle) == 11 and handle[8] == len(x)
        assert handle[7].tolist() == group.reference.counts[me.rank]

        outputs, gradients = group.random_rows(), group.random_scalars()
        y, probs = buffer.combine_with_unpermute(
            hidden=group.soiled(me, outputs), probs=group.soiled(me, gradients), handle=handle
        )
        group.assert_combined(me.rank, y, outputs)
        assert_same(probs, group.returned(gradients), torch.float32)

        rows, again, row_scales, _, _ = buffer.dispatch_with_permute(
            hidden=group.mine(group.bytes),
            scaling_factor=scales,
            handle=handle,
            pad_multiple=4,
            num_permuted_tokens=counts.sum(),
            **form,
        )
        group.assert_moved(me.rank, rows, group.bytes)
        group.assert_moved(me.rank, row_scales, group.scales)
        assert torch.equal(again, row_probs)
    alone, probs = buffer.combine_with_unpermute(hidden=group.soiled(me, outputs), handle=handle)
    assert torch.equal(alone, y) and probs is None
    assert len(me.built) == 1


@pytest.mark.ranks(4, backends=ONE_MOVER)
@pytest.mark.parametrize("deterministic", [False, True])
def test_permute(me, deterministic):
    check_permute(me, deterministic)


def check_plain(me):
    buffer, group = make_buffer(me, use_fp8=True), Inputs(me, CASE)
    node_size, local = me.size // me.nodes, CASE.local_experts
    assert buffer.num_of_hybrid_ep_ranks_per_nvlink_domain == node_size
    assert buffer.num_of_nodes == me.nodes
    in_rank = [routed.view(-1, me.size, local).any(2) for routed in group.maps]
    here = torch.cat(in_rank)[:, me.rank]
    mine = slice(me.rank * local, (me.rank + 1) * local)
    in_node = slice(buffer.local_rank * local, (buffer.local_rank + 1) * local)
    group.reference = Reference(in_rank, me.size, [{"pad_multiple": 1}] * me.size)
    for form in group.forms():
        rows, row_probs, row_scales, handle = buffer.dispatch(
            group.mine(group.bytes), group.mine(group.scales), **form
        )
        _, _, _, count, local_map, _, _ = handle
        assert torch.equal(rows.cpu(), torch.cat(group.bytes)[here])
        assert torch.equal(row_scales.cpu(), torch.cat(group.scales)[here])
        assert count.item() == len(rows) and row_probs.shape[1] == node_size * local
        assert_same(local_map, torch.cat(group.maps)[here, mine].double(), torch.bool)
        assert torch.equal(row_probs[:, in_node].cpu(), torch.cat(group.dense)[here, mine])

        outputs, masked = group.random_rows(), torch.zeros_like(row_probs)
        masked[:, in_node] = row_probs[:, in_node]
        y, probs = buffer.combine(group.mine(outputs), masked, handle)
        group.assert_combined(me.rank, y, outputs)
        assert torch.equal(probs.cpu(), group.dense[me.rank])
    rows, row_probs, row_scales, _ = buffer.dispatch(group.mine(group.xs), handle=handle)
    assert torch.equal(rows.cpu(), torch.cat(group.xs)[here])
    assert row_probs is None and row_scales is None


@pytest.mark.ranks(4, backends=ONE_MOVER)
def test_plain(me):
    check_plain(me)


@pytest.mark.ranks("2x2", backends=["cpu"])
def test_plain_between_nodes(me):
    check_plain(me)


@pytest.mark.ranks("2x2", backends=["cpu"], slow=["2x2"])
def test_permute_between_nodes(me):
    check_permute(me, True)


@pytest.mark.ranks(4, backends=ONE_MOVER)
@pytest.mark.parametrize("form", [0, 2], ids=["map", "ids"])
def test_non_blocking(me, form):
    """The last routing gives a token every expert, and some ranks too few rows."""
    static = tuple({"capacity": rows, "zero_unused": True} for rows in (240, 48))
    case = replace(CASE, top_k=(12,), pad_multiple=(4,), static=static)
    buffer, first = make_buffer(me), Inputs(me, case)
    inputs = {"hidden": first.mine(first.xs), **list(first.forms())[form]}

    def step():
        rows, row_probs, _, counts, handle = buffer.dispatch_with_permute(
            **inputs,
            pad_multiple=4,
            num_permuted_tokens=first.options[me.rank]["capacity"],
            non_blocking=True,
        )
        sums = buffer.combine_with_unpermute(hidden=rows, probs=row_probs, handle=handle)
        return rows, row_probs, counts, handle[-1], *sums

    replay, flags = without_host_wait(me, step), []
    for routing in ("expert 0", "uniform"):
        group = Inputs(me, replace(case, routing=routing, seed=1))
        for name, new in {"hidden": group.mine(group.xs), **list(group.forms())[form]}.items():
            if isinstance(new, torch.Tensor):
                inputs[name].copy_(new)
        rows, row_probs, counts, overflowed, y, probs = replay()
        reference, ranks = group.reference, range(me.size)
        group.check_permuted(rows, row_probs, counts)
        assert counts.device == me.device and overflowed.tolist() == [reference.overflowed[me.rank]]
        group.assert_combined(me.rank, y, [reference.dispatch(r, group.xs) for r in ranks])
        sent = [reference.dispatch_probs(r, group.probs) for r in ranks]
        assert_same(probs, group.returned(sent), torch.float32)
        flags.append(overflowed.item())
    assert flags == [0, me.rank % 2]


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_plain_with_a_count_needs_no_wait(me):
    buffer = make_buffer(me)
    x = torch.full((8, CASE.hidden), me.rank + 1.0, dtype=torch.bfloat16, device=me.device)
    routed = torch.ones(8, 6, dtype=torch.bool, device=me.device)
    exact = buffer.dispatch(x, routing_map=routed)[0]

    def step(count=20):
        rows, _, _, handle = buffer.dispatch(x, routing_map=routed, num_dispatched_tokens=count)
        return rows, handle[3], handle[4], buffer.combine(rows, None, handle)[0]

    rows, count, local_map, y = without_host_wait(me, step, warm_up=False)()
    assert count.item() == 16 and torch.equal(rows[:16], exact) and torch.equal(y, 2 * x)
    assert local_map.sum(1).tolist() == [3] * 16 + [0] * 4
    assert step(count=12)[-1][0].isnan().all()
    if me.device.type == "cuda":
        refused = pytest.raises(RuntimeError, match="num_dispatched_tokens")
        with torch.cuda.graph(torch.cuda.CUDAGraph()), refused:
            buffer.dispatch(x + 1, routing_map=routed)


@pytest.mark.ranks(2, backends=["cpu"])
def test_it_grows_and_earlier_handles_stay_valid(me):
    buffer, kept = make_buffer(me, tokens=4, num_sms_dispatch_api=3, num_sms_combine_api=5), []
    static = ({"capacity": 256, "zero_unused": True},)
    for changes in (
        {"tokens": (3, 9), "static": static},
        {"tokens": (40, 2), "static": static},
        {"tokens": (50, 1)},
        {"tokens": (5,), "dtype": torch.float32},
        {"tokens": (5,), "local_experts": 5},
    ):
        group = Inputs(me, replace(CASE, **changes))
        rows, row_probs, _, counts, handle = buffer.dispatch_with_permute(
            hidden=group.mine(group.xs),
            num_of_experts_per_rank=group.case.local_experts,
            num_permuted_tokens=group.options[0].get("capacity"),
            num_of_tokens_per_rank=max(changes["tokens"]) if kept else None,
            **next(group.forms()),
        )
        group.check_permuted(rows, row_probs, counts)
        kept.append((group, handle))
    for group, handle in kept:
        outputs = group.random_rows()
        y, _ = buffer.combine_with_unpermute(hidden=group.soiled(me, outputs), handle=handle)
        group.assert_combined(me.rank, y, outputs)
    assert {built._exchange.config.num_sms for built in me.built} == {5}
    # The constructor's, the static one, one for wider rows, and one for more experts.
    assert len(me.built) == 4 and me.built[1].max_tokens == 40


@pytest.mark.ranks(2, backends=["cpu"])
@pytest.mark.parametrize("captured", [False, True])
def test_a_buffer_that_is_too_narrow_lasts_as_long_as_a_handle_or_a_graph(me, captured):
    buffer = make_buffer(me)
    me.patch(_cache, "Buffer", hybrid_ep.Buffer)  # the harness's would hold on to them
    routed = torch.ones(4, 6, dtype=torch.bool)

    def dispatch(width):
        x = torch.ones(4, width, dtype=torch.bfloat16)
        return buffer.dispatch(x, routing_map=routed, num_dispatched_tokens=8)

    rows, _, _, handle = dispatch(128)
    narrow = weakref.ref(hybrid_ep.buffers()[-1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_cache, "is_capturing", lambda _: captured)
        dispatch(128)
    dispatch(256)
    assert (buffer.combine(rows, None, handle)[0] == 2).all()
    del handle
    gc.collect()
    assert (narrow() is not None) == captured


@pytest.mark.ranks(2, backends=ONE_MOVER)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("local_experts", [1, 21])
def test_probs_return_whatever_their_type_and_the_width_of_a_row(me, local_experts, dtype):
    """With 42 experts, a token's probs are wider than the buffer's row. One of them is infinite."""
    buffer = import_deep_ep(me).HybridEPBuffer(me.group, 8, 16, local_experts)
    draw = torch.Generator().manual_seed(me.rank)
    probs = torch.rand(9, 2 * local_experts, generator=draw).to(me.device, dtype)
    probs[0, 1] = torch.inf
    x, routed = probs.new_ones(9, 8, dtype=torch.bfloat16), probs > 0.5
    rows, row_probs, _, _, handle = buffer.dispatch_with_permute(
        hidden=x, routing_map=routed, probs=probs, pad_multiple=4
    )
    _, returned = buffer.combine_with_unpermute(hidden=rows, probs=row_probs, handle=handle)
    assert returned.dtype == dtype and torch.equal(returned, probs.where(routed, 0))
