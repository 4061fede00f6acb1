"""The processes that run a command, and how they time a call."""

from __future__ import annotations

import copy
import ctypes
import functools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ... import HybridEPError, __version__
from ..._transport.rendezvous import Rendezvous

_WARM_UPS = 5
_BURST = 5  # calls in a row: a few hundred launches at most, which a stream's queue holds
_CACHE_BYTES = 256 * 2**20  # several times any GPU's L2

T = TypeVar("T")


class Cluster:
    """This process alone, or the whole world that torchrun or `--ranks` has started."""

    def __init__(
        self,
        device_type: str | None,
        repeats: int = 1,
        *,
        timeout: float = 600,
        store: dist.Store | None = None,
    ) -> None:
        self.rank = int(os.environ.get("RANK", "0"))
        self.ranks = int(os.environ.get("WORLD_SIZE", "1"))
        self.group: dist.ProcessGroup | None = None
        self.transport: str | None = None  # these two are for our buffers
        self.ranks_per_node: int | None = None
        self._repeats, self._timeout, self._store = repeats, timeout, store
        self._is_alone = self.ranks == 1  # false for one rank of several too
        self.device, self.ranks_on_gpu = torch.device("cpu"), 1
        if choose_device(device_type) == "cuda":
            self.device, self.ranks_on_gpu = take_gpu(), _count_ranks_on_gpu()
        self.under_mps = self.ranks_on_gpu > 1 and "CUDA_MPS_PIPE_DIRECTORY" in os.environ

    def __enter__(self) -> Cluster:
        if "WORLD_SIZE" in os.environ:
            backend = "nccl" if self.device.type == "cuda" else "gloo"
            dist.init_process_group(
                backend, store=self._store, rank=self.rank, world_size=self.ranks
            )
            self.group = dist.group.WORLD
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self.group is not None and error_type is None:
            # The store's host must not leave first. This needs no communicator, as a barrier would.
            self.gather("leaving")
            self._rendezvous.exit_barrier()
            dist.destroy_process_group()

    @contextmanager
    def first(self, ranks: int) -> Iterator[Cluster | None]:
        """Collective. A cluster of the first ranks, or None on the others, which wait for them."""
        group = self.group if ranks == self.ranks else dist.new_group(list(range(ranks)))
        part = None
        if ranks == self.ranks:
            part = self
        elif self.rank < ranks:
            part = copy.copy(self)
            part.ranks, part.group = ranks, group
            part._rendezvous = Rendezvous(group, self._timeout)
        yield part
        self.gather(None)

    def describe(self) -> dict[str, Any]:
        on_gpu = self.device.type == "cuda"
        return {
            "hybrid_ep": __version__,
            "torch": torch.__version__,
            "device": torch.cuda.get_device_name(self.device) if on_gpu else "CPU",
            "ranks": self.ranks,
            "ranks_share_a_card": self.ranks_on_gpu > 1,
            "mps": self.under_mps,
        }

    def limit_sms(self, num_sms: int | None) -> int | None:
        """Ranks that run on one GPU at once must each keep within their share of its SMs."""
        if not self.under_mps:
            return num_sms
        sms: int = torch.cuda.get_device_properties(self.device).multi_processor_count
        return max(1, min(num_sms or sms, sms // self.ranks_on_gpu))

    def gather(self, value: Any) -> list[Any]:
        """Collective: every rank's value. It goes through the store, so no kernel waits for it."""
        return list(self._rendezvous.all_gather(value, "a step of the command"))

    def largest(self, value: float) -> float:
        """Collective: the largest of the ranks' values."""
        return float(max(self.gather(value)))

    def require(self, contender: str, problem: str | None) -> None:
        """Collective. Raises on every rank if any has found a problem with a result."""
        for rank, theirs in enumerate(self.gather(problem)):
            if theirs:
                raise HybridEPError(
                    f"{contender}: {theirs}{f' on rank {rank}' * (self.ranks > 1)}."
                )

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def time(self, call: Callable[[], object]) -> float:
        """Collective: the median of a call in microseconds, on the slowest rank."""
        for _ in range(_WARM_UPS):
            call()
        if self.device.type == "cpu":
            times = _on_host(call, self._repeats)
        else:
            times = self._cold(call) if self._is_alone else self._back_to_back(call)
        return self.largest(statistics.median(times))

    def time_copy(self, x: torch.Tensor, nbytes: int) -> float:
        """Of repeats of `x`, reading and writing `nbytes` in all."""
        source = x.repeat(nbytes // x.nbytes + 1, 1)[: nbytes // x[0].nbytes // 2]
        target = torch.empty_like(source)
        return self.time(lambda: target.copy_(source))

    def time_host(self, calls: dict[str, Callable[[], object]]) -> dict[str, float]:
        """Collective: the host's microseconds in calls that do not wait for the device.

        Each short burst starts with an empty queue, so no launch blocks, however late a peer is.
        The calls take turns, because the host's speed drifts.
        """
        if self.device.type == "cpu":
            return {name: self.time(call) for name, call in calls.items()}
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(1 + self._repeats):
            for name, call in calls.items():
                self.synchronize()
                times[name] += _on_host(call, _BURST)
        self.synchronize()
        return {name: self.largest(statistics.median(times[name][_BURST:])) for name in calls}

    @functools.cached_property
    def _rendezvous(self) -> Rendezvous:
        return Rendezvous(self.group, self._timeout)

    @functools.cached_property
    def _cache(self) -> torch.Tensor:
        return torch.empty(_CACHE_BYTES // 4, dtype=torch.int32, device=self.device)

    def _cold(self, call: Callable[[], object]) -> list[float]:
        """As triton.testing.do_bench: between events, with the cache cleared before each call."""
        events = [timing_events(2) for _ in range(self._repeats)]
        for start, end in events:
            self._cache.zero_()
            start.record()
            call()
            end.record()
        self.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in events]

    def _back_to_back(self, call: Callable[[], object]) -> list[float]:
        """With peers, the time that one rank took to clear its cache would be another's wait."""
        events = timing_events(1 + self._repeats)
        events[0].record()
        for event in events[1:]:
            for _ in range(_BURST):
                call()
            event.record()
        self.synchronize()
        return [start.elapsed_time(end) * 1e3 / _BURST for start, end in pairwise(events)]


def _on_host(call: Callable[[], object], repeats: int) -> list[float]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def timing_events(count: int) -> list[torch.cuda.Event]:
    return [torch.cuda.Event(enable_timing=True) for _ in range(count)]


def capture(call: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T, int]:
    """A graph of the call, its result after one replay, and the number of launches in it."""
    graph, driver = torch.cuda.CUDAGraph(), ctypes.CDLL("libcuda.so.1")
    status, handle, nodes = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t()
    # Other threads, such as NCCL's watchdog, go on using the device.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = call()
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        error = driver.cuStreamGetCaptureInfo_v2(
            stream, ctypes.byref(status), None, ctypes.byref(handle), None, None
        ) or driver.cuGraphGetNodes(handle, None, ctypes.byref(nodes))
    if error:
        raise HybridEPError(f"Counting a graph's launches failed with CUDA error {error}.")
    graph.replay()
    return graph, result, nodes.value


def choose_device(device_type: str | None) -> str:
    if device_type == "cuda" and not torch.cuda.is_available():
        raise ValueError(
            "--device cuda: torch finds no CUDA device. "
            "Check `nvidia-smi`, and that torch is a CUDA build."
        )
    return device_type or ("cuda" if torch.cuda.is_available() else "cpu")


def take_gpu() -> torch.device:
    """Selects this worker's GPU, which it shares if there are too few."""
    index = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
    if _count_ranks_on_gpu() > 1:
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _count_ranks_on_gpu() -> int:
    """On the fullest of this host's GPUs."""
    return math.ceil(int(os.environ.get("LOCAL_WORLD_SIZE", "1")) / torch.cuda.device_count())
