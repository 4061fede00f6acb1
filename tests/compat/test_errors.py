"""What the DeepEP layer refuses."""

import pytest
import torch

import hybrid_ep
from hybrid_ep.compat import _cache, _elastic, _hybrid

from ..harness.ranks import PLACE
from .test_install import import_deep_ep
from .test_normal import lay_out

X = torch.ones(4, 128, dtype=torch.bfloat16)
IDS = torch.tensor([[0, 3]] * 4)
WEIGHTS = torch.ones(4, 2)
MAP = torch.ones(4, 4, dtype=torch.bool)


def check_refusals(me, method, right, *wrongs):
    """On one rank only, which would leave the other out of step if anything had been sent."""
    for changes, error, message in wrongs if me.rank == 0 else ():
        with pytest.raises(error, match=message):
            method(**right | changes)
    return method(**right)


@pytest.mark.ranks(2, backends=["cpu"])
def test_hybrid(me):
    buffer = import_deep_ep(me).HybridEPBuffer(me.group, 128, 4, 2)
    either = (
        ({"routing_map": None}, ValueError, "Give routing_map, topk_idx or handle"),
        ({"routing_map": MAP[:, :3]}, ValueError, r"routing_map .* \[4, 4\], not \[4, 3\]"),
        ({"routing_map": MAP.int()}, TypeError, "routing_map must be torch.bool"),
        ({"hidden": X[:3]}, ValueError, r"routing_map must have the shape \[3, 4\]"),
        ({"hidden": X.byte()}, TypeError, "needs scaling_factor"),
        ({"probs": WEIGHTS}, ValueError, "probs must have the shape"),
        ({"topk_weights": WEIGHTS}, ValueError, "needs topk_idx"),
        ({"num_of_experts": 8}, ValueError, "num_of_experts is 8, but must be 4"),
        ({"handle": (None,) * 7}, TypeError, "handle must be one that"),
    )
    given = {"hidden": X, "routing_map": MAP}
    *_, plain = check_refusals(me, buffer.dispatch, given, *either)
    rows, *_, handle = check_refusals(
        me,
        buffer.dispatch_with_permute,
        given,
        *either,
        ({"non_blocking": True}, ValueError, "needs num_permuted_tokens"),
        ({"num_permuted_tokens": 9, "pad_multiple": 4}, ValueError, "num_permuted_tokens=9"),
        ({"num_permuted_tokens": 8, "num_of_tokens_per_rank": 3}, ValueError, "at least 4"),
    )
    check_refusals(
        me,
        buffer.dispatch_with_permute,
        {"hidden": X, "handle": handle},
        ({"num_permuted_tokens": 15}, ValueError, "is 15, but must be 16"),
        ({"hidden": X[:3]}, ValueError, "hidden must have the shape"),
    )
    y, _ = check_refusals(
        me,
        buffer.combine_with_unpermute,
        {"hidden": rows, "handle": handle},
        ({"handle": plain}, TypeError, "dispatch_with_permute"),
        ({"hidden": rows[:-1]}, ValueError, "hidden must have the shape"),
        ({"probs": torch.ones(15)}, ValueError, "probs must have the shape"),
        ({"pad_multiple": 8}, ValueError, "pad_multiple is 8, but must be 1"),
    )
    assert torch.equal(y, 4 * X)


@pytest.mark.ranks(2, backends=["cpu"])
def test_normal(me):
    deep_ep = import_deep_ep(me)
    for name, options in (("enable_shrink", {"enable_shrink": True}), ("comm", {"comm": object()})):
        with pytest.raises(NotImplementedError, match=name):
            deep_ep.Buffer(None, **options)
    buffer = deep_ep.Buffer(me.group)
    with pytest.raises(NotImplementedError, match="get_local_buffer_tensor"):
        buffer.get_local_buffer_tensor(torch.uint8)
    with pytest.raises(ValueError, match="5 experts are not a multiple of the 2 ranks"):
        buffer.get_dispatch_layout(IDS, 5)
    rows, *_, handle, event = check_refusals(
        me,
        buffer.dispatch,
        {"x": X, "topk_idx": IDS, "topk_weights": WEIGHTS, **lay_out(buffer, IDS, 4)[0]},
        ({"is_token_in_rank": None}, TypeError, "is_token_in_rank must be a tensor"),
        ({"x": X.to(torch.float8_e4m3fn)}, TypeError, "needs scales"),
        ({"x": (X, WEIGHTS[:3])}, ValueError, "scales"),
        ({"x": (X, WEIGHTS, WEIGHTS[:3])}, ValueError, r"x\[2\] must have the shape \[4, any\]"),
        ({"x": (X, X, X, X)}, ValueError, "x has 4 parts, but may have at most 3"),
        ({"topk_weights": WEIGHTS.half()}, TypeError, "topk_weights must be torch.float32"),
        ({"topk_idx": None}, TypeError, "topk_idx must be a tensor"),
        ({"expert_alignment": 0}, ValueError, "expert_alignment"),
        ({"num_worst_tokens": -1}, ValueError, "num_worst_tokens"),
        ({"previous_event": object()}, TypeError, "previous_event"),
        ({"handle": ()}, ValueError, "With a handle"),
    )
    with pytest.raises(RuntimeError, match="async_finish=False"):
        event.current_stream_wait()
    y, *_ = check_refusals(
        me,
        buffer.combine,
        {"x": rows, "handle": handle},
        ({"handle": tuple(handle)}, TypeError, "not a copy"),
        ({"topk_weights": WEIGHTS}, ValueError, "topk_weights must have the shape"),
        ({"bias": X[:, :3]}, ValueError, "bias must have the shape"),
    )
    assert torch.equal(y, 2 * X)


@pytest.mark.ranks(2, backends=["cpu"])
def test_low_latency(me):
    buffer = import_deep_ep(me).Buffer(me.group, low_latency_mode=True)
    sizes = {"num_max_dispatch_tokens_per_rank": 4, "num_experts": 4}
    (rows, _), _, handle, _, _ = check_refusals(
        me,
        buffer.low_latency_dispatch,
        {"x": X, "topk_idx": IDS, **sizes, "x_global_scale": torch.ones(())},
        ({"num_max_dispatch_tokens_per_rank": 3}, ValueError, "4 tokens, past"),
        ({"x": X[:, :100]}, ValueError, "use_fp8 needs a multiple of 128"),
        ({"use_ue8m0": True}, ValueError, "needs round_scale"),
        ({"use_ue8m0": True, "round_scale": True}, ValueError, "multiple of 512"),
        ({"cumulative_local_expert_recv_stats": IDS}, ValueError, "cumulative"),
        ({"dispatch_wait_recv_cost_stats": IDS}, NotImplementedError, "dispatch_wait_recv_cost"),
        ({"use_nvfp4": True}, NotImplementedError, "use_nvfp4"),
    )
    outputs = torch.ones(rows.shape, dtype=X.dtype)
    y, _, _ = check_refusals(
        me,
        buffer.low_latency_combine,
        {"x": outputs, "topk_idx": IDS, "topk_weights": WEIGHTS, "handle": handle},
        ({"x": rows}, TypeError, "x must be"),
        ({"x": outputs[:1]}, ValueError, "x must have the shape"),
        ({"topk_idx": IDS[:3]}, ValueError, "topk_idx must have the shape"),
        ({"out": X.float()}, TypeError, "out must be"),
        ({"zero_copy": True}, ValueError, "get_next_low_latency_combine_buffer"),
        ({"use_logfmt": True}, NotImplementedError, "use_logfmt"),
        ({"overlap": True, "comp_signal": IDS, "block_m": 64}, NotImplementedError, "overlap"),
    )
    assert torch.equal(y, 2 * X)


@pytest.mark.ranks(2, backends=["cpu"])
@pytest.mark.parametrize("expand", [False, True])
def test_elastic(me, expand):
    buffer = import_deep_ep(me).ElasticBuffer(me.group, num_max_tokens_per_rank=4, hidden=128)
    either = (
        ({"x": (X, X, X)}, ValueError, "x has 3 parts, but may have at most 2"),
        ({"x": X.to(torch.float8_e4m3fn)}, TypeError, "needs scales"),
        ({"topk_weights": WEIGHTS.half()}, TypeError, "topk_weights must be torch.float32"),
        ({"topk_weights": WEIGHTS[:3]}, ValueError, "topk_weights must have the shape"),
        ({"previous_event": object()}, TypeError, "previous_event must be"),
        ({"previous_event_before_epilogue": 3}, TypeError, "before_epilogue must be"),
        ({"defer_epilogue": True}, ValueError, "needs async_with_compute_stream"),
        ({"handle": (None,) * 6}, TypeError, "handle must be one that"),
    )
    rows, _, row_weights, handle, _ = check_refusals(
        me,
        buffer.dispatch,
        {"x": X, "topk_idx": IDS, "topk_weights": WEIGHTS, "num_experts": 4, "do_expand": expand},
        *either,
        ({"topk_idx": None}, TypeError, "topk_idx must be a tensor"),
        ({"num_experts": None}, TypeError, "num_experts must be an integer"),
        ({"num_experts": 5}, ValueError, "5 experts are not a multiple of the 2 ranks"),
        ({"num_max_tokens_per_rank": 3}, ValueError, "4 tokens, past num_max_tokens_per_rank=3"),
        ({"expert_alignment": 0}, ValueError, "expert_alignment must be at least 1"),
        ({"num_sms": -1}, ValueError, "num_sms must be at least 0"),
        ({"cumulative_local_expert_recv_stats": IDS[:, 0]}, ValueError, "cumulative"),
    )
    check_refusals(
        me,
        buffer.dispatch,
        {"x": X, "handle": handle, "do_expand": expand},
        *either,
        ({"x": X[:3]}, ValueError, "x must have the shape"),
        ({"topk_idx": IDS}, ValueError, "With a handle"),
        ({"do_cpu_sync": True}, ValueError, "With a handle"),
        ({"do_expand": not expand}, ValueError, f"must be {expand}: the handle's"),
        ({"expert_alignment": 8}, ValueError, "expert_alignment is 8, but must be 1"),
    )
    y, *_ = check_refusals(
        me,
        buffer.combine,
        {"x": rows, "handle": handle, "topk_weights": row_weights},
        *either[2:],
        ({"x": rows[1:]}, ValueError, "x must have the shape"),
        ({"bias": X[:, :3]}, ValueError, "bias must have the shape"),
    )
    assert torch.equal(y, 2 * X)
    me.patch(_elastic, "is_capturing", lambda _: True)
    with pytest.raises(hybrid_ep.HybridEPError, match="needs do_cpu_sync=False"):
        buffer.dispatch(X, IDS, num_experts=4, do_expand=expand)


@pytest.mark.ranks(1, backends=["cpu"])
def test_what_is_not_dispatch_or_combine_is_refused_by_name(me):
    deep_ep = import_deep_ep(me)
    buffer = deep_ep.ElasticBuffer(me.group)
    for owner, names in (
        (buffer, "engram_write engram_fetch pp_send pp_recv agrs_new_session all_gather"),
        (buffer, "lb_get_redundancy_mapping lb_prefetch_weights lb_reduce_grads"),
        (deep_ep.ElasticBuffer, "get_engram_storage_size_hint get_pp_buffer_size_hint"),
        (deep_ep, "EngramBuffer PPBuffer BucketBuffer BufferAllocator"),
    ):
        for name in names.split():
            with pytest.raises(NotImplementedError, match=f"DeepEP's {name}:"):
                getattr(owner, name)(X)
    for name in ("num_cpu_bytes", "lb_allocation_plan_or_num_bytes"):
        with pytest.raises(NotImplementedError, match=name):
            deep_ep.EPBuffer(me.group, **{name: 2**21})


@pytest.mark.ranks(2, backends=["cpu"])
def test_a_route_dropped_by_a_rank_with_no_rows_is_not_silent(me):
    deep_ep, ids = import_deep_ep(me), torch.tensor([[0, 1 if me.rank == 0 else 4]] * 4)
    elastic, buffer = deep_ep.ElasticBuffer(me.group, None, 0, 4), deep_ep.Buffer(me.group)
    ys = []
    for expand in (False, True):
        rows, *_, handle, _ = elastic.dispatch(
            X, ids, num_experts=4, do_cpu_sync=False, do_expand=expand
        )
        ys.append(elastic.combine(rows, handle)[0])
    layout, _ = lay_out(buffer, ids, 4)
    rows, *_, handle, _ = buffer.dispatch(X, **layout, topk_idx=ids, num_worst_tokens=8)
    ys.append(buffer.combine(rows, handle)[0])
    rows, _, handle, _, _ = buffer.low_latency_dispatch(X, ids, 4, 4, use_fp8=False)
    ys.append(buffer.low_latency_combine(rows, ids, WEIGHTS, handle)[0])
    assert all(y.isnan().all() if me.rank == 1 else y.isfinite().all() for y in ys)


@pytest.mark.ranks(2, backends=["cpu"])
@pytest.mark.parametrize("bad", [4, -2, 2**32])
def test_an_id_out_of_range_raises_on_every_rank(me, bad):
    deep_ep, wrong = import_deep_ep(me), IDS.clone()
    wrong[2, 1] = bad if me.rank == 1 else 3
    hybrid, normal = deep_ep.HybridEPBuffer(me.group, 128, 4, 2), deep_ep.Buffer(me.group)
    elastic = deep_ep.ElasticBuffer(me.group, num_max_tokens_per_rank=4)
    for dispatch in (
        lambda ids: elastic.dispatch(X, ids, num_experts=4),
        lambda ids: elastic.dispatch(X, ids, num_experts=4, do_expand=True),
        lambda ids: hybrid.dispatch(X, topk_idx=ids, topk_weights=WEIGHTS),
        lambda ids: hybrid.dispatch_with_permute(hidden=X, topk_idx=ids, probs=MAP.float()),
        lambda ids: normal.dispatch(X, topk_idx=ids, **lay_out(normal, ids, 4)[0]),
    ):
        with pytest.raises(hybrid_ep.RoutingError, match=f"rank 1 {PLACE}"):
            dispatch(wrong)
        assert len(dispatch(IDS)[0]) == 8


@pytest.mark.ranks(2, backends=["cpu"])
def test_a_capture_refuses_counts_on_the_host(me):
    buffer = import_deep_ep(me).HybridEPBuffer(me.group, 128, 4, 2)
    me.patch(_hybrid, "is_capturing", lambda _: True)
    check_refusals(
        me,
        buffer.dispatch_with_permute,
        {"hidden": X, "routing_map": MAP, "num_permuted_tokens": 16, "non_blocking": True},
        ({"non_blocking": False}, hybrid_ep.HybridEPError, "needs non_blocking=True"),
        ({"non_blocking": False, "num_permuted_tokens": None}, RuntimeError, "being captured"),
    )


@pytest.mark.ranks(2, backends=["cpu"])
def test_a_capture_refuses_to_grow_a_buffer(me):
    buffer = import_deep_ep(me).HybridEPBuffer(me.group, 128, 4, 2)
    given = {"hidden": X, "routing_map": MAP, "num_permuted_tokens": 16, "non_blocking": True}
    me.patch(_cache, "is_capturing", lambda _: True)
    check_refusals(
        me,
        buffer.dispatch_with_permute,
        given,
        ({"num_of_tokens_per_rank": 5}, hybrid_ep.HybridEPError, "once before the capture"),
        ({"hidden": X.float()}, hybrid_ep.HybridEPError, "once before the capture"),
    )


@pytest.mark.ranks(1, backends=["cpu"])
def test_a_static_map_may_have_as_many_experts_as_a_buffers_top_k(me):
    buffer = import_deep_ep(me).HybridEPBuffer(me.group, 128, 4, 1024)
    routed = torch.ones(4, 1025, dtype=torch.bool)
    wider = {"routing_map": routed, "num_of_experts_per_rank": 1025}
    check_refusals(
        me,
        buffer.dispatch_with_permute,
        {"hidden": X, "routing_map": routed[:, 1:], "num_permuted_tokens": 16},
        (wider, NotImplementedError, "up to 1024 experts, not 1025"),
    )
    with pytest.raises(ValueError, match="limit of 1,024"):
        me.buffer(top_k=1025)


@pytest.mark.ranks(1, backends=["cpu"])
def test_wrong_arguments_of_the_constructors(me):
    deep_ep = import_deep_ep(me)
    for make in (deep_ep.Buffer, lambda group, size: deep_ep.HybridEPBuffer(group, size, 4, 2)):
        check_refusals(
            me,
            lambda group, size, make=make: make(group, size),
            {"group": None, "size": 8},
            ({"group": "world"}, TypeError, "group must be a process group or None, not str"),
            ({"group": torch.distributed.GroupMember.NON_GROUP_MEMBER}, ValueError, "not in the"),
            ({"size": 8.0}, TypeError, "must be an integer, not 8.0"),
            ({"size": -1}, ValueError, "must be at least"),
        )
