"""A set of worker processes, started once, that run test bodies as the ranks of a group."""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import math
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import hybrid_ep
from hybrid_ep._core import layout
from hybrid_ep._core.layout import count_rounds
from hybrid_ep._tools.bench import mps
from hybrid_ep._transport import rail
from hybrid_ep._transport.connect import connect
from hybrid_ep._transport.engines import GlooEngine

from . import transport_on
from .hangs import end_with_stacks

CASE_SECONDS = 540
GRACE_SECONDS = 5  # for the other ranks, once one has failed
USE_MPS = True
ONE_CHUNK = 2**30  # bytes
PLACE = r"\(job ranks? [^)]+\)"  # what a message has beside ranks of the group


@dataclass
class Rank:
    """What a test body knows of itself."""

    rank: int
    size: int
    group: dist.ProcessGroup
    backend: str  # "cpu", "cuda-tma" or "cuda-vectorized"
    device: torch.device
    cleanup: contextlib.ExitStack
    nodes: int = 1
    under_mps: bool = False

    def buffer(self, *, alone=False, **settings):
        """A buffer on this rank's back end, closed after the test."""
        defaults = {"hidden_size": 64, "num_experts": 2 * self.size, "top_k": 2, "max_tokens": 32}
        defaults |= self.settings()
        if self.under_mps and self.size > 1 and not alone and settings.get("num_sms") is None:
            settings["num_sms"] = self.share_of_sms()
        buffer = hybrid_ep.Buffer(None if alone else self.group, **defaults | settings)
        self.choose_mover(buffer._exchange.backend)
        return self.cleanup.enter_context(buffer)

    def share_of_sms(self):
        """So that the ranks on one GPU can all run at once, and between nodes NCCL beside them."""
        sms = torch.cuda.get_device_properties(self.device).multi_processor_count
        sharers = math.ceil(self.size / torch.cuda.device_count()) * (2 if self.nodes > 1 else 1)
        return max(1, sms // sharers)

    def impatient_buffer(self, timeout):
        """One that still takes its time to connect, which NCCL needs on a busy machine."""

        def connect_patiently(settings, *arguments):
            return connect(replace(settings, timeout=120), *arguments)

        self.patch(rail, "connect", connect_patiently)
        self.meet()
        return self.buffer(timeout=timeout)

    def settings(self):
        ranks_per_node = self.size // self.nodes if self.nodes > 1 else None
        places = {"device": self.device, "ranks_per_node": ranks_per_node}
        return places | {"timeout": 60, "transport": transport_on(self.backend)}

    def patch(self, *arguments):
        """Sets an attribute until the end of the test."""
        self.cleanup.enter_context(pytest.MonkeyPatch.context()).setattr(*arguments)

    def use_rounds(self, rounds):
        """At least so many between nodes. Left alone, a test's few tokens would need only one."""
        self.patch(layout, "count_rounds", lambda *sizes: max(rounds, count_rounds(*sizes)))

    def before_step(self, buffer, **actions):
        """Calls each action, until the end of the test, before the back end's step of its name."""
        movers = buffer._exchange.backend.movers
        self.patch(movers, "before_step", lambda name: actions.get(name, lambda: None)())

    def read_slowly(self, buffer, seconds):
        """Its movers pause between their writes and their reads, which the peers then finish."""
        buffer._exchange.backend.movers.stress(ONE_CHUNK, 0, int(seconds * 1e9))

    def pretend_to_put(self):
        """On the CPU: gloo takes a one-sided engine's steps. Returns a list that gets True for each
        registration, and False for each deregistration."""
        calls = []
        self.patch(GlooEngine, "is_one_sided", True)
        self.patch(GlooEngine, "register", lambda _: calls.append(True), False)
        self.patch(GlooEngine, "deregister", lambda _: calls.append(False), False)
        return calls

    def watch_transfers(self, buffer):
        """On the CPU: a list that gets the bytes of each transfer of rows or routing metadata."""
        engine, sent = buffer._exchange._lifetime.rail.engine, []
        start, handshakes = engine.start, len(buffer._exchange.backend.handshakes) // 2

        def watched(source, target, *splits):
            if splits or source.nbytes != handshakes:
                sent.append(source.nbytes)
            return start(source, target, *splits)

        self.patch(engine, "start", watched)
        return sent

    def choose_mover(self, backend):
        if self.backend != "cpu":
            # Left alone, a test's few tokens would be one chunk.
            backend.native.stress(512)
            backend.native.tma = bulk = self.backend == "cuda-tma"
            if backend.native.tma != bulk:
                pytest.skip("this GPU has no TMA")

    def regroup(self, *groups, backend="gloo"):
        """From the whole world, moves into one of these new groups. False if it is in none."""
        assert self.size == dist.get_world_size()
        made = [dist.new_group(members, backend=backend) for members in groups]
        for members, group in zip(groups, made, strict=True):
            if self.rank in members:
                self.cleanup.callback(dist.destroy_process_group, group)
                self.rank, self.size, self.group = group.rank(), group.size(), group
                return True
        return False

    def meet(self):
        """A barrier between the hosts."""
        dist.barrier(self.group)

    def gather(self, value):
        """Every rank's."""
        values = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def dawdle(self, seconds):
        """Makes this rank late: on the GPU without holding up the host."""
        if self.device.type == "cuda":
            torch.cuda._sleep(int(seconds * 1.5e9))
        else:
            time.sleep(seconds)


class Ranks:
    """Workers that share a GPU have an MPS daemon of their own, which ends with them. Killing a
    client in mid-kernel can break its daemon's other clients, and these are all killed anyway."""

    _on_the_gpu = None  # one set at a time, as each worker's context takes most of a gigabyte

    def __init__(self, nursery, size, device_type, prepare, nccl):
        """`prepare(device)` runs once in each worker. Groups are gloo's, or with `nccl` NCCL's."""
        self._nursery = nursery
        self._size, self._device_type = size, device_type
        self._arguments = (size, device_type, prepare, nccl)
        self._workers = []
        self._daemon, self._wanted_mps = contextlib.ExitStack(), False

    def run(self, shape, backend, body, **arguments):
        """Runs `body(me, **arguments)` on the first ranks, and returns their results."""
        nodes, node_size = map(int, shape.split("x")) if isinstance(shape, str) else (1, shape)
        size = nodes * node_size
        if not self._workers or self._wanted_mps != self._wants_mps():
            self._start()
        pending = {pipe: rank for rank, (_, pipe) in enumerate(self._workers[:size])}
        for pipe in pending:
            with contextlib.suppress(ConnectionError):  # its death shows below
                pipe.send((size, nodes, backend, body.__module__, body.__name__, arguments))
        outcomes, deadline = {}, time.monotonic() + CASE_SECONDS
        while pending and (left := deadline - time.monotonic()) > 0:
            for pipe in multiprocessing.connection.wait(pending, left):
                rank = pending.pop(pipe)
                try:
                    outcomes[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    outcomes[rank] = ("failed", f"the process died\n{self._stacks(rank)}")
                if outcomes[rank][0] == "failed":
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        end_with_stacks(*(self._workers[rank][0] for rank in pending.values()))
        for rank in pending.values():
            outcomes[rank] = ("failed", f"did not finish\n{self._stacks(rank)}")
        failures = [f"rank {r}: {text}" for r, (kind, text) in outcomes.items() if kind == "failed"]
        if failures:
            self.stop()  # they may be in the middle of a collective
            raise AssertionError("\n".join(failures[:2]))
        if outcomes[0][0] == "skipped":
            pytest.skip(outcomes[0][1])
        return [outcomes[rank][1] for rank in range(size)]

    def stop(self):
        for pid, pipe in self._workers:
            self._nursery.kill(pid)
            pipe.close()
        self._workers = []
        self._daemon.close()

    @staticmethod
    def leave_the_gpu():
        """Makes room there. The workers start again when a test needs them."""
        if Ranks._on_the_gpu:
            Ranks._on_the_gpu.stop()

    def _stacks(self, rank):
        path = Path(self._folder.name, f"stacks {rank}")
        return path.read_text() if path.exists() else ""

    def _wants_mps(self):
        return USE_MPS and self._device_type == "cuda" and torch.cuda.device_count() < self._size

    def _start(self):
        if self._device_type == "cuda":
            Ranks.leave_the_gpu()
            Ranks._on_the_gpu = self
        self._wanted_mps = self._wants_mps()
        client = self._daemon.enter_context(mps.daemon()) if self._wanted_mps else None
        self._folder = tempfile.TemporaryDirectory()
        self._store = host_store()  # as torchrun does for its workers
        arguments = (self._folder.name, self._store.port, client, *self._arguments)
        self._workers = [self._nursery.start(_serve, r, *arguments) for r in range(self._size)]


def host_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def _keep_freed_memory():
    """Or glibc hands every large tensor back, and the tests spend their time in page faults."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def _serve(pipe, rank, folder, port, mps_client, world_size, device_type, prepare, nccl):
    faulthandler.enable(Path(folder, f"stacks {rank}").open("w"))  # noqa: SIM115
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    torch.set_num_threads(1)
    _keep_freed_memory()
    os.environ |= mps_client or {}
    device = torch.device("cpu")
    if device_type == "cuda":
        if torch.cuda.device_count() < world_size:
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # lets NCCL ranks share a GPU
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    # Fills new tensors with NaN, which shows up any row that is never written.
    torch.set_deterministic_debug_mode("warn")
    timeout = timedelta(seconds=CASE_SECONDS)
    store = dist.TCPStore("127.0.0.1", port, timeout=timeout)
    kind = "nccl" if nccl and device_type == "cuda" else "gloo"
    dist.init_process_group(kind, store=store, rank=rank, world_size=world_size, timeout=timeout)
    groups = {size: dist.new_group(range(size)) for size in range(1, world_size + 1)}
    if prepare:
        prepare(device)
    gc.freeze()
    while True:
        size, nodes, backend, module, name, arguments = pipe.recv()
        try:
            with contextlib.ExitStack() as cleanup:
                me = Rank(
                    rank, size, groups[size], backend, device, cleanup, nodes, bool(mps_client)
                )
                me.use_rounds(3)  # so that a send buffer is used again
                try:
                    result = getattr(importlib.import_module(module), name)(me, **arguments)
                except (Exception, pytest.fail.Exception):
                    # Before the clean-up, which may wait for peers.
                    pipe.send(("failed", traceback.format_exc()))
                    return
            pipe.send(("passed", result))
        except pytest.skip.Exception as reason:
            pipe.send(("skipped", str(reason)))
