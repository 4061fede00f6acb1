"""What only several nodes have: rounds, communicators, and peers that never meet."""

import functools
import os
import re
import signal
import socket
import threading
import time
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

import hybrid_ep
from hybrid_ep import HybridEPError, PeerTimeout, RankMismatch
from hybrid_ep._core.members import Members
from hybrid_ep._core.signature import Operation
from hybrid_ep._transport import connect, engines
from hybrid_ep._transport.diagnosis import Answer, judge
from hybrid_ep._transport.engines import GlooEngine
from hybrid_ep._transport.store import Store

from ..cases import Case, Group, check_case
from ..harness.ranks import PLACE
from ..lifecycle.test_failures import assert_final, interrupt, plan_on_all
from ..programs import run_ranks

ONE_MOVER = ["cpu", "cuda-tma"]


@pytest.mark.ranks("2x2", "2x1", backends=ONE_MOVER)
@pytest.mark.parametrize("large", [Case((24, 65_536), hidden=8), Case(hidden=8, top_k=(2, 40))])
def test_one_large_batch_does_not_slow_later_plans(me, large):
    small = Case(hidden=8)
    buffer = small.buffer(me)

    def room_of_a_small_plan():
        """Its routing metadata, and so its time, is in proportion to this."""
        sizes = check_case(me, small, buffer)[1]._tables.layout.sizes
        return sizes.max_tokens * sizes.top_k

    def plan_large():
        routing = Group(large, me.size, me.nodes).routings[me.rank].to(me.device)
        x = torch.ones(len(routing), 8, dtype=torch.bfloat16, device=me.device)
        return x, buffer.plan(routing), routing.shape[1]

    before, earlier = room_of_a_small_plan(), plan_large()
    nbytes = buffer.nbytes
    assert room_of_a_small_plan() > before == room_of_a_small_plan()
    for x, plan, top_k in (earlier, plan_large()):
        assert (hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan) == top_k).all()
    assert buffer.nbytes == nbytes


@pytest.mark.ranks("2x2", "3x2", quick=["2x2"])
@pytest.mark.parametrize("rounds", [1, 2, 4, 7])
def test_any_number_of_rounds(me, rounds):
    me.use_rounds(rounds)
    _, plan = check_case(me, Case(tokens=(28, 9, 0, 17), top_k=(3,), pad_multiple=(4,)))
    assert plan._tables.rounds == rounds


@pytest.mark.ranks("2x2")
def test_rounds_longer_than_a_block_of_threads(me):
    me.use_rounds(2)
    check_case(me, Case(tokens=(2300, 1200, 0, 5), hidden=8, top_k=(1,), routing="holes"))


@pytest.mark.ranks("2x2", backends=ONE_MOVER)
def test_a_small_batch_runs_only_the_rounds_that_it_needs(me):
    me.use_rounds(8)
    _, plan = check_case(me, Case(tokens=(3, 101)), me.buffer(max_tokens=800))
    assert plan._tables.rounds == 2


@pytest.mark.ranks("2x2", backends=ONE_MOVER)
def test_65536_tokens_a_rank(me):
    tokens, top_k = 65_536, 2
    me.use_rounds(64)  # as many as at hidden 7168
    buffer = me.buffer(hidden_size=4, top_k=top_k, max_tokens=tokens, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(2 * me.size, (me.size * tokens, top_k), generator=generator)
    xs = torch.arange(me.size * tokens * 4.0).view(-1, 4)
    x = xs.chunk(me.size)[me.rank].to(me.device)
    plan = buffer.plan(ids.chunk(me.size)[me.rank].to(me.device))
    rows, _ = hybrid_ep.dispatch(x, plan)
    right = [xs[(ids == 2 * me.rank + expert).nonzero()[:, 0]] for expert in range(2)]
    assert torch.equal(rows.cpu(), torch.cat(right))
    assert torch.equal(hybrid_ep.combine(rows, plan), top_k * x)


@pytest.mark.parametrize("node_size", [1, 2])
@pytest.mark.ranks(backends=ONE_MOVER, slow=["cuda-tma"])
def test_memory_does_not_grow_with_the_nodes(run, backend, node_size):
    found = [run(f"{nodes}x{node_size}", backend, deepseek_v3_bytes) for nodes in (2, 3, 4)]
    (nbytes,) = {nbytes for group in found for nbytes in group}
    assert nbytes <= 1.2e9


def deepseek_v3_bytes(me):
    return me.buffer(hidden_size=7168, num_experts=240, top_k=8, max_tokens=4096).nbytes


@pytest.mark.ranks("2x4", backends=ONE_MOVER)
def test_the_callers_collectives_in_flight_between_our_calls(me):
    """Even ranks start theirs before each call of ours, and odd ranks after it."""
    if not me.regroup(range(4), backend="gloo" if me.backend == "cpu" else "nccl"):
        return
    mine = torch.full((1 << 16,), float(me.rank), device=me.device)
    dist.all_reduce(mine.clone(), group=me.group)  # NCCL's first call makes the host wait
    pending = []

    def gather():
        gathered = mine.new_empty(me.size * len(mine))
        pending.append((gathered, dist.all_gather_into_tensor(gathered, mine, me.group, True)))

    def beside_a_gather(call, *arguments):
        if me.rank % 2 == 0:
            gather()
        result = call(*arguments)
        if me.rank % 2 == 1:
            gather()
        return result

    gather()
    group, buffer = Group(Case(), me.size, me.nodes), me.buffer()
    x, routing = group.xs[me.rank].to(me.device), group.routings[me.rank].to(me.device)
    for _ in range(2):
        plan = beside_a_gather(buffer.plan, routing)
        rows, _ = beside_a_gather(hybrid_ep.dispatch, x, plan)
        y = beside_a_gather(hybrid_ep.combine, rows, plan)
    for gathered, work in pending:
        work.wait()
        assert gathered.view(me.size, -1).mean(1).tolist() == list(range(me.size))
    group.assert_dispatched(me.rank, rows, group.xs)
    assert torch.equal(y, 2 * x)


@pytest.mark.ranks("2x4", backends=ONE_MOVER, slow=["cuda-tma"])
def test_groups_build_their_buffers_at_different_times(me):
    """The second starts only when the first has finished."""
    second = me.rank % 2
    assert me.regroup([0, 2, 4, 6], [1, 3, 5, 7])
    if second:
        dist.barrier()
    check_case(me, Case(seed=second))
    if not second:
        dist.barrier()


@pytest.mark.ranks("2x2", backends=ONE_MOVER)
@pytest.mark.parametrize("odd", [{0, 1}, {1, 3}], ids=["a node", "a rail"])
def test_a_mismatch_that_only_rails_or_only_nodes_can_see(me, odd):
    group, buffer = Group(Case(), me.size, me.nodes), me.buffer()
    plan, x = plan_on_all(me, group, buffer), group.xs[me.rank].to(me.device)
    assert hybrid_ep.dispatch(x[:, : 32 if me.rank in odd else 64], plan)[0].isnan().all()
    assert_final(buffer, plan, x, RankMismatch, "width 32")


@pytest.mark.ranks("2x2", backends=ONE_MOVER)
@pytest.mark.parametrize("operation", ["dispatch", "combine"])
def test_what_a_failed_rank_goes_on_sending_is_never_a_result(me, operation):
    """As on a GPU, whose host runs ahead: here no rank's host hears of the failure in time."""
    group, buffer = Group(Case(), me.size, me.nodes), me.buffer()
    plan, x = group.plan(me, buffer), group.xs[me.rank].to(me.device)
    rows, _ = hybrid_ep.dispatch(x, plan)
    buffer.check()
    backend, rail = buffer._exchange.backend, buffer._exchange._lifetime.rail
    if me.backend == "cpu":
        me.patch(rail.engine, "_is_stopped", lambda: False)
    elif rail.is_one_sided:
        pytest.skip("a rank that has failed puts nothing")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rail._diagnosis, "abort", lambda _: None)
        patch.setattr(rail.engine, "abort", lambda: None)
        if me.backend != "cpu":
            me.dawdle(0.5)
        if me.rank == 3:
            leave = functools.partial(backend.leave, Operation.DISPATCH)
            me.before_step(buffer, stage=leave, push_and_sum=leave)
        if operation == "dispatch":
            assert hybrid_ep.dispatch(x, plan)[0].isnan().all()
        else:
            assert hybrid_ep.combine(rows, plan).isnan().all()
        me.meet()
    with pytest.raises(PeerTimeout):
        buffer.check()


@pytest.mark.ranks("2x2", "3x1", backends=ONE_MOVER)
@pytest.mark.alone
def test_a_stopped_rank_is_named_by_all(me):
    group = Group(Case(), me.size, me.nodes)
    pids = me.gather(os.getpid())
    buffer = me.impatient_buffer(3 if me.rank == 0 else 120)
    plan, x = group.plan(me, buffer), group.xs[me.rank].to(me.device)
    buffer.check()
    me.meet()
    if me.rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        assert hybrid_ep.dispatch(x, plan)[0].isnan().all()
        with pytest.raises(PeerTimeout, match=rf"^dispatch.* rank 2 {PLACE}, from which") as caught:
            buffer.check()
    finally:
        if me.rank == 0:
            os.kill(pids[2], signal.SIGCONT)
    assert caught.value.ranks == [2]


@pytest.mark.ranks("2x2", backends=["cpu"])
def test_a_lost_store_is_still_a_timeout(me):
    group, buffer = Group(Case(), me.size, me.nodes), me.impatient_buffer(2)
    me.patch(Store, "unobstructed", Mock(side_effect=dist.DistNetworkError("connection reset")))
    buffer._exchange._lifetime.rail._diagnosis._store._socket.shutdown(socket.SHUT_RDWR)
    check_case(me, Case(), buffer)
    if me.rank != 0:
        with pytest.raises(PeerTimeout, match="so is the group's store"):
            group.plan(me, buffer)
    me.meet()


@pytest.mark.ranks("2x1", backends=ONE_MOVER)
def test_an_interrupt_leaves_no_transfer_running_in_a_freed_window(me):
    group, buffer = Group(Case(), me.size, me.nodes), me.buffer()
    plan, x = plan_on_all(me, group, buffer), group.xs[me.rank].to(me.device)
    if me.rank == 0:
        me.before_step(buffer, stage=interrupt)
        with pytest.raises(KeyboardInterrupt):
            hybrid_ep.dispatch(x, plan)
        buffer.close()
    me.meet()
    check_case(me, Case())


@pytest.mark.ranks("2x2", backends=["cpu"])
@pytest.mark.parametrize("operation", ["plan", "dispatch", "combine"])
@pytest.mark.parametrize("fault", ["aborted by the sender", "an old handshake"])
def test_a_transfer_that_only_looks_finished_is_never_a_result(me, operation, fault):
    """NCCL's can, once it is aborted: the receiver is left with whatever was there before. Here it
    is rank 0's, which rank 1 pulls from."""
    me.use_rounds(1)
    group, buffer = Group(Case(), me.size, me.nodes), me.buffer()
    plan, x = group.plan(me, buffer), group.xs[me.rank].to(me.device)
    rows, _ = hybrid_ep.dispatch(x, plan)
    rail, finished = buffer._exchange._lifetime.rail, []
    me.patch(rail.engine, "_is_stopped", lambda: False)

    def finish(transfer):
        finished.append(transfer[0].wait())
        if len(finished) == 2 and fault == "aborted by the sender" and me.rank == 2:
            buffer._exchange.backend.status.abort = 1
        if len(finished) < 3 or fault != "an old handshake" or me.rank != 0:
            transfer[2].copy_(transfer[1])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rail.engine, "finish", finish)
        patch.setattr(rail.engine, "abort", lambda: None)
        patch.setattr(rail._diagnosis, "abort", lambda _: None)
        if operation == "plan":
            counts = buffer.plan(group.routings[me.rank], capacity=200).tokens_per_expert
            assert me.rank > 1 or not counts.any()
        elif operation == "dispatch":
            assert hybrid_ep.dispatch(x, plan)[0].isnan().all() or me.rank > 1
        else:
            assert hybrid_ep.combine(rows, plan).isnan().all() or me.rank > 0
        me.meet()


@pytest.mark.slow
def test_a_wrong_interface_is_named_at_once_through_a_store_over_tcp():
    output = run_ranks(2, "tests/programs/wrong_interface.py").stdout
    assert len(re.findall(rf"rank 1 {PLACE} could not connect", output)) == 2
    assert "nowhere0" in output


@pytest.mark.ranks("2x2", backends=["cpu"])
def test_a_network_that_cannot_connect_is_named_on_every_rank(me):
    def refuse(*_):
        raise RuntimeError("no route to host")

    if me.rank % 2:
        me.patch(GlooEngine, "connect", refuse)
    with pytest.raises(
        HybridEPError, match=rf"rank 1 {PLACE} could not connect .*no route to host"
    ):
        me.buffer()


@pytest.mark.ranks("2x1", backends=["cpu"])
def test_an_abort_that_hangs_does_not_hide_why_connecting_failed(me):
    def run_out(*_):
        raise RuntimeError("out of memory")

    raised, aborted = threading.Event(), threading.Event()
    me.cleanup.callback(raised.set)
    me.patch(GlooEngine, "connect", run_out)
    me.patch(GlooEngine, "abort", lambda _: (raised.wait(20), aborted.set()))
    me.patch(connect, "_ABORT_SECONDS", 0.1)
    with pytest.raises(HybridEPError, match=r"could not connect .*out of memory"):
        me.buffer()
    assert not aborted.is_set()


@pytest.mark.ranks("2x1", backends=["cpu"])
def test_ctrl_c_while_connecting_aborts_the_attempt(me):
    def wait_for_the_network(*_):
        time.sleep(0.3)  # until the caller is waiting
        os.kill(os.getpid(), signal.SIGUSR1)
        aborted.wait(20)

    aborted = threading.Event()
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    me.cleanup.callback(signal.signal, signal.SIGUSR1, before)
    me.patch(GlooEngine, "connect", wait_for_the_network)
    me.patch(GlooEngine, "abort", lambda _: aborted.set())
    with pytest.raises(KeyboardInterrupt):
        me.buffer()
    assert aborted.is_set()


@pytest.mark.ranks("2x1", backends=["cuda-tma"])
def test_a_first_transfer_that_never_arrives_is_aborted(me):
    """NCCL has connected, but rank 1 sends nothing, as if the link carried nothing."""
    from hybrid_ep._cuda.engines import NcclEngine

    def connect_and_stall(engine, source, target):
        connect(engine, source, target)
        time.sleep(8 * me.rank)
        engine._native.network.try_transfer(source.data_ptr(), target.data_ptr())

    connect, abort, aborted = NcclEngine.connect, NcclEngine.abort, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NcclEngine, "connect", connect_and_stall)
        patch.setattr(NcclEngine, "abort", lambda engine: (abort(engine), aborted.append(engine)))
        me.meet()
        with pytest.raises(HybridEPError, match="could not connect"):
            me.buffer(timeout=5, transport="nccl")
    torch.cuda.synchronize()
    assert aborted
    me.meet()
    check_case(me, Case())


IN, AWAY, EARLIER = Answer(5, True), Answer(4, False), Answer(4, True)


@pytest.mark.parametrize(
    ("answers", "ranks", "text"),
    [
        ([IN, None, AWAY, IN], [1], "no answer"),
        ([IN, AWAY, EARLIER, AWAY], [1, 3], "gave up waiting"),
        ([IN, EARLIER], [1], "gave up waiting"),
        ([IN, Answer(5, True, "link down")], [], "On rank 1: link down"),
    ],
)
def test_who_is_blamed(answers, ranks, text):
    verdict = judge(answers, Members())
    assert verdict.ranks == ranks and text in verdict.text


@pytest.mark.ranks("2x1", backends=ONE_MOVER)
def test_an_attempt_to_reach_a_peer_that_never_comes_leaves_no_thread(me):
    def refuse(*_):
        time.sleep(0.3)  # until the peer is waiting
        raise RuntimeError("no route to host")

    before = set(threading.enumerate())
    if me.rank and me.backend == "cpu":
        me.patch(GlooEngine, "connect", refuse)
    elif me.rank:
        me.patch("hybrid_ep._cuda.engines.NcclEngine._join", lambda *_, **__: refuse())
    with pytest.raises(HybridEPError, match="no route to host"):
        me.buffer(timeout=10_000)
    for thread in set(threading.enumerate()) - before:
        thread.join(20)
        assert not thread.is_alive()


@pytest.mark.ranks("3x1", backends=["cpu"])
@pytest.mark.slow
@pytest.mark.skipif(not hasattr(dist.ProcessGroupGloo, "set_timeout"), reason="needs a newer torch")
def test_a_peer_lost_once_it_has_given_its_address_leaves_no_thread(me):
    """Gloo's listening side would wait for its call. Which side listens is a matter of chance."""

    def fail(*arguments):
        get(*arguments)
        raise RuntimeError("lost")

    get = engines._GatheredStore.get
    if me.rank == 1:
        me.patch(engines._GatheredStore, "get", fail)
    for _ in range(4):
        with pytest.raises(HybridEPError, match="could not connect"):
            me.buffer(timeout=10_000)
    for thread in threading.enumerate():
        if thread.name == "hybrid_ep connect":
            thread.join(60)
            assert not thread.is_alive()


@pytest.mark.ranks("2x1", backends=["cpu"])
def test_the_limit_on_connecting_is_none_on_transfers(me):
    me.patch(engines, "_SOCKET_TIME", timedelta(seconds=1))
    buffer = me.buffer()
    me.dawdle(1.5 * me.rank)
    check_case(me, Case(), buffer)
