"""`Buffer.abort`, and what else a restart within the process needs."""

import contextlib
import ctypes
import itertools
import sys
import threading
import time

import pytest
import torch

import hybrid_ep
from hybrid_ep import HybridEPError, PeerTimeout
from hybrid_ep._protocol.backend import find_backend
from hybrid_ep._transport import threads

from ..cases import MIXED, Case, Group, check_case
from ..harness.ranks import PLACE
from .test_failures import assert_final, plan_on_all
from .test_faults import held

ONE_MOVER = ["cpu", "cuda-tma"]
NEVER = 10_000  # a timeout that outlasts the test


def once_waiting(me, action):
    timer = threading.Timer(0.3, action)
    timer.start()
    me.cleanup.callback(timer.join)


def synchronize(me):
    if me.device.type == "cuda":
        torch.cuda.synchronize()


@pytest.mark.ranks(3, "2x2", backends=ONE_MOVER)
@pytest.mark.parametrize("waiting_in", ["plan", "dispatch", "combine", "report", "nothing"])
def test_abort_ends_a_wait_and_the_peers_hear_who_did_it(me, waiting_in):
    group, buffer = Group(Case(), me.size, me.nodes), me.buffer(timeout=NEVER)
    plan, x = group.plan(me, buffer), group.xs[me.rank].to(me.device)
    moves = {
        "dispatch": lambda: hybrid_ep.dispatch(x, plan)[0],
        "combine": lambda: hybrid_ep.combine(x.new_ones(plan.num_rows, 64), plan),
    }
    right = {name: move() for name, move in moves.items()}
    buffer.check()
    me.meet()

    def call():
        if waiting_in == "report":
            buffer.report()
        elif waiting_in in moves:
            result = moves[waiting_in]()
            assert result.isnan().all() or (me.rank != 1 and result.equal(right[waiting_in]))
        else:
            group.plan(me, buffer)
        buffer.check()

    if me.rank == 1:
        buffer.abort() if waiting_in == "nothing" else once_waiting(me, buffer.abort)
        with pytest.raises(HybridEPError, match="was aborted"):
            call()
        synchronize(me)
        me.meet()
        assert_final(buffer, plan, x, HybridEPError, "was aborted")
    else:
        me.meet()
        with pytest.raises(PeerTimeout, match=f"rank 1 {PLACE}.*aborted its buffer") as caught:
            for _ in range(2):  # the first may find all that it needs
                call()
        assert caught.value.ranks == [1]
    me.meet()
    check_case(me, Case())


@pytest.mark.ranks(3, "2x2", backends=ONE_MOVER)
@pytest.mark.parametrize("waiting_in", ["plan", "report", "resume"])
def test_peers_that_are_already_waiting_hear_of_an_abort(me, waiting_in):
    group, buffer = Group(Case(), me.size, me.nodes), me.buffer(timeout=NEVER)
    if waiting_in == "resume":
        buffer.suspend()
    if me.rank == 1:
        time.sleep(0.3)
        buffer.abort()
        buffer.close()
    else:
        with pytest.raises(PeerTimeout) as caught:
            group.plan(me, buffer) if waiting_in == "plan" else getattr(buffer, waiting_in)()
        assert caught.value.ranks == [1]


@pytest.mark.ranks(1, 2, "2x1", backends=ONE_MOVER)
def test_abort_may_be_repeated_and_may_follow_close(me):
    buffer = me.buffer()
    group, plan = check_case(me, Case(), buffer)
    me.meet()
    buffer.abort()
    buffer.abort()
    assert buffer.stats().calls > 0
    assert_final(buffer, plan, group.xs[me.rank].to(me.device), HybridEPError, "was aborted")
    buffer.abort()
    with pytest.raises(HybridEPError, match="is closed"):
        buffer.check()


@pytest.mark.ranks(2, "2x1", backends=ONE_MOVER)
def test_aborted_buffers_leave_nothing_behind(me):
    def count():
        time.sleep(0.3)  # for the threads that tell the store
        return held(), threading.active_count()

    for turn in range(4):
        with me.buffer(timeout=NEVER) as buffer:
            check_case(me, Case(), buffer)
            me.meet()
            buffer.abort()
        me.meet()
        if turn == 0:
            before = count()
    deadline = time.monotonic() + 60
    while (after := count()) > before and time.monotonic() < deadline:
        pass
    assert after <= before


class Restart(BaseException):
    """As nvidia-resiliency-ext raises in the main thread, from another."""


def restart_once_waiting(me):
    thread, error = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Restart)
    once_waiting(me, lambda: ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error))


@pytest.mark.ranks(2, "2x1", backends=ONE_MOVER)
@pytest.mark.parametrize("waiting_in", ["plan", "report", "Buffer"])
def test_an_asynchronous_exception_ends_a_wait_and_frees_the_device(me, waiting_in):
    group, buffer = Group(Case(), me.size, me.nodes), me.buffer(timeout=NEVER)
    calls = {"plan": lambda: group.plan(me, buffer), "report": buffer.report, "Buffer": me.buffer}
    plan_on_all(me, group, buffer)  # a first launch would wait for the device, outside Python
    if me.rank == 0:
        restart_once_waiting(me)
        with pytest.raises(Restart):
            calls[waiting_in]()
        synchronize(me)
    me.meet()
    check_case(me, Case())


@pytest.mark.ranks(2, backends=["cpu"])
@pytest.mark.parametrize("error", [Restart, RuntimeError], ids=["raised again", "lost"])
def test_a_new_thread_that_takes_the_exception_holds_nobody_up(me, error):
    """Before Python 3.12 it has its starter's id until it runs, and so can die in its place."""
    buffer, bootstrap, victims = me.buffer(timeout=NEVER), threading.Thread._bootstrap, []
    if me.rank == 0:
        if error is Restart:
            restart_once_waiting(me)
        else:
            me.patch(threads, "_STARTING_TICKS", 20)
        me.patch(
            threads.Thread, "_bootstrap", lambda t: (bootstrap if victims else victims.append)(t)
        )
    with pytest.raises(PeerTimeout if me.rank else error):
        buffer.report()
    for thread in victims:
        del threading._limbo[thread]


@pytest.mark.ranks("2x2", backends=["cpu"])
@pytest.mark.parametrize("delay", [0, 0.2], ids=["once it runs", "before it runs"])
@pytest.mark.parametrize("name", ["inbox", "failure diagnosis", "connect", "watchdog"])
def test_an_exception_while_a_thread_starts_leaves_nothing_behind(me, name, delay):
    """Starting one is a wait, and so a likely place for a restart's exception."""

    def start_and_raise(thread):
        if thread.name != f"hybrid_ep {name}":
            return start(thread)
        started.append(timer := threading.Timer(delay, start, [thread]))
        timer.start()
        timer.join(0.1)
        raise SystemExit

    start, started, errors = threads.Thread.start, [], []
    me.buffer().close()
    before = set(threading.enumerate())
    me.patch(threading, "excepthook", errors.append)
    me.patch(threads.Thread, "start", start_and_raise)
    with pytest.raises(SystemExit):
        me.buffer(timeout=NEVER)
    started[0].join()
    for thread in set(threading.enumerate()) - before:
        thread.join(20)
        assert not thread.is_alive(), thread.name
    assert not errors


@pytest.mark.ranks(2, backends=ONE_MOVER)
@pytest.mark.parametrize("call", ["create", "attach"])
@pytest.mark.parametrize("earlier", [0, 1], ids=["finding nodes", "the window"])
def test_an_exception_just_after_memory_is_mapped_leaves_nothing_behind(me, call, earlier):
    """The driver takes milliseconds, and a restart's exception comes as soon as it returns."""

    class Interrupted:
        def __getattr__(self, name):
            return map_and_raise if name == call else getattr(memory, name)

    def map_and_raise(*arguments):
        results = [getattr(memory, call)(*arguments)]
        if next(calls) == earlier:
            results.clear()
            raise Restart
        return results[0]

    me.buffer().close()
    backend_type, calls, before = find_backend(me.device), itertools.count(), held()
    memory = backend_type.open_memory(me.device)
    me.patch(backend_type, "open_memory", staticmethod(lambda _: Interrupted()))
    with pytest.raises((Restart, PeerTimeout)):
        me.buffer()
    assert held() <= before


@pytest.mark.ranks(1, backends=ONE_MOVER)
def test_memory_is_given_back_by_a_caller_that_has_lost_count(me):
    memory = find_backend(me.device).open_memory(me.device)
    size, before = memory.granularity, held()
    base = memory.reserve(2 * size)
    memory.create(base, size, False)
    memory.move(base, size, base + size)
    memory.unmap(base, size)
    memory.write(base + size, b"still here")
    assert memory.read(base + size, 10) == b"still here"
    memory.unreserve(base, 2 * size)
    assert held() <= before


def test_a_wait_for_a_thread_may_be_interrupted_at_any_instruction():
    def wait_until_hit(thread, instruction):
        def trace(frame, event, argument):
            frame.f_trace_opcodes = True
            if event == "opcode" and next(count) == instruction:
                raise Restart
            return trace

        count, before = itertools.count(), sys.gettrace()
        sys.settrace(trace)
        try:
            thread.join(1e-3)
        finally:
            sys.settrace(before)

    for instruction in range(200):
        gate = threading.Event()
        thread = threads.Thread("store", gate.wait)
        thread.start()
        with contextlib.suppress(Restart):
            wait_until_hit(thread, instruction)
        gate.set()
        threading.Thread.join(thread, 10)
        assert not thread.is_alive(), instruction


@pytest.mark.ranks(2, "2x1", backends=["cuda-tma"])
def test_abort_ends_the_replay_of_a_graph(me):
    group, buffer = Group(Case(static=MIXED), me.size, me.nodes), me.buffer(timeout=NEVER)
    routing, x = group.routings[me.rank].to(me.device), group.xs[me.rank].to(me.device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan = buffer.plan(routing, **group.options[me.rank])
        y = hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan)
    graph.replay()
    torch.cuda.synchronize()
    me.meet()
    if me.rank == 0:
        graph.replay()
        once_waiting(me, buffer.abort)
        assert y.isnan().all()
    me.meet()
    del graph


@pytest.mark.ranks(2, backends=["cuda-tma"])
@pytest.mark.parametrize("while_it", ["replays", "captures", "is stuck"])
def test_peers_hear_of_an_abort_whatever_the_device_is_doing(me, while_it):
    group, buffer = Group(Case(static=MIXED), me.size), me.buffer(timeout=NEVER)
    routing, x = group.routings[me.rank].to(me.device), group.xs[me.rank].to(me.device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan = buffer.plan(routing, **group.options[me.rank])
        y = hybrid_ep.combine(hybrid_ep.dispatch(x, plan)[0], plan)
    graph.replay()
    right = y.clone()
    torch.cuda.synchronize()
    me.meet()
    if me.rank == 0:
        once_waiting(me, buffer.abort)
        if while_it == "captures":
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                x.add_(1)
                time.sleep(1)
        elif while_it == "is stuck":
            me.dawdle(2)
    deadline = time.monotonic() + 1
    while (me.rank == 1 and not y.isnan().all()) or (
        while_it == "replays" and time.monotonic() < deadline
    ):
        graph.replay()
        assert y.equal(right) or y.isnan().all()
    with pytest.raises(PeerTimeout if me.rank else HybridEPError, match="aborted"):
        buffer.check()
    me.meet()
    del graph


@pytest.mark.ranks(1, 2, backends=["cuda-tma"])
@pytest.mark.parametrize("waiting_in", ["plan", "check", "report"])
def test_abort_ends_a_wait_for_kernels_that_cannot_start(me, waiting_in):
    group, buffer = Group(Case(), me.size), me.buffer(timeout=NEVER)
    routing, x = group.routings[me.rank].to(me.device), group.xs[me.rank].to(me.device)
    plan = buffer.plan(routing)
    hybrid_ep.dispatch(x, plan)
    buffer.check()
    me.meet()
    if me.rank == 0:
        me.dawdle(3)
        (dawdled := torch.cuda.Event()).record()
        hybrid_ep.dispatch(x, plan)
        once_waiting(me, buffer.abort)
        with pytest.raises(HybridEPError, match="was aborted"):
            buffer.plan(routing) if waiting_in == "plan" else getattr(buffer, waiting_in)()
        assert not dawdled.query()
        torch.cuda.synchronize()
        assert_final(buffer, plan, x, HybridEPError, "was aborted")
    me.meet()


def test_buffers_may_be_listed_while_another_is_built():
    sizes = {"hidden_size": 8, "num_experts": 1, "top_k": 1, "max_tokens": 1, "device": "cpu"}
    built = [hybrid_ep.Buffer(None, **sizes)]

    def build_another(frame, event, argument):
        if len(built) < 20:
            built.append(hybrid_ep.Buffer(None, **sizes))

    sys.setprofile(build_another)
    try:
        listed = hybrid_ep.buffers()
    finally:
        sys.setprofile(None)
    ours = [buffer for buffer in listed if buffer in built]
    assert ours and ours == built[: len(ours)]


@pytest.mark.ranks(2, backends=ONE_MOVER)
def test_peers_hear_of_an_abort_even_if_the_buffer_is_closed_at_once(me):
    for _ in range(4):
        with me.buffer(timeout=NEVER) as buffer, pytest.raises(HybridEPError, match="aborted"):
            if me.rank == 0:
                Group(Case(), me.size).plan(me, buffer)
            threading.Timer(0.05, buffer.abort).start()
            while True:
                buffer.check()


@pytest.mark.ranks(3, backends=ONE_MOVER, slow=[3])
def test_an_abort_at_the_end_of_resume_reaches_a_peer_whose_resume_succeeds(me):
    buffer = me.buffer(timeout=NEVER)
    buffer.suspend()
    rendezvous, ends = buffer._exchange.rendezvous, []
    end_step = rendezvous.all_gather_status

    def end_the_last_step_late(*arguments):
        ends.append(arguments)
        if len(ends) == 2:
            once_waiting(me, buffer.abort) if me.rank == 1 else time.sleep(me.rank / 2)
        end_step(*arguments)

    me.patch(rendezvous, "all_gather_status", end_the_last_step_late)
    with pytest.raises(HybridEPError, match="aborted") as caught:
        buffer.resume()
        Group(Case(), me.size).plan(me, buffer)
    assert me.rank == 1 or caught.value.ranks == [1]
