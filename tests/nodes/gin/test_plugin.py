"""The test network itself, on the host's memory. The tests call it as NCCL's proxy does."""

import ctypes
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_bool, c_int, c_uint64, c_void_p
from pathlib import Path

import pytest

from . import environment, network

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

# The fields of NCCL's ncclRma_v14_t.
FIELDS = """name init devices getProperties listen connect createContext regMrSym regMrSymDmaBuf
    deregMrSym destroyContext closeColl closeListen iput iputSignal iget iflush test rmaProgress
    queryLastError finalize"""
HOST_MEMORY, INCREMENT, ADD, REMOTE_ERROR = 1, 1, 2, 6
SIGNALS = 64


class Rank:
    def __init__(self, plugin):
        self.table = (c_void_p * 21).in_dll(ctypes.CDLL(plugin), "ncclRmaPlugin_v14")
        self.instance, self.address = c_void_p(), ctypes.create_string_buffer(128)
        self.call("init", byref(self.instance), 0, None)
        self.listener = self.create("listen", self.instance, 0, self.address)
        self.link = None

    def call(self, name, *arguments, check=True):
        words = (c_uint64(each) if isinstance(each, int) else each for each in arguments)
        result = ctypes.CFUNCTYPE(c_int)(self.table[FIELDS.split().index(name)])(*words)
        assert not (check and result), f"{name} returned {result}"
        return result

    def create(self, name, *arguments):
        made = c_void_p()
        self.call(name, *arguments, byref(made))
        return made

    def join(self, ranks, nbytes):
        addresses = (c_void_p * len(ranks))(*(ctypes.addressof(rank.address) for rank in ranks))
        group = (addresses, len(ranks), ranks.index(self))
        self.link = self.create("connect", self.instance, *group, self.listener)
        self.call("closeListen", self.listener)
        self.context = self.create("createContext", self.link, (c_int * 3)(2, -1, 1))
        self.signals = (c_uint64 * SIGNALS)()
        self.signals_handle = self._register(self.signals)
        self.register(nbytes)

    def _register(self, memory):
        return self.create("regMrSym", self.link, memory, ctypes.sizeof(memory), HOST_MEMORY, 0)

    def register(self, nbytes):
        self.window = ctypes.create_string_buffer(nbytes)
        self.handle = self._register(self.window)

    def put(self, peer, source, target, nbytes, signal=0, operation=INCREMENT, value=0):
        data = (source, self.handle, nbytes, target, self.handle, peer)
        if signal is None:
            return self.create("iput", self.context, 0, *data)
        attached = (8 * signal, self.signals_handle, value, operation, False)
        return self.create("iputSignal", self.context, signal % 2, *data, *attached)

    def outcome(self, request):
        done = c_int()
        result = self.call("test", self.link, request, byref(done), check=False)
        return {(0, 0): None, (0, 1): "done", (REMOTE_ERROR, 0): "failed"}[result, done.value]

    def has_error(self):
        has_error = c_bool()
        self.call("queryLastError", self.context, byref(has_error))
        return has_error.value

    def close(self):
        if self.link:
            self.call("destroyContext", self.context)
            self.call("closeColl", self.link)
            self.link = None


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Gives the process a fresh copy of the plugin, with its own settings and counts."""

    def load(**settings):
        variables = environment(**settings)
        copy = tmp_path / f"{len(list(tmp_path.iterdir()))}.so"
        variables["NCCL_RMA_PLUGIN"] = str(shutil.copy(variables["NCCL_RMA_PLUGIN"], copy))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return network()

    return load


@pytest.fixture
def connect():
    """Makes a communicator, with all its ranks in this process."""
    made = []

    def connect(size=2, nbytes=4096, plugins=None):
        ranks = [Rank(plugin) for plugin in plugins or [os.environ["NCCL_RMA_PLUGIN"]] * size]
        made.extend(ranks)
        with ThreadPoolExecutor(size) as pool:
            list(pool.map(lambda rank: rank.join(ranks, nbytes), ranks))
        return ranks

    yield connect
    for rank in made:
        rank.close()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(1e-4)
    return result


def finish(rank, request):
    return eventually(lambda: rank.outcome(request))


def fill(rank, start, nbytes, seed=0):
    rank.window[start : start + nbytes] = data = random.Random(seed).randbytes(nbytes)
    return data


@pytest.mark.parametrize("nbytes", [0, 1, 2**21 + 3])
def test_every_rank_puts_to_every_rank(load, connect, nbytes):
    counts, pitch = load(seed=1, longest_delay_s=0.01), nbytes + 5
    ranks = connect(3, 4 * pitch)
    data = [fill(rank, 3 * pitch, nbytes, seed) for seed, rank in enumerate(ranks)]
    requests = [
        (rank, rank.put(peer, 3 * pitch, number * pitch, nbytes))
        for number, rank in enumerate(ranks)
        for peer in range(3)
    ]
    assert [finish(*request) for request in requests] == ["done"] * 9
    eventually(lambda: [rank.signals[0] for rank in ranks] == [3, 3, 3])
    for rank in ranks:
        assert rank.window[: 3 * pitch] == b"".join(each + bytes(5) for each in data)
        assert not rank.has_error()
    assert counts.bytes_put() == 9 * nbytes


def test_a_signal_can_add_or_be_left_out(load, connect):
    load()
    sender, receiver = connect()
    data = fill(sender, 0, 8)
    sender.put(1, 0, 8, 8, signal=None)
    sender.put(1, 0, 0, 0, signal=3, operation=ADD, value=2**40)
    eventually(lambda: receiver.signals[3])
    assert receiver.window[:16] == bytes(8) + data
    assert receiver.signals[:4] == [0, 0, 0, 2**40]


def test_a_signal_never_precedes_its_data(load, connect):
    load(seed=2, longest_delay_s=0.05)
    nbytes, puts = 2**22, 8
    sender, receiver = connect(2, puts * nbytes)
    ends = [(put + 1) * nbytes - 8 for put in range(puts)]
    data = [fill(sender, end, 8, end) for end in ends]
    for put in range(puts):
        sender.put(1, put * nbytes, put * nbytes, nbytes, signal=put)

    def all_have_come():
        signalled = [put for put in range(puts) if receiver.signals[put]]
        assert all(receiver.window[ends[put] : ends[put] + 8] == data[put] for put in signalled)
        return len(signalled) == puts

    eventually(all_have_come)


def last_to_land(sender, receiver):
    """Of many puts to one byte."""
    sender.window[:SIGNALS] = bytes(range(SIGNALS))
    for put in range(SIGNALS):
        sender.put(1, put, 0, 1, signal=put)
    eventually(lambda: all(receiver.signals))
    return receiver.window.raw[0]


def test_puts_overtake_each_other_only_when_told_to(load, connect):
    controls = load()
    assert last_to_land(*connect()) == SIGNALS - 1 and controls.overtakes() == 0
    controls.reorder(3, 0.3)
    assert last_to_land(*connect()) != SIGNALS - 1
    overtakes = controls.overtakes()
    assert SIGNALS // 4 < overtakes < SIGNALS
    controls.reorder(3, 0)
    assert last_to_land(*connect()) == SIGNALS - 1 and controls.overtakes() == overtakes


def test_the_seed_decides_which_puts_wait(load, connect):
    def prompt_puts():
        sender, receiver = connect()
        for put in range(SIGNALS):
            sender.put(1, 0, 0, 1, signal=put)
        network().reorder(0, 0)
        sender.put(1, 0, 0, 0, operation=ADD, value=2)  # after all that do not wait
        eventually(lambda: receiver.signals[0] >= 2)
        return [count % 2 for count in receiver.signals]

    load(seed=4, longest_delay_s=1e6)
    first = prompt_puts()
    assert SIGNALS // 4 < sum(first) < 3 * SIGNALS // 4
    network().reorder(4, 1e6)
    assert prompt_puts() == first
    network().reorder(5, 1e6)
    assert prompt_puts() != first


def test_a_put_reads_its_source_only_in_its_turn(load, connect):
    load(seed=6, longest_delay_s=5)
    sender, receiver = connect()
    for put in range(SIGNALS):
        sender.put(1, put, put, 1, signal=put)
    eventually(lambda: any(receiver.signals))
    sender.window[:SIGNALS] = b"\1" * SIGNALS
    eventually(lambda: set(receiver.window[:SIGNALS]) == {0, 1})


def test_a_window_can_be_registered_again(load, connect):
    load()
    sender, receiver = ranks = connect()
    for rank, nbytes in zip(ranks, (5000, 9000), strict=True):
        rank.call("deregMrSym", rank.link, rank.handle)
        rank.register(nbytes)
    data = fill(sender, 0, 5000)
    assert finish(sender, sender.put(1, 0, 4000, 5000)) == "done"
    assert receiver.window[4000:] == data


@pytest.mark.parametrize("fault", ["source", "target", "deregistered", "closed"])
def test_a_bad_put_fails_and_is_not_signalled(load, connect, capfd, fault):
    load()
    nbytes = 2**24  # more than the sockets hold
    sender, receiver = connect(2, nbytes)
    if fault == "deregistered":
        receiver.call("deregMrSym", receiver.link, receiver.handle)
    if fault == "closed":
        receiver.close()
    request = sender.put(1, int(fault == "source"), int(fault == "target"), nbytes)
    assert finish(sender, request) == "failed" and sender.has_error()
    assert not receiver.signals[0]
    assert ("test network: a put" in capfd.readouterr().err) == (fault != "closed")


@pytest.mark.parametrize("how", ["call", "variable"])
def test_lost_peers_are_silent_and_later_communicators_work(load, connect, how):
    load()
    other_plugin = os.environ["NCCL_RMA_PLUGIN"]
    controls = load(lose_after_puts=1 if how == "variable" else -1)
    plugins = [os.environ["NCCL_RMA_PLUGIN"], other_plugin]
    lost, other = connect(plugins=plugins)
    lost.put(1, 0, 0, 8)
    eventually(lambda: other.signals[0])
    if how == "call":
        controls.lose_peers()
    fill(lost, 8, 8), fill(other, 8, 8)
    requests = {lost: lost.put(1, 8, 0, 8, signal=1), other: other.put(0, 8, 0, 8, signal=1)}
    for peer, rank in enumerate(reversed(connect(plugins=plugins))):
        assert finish(rank, rank.put(peer, 0, 0, 8)) == "done"
    time.sleep(0.1)
    for rank, request in requests.items():
        assert rank.outcome(request) is None and not rank.has_error()
        assert not rank.signals[1] and rank.window[:8] == bytes(8)


def test_closing_leaves_no_thread_or_socket(load, connect):
    def held():
        return [set(Path("/proc/self", kind).iterdir()) for kind in ("task", "fd")]

    controls = load(longest_delay_s=1e6)
    before = held()
    for number in range(20):
        ranks = connect(3)
        for put in range(12):
            ranks[put % 3].put(put // 4, 0, 0, 4096)
        if number % 2:
            controls.lose_peers()
        for rank in ranks:
            rank.close()
    eventually(lambda: all(len(now) <= len(then) for now, then in zip(held(), before, strict=True)))
