"""Closing, dropping and exiting: local, complete, and harmless to peers."""

import gc
import os
import queue
import socket
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import hybrid_ep
from hybrid_ep._transport.threads import Event, Thread

from ..cases import Case, Group, check_case
from ..harness import transport_on
from ..programs import run_python, run_ranks

ONE_MOVER = ["cpu", "cuda-tma"]
KEPT_BY_GINS_PROXY = 2 << 20  # bytes, of each communicator: see docs/nodes.md


@pytest.mark.ranks(1, "2x2", backends=ONE_MOVER)
def test_a_closed_buffer_refuses_everything_but_close(me):
    with me.buffer() as buffer:
        group, plan = check_case(me, Case(), buffer)
        assert buffer.nbytes > 0
    buffer.close()
    assert buffer.nbytes == 0
    x = group.xs[me.rank].to(me.device)
    for call in (buffer.check, lambda: group.plan(me, buffer), lambda: hybrid_ep.dispatch(x, plan)):
        with pytest.raises(hybrid_ep.HybridEPError, match="closed"):
            call()


@pytest.mark.ranks(2, "2x2", backends=ONE_MOVER)
@pytest.mark.parametrize("puts", [False, True])
def test_closing_harms_no_peer_that_is_still_reading(me, puts):
    """Between nodes, only with puts can a rank end a dispatch before its peers have pulled."""
    if puts and (me.nodes == 1 or me.backend != "cpu"):
        pytest.skip("for gloo to pretend")
    if puts:
        me.pretend_to_put()
    me.use_rounds(1)
    group, buffer = Group(Case(), me.size, me.nodes), me.buffer()
    plan = group.plan(me, buffer)
    goes_first = me.nodes > 1 and buffer._exchange._lifetime.rail.is_one_sided
    me.read_slowly(buffer, me.rank == 1)
    if me.rank == 1 and me.nodes > 1:
        me.before_step(buffer, pull=me.meet if goes_first else lambda: time.sleep(0.5))
    rows, _ = hybrid_ep.dispatch(group.xs[me.rank].to(me.device), plan)
    buffer.close()
    if me.rank != 1 and goes_first:
        me.meet()
    group.assert_dispatched(me.rank, rows, group.xs)


@pytest.mark.ranks(2, "2x2", backends=ONE_MOVER, slow=["cuda-tma-2x2"])
@pytest.mark.alone
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_nothing_leaks(me, ending):
    def cycle():
        sizes = {"hidden_size": 4096, "num_experts": 4, "top_k": 2, "max_tokens": 4096}
        buffer = hybrid_ep.Buffer(me.group, **sizes, **me.settings())
        plan = buffer.plan(torch.zeros(5000, 2, dtype=torch.int64, device=me.device))
        buffer.input_tensor(9)
        buffer.suspend()
        buffer.resume()
        if ending == "close":
            buffer.close()
        del buffer, plan

    def held():
        me.meet()
        windows = Path("/proc/self/maps").read_text().count("memfd:hybrid_ep")
        free = torch.cuda.mem_get_info()[0] if me.device.type == "cuda" else 0
        me.meet()
        return len(os.listdir("/proc/self/fd")), threading.active_count(), windows, free

    cycle()
    gc.collect()
    before = held()
    gc.disable()  # reference counts alone must do it
    me.cleanup.callback(gc.enable)
    for _ in range(3):
        cycle()
    *counts, free = held()
    assert counts == list(before[:-1])
    kept_by_nccl = 3 * me.size * KEPT_BY_GINS_PROXY * (transport_on(me.backend) == "gin")
    assert before[-1] - free in (0, kept_by_nccl)


@pytest.mark.ranks(2, "2x2", backends=ONE_MOVER)
def test_a_plan_keeps_its_buffer_alive(me):
    group = Group(Case(), me.size, me.nodes)
    sizes = {"hidden_size": 64, "num_experts": 2 * me.size, "top_k": 2, "max_tokens": 24}
    plan = group.plan(me, hybrid_ep.Buffer(me.group, **sizes, **me.settings()))
    gc.collect()
    rows, _ = hybrid_ep.dispatch(group.xs[me.rank].to(me.device), plan)
    group.assert_dispatched(me.rank, rows, group.xs)


def threads_of(buffer):
    rail = buffer._exchange._lifetime.rail
    return rail._watchdog._thread, rail._diagnosis._thread


@pytest.mark.ranks("2x1", backends=["cpu"])
def test_a_buffer_can_be_collected_on_its_own_thread(me):
    """The collector may run wherever Python allocates: here, on a thread that closing waits for."""
    sizes = {"hidden_size": 8, "num_experts": 2, "top_k": 1, "max_tokens": 4}
    owner = [hybrid_ep.Buffer(me.group, **sizes, **me.settings())]
    threads, windows = threads_of(owner[0]), owner[0]._exchange.backend.windows
    wait = Event.wait

    def drop_and_wait(*arguments, **options):
        if threading.current_thread() is threads[me.rank]:
            owner.clear()
        return wait(*arguments, **options)

    me.meet()
    me.patch(Event, "wait", drop_and_wait)
    if me.rank == 1:  # that thread waits for its event only once it has stopped listening
        owner[0]._exchange._lifetime.rail._diagnosis._store._socket.shutdown(socket.SHUT_RDWR)
    deadline = time.monotonic() + 60
    while windows.nbytes or any(thread.is_alive() for thread in threads):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.ranks(1, backends=["cpu"])
def test_a_watchdog_that_collects_a_loan_does_not_wait_for_the_device(me):
    """The device may be held by the transfer that this watchdog has to abort."""
    buffer = me.buffer()
    lent, waiters = [buffer.input_tensor(1)], queue.Queue()
    backend = buffer._exchange.backend
    buffer.close()
    backend.drain = lambda whole_device: waiters.put(threading.current_thread())
    watchdog = Thread("watchdog", lent.clear)
    watchdog.start()
    waiter = waiters.get(timeout=60)
    assert waiter is not watchdog
    waiter.join(60)
    assert backend.windows.nbytes == 0


@pytest.mark.ranks("2x1", backends=["cpu"])
@pytest.mark.parametrize("waiting_for", ["the watchdog", "the whole device"])
def test_an_interrupted_close_can_be_finished(me, waiting_for):
    def drain(whole_device=False):
        if whole_device:
            raise KeyboardInterrupt

    buffer = me.buffer()
    threads, backend = threads_of(buffer), buffer._exchange.backend
    with pytest.MonkeyPatch.context() as patch:
        if waiting_for == "the watchdog":
            patch.setattr(threads[0], "join", Mock(side_effect=KeyboardInterrupt))
        else:
            buffer.input_tensor(1)
            patch.setattr(backend, "drain", drain)
        with pytest.raises(KeyboardInterrupt):
            buffer.close()
    buffer.close()
    for thread in threads:
        thread.join(60)
    assert backend.windows.nbytes == 0 and not any(thread.is_alive() for thread in threads)


@pytest.mark.ranks(1, backends=["cpu"])
def test_exit_is_not_held_up_by_a_release_that_waits_for_the_device(me):
    """The device may be waiting for another buffer's barrier, which the exit has yet to stop."""
    buffer = me.buffer()
    lent, exchange = buffer.input_tensor(1), buffer._exchange
    draining, exited, waits = threading.Event(), threading.Event(), []

    def drain(whole_device=False):
        if whole_device:
            draining.set()
            waits.append(exited.wait(20))

    exchange.backend.drain = drain
    del lent
    closing = threading.Thread(target=buffer.close)
    closing.start()
    assert draining.wait(60)
    exchange._lifetime._exiting()
    exited.set()
    closing.join()
    assert waits == [True]


@pytest.mark.ranks(backends=ONE_MOVER)
@pytest.mark.parametrize("buffer_is", [pytest.param("kept", marks=pytest.mark.slow), "dropped"])
@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_exit_without_close_waits_for_no_peer(backend, buffer_is, nodes):
    result = run_ranks(2, "tests/programs/leave_early.py", backend.split("-")[0], buffer_is, nodes)
    assert "rank 0 left while rank 1 was still away" in result.stdout
    assert "Traceback" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("thread", ["release", "watchdog", "watchdog interrupted"])
def test_exit_waits_for_a_thread_of_ours_that_is_inside_torch(thread):
    result = run_ranks(2, "tests/programs/exit_beside_a_thread.py", *thread.split())
    assert result.stdout.count("the thread has finished") == 2
    assert "Traceback" not in result.stderr


def test_a_stuck_thread_of_ours_does_not_prevent_exit():
    result = run_python(
        "-c",
        "import threading\n"
        "from hybrid_ep._transport import threads as _threads\n"
        "_threads._EXIT_SECONDS = 0.1\n"
        "_threads.Thread('stuck', threading.Event().wait).start()",
    )
    assert "Traceback" not in result.stderr


def test_importing_patches_nothing_and_starts_nothing():
    run_python(
        "-c",
        "import sys, torch, hybrid_ep, megatron_integration\n"
        "assert not torch.cuda.is_initialized()\n"
        "assert not [name for name in sys.modules if name.split('.')[0] == 'megatron']",
    )
