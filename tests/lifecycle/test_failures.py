"""Bad routing, ranks that disagree, and ranks that do not come."""

import pickle
import time

import pytest
import torch

import hybrid_ep
from hybrid_ep import HybridEPError, PeerTimeout, RankMismatch, RoutingError

from ..cases import Case, Group, check_case
from ..harness.ranks import PLACE

ONE_MOVER = ["cpu", "cuda-tma"]


def assert_final(buffer, plan, x, error, match):
    for call in (buffer.check, lambda: hybrid_ep.dispatch(x, plan), lambda: buffer.plan(x.long())):
        with pytest.raises(error, match=match):
            call()
    buffer.close()


def plan_on_all(me, group, buffer):
    """Before a failure, which a slow rank could otherwise hear of while it is still planning."""
    plan = group.plan(me, buffer)
    me.meet()
    return plan


@pytest.mark.ranks(1, 4, "2x2", backends=ONE_MOVER)
@pytest.mark.parametrize("bad_id", ["num_experts", -2, 2**32, -(2**63)])
def test_an_id_out_of_range_raises_on_every_rank(me, bad_id):
    buffer = me.buffer(max_tokens=2000)
    bad_id = 2 * me.size if bad_id == "num_experts" else bad_id
    ids = torch.zeros(2000, 2, dtype=torch.int64, device=me.device)
    if me.rank == me.size - 1:
        ids[1500, 1], ids[1900, 0] = bad_id, 999
    with pytest.raises(RoutingError, match=rf"rank {me.size - 1} .* expert {bad_id},"):
        buffer.plan(ids)
    check_case(me, Case(), buffer)


@pytest.mark.ranks(3, "2x2", "3x1", "3x2")
def test_swapped_micro_batches(me):
    buffer = me.buffer()
    group = Group(Case(), me.size, me.nodes)
    plans = [group.plan(me, buffer), plan_on_all(me, group, buffer)]
    x, probs = group.xs[me.rank].to(me.device), group.probs[me.rank].to(me.device)
    rows, row_probs = hybrid_ep.dispatch(x, plans[me.rank == 1], probs)
    assert rows.numel() and rows.isnan().all() and row_probs.isnan().all()
    assert_final(buffer, plans[0], x, RankMismatch, "plans in the same order")


DISAGREEMENTS = {
    "combine": lambda x, plan: hybrid_ep.combine(x.new_ones(plan.num_rows, 64), plan),
    "width 32": lambda x, plan: hybrid_ep.dispatch(x[:, :32], plan)[0],
    "torch.float16": lambda x, plan: hybrid_ep.dispatch(x.half(), plan)[0],
    "torch.float32 probs": lambda x, plan: hybrid_ep.dispatch(x, plan, x[:, :2].float())[1],
}


@pytest.mark.ranks(2, "2x2")
@pytest.mark.parametrize("difference", DISAGREEMENTS)
def test_ranks_meet_with_different_operations(me, difference):
    buffer = me.buffer()
    group = Group(Case(), me.size, me.nodes)
    plan, x = plan_on_all(me, group, buffer), group.xs[me.rank].to(me.device)
    odd = me.rank == me.size - 1
    result = DISAGREEMENTS[difference](x, plan) if odd else hybrid_ep.dispatch(x, plan)[0]
    assert result.numel() and result.isnan().all()
    assert_final(buffer, plan, x, RankMismatch, difference)


@pytest.mark.ranks(2, "2x2", backends=ONE_MOVER)
@pytest.mark.parametrize("other", ["dispatch", "combine"])
def test_a_plan_meets_another_operation(me, other):
    buffer = me.buffer()
    group = Group(Case(), me.size, me.nodes)
    plan, x = plan_on_all(me, group, buffer), group.xs[me.rank].to(me.device)
    if me.rank == 1 and other == "dispatch":
        assert hybrid_ep.dispatch(x, plan)[0].isnan().all()
    elif me.rank == 1:
        assert hybrid_ep.combine(x.new_ones(plan.num_rows, 64), plan).isnan().all()
    with pytest.raises(RankMismatch, match="called plan"):
        group.plan(me, buffer)


@pytest.mark.ranks(2, "2x2")
def test_a_mismatch_in_backward_poisons_every_gradient(me):
    buffer = me.buffer()
    group = Group(Case(), me.size, me.nodes)
    plan = group.plan(me, buffer)
    x = group.xs[me.rank].to(me.device).requires_grad_()
    probs = group.probs[me.rank].to(me.device).requires_grad_()
    rows, row_probs = hybrid_ep.dispatch(x, plan, probs)
    y = hybrid_ep.combine(rows, plan, row_probs)
    outputs, inputs = ([y], [rows, row_probs]) if me.rank else ([rows, row_probs], [x, probs])
    gradients = torch.autograd.grad(outputs, inputs, [torch.ones_like(out) for out in outputs])
    assert all(gradient.isnan().all() for gradient in gradients)
    assert_final(buffer, plan, x, RankMismatch, "combine backward")


def impatient_buffer(me):
    """Only rank 0 is impatient; the others must learn of the timeout from it."""
    return me.impatient_buffer(2 if me.rank == 0 else 120)


@pytest.mark.ranks(3, "2x2", "3x1", "3x2", backends=ONE_MOVER)
@pytest.mark.parametrize("operation", ["plan", "dispatch", "combine"])
def test_a_late_rank_is_a_timeout_everywhere_and_never_a_result(me, operation):
    group = Group(Case(), me.size, me.nodes)
    x, routing = group.xs[me.rank].to(me.device), group.routings[me.rank].to(me.device)
    buffer = impatient_buffer(me)
    plan = buffer.plan(routing)
    if me.rank == 2:
        buffer.check()
        me.meet()
    start = time.monotonic()
    if operation == "plan":
        with pytest.raises(PeerTimeout):
            buffer.plan(routing)
    elif operation == "dispatch":
        assert hybrid_ep.dispatch(x, plan)[0].isnan().all()
    else:
        assert hybrid_ep.combine(x.new_ones(plan.num_rows, 64), plan).isnan().all()
    with pytest.raises(PeerTimeout, match=f"^{operation}.* for rank 2") as caught:
        buffer.check()
    assert caught.value.ranks == [2]
    assert time.monotonic() - start < 100, "it sat out its own timeout"
    if me.rank != 2:
        me.meet()
    assert_final(buffer, plan, x, PeerTimeout, "rank 2")


@pytest.mark.ranks(8, backends=ONE_MOVER)
def test_a_rank_that_never_builds_the_buffer(me):
    if me.regroup([3, 4, 5]) and me.rank == 0:
        with pytest.raises(PeerTimeout, match=r"Buffer\(\)") as caught:
            me.buffer(timeout=0.3)
        assert caught.value.ranks == [1, 2]
    torch.distributed.barrier()


@pytest.mark.ranks(2, backends=ONE_MOVER)
@pytest.mark.parametrize(
    ("name", "value"),
    [("hidden_size", 32), ("num_experts", 5), ("dtype", torch.float16), ("ranks_per_node", 2)],
)
def test_settings_that_differ_are_named_on_every_rank(me, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be the same .* {value} on rank 1"):
        me.buffer(**({name: value} if me.rank else {}))
    check_case(me, Case())


@pytest.mark.ranks(2, backends=["cuda-tma"])
def test_devices_that_differ_are_named_on_every_rank(me):
    with pytest.raises(ValueError, match=r"^device must be the same"):
        me.buffer(device="cpu" if me.rank else me.device)


@pytest.mark.ranks(2, "2x2", backends=ONE_MOVER)
def test_growing_past_a_limit_raises_on_every_rank(me):
    buffer = me.buffer()
    with pytest.raises(ValueError, match=r"1,025 experts .* limit of 1,024"):
        buffer.plan(torch.zeros(1, 1025 if me.rank else 1, dtype=torch.int16, device=me.device))
    check_case(me, Case(), buffer)


@pytest.mark.ranks(3, "2x2", backends=ONE_MOVER)
@pytest.mark.parametrize("call", ["create", "attach"])
def test_memory_that_fails_on_one_rank_fails_on_all_and_changes_nothing(me, call):
    buffer = me.buffer(hidden_size=4096)
    before, windows = buffer.nbytes, buffer._exchange.backend.windows
    memory = windows._memory

    class Failing:
        def __getattr__(self, name):
            return refuse if name == call and me.rank == 1 else getattr(memory, name)

    def refuse(*_):
        raise OSError("out of memory")

    windows._memory = Failing()
    with pytest.raises(HybridEPError, match=r"growing.*: rank 1 .*out of memory"):
        buffer.plan(torch.zeros(600, 2, dtype=torch.int64, device=me.device))
    assert buffer.nbytes == before
    windows._memory = memory
    check_case(me, Case(tokens=(600,)), buffer)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.ranks(2, "2x2", backends=ONE_MOVER)
@pytest.mark.parametrize("step", ["await_counts", "stage", "pull"])
def test_an_interrupted_operation_is_final_and_the_peers_hear_at_once(me, step):
    group, buffer = Group(Case(), me.size, me.nodes), me.buffer(timeout=120)
    plan, x = plan_on_all(me, group, buffer), group.xs[me.rank].to(me.device)

    def train():
        for _ in range(2):
            hybrid_ep.dispatch(x, group.plan(me, buffer))
        buffer.check()

    if me.rank != 1:
        with pytest.raises(
            PeerTimeout, match=rf"rank 1 {PLACE}, which has exited or was interrupted"
        ):
            train()
        assert_final(buffer, plan, x, PeerTimeout, "rank 1")
    else:
        step = "meet" if step == "stage" and me.nodes == 1 else step
        me.before_step(buffer, **{step: interrupt})
        with pytest.raises(KeyboardInterrupt):
            train()
        assert_final(buffer, plan, x, HybridEPError, "interrupted by KeyboardInterrupt")


@pytest.mark.ranks(2, "2x1", backends=ONE_MOVER)
@pytest.mark.parametrize("interrupted", [True, False])
def test_a_rank_that_missed_a_growth_never_reads_by_the_old_layout(me, interrupted):
    """So small a growth needs no new memory, so the ranks do not meet over it."""
    buffer = me.buffer(hidden_size=8, max_tokens=4)
    routing = torch.zeros(12, 2, dtype=torch.int64, device=me.device)
    error, message = RankMismatch, "room for 12 tokens"
    if interrupted:
        error, message = PeerTimeout, rf"rank 1 {PLACE}, which has exited or was interrupted"
    if me.rank == 1 and interrupted:
        me.patch(buffer._exchange, "_grow", lambda _: interrupt())
        with pytest.raises(KeyboardInterrupt):
            buffer.plan(routing)
        error, message = HybridEPError, "interrupted by KeyboardInterrupt"
    elif me.rank == 1:
        me.patch(buffer._exchange, "_grow", lambda _: None)
    with pytest.raises(error, match=message):
        buffer.plan(routing)


@pytest.mark.ranks(2, backends=["cpu"])
def test_a_back_end_that_cannot_start_is_named_on_every_rank(me):
    def refuse(*_):
        raise OSError("no address space")

    if me.rank == 1:
        patch = me.cleanup.enter_context(pytest.MonkeyPatch.context())
        patch.setattr("hybrid_ep._cpu.memory.SharedMemory.reserve", refuse)
    with pytest.raises(HybridEPError, match=rf"rank 1 {PLACE} could not start: no address space"):
        me.buffer()


def test_a_timeout_survives_pickling():
    error = pickle.loads(pickle.dumps(PeerTimeout("late", [3, 1])))
    assert (str(error), error.ranks) == ("late", [1, 3])
