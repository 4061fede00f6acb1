"""The processes that run a command, and how they time a call."""

from __future__ import annotations

import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..._transport.rendezvous import Rendezvous
from ..._version import __version__

_WARM_UPS = 5
_LEAVING_SECONDS = 60.0
_CACHE_BYTES = 256 * 2**20  # several times any card's L2


class Cluster:
    """This process alone, or torchrun's whole world."""

    def __init__(self, device_type: str | None, repeats: int = 1) -> None:
        device_type = device_type or ("cuda" if torch.cuda.is_available() else "cpu")
        if device_type == "cuda" and not torch.cuda.is_available():
            raise ValueError(
                "--device cuda: torch finds no CUDA device. "
                "Check `nvidia-smi`, and that torch is a CUDA build."
            )
        self.rank = int(os.environ.get("RANK", "0"))
        self.ranks = int(os.environ.get("WORLD_SIZE", "1"))
        self.group: dist.ProcessGroup | None = None
        self._repeats = repeats
        self._shares_card = False
        self.device = torch.device("cpu")
        if device_type == "cuda":
            self.device, self._shares_card = take_card()

    def __enter__(self) -> Cluster:
        if "WORLD_SIZE" in os.environ:
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
            self.group = dist.group.WORLD
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self.group is not None and error_type is None:
            # The store's host must not leave first. This needs no communicator, as a barrier would.
            rendezvous = Rendezvous(self.group, _LEAVING_SECONDS)
            rendezvous.gather(None, "leaving")
            rendezvous.linger()
            dist.destroy_process_group()

    def describe(self) -> dict[str, Any]:
        on_gpu = self.device.type == "cuda"
        return {
            "hybrid_ep": __version__,
            "torch": torch.__version__,
            "device": torch.cuda.get_device_name(self.device) if on_gpu else "CPU",
            "ranks": self.ranks,
            "ranks_share_a_card": self._shares_card,
        }

    def card(self) -> str:
        """Equal on ranks that share one."""
        on_gpu = self.device.type == "cuda"
        return str(torch.cuda.get_device_properties(self.device).uuid) if on_gpu else ""

    def largest(self, value: float) -> float:
        """Collective: the largest of the ranks' values."""
        if self.group is None:
            return value
        values = torch.tensor([value], dtype=torch.float64, device=self.device)
        dist.all_reduce(values, dist.ReduceOp.MAX, self.group)
        return float(values)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def time(self, call: Callable[[], object]) -> float:
        """Collective: the median of a call in microseconds, on the slowest rank."""
        for _ in range(_WARM_UPS):
            call()
        times = self._on_gpu(call) if self.device.type == "cuda" else self._on_cpu(call)
        return self.largest(statistics.median(times))

    def time_copy(self, x: torch.Tensor, nbytes: int) -> float:
        """Of repeats of `x`, reading and writing `nbytes` in all."""
        source = x.repeat(nbytes // x.nbytes, 1)[: nbytes // x[0].nbytes // 2]
        target = torch.empty_like(source)
        return self.time(lambda: target.copy_(source))

    def time_host(self, call: Callable[[], object]) -> float:
        """Collective: microseconds in the call itself, while the device has room in its queue."""
        self.time(call)
        return self.largest(statistics.median(self._on_cpu(call)))

    @functools.cached_property
    def _cache(self) -> torch.Tensor:
        return torch.empty(_CACHE_BYTES // 4, dtype=torch.int32, device=self.device)

    def _on_gpu(self, call: Callable[[], object]) -> list[float]:
        """As triton.testing.do_bench: between events, with the cache cleared before each call."""
        events = [
            (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
            for _ in range(self._repeats)
        ]
        for start, end in events:
            self._cache.zero_()
            start.record()
            call()
            end.record()
        self.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in events]

    def _on_cpu(self, call: Callable[[], object]) -> list[float]:
        times = []
        for _ in range(self._repeats):
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1e6)
        return times


def take_card() -> tuple[torch.device, bool]:
    """Selects this torchrun worker's card. Also returns whether workers have to share cards."""
    local_rank, cards = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    shared = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > cards
    if shared:
        # NCCL refuses two ranks on one card, unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    torch.cuda.set_device(local_rank % cards)
    return torch.device("cuda", local_rank % cards), shared
