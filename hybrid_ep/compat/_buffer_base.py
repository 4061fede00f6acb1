"""What both modes of `deep_ep.Buffer` share: its buffers, its tuning and its stream."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .._arguments import check_group, integer
from . import _checks as checks
from ._config import Config, LowLatencyHint, low_latency_sizes, low_latency_token_bytes
from ._pool import Member, Pool, Room, likely_device
from ._streams import EventHandle, EventOverlap, SideStream

_AMPLE_TOP_K = 16
_AMPLE_TOKENS = 1024  # the most that a bare size is taken to mean; planning slows with it


class BufferBase:
    num_sms: int = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
    ) -> None:
        check_group(group)
        checks.lacking(enable_shrink=enable_shrink, comm=comm if group is None else None)
        self.group = group
        self.rank, self.group_size = (0, 1) if group is None else (group.rank(), group.size())
        self.num_nvl_bytes = integer("num_nvl_bytes", num_nvl_bytes, 0)
        self.num_rdma_bytes = integer("num_rdma_bytes", num_rdma_bytes, 0)
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink
        self._normal, self._low_latency = Pool(group), Pool(group)
        self._side = SideStream()
        if low_latency_mode and isinstance(num_rdma_bytes, LowLatencyHint):
            self.clean_low_latency_buffer(*num_rdma_bytes.sizes)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Nothing needs cleaning. This makes room for these sizes, so it is collective."""
        sizes = low_latency_sizes(num_max_dispatch_tokens_per_rank, hidden, num_experts)
        self._check_experts(num_experts)
        self._decoding_member(likely_device(self.group), sizes, 2 * hidden, 1)

    def destroy(self) -> None:
        """Frees the memory once this rank's queued work has run. Local, and may be repeated."""
        self._normal.close()
        self._low_latency.close()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 works, which here it does on any device."""
        return True

    @classmethod
    def set_num_sms(cls, new_num_sms: int) -> None:
        """For normal mode, in buffers that have not dispatched yet."""
        cls.num_sms = integer("new_num_sms", new_num_sms, 1)

    @classmethod
    def get_dispatch_config(cls, num_ranks: int) -> Config:
        return Config(cls.num_sms)

    @classmethod
    def get_combine_config(cls, num_ranks: int) -> Config:
        return Config(cls.num_sms)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    def get_comm_stream(self) -> torch.cuda.Stream:
        """The stream of calls with `async_finish`."""
        return self._side.stream

    def get_local_buffer_tensor(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("hybrid-ep does not support DeepEP's get_local_buffer_tensor.")

    def _decoding_member(
        self, device: torch.device, sizes: tuple[int, int, int], width: int, top_k: int
    ) -> Member:
        """One serves all that `num_rdma_bytes` allows, so ranks may replay different graphs."""
        most, hidden, experts = sizes
        allowed = self.num_rdma_bytes // low_latency_token_bytes(hidden, experts)
        ample = Room(width, min(allowed, _AMPLE_TOKENS), min(experts, _AMPLE_TOP_K))
        return self._low_latency.static(device, experts, Room(width, most, top_k), None, ample)

    def _check_experts(self, num_experts: int) -> int:
        """Returns how many are local."""
        if integer("num_experts", num_experts, 1) % self.group_size:
            raise ValueError(
                f"The {num_experts} experts are not a multiple of the {self.group_size} ranks."
            )
        return num_experts // self.group_size
