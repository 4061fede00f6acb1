"""What only a GPU has: streams, SM limits, NCCL beside us, and offsets past 32 bits."""

import pytest
import torch
import torch.distributed as dist

import hybrid_ep

from ..cases import MIXED, Case, Group, check_case
from ..harness import traces, transport_on
from .test_fp8 import check_quantised

BOTH = ["cuda-tma", "cuda-vectorized"]
TMA = ["cuda-tma"]


@pytest.mark.ranks(1, 2, "2x1", backends=BOTH, slow=["2x1", 2])
@pytest.mark.alone
def test_offsets_past_32_bits(me):
    tokens, hidden = 37_500, 7168
    buffer = me.buffer(hidden_size=hidden, num_experts=8, top_k=8, max_tokens=tokens)
    generator = torch.Generator(me.device)

    def tokens_of(rank):
        generator.manual_seed(rank)
        return torch.randn(tokens, hidden, device=me.device, generator=generator).bfloat16()

    x = tokens_of(me.rank).requires_grad_()
    plan = buffer.plan(torch.arange(8, device=me.device).expand(tokens, 8))
    rows, _ = hybrid_ep.dispatch(x, plan)
    assert rows.nbytes > 2**32
    for source in range(me.size):
        right = tokens_of(source)
        for block in rows.detach().view(-1, me.size, tokens, hidden)[:, source]:
            assert torch.equal(block, right)
    y = hybrid_ep.combine(rows, plan, torch.full((len(rows),), 0.5, device=me.device))
    assert torch.equal(y, 4 * x)
    y.backward(x.detach())
    assert torch.equal(x.grad, 4 * x)
    me.cleanup.callback(torch.cuda.empty_cache)


@pytest.mark.ranks(2, backends=BOTH, slow=["cuda-vectorized"])
@pytest.mark.alone
def test_a_window_past_32_bits(me):
    tokens, hidden = 70_000, 32768
    buffer = me.buffer(hidden_size=hidden, top_k=1, max_tokens=tokens)
    assert buffer.nbytes > 2**32
    count = tokens if me.rank == 0 else 0
    x = torch.randn(count, hidden, dtype=torch.bfloat16, device=me.device)
    plan = buffer.plan(torch.full((count, 1), 3, device=me.device))
    assert torch.equal(hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan), x)
    me.cleanup.callback(torch.cuda.empty_cache)


@pytest.mark.ranks(1, 4, "2x2", backends=TMA)
def test_two_streams_share_a_buffer(me):
    buffer = me.buffer()
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    groups = [Group(Case(seed=seed), me.size, me.nodes) for seed in range(2)]
    xs = [group.xs[me.rank].to(me.device) for group in groups]
    plans = [group.plan(me, buffer) for group in groups]
    torch.cuda.synchronize()
    rows, ys = [None, None], [None, None]
    for n, stream in enumerate(streams):
        with torch.cuda.stream(stream):
            me.dawdle(0.05 * (n == me.rank % 2))
            rows[n], _ = hybrid_ep.dispatch(xs[n], plans[n])
    for n, stream in enumerate(streams):
        with torch.cuda.stream(stream):
            ys[n] = hybrid_ep.combine(rows[n], plans[n])
    # The plans came from the default stream, whose allocator must not reuse them yet.
    del plans
    litter = [torch.full((n,), -7, dtype=torch.int32, device=me.device) for n in range(1, 600, 9)]
    torch.cuda.synchronize()
    for n, group in enumerate(groups):
        group.assert_dispatched(me.rank, rows[n], group.xs)
        assert torch.equal(ys[n], 2 * xs[n])
    assert all((tensor == -7).all() for tensor in litter)


@pytest.mark.ranks(1, 2, "2x1", backends=TMA)
def test_results_outside_deterministic_mode(me):
    """The other tests run in it, where torch fills new tensors with NaN."""
    torch.set_deterministic_debug_mode("default")
    me.cleanup.callback(torch.set_deterministic_debug_mode, "warn")
    for case in (Case((24, 0), hidden=391, pad_multiple=(8,)), Case((0,)), Case(static=MIXED)):
        buffer = case.buffer(me)
        check_quantised(me, *check_case(me, case, buffer))


@pytest.mark.ranks(1, backends=TMA)
def test_a_plan_that_finds_no_memory_does_not_spoil_the_next(me):
    from hybrid_ep._cuda.tables import CudaIndices

    buffer = me.buffer()
    allocate = CudaIndices.allocate

    def allocate_within_reason(indices, words):
        if words > 3000:
            raise torch.OutOfMemoryError
        return allocate(indices, words)

    me.patch(CudaIndices, "allocate", allocate_within_reason)
    with pytest.raises(torch.OutOfMemoryError):
        buffer.plan(torch.tensor([[0, 1]], device=me.device), pad_multiple=1024)
    _, plan = check_case(me, Case(), buffer)
    assert plan._tables.indices.space.rows < 1000


@pytest.mark.ranks(8, "2x4", backends=TMA)
def test_nccl_on_a_side_stream_in_either_order(me):
    if not me.regroup(range(4), backend="nccl"):
        return
    mine = torch.full((1 << 18,), float(me.rank), device=me.device)
    gathered = mine.new_empty(me.size, len(mine))
    dist.all_gather_into_tensor(gathered, mine, me.group)
    group, buffer, side = Group(Case(), me.size, me.nodes), me.buffer(), torch.cuda.Stream()
    x, plan = group.xs[me.rank].to(me.device), group.plan(me, buffer)

    def gather():
        with torch.cuda.stream(side):
            dist.all_gather_into_tensor(gathered, mine, me.group)

    for _ in range(5):
        gathered.fill_(-1)
        torch.cuda.synchronize()
        if me.rank % 2 == 0:
            gather()
        rows, _ = hybrid_ep.dispatch(x, plan)
        if me.rank % 2 == 1:
            gather()
        torch.cuda.synchronize()
        group.assert_dispatched(me.rank, rows, group.xs)
        assert gathered.mean(1).tolist() == list(range(me.size))


@pytest.mark.ranks("2x2", backends=TMA)
@pytest.mark.alone
def test_a_transfer_overlaps_the_pull_of_the_round_before(me):
    me.use_rounds(1)
    buffer = me.buffer(hidden_size=7168, num_experts=32, top_k=8, max_tokens=4096)
    plan = buffer.plan(torch.rand(4096, 32, device=me.device).topk(8).indices)
    x = torch.ones(4096, 7168, dtype=torch.bfloat16, device=me.device)
    hybrid_ep.dispatch(x, plan)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        me.meet()
        hybrid_ep.dispatch(x, plan)
        torch.cuda.synchronize()
    kernels = traces.read(profile)["kernel"]

    def spans(*words):
        named = [k for k in kernels if all(word in k["name"] for word in words)]
        origin = kernels[0]["ts"]
        return [(k["ts"] - origin, k["ts"] + k["dur"] - origin) for k in named]

    if transport_on(me.backend) == "gin":
        ends = zip(spans("put_rows_kernel"), spans("await_rows_kernel"), strict=True)
        transfers = [(put[0], wait[1]) for put, wait in ends]
    else:
        transfers = spans("nccl")[1:-1]  # not the handshakes
    scatters = spans("hybrid_ep::", "scatter")
    assert (len(scatters), len(transfers)) == (8, 4)
    # Four rounds: the first two are staged ahead, and then pulls and stagings take turns.
    pairs = list(zip(scatters[2:7:2], transfers[1:], strict=True))
    assert any(max(a[0], b[0]) < min(a[1], b[1]) for a, b in pairs), pairs
    if me.rank == 0:
        print("microseconds of each pull and the next transfer:", pairs)


@pytest.mark.ranks(2, "2x2", backends=BOTH, quick=["2x2"])
def test_only_our_kernels_run_and_within_num_sms(me):
    buffer = me.buffer(num_sms=3, max_tokens=4000)
    ids = torch.randint(2 * me.size, (4000, 2), device=me.device)
    x = torch.randn(4000, 64, dtype=torch.bfloat16, device=me.device, requires_grad=True)
    probs, y_grad = torch.rand(4000, 2, device=me.device, requires_grad=True), x.detach().clone()
    torch.utils.deterministic.fill_uninitialized_memory = False
    me.cleanup.callback(setattr, torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        plan = buffer.plan(ids, pad_multiple=16)
        rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
        torch.autograd.grad(hybrid_ep.combine(rows, plan, row_probs), (x, probs), y_grad)
        torch.cuda.synchronize()
    kernels = traces.read(profile)["kernel"]
    kernels = [kernel for kernel in kernels if me.nodes == 1 or "nccl" not in kernel["name"]]
    names = {kernel["name"] for kernel in kernels}
    assert all("hybrid_ep::" in name for name in names), names
    mover = me.backend.removeprefix("cuda-")
    for kernel in (f"scatter_{mover}", f"sum_{mover}", "scatter_weighted", "sort_routes", "meet"):
        assert any(f"{kernel}_kernel" in name for name in names), names
    assert max(kernel["args"]["grid"][0] for kernel in kernels) == 3
    if me.nodes == 1:
        # After the plan's, two launches for each pass.
        assert ["meet" in kernel["name"] for kernel in kernels[-8:]] == [True, False] * 4
        assert len(kernels) <= 8 + 5


@pytest.mark.ranks(1, 2, backends=BOTH)
def test_wide_tokens_are_quantised_by_the_chosen_mover(me):
    group = Group(Case((40,), hidden=5120, pad_multiple=(4,)), me.size)
    plan = group.plan(me, group.case.buffer(me, num_sms=2))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        check_quantised(me, group, plan)
    names = {kernel["name"] for kernel in traces.read(profile)["kernel"]}
    assert any("scatter_fp8_tma" in name for name in names) == (me.backend == "cuda-tma"), names


@pytest.mark.ranks(1, 2, "2x1", backends=TMA, slow=[2, "2x1"])
@pytest.mark.alone
def test_many_wide_tokens_are_quantised_on_every_sm(me):
    """Only then do scales travel by bulk copies too."""
    group = Group(Case((1200,), hidden=5120, pad_multiple=(4,)), me.size, me.nodes)
    check_quantised(me, group, group.plan(me, group.case.buffer(me, num_sms=64)))


@pytest.mark.ranks(8, backends=["cpu", *TMA])
def test_memory_at_the_deepseek_v3_shape(me):
    buffer = me.buffer(hidden_size=7168, num_experts=256, top_k=8, max_tokens=4096)
    assert 4096 * 7 * 7168 * 2 < buffer.nbytes <= 550e6
