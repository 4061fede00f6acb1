"""What happens to a job that runs for weeks: lost and slow ranks, Ctrl-C, forks, and full GPUs."""

import ctypes
import gc
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import hybrid_ep
from hybrid_ep import HybridEPError
from hybrid_ep._core.status import ABORTED

from ..cases import MIXED, Case, Group, check_case, check_dispatch
from ..harness.ranks import PLACE, Ranks
from ..programs import run_python, run_ranks

ONE_MOVER = ["cpu", "cuda-tma"]


@pytest.mark.ranks(backends=ONE_MOVER, slow=["cuda-tma"])
@pytest.mark.parametrize("nodes", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_every_survivor_names_a_lost_rank(backend, nodes):
    device = backend.split("-")[0]
    Ranks.leave_the_gpu()  # to these sixteen processes
    output = run_python("tests/programs/lose_one.py", device, nodes, GLOO_SOCKET_IFNAME="lo").stdout
    for fate in ("killed", "stopped", "raises", "leaves"):
        assert all(f"{fate}: rank {rank} lost [3]" in output for rank in range(3)), output


@pytest.mark.ranks(backends=ONE_MOVER)
@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_ctrl_c_ends_a_wait(backend, nodes):
    output = run_ranks(2, "tests/programs/interrupt.py", backend.split("-")[0], nodes).stdout
    assert output.count("ended in") == 4


@pytest.mark.ranks(2, "2x2", backends=ONE_MOVER, slow=["cuda-tma-2x2"])
def test_a_slow_but_healthy_rank_is_waited_for(me):
    """Longer than a failure diagnosis, and than any wait of ours but the default timeout."""
    sizes = {"hidden_size": 64, "num_experts": 2 * me.size, "top_k": 2, "max_tokens": 24}
    settings = {name: value for name, value in me.settings().items() if name != "timeout"}
    buffer = me.cleanup.enter_context(hybrid_ep.Buffer(me.group, **sizes, **settings))
    assert buffer._exchange.config.timeout > 100
    group = Group(Case(), me.size, me.nodes)
    plan = group.plan(me, buffer)
    time.sleep((2 if me.nodes == 1 else 6) * (me.rank == 1))
    check_dispatch(me, group, plan)
    buffer.check()


@pytest.mark.ranks(2, "2x2", backends=ONE_MOVER)
def test_counters_pass_32_bits(me):
    buffer = me.buffer()
    backend = buffer._exchange.backend
    # A window starts with its epoch, that of its last pull, and its count of handshakes.
    start = bytes((ctypes.c_uint64 * 3)(2**32 - 3, 0, 2**32 - 4))
    address, memory = (
        backend.windows.address(me.rank % (me.size // me.nodes)),
        backend.windows._memory,
    )
    memory.write(address, start)
    check_case(me, Case(), buffer)
    group, plan = check_case(me, Case(static=MIXED), buffer)
    assert int.from_bytes(memory.read(address, 8), "little") > 2**32
    other = group.plan(me, buffer)
    me.meet()
    hybrid_ep.dispatch(group.xs[me.rank].to(me.device), other if me.rank else plan)
    with pytest.raises(hybrid_ep.RankMismatch):
        buffer.check()


def held():
    windows = Path("/proc/self/maps").read_text().count("memfd:hybrid_ep")
    return len(os.listdir("/proc/self/fd")), windows


@pytest.mark.ranks(3, "2x2", backends=ONE_MOVER)
def test_ranks_close_at_different_speeds(me):
    gc.collect()  # or an earlier test's garbage may go meanwhile
    group = Group(Case(), me.size, me.nodes)
    x = group.xs[me.rank].to(me.device)
    for turn in range(3):
        with me.buffer() as buffer:
            rows, _ = hybrid_ep.dispatch(x, group.plan(me, buffer))
            time.sleep(0.2 * ((me.rank + turn) % 3))
        group.assert_dispatched(me.rank, rows, group.xs)
        me.meet()
        if turn == 0:
            before = held()
    assert held() == before


class Ledger:
    """A buffer's memory, which knows what is mapped, and can be made to run out."""

    def __init__(self, memory):
        self.mapped, self.limit, self._memory = {}, 2**62, memory

    def __getattr__(self, name):
        return getattr(self._memory, name)

    def create(self, address, nbytes, shared):
        if nbytes > self.limit:
            raise OSError("out of memory")
        self.mapped[address] = nbytes
        return self._memory.create(address, nbytes, shared)

    def attach(self, address, nbytes, descriptor):
        self.mapped[address] = nbytes
        self._memory.attach(address, nbytes, descriptor)

    def unmap(self, address, nbytes):
        assert self.mapped.pop(address) == nbytes
        self._memory.unmap(address, nbytes)


@pytest.mark.ranks(3, "2x2", backends=ONE_MOVER)
def test_running_out_of_memory_names_the_size_on_every_rank_and_leaks_nothing(me):
    me.buffer().close()  # the driver opens descriptors on first use
    backend_type = hybrid_ep._protocol.backend.find_backend(me.device)
    ledger = Ledger(backend_type.open_memory(me.device))
    me.patch(backend_type, "open_memory", staticmethod(lambda _: ledger))

    def fails(during, call):
        before = held(), dict(ledger.mapped)
        ledger.limit = 2**21 if me.rank == 1 else 2**62
        with pytest.raises(
            HybridEPError, match=rf"{during}.*rank 1 {PLACE} could not allocate [\d,]{{9,}} bytes"
        ):
            call()
        ledger.limit = 2**62
        assert (held(), ledger.mapped) == before

    fails("Buffer", lambda: me.buffer(hidden_size=4096, max_tokens=256))
    buffer = me.buffer(hidden_size=4096, max_tokens=256)
    group, plan = check_case(me, Case(), buffer)
    fails("growing", lambda: buffer.plan(torch.zeros(900, 2, dtype=torch.int64, device=me.device)))
    buffer.input_tensor(1)
    buffer.suspend()
    fails("resume", buffer.resume)
    assert buffer.nbytes == 0
    buffer.resume()
    check_dispatch(me, group, plan)


@pytest.mark.ranks(2, "2x1", backends=ONE_MOVER)
def test_a_forked_worker_neither_holds_a_window_nor_tears_one_down(me):
    buffer = me.buffer()
    group, plan = check_case(me, Case(), buffer)
    (from_child, to_parent), (from_parent, to_child) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(to_child)
            with pytest.raises(HybridEPError, match="forked"):
                buffer.suspend()
            buffer.close()
            links = [os.path.realpath(entry) for entry in Path("/proc/self/fd").iterdir()]
            holds = held()[1] or any("memfd:hybrid_ep" in link for link in links)
            os.write(to_parent, b"holds" if holds else b"clean")
            os.read(from_parent, 1)
        finally:
            os._exit(0)
    os.close(to_parent)
    assert os.read(from_child, 5) == b"clean"
    check_dispatch(me, group, plan)
    buffer.suspend()
    buffer.resume()
    os.write(to_child, b"!")
    os.waitpid(child, 0)
    for end in (from_child, from_parent, to_child):
        os.close(end)
    check_dispatch(me, group, plan)


@pytest.mark.ranks(2, backends=["cpu"])
def test_the_store_does_not_fill_up(me):
    buffer, store = me.buffer(), dist.distributed_c10d._get_default_store()
    counts = []
    for _ in range(2):
        for _ in range(5):
            buffer.report()
        me.meet()
        counts.append(store.num_keys())
        me.meet()
    assert counts[0] == counts[1]


@pytest.mark.ranks(2, backends=["cuda-tma"])
@pytest.mark.alone
def test_breaking_off_after_ctrl_c_ends_the_waits_that_are_still_queued(me):
    """Rank 0's barrier starts only after the signal, and rank 1 never comes."""
    buffer = me.buffer(timeout=100)
    routing = torch.zeros(1, 2, dtype=torch.int64, device=me.device)
    if me.rank == 0:
        me.before_step(buffer, await_counts=lambda: signal.raise_signal(signal.SIGINT))
        me.dawdle(0.5)
        with pytest.raises(KeyboardInterrupt):
            buffer.plan(routing)
        torch.cuda.synchronize()
        assert buffer._exchange.backend.status.failure == ABORTED  # and no timeout
    me.meet()
