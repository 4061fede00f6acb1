"""The store is slow, is shared, may stop, and keeps what failed attempts have left in it."""

import contextlib
import json
import os
import resource
import signal
import socket
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import hybrid_ep
from hybrid_ep import HybridEPError, PeerTimeout
from hybrid_ep._transport import file_descriptors
from hybrid_ep._transport.rendezvous import Rendezvous
from hybrid_ep._transport.store import Store

from ..cases import Case, Group, check_case
from ..harness.ranks import PLACE, host_store
from ..programs import run_python


class GroupOnStore(dist.ProcessGroup):
    def __init__(self, me, store):
        super().__init__(me.rank, me.size)
        self.store = store

    def get_group_store(self):
        return self.store


def share(me, value):
    """Rank 0's."""
    values = [value]
    dist.broadcast_object_list(values, 0, me.group)
    return values[0]


def on_a_store_that_can_stop(me):
    """Returns the group, and a function that stops the store for all."""
    port = pid = None
    if me.rank == 0:
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            store = host_store()
            os.write(writing, b"%d" % store.port)
            time.sleep(600)
            os._exit(0)
        me.cleanup.callback(os.waitpid, pid, 0)
        me.cleanup.callback(os.kill, pid, signal.SIGKILL)
        port = int(os.read(reading, 8))
        os.close(reading), os.close(writing)
    group = GroupOnStore(me, dist.TCPStore("127.0.0.1", share(me, port)))

    def stop():
        me.meet()
        if me.rank == 0:
            os.kill(pid, signal.SIGSTOP)
            os.waitpid(pid, os.WUNTRACED)
        me.meet()

    return group, stop


SIZES = {"hidden_size": 4096, "num_experts": 4, "top_k": 2, "max_tokens": 4}
CALLS = {
    "Buffer": lambda me, group, _: hybrid_ep.Buffer(group, **SIZES, **me.settings()),
    "report": lambda me, group, buffer: buffer.report(),
    "growing": lambda me, group, buffer: buffer.plan(torch.zeros(900, 2, dtype=torch.int64)),
    "reserve": lambda me, group, buffer: buffer.reserve(max_tokens=900),
    "suspend": lambda me, group, buffer: buffer.suspend(),
}


@contextlib.contextmanager
def ctrl_c_after(seconds):
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(KeyboardInterrupt):
        yield
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.ranks(2, "2x1", backends=["cpu"], quick=[2])
@pytest.mark.parametrize("call", CALLS)
def test_a_stopped_store_holds_up_neither_the_timeout_nor_ctrl_c(me, call):
    group, stop = on_a_store_that_can_stop(me)
    settings = me.settings()
    buffer = me.cleanup.enter_context(hybrid_ep.Buffer(group, **SIZES, **settings))
    stop()
    if me.rank == 0:
        me.patch(buffer._exchange.rendezvous, "timeout", 1)
        me.patch(me, "settings", lambda: settings | {"timeout": 1})
        with pytest.raises(PeerTimeout, match=f"{call}.*lost the group's store") as caught:
            CALLS[call](me, group, buffer)
        assert caught.value.ranks == []
    else:
        with ctrl_c_after(1):
            CALLS[call](me, group, buffer)
    me.meet()


@pytest.mark.ranks(2, backends=["cpu"])
def test_closing_waits_until_the_store_knows_that_this_rank_has_left(me):
    buffer, unobstructed = me.buffer(), Store.unobstructed
    rendezvous = buffer._exchange.rendezvous
    me.patch(Store, "unobstructed", lambda *given: time.sleep(0.2) or unobstructed(*given))
    if me.rank == 0:
        buffer.abort()
        buffer.close()
        assert rendezvous.store.keys.check([f"outcome/{rendezvous._finished + 1}"])
    me.meet()


def file_store_group(me):
    path = share(me, f"/tmp/hybrid_ep test {os.getpid()} {time.time_ns()}")
    return GroupOnStore(me, dist.FileStore(path, me.size))


@pytest.mark.ranks(3, "2x2", backends=["cpu"])
@pytest.mark.parametrize("store", ["tcp", "file"])
@pytest.mark.parametrize("first_back", [0, 1])
def test_a_failed_build_spoils_no_later_one(me, store, first_back):
    """Whether a rank that sat in the failed build comes back first, or the one that missed it."""
    if store == "file":
        me.group, me.meet = file_store_group(me), lambda group=me.group: dist.barrier(group)
    with pytest.raises(ValueError if me.rank == 1 else PeerTimeout):
        me.buffer(top_k=1025 if me.rank == 1 else 2, hidden_size=32, timeout=0.2)
    me.meet()
    time.sleep(0.2 * (me.rank != first_back))
    for _ in range(2):
        check_case(me, Case())


@pytest.mark.ranks("2x2", backends=["cpu"])
@pytest.mark.parametrize("meetings", range(7))
def test_a_build_that_is_interrupted_anywhere_spoils_no_later_one(me, meetings):
    meet, met = Rendezvous._meet, iter(range(meetings, -1, -1))

    def meet_until_interrupted(*arguments):
        if next(met) == 0:
            raise KeyboardInterrupt
        return meet(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        if me.rank == 2:
            patch.setattr(Rendezvous, "_meet", meet_until_interrupted)
        me.meet()
        with pytest.raises(KeyboardInterrupt if me.rank == 2 else PeerTimeout) as caught:
            # Once they have met, the others are told.
            me.buffer(timeout=600 if meetings else 2)
    assert me.rank == 2 or caught.value.ranks == [2]
    me.meet()
    check_case(me, Case())


@pytest.mark.ranks(3, backends=["cpu"])
def test_a_rank_that_stalls_between_two_requests_is_the_one_named(me):
    buffer = me.buffer()
    rendezvous = buffer._exchange.rendezvous
    rendezvous.timeout = 2
    me.meet()
    if me.rank == 1:
        entry = [rendezvous._begun + 1, 1, "a call", None, "one", None]
        rendezvous.store.keys.append(f"log/{entry[0] % 2}", f"{json.dumps(entry)}\n")
    else:
        assert rendezvous.all_gather(None, "a call") == [None, "one", None]
        with pytest.raises(PeerTimeout) as caught:
            rendezvous.all_gather(None, "a call")
        assert caught.value.ranks == [1]
    me.meet()


class Stalling:
    """A store's keys, for a rank that stops after a number of requests."""

    def __init__(self, keys, allowed, over):
        self._keys, self._allowed, self._over = keys, allowed, over

    def __getattr__(self, name):
        if next(self._allowed, None) is None:
            self._over.wait()
            raise RuntimeError("stopped")
        return getattr(self._keys, name)


def stall_after(me, requests):
    start, allowed, over = Store.__init__, iter(range(requests)), threading.Event()

    def start_stalling(store, *arguments):
        start(store, *arguments)
        store.keys = Stalling(store.keys, allowed, over)

    me.cleanup.callback(over.set)
    me.patch(Store, "__init__", start_stalling)


@pytest.mark.ranks(3, backends=["cpu"])
@pytest.mark.parametrize(
    "requests", [n if n in (1, 4) else pytest.param(n, marks=pytest.mark.slow) for n in range(12)]
)
def test_a_rank_that_stalls_in_a_build_is_named_alone_whoever_gives_up_first(me, requests):
    me.meet()
    if me.rank == 2:
        stall_after(me, requests)
        time.sleep(0.3)  # the last to come has the most to do for the others
    with pytest.raises(PeerTimeout) as caught:
        me.buffer(timeout=5 if me.rank == 1 else 2)
    me.meet()
    assert me.rank == 2 or caught.value.ranks == [2]


@pytest.mark.ranks(3, backends=["cpu"])
@pytest.mark.parametrize("requests", [1, 2])
def test_a_rank_that_stalls_in_leaving_a_failed_builds_lobby_is_named_alone(me, requests):
    if me.rank != 1:
        with pytest.raises(PeerTimeout):
            me.buffer(timeout=0.2)
    me.meet()
    if me.rank == 2:
        stall_after(me, requests)
    time.sleep([0.6, 0, 0.3][me.rank])
    with pytest.raises(PeerTimeout) as caught:
        me.buffer(timeout=3)
    me.meet()
    assert me.rank == 2 or caught.value.ranks == [2]


@pytest.mark.ranks(3, backends=["cpu"])
def test_a_rank_that_keeps_trying_again_does_not_put_off_anothers_timeout(me):
    store, key = dist.distributed_c10d._get_default_store(), share(me, f"over {time.time_ns()}")

    def is_over_after_trying(timeout):
        with pytest.raises(PeerTimeout):
            me.buffer(timeout=timeout)
        return store.check([key])

    if me.rank == 0:
        is_over_after_trying(2)
        store.set(key, "")
    elif me.rank == 1:
        assert any(is_over_after_trying(0.1) for _ in range(100))
    me.meet()


@pytest.mark.ranks(2, backends=["cpu"])
@pytest.mark.parametrize("call", ["Buffer", "report"])
def test_a_store_that_is_slow_after_a_timeout_is_not_blamed(me, call):
    """Every rank of a job asks it at that moment."""
    buffer, wait = me.buffer(), Store.wait

    def wait_then_crowd(store, key, *_):
        found, keys = wait(store, key, time.monotonic()), store.keys
        store.keys = SimpleNamespace(
            get=keys.get,
            multi_set=keys.multi_set,
            check=lambda names: time.sleep(1.5 * (names == [key])) or keys.check(names),
        )
        time.sleep(4)
        return found

    if me.rank == 0:
        settings = me.settings()
        me.patch(Store, "wait", wait_then_crowd)
        me.patch(buffer._exchange.rendezvous, "timeout", 4)
        me.patch(me, "settings", lambda: settings | {"timeout": 4})
        with pytest.raises(PeerTimeout) as caught:
            CALLS[call](me, me.group, buffer)
        assert caught.value.ranks == [1]
    me.meet()


@pytest.mark.ranks("2x2", backends=["cpu"])
def test_a_rank_that_waits_on_the_store_is_not_taken_for_dead(me):
    buffer, store = me.impatient_buffer(2), dist.distributed_c10d._get_default_store()
    key = share(me, f"named {time.time_ns()}")
    if me.rank == 1:
        store.wait([key], timedelta(seconds=120))
    elif me.rank == 3:
        buffer.close()
    else:
        with pytest.raises(PeerTimeout) as caught:
            Group(Case(), me.size, me.nodes).plan(me, buffer)
        store.set(key, "")
        assert caught.value.ranks == [3]
    me.meet()


@pytest.mark.ranks(3, backends=["cpu"])
@pytest.mark.parametrize("call", ["Buffer", "growing"])
@pytest.mark.parametrize("spare", [0, 2, 4, 5, 6])
def test_a_rank_that_is_out_of_file_descriptors_is_named_with_the_cause(me, call, spare):
    buffer = me.buffer(hidden_size=4096)
    with contextlib.ExitStack() as leak:
        if me.rank == 1:
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            leak.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
            highest = max(map(int, os.listdir("/proc/self/fd")))
            resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 20, limits[1]))
            leaked = []
            with contextlib.suppress(OSError):
                while True:
                    leaked.append(leak.enter_context(socket.socket(socket.AF_UNIX)))
            for each in leaked[:spare]:
                each.close()
        with pytest.raises(HybridEPError, match=f"rank 1 {PLACE} is out of file descriptors"):
            me.buffer() if call == "Buffer" else CALLS[call](me, None, buffer)
    assert not file_descriptors.are_short()
    check_case(me, Case(), buffer)


@pytest.mark.ranks(8, backends=["cpu"])
def test_errors_give_the_jobs_rank_and_the_host(me):
    me.patch(socket, "gethostname", lambda rank=me.rank: f"host{rank}")
    if me.regroup([2, 3]):
        buffer = me.buffer()
        named = r"rank 1 \(job rank 3 on host3\)"
        with pytest.raises(hybrid_ep.RoutingError, match=named):
            buffer.plan(torch.full((1, 1), 99 * me.rank))
        with pytest.raises(ValueError, match=f"32 on {named}"):
            me.buffer(hidden_size=64 - 32 * me.rank)
        if me.rank == 1:
            buffer.abort()
        else:
            with pytest.raises(PeerTimeout, match=named):
                buffer.plan(torch.zeros(1, 1, dtype=torch.int64))
    dist.barrier()


def test_torchs_store_still_answers_our_own_wait():
    """Otherwise see `store_wait_request` in hybrid_ep/_core/torch_private.py."""
    host = host_store()
    store = Store(dist.PrefixStore("hidden", host), "name")
    assert store.listen("key", time.monotonic() + 60) and not store.hear(0.2)
    store.keys.set("key", "")
    assert store.hear(60)
    store.hang_up()


@pytest.mark.parametrize(
    ("ranks", "ranks_per_node"), [(8, 8), (8, 2), pytest.param(64, 8, marks=pytest.mark.slow)]
)
def test_a_buffer_costs_the_store_little_and_while_idle_nothing(ranks, ranks_per_node):
    options = ("--ranks", ranks, "--ranks-per-node", ranks_per_node, "--idle-seconds", 1.5)
    output = run_python("scripts/store_load.py", *options, GLOO_SOCKET_IFNAME="lo").stdout
    loads = json.loads(output)
    assert 10 < loads["build"]["operations"] <= 40 and loads["build"]["kilobytes"] <= 60
    assert loads["idle"]["kilobytes"] == 0


@pytest.mark.ranks(2, backends=["cpu"], slow=[2])
def test_an_abort_is_heard_while_the_program_holds_up_the_stores_connection(me):
    group, _ = on_a_store_that_can_stop(me)
    with hybrid_ep.Buffer(group, **SIZES, **me.settings() | {"timeout": 10_000}) as buffer:
        if me.rank == 1:
            threading.Timer(0.3, buffer.abort).start()
            group.store.wait(["heard"])
        else:
            with pytest.raises(PeerTimeout, match="aborted its buffer"):
                buffer.report()
            group.store.set("heard", "")
    me.meet()


@pytest.mark.ranks("4x2", backends=["cpu"], slow=["4x2"])
def test_all_get_the_verdict_from_torchs_older_server(me):
    if me.rank == 0:
        server = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False, use_libuv=False)
    group = GroupOnStore(me, dist.TCPStore("127.0.0.1", share(me, me.rank or server.port)))
    with hybrid_ep.Buffer(group, **SIZES | {"num_experts": 8}, **me.settings()) as buffer:
        if me.rank != 1:
            with pytest.raises(PeerTimeout) as caught:
                buffer.plan(torch.zeros(2, 2, dtype=torch.int64))
            assert caught.value.ranks == [1]
    me.meet()


@pytest.mark.parametrize("seconds", [0, 0.5, 1.5])
def test_a_store_that_overshoots_its_timeout_is_not_taken_for_lost(tmp_path, seconds):
    """As a `FileStore` does by up to a second, and on a busy machine by a little more."""

    def wait(keys, timeout):
        time.sleep(timeout.total_seconds() + 1.3)
        raise RuntimeError("Wait timeout")

    store = Store(dist.FileStore(str(tmp_path / "store"), -1), "name")
    store.keys.set("there", "")
    assert store.wait("there", time.monotonic() + seconds)
    store.keys = SimpleNamespace(wait=wait, check=store.keys.check)
    assert not store.wait("absent", time.monotonic() + seconds)
