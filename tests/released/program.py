"""Uses the library and its DeepEP layer as release c603e00 had them, on two ranks. Never edit it.

Its argument is the device.
"""

import os
import sys

import pytest
import torch
import torch.distributed as dist

import hybrid_ep

# Both ranks take the first GPU, which NCCL allows if it takes them for different hosts.
os.environ |= {
    "NCCL_HOSTID": os.environ["RANK"],
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}
device = torch.device(sys.argv[1])
dist.init_process_group("gloo")
group, rank = dist.group.WORLD, dist.get_rank()
sizes = {"hidden_size": 128, "num_experts": 4, "top_k": 2, "max_tokens": 3}
ids = torch.tensor([[0, 3], [2, -1], [0, 1]], device=device)
routing_map = (ids[:, :, None] == torch.arange(4, device=device)).any(1)
copies = torch.tensor([[2], [1], [2]], device=device)
tokens = torch.arange(1, 4, dtype=torch.bfloat16, device=device)[:, None].repeat(1, 128)
counts = [[4, 2], [2, 2]][rank]


def use_plans(buffer):
    plan = buffer.plan(routing=ids, pad_multiple=4)
    assert isinstance(plan, hybrid_ep.Plan) and plan.tokens_per_expert.tolist() == counts
    assert plan.padded_tokens_per_expert.tolist() == plan.split_sizes == [4, 4]
    assert (plan.expert_offsets.tolist(), plan.num_rows) == ([4, 8], 8) and not plan.overflowed
    x, probs = tokens.clone().requires_grad_(), torch.ones(3, 2, device=device, requires_grad=True)
    rows, row_probs = hybrid_ep.dispatch(x=x, plan=plan, probs=probs, fp8=False)
    assert rows[:, 0].tolist() == [[1, 3, 1, 3, 3, 3, 0, 0], [2, 2, 0, 0, 1, 1, 0, 0]][rank]
    y = hybrid_ep.combine(rows=rows, plan=plan, weights=row_probs)
    y.sum().backward()
    assert (y == tokens * copies).all() and (x.grad == copies).all()
    assert probs.grad.tolist() == [[128, 128], [256, 0], [384, 384]]

    assert torch.equal(hybrid_ep.dispatch(tokens, plan, fp8=True)[0], rows)
    values, scales, no_probs = hybrid_ep.dispatch_quantized(x=tokens, plan=plan, probs=None)
    assert values.dtype == torch.float8_e4m3fn and no_probs is None
    torch.testing.assert_close(values.float() * scales, rows.float())
    _, scales, _ = hybrid_ep.dispatch_quantized(tokens.byte(), plan, scales=tokens[:, :1])
    assert torch.equal(scales, rows[:, :1])

    for options in ({"capacity": 8, "zero_unused": True}, {"expert_capacity": 4}):
        static = buffer.plan(routing_map, **options)
        x = buffer.input_tensor(num_tokens=3).copy_(tokens)
        assert torch.equal(hybrid_ep.combine(hybrid_ep.dispatch(x, static)[0], static), y)
    assert buffer.plan(ids, capacity=2).overflowed


def use_upkeep(buffer):
    buffer.reset_stats()
    plan = buffer.plan(ids)
    buffer.suspend()
    assert buffer.nbytes == 0
    with pytest.raises(hybrid_ep.HybridEPError):
        buffer.check()
    buffer.resume()
    hybrid_ep.dispatch(tokens, plan)
    stats, report = buffer.stats(), buffer.report()
    assert buffer.nbytes > 0 and (stats.calls, stats.rows_received) == (2, sum(counts))
    assert stats.wait_seconds >= 0 <= stats.transfer_seconds and len(stats.waited_for) == 2
    assert report.stats[rank].network_bytes == stats.network_bytes
    assert report.slowest_rank in (None, 0, 1) and "rank" in str(report)
    made = [hybrid_ep.Stats(1, wait, 0.1, [0.0, wait], 5, 0) for wait in (9.0, 0.0)]
    assert hybrid_ep.Report(made).slowest_rank == 1


def use_errors(buffer):
    with pytest.raises(hybrid_ep.RoutingError):
        buffer.plan(ids + 2)
    with pytest.raises(hybrid_ep.RankMismatch):
        hybrid_ep.dispatch(tokens[:, : 64 + rank], buffer.plan(ids))
        buffer.check()
    assert hybrid_ep.PeerTimeout("late", [1]).ranks == [1]
    assert issubclass(hybrid_ep.PeerTimeout, hybrid_ep.HybridEPError)
    assert issubclass(hybrid_ep.HybridEPError, RuntimeError)


def use_deep_ep():
    hybrid_ep.compat.install()
    import deep_ep

    hybrid = deep_ep.HybridEPBuffer(group, 128, 3, 2)
    rows, _, _, padded, handle = hybrid.dispatch_with_permute(
        hidden=tokens, routing_map=routing_map, probs=routing_map.float(), pad_multiple=4
    )
    y, _ = hybrid.combine_with_unpermute(hidden=rows, handle=handle, pad_multiple=4)
    assert padded.tolist() == [4, 4] and handle[7].tolist() == counts
    assert (y == tokens * copies).all()

    normal, ranks = deep_ep.Buffer(group), torch.tensor([[2], [1], [1]], device=device)
    per_rank, _, per_expert, in_rank, _ = normal.get_dispatch_layout(ids, 4)
    rows, _, _, received, handle, _ = normal.dispatch(
        tokens,
        num_tokens_per_rank=per_rank,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        topk_idx=ids,
        topk_weights=ids.float(),
        config=deep_ep.Config(20, 8, 256),
    )
    assert received == counts and (normal.combine(rows, handle)[0] == tokens * ranks).all()

    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(4, 128, 2, 4)
    quick = deep_ep.Buffer(group, num_rdma_bytes=hint, low_latency_mode=True)
    rows, received, handle, _, _ = quick.low_latency_dispatch(tokens, ids, 4, 4, use_fp8=False)
    y, _, _ = quick.low_latency_combine(rows, ids, torch.ones_like(ids).float(), handle)
    assert received.tolist() == counts and (y == tokens * copies).all()


for ranks_per_node in (None, 1):
    settings = {"dtype": torch.bfloat16, "device": device, "num_sms": 4, "timeout": 300.0}
    with hybrid_ep.Buffer(group=group, **sizes, **settings, ranks_per_node=ranks_per_node) as each:
        use_plans(each)
        use_upkeep(each)
        use_errors(each)
    each.close()
use_deep_ep()
dist.barrier()
print(f"rank {rank} of hybrid-ep {hybrid_ep.__version__}: all right")
dist.destroy_process_group()
