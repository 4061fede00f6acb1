"""The hybrid-ep buffers behind a DeepEP buffer, which learns its sizes only from its calls."""

import contextlib
import os
import socket
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import Buffer, HybridEPError, Plan, dispatch_quantized
from ._streams import is_capturing

_NODE_SIZE = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"
# `install()` keeps its arguments in the environment, which spawned processes inherit.
TIMEOUT, TRANSPORT = "HYBRID_EP_COMPAT_TIMEOUT", "HYBRID_EP_COMPAT_TRANSPORT"


class Sizes(NamedTuple):
    row_bytes: int
    tokens: int
    top_k: int


class BufferCache:
    """For each device and number of experts, a buffer for exact plans and one for static plans.

    They are separate so that all ranks build the static one together, however few tokens some
    have, and so that neither kind of plan pays for the other's sizes. Building and reserving are
    collective, so every choice here rests on sizes that DeepEP requires ranks to share.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        ranks_per_node: int | None = None,
        timeout: float | None = None,
    ) -> None:
        if text := os.environ.get(_NODE_SIZE):
            if not text.isdecimal() or int(text) < 1:
                raise ValueError(f"{_NODE_SIZE} must be a positive integer, not {text!r}.")
            ranks_per_node = int(text)
        if text := os.environ.get(TIMEOUT):
            try:
                timeout = float(text)
            except ValueError:
                raise ValueError(f"{TIMEOUT} must be a number of seconds, not {text!r}.") from None
        given = {"timeout": timeout, "transport": os.environ.get(TRANSPORT) or None}
        self._settings: dict[str, Any] = {k: v for k, v in given.items() if v is not None}
        self._group, self._ranks_per_node = group, ranks_per_node
        self._exact: dict[tuple[torch.device, int], Buffer] = {}
        self._static: dict[tuple[torch.device, int], Buffer] = {}
        self._gather_plans: dict[Buffer, Plan] = {}
        # A buffer that a wider one replaces lasts as long as its handles, but graphs hold none.
        self._captured: set[Buffer] = set()
        self._closed = False

    def exact(self, device: torch.device, experts: int, need: Sizes, num_sms: int | None) -> Buffer:
        """Exact plans grow it in all but its row width."""
        buffer = self._exact.get((device, experts))
        if buffer is None or 2 * buffer.hidden_size < need.row_bytes:
            buffer = self._exact[device, experts] = self._build(
                device, experts, need, num_sms, buffer
            )
        if is_capturing(device):  # a barrier may be
            self._captured.add(buffer)
        return buffer

    def static(
        self,
        device: torch.device,
        experts: int,
        need: Sizes,
        num_sms: int | None,
        if_new: Sizes | None = None,
    ) -> Buffer:
        """A buffer that has to be built or grown also gets at least the sizes `if_new`."""
        key, capturing = (device, experts), is_capturing(device)
        buffer = self._static.get(key)
        if buffer is None and capturing:
            buffer = self._exact.get(key)
        if buffer is None or 2 * buffer.hidden_size < need.row_bytes:
            old = need if buffer is None else Sizes(0, buffer.max_tokens, buffer.top_k)
            sizes = Sizes(*map(max, need, old, if_new or need))
            buffer = self._build(device, experts, sizes, num_sms, buffer)
        elif need.tokens > buffer.max_tokens or need.top_k > buffer.top_k:
            _refuse_capture(device)
            # With headroom, so that a count that creeps upwards does not grow it at every step.
            spare = buffer.max_tokens * 9 // 8 if need.tokens > buffer.max_tokens else 0
            _, tokens, top_k = map(max, need, Sizes(0, spare, 1), if_new or need)
            buffer.reserve(max_tokens=tokens, top_k=top_k)
        self._static[key] = buffer
        if capturing:
            self._captured.add(buffer)
        return buffer

    def all_gather(self, buffer: Buffer, values: Tensor) -> Tensor:
        """A row of int32 from each rank, where each is one expert. Only the first call waits."""
        ranks = buffer.num_experts
        if (plan := self._gather_plans.get(buffer)) is None:
            # A token for each rank. One token for all of them would grow the buffer's top_k.
            routing = torch.arange(ranks, device=buffer.device)[:, None]
            plan = self._gather_plans[buffer] = buffer.plan(routing)
        copies = values.repeat(ranks, 1)
        # As scales, which may be of any width.
        return dispatch_quantized(copies[:, :1], plan, scales=copies)[1]

    def name(self, buffer: Buffer, ranks: list[int]) -> str:
        """Collective, as `all_gather`. These ranks with their job ranks and hosts, for an error."""
        host = socket.gethostname().encode().ljust(64)[:64]
        own = [dist.get_rank() if dist.is_initialized() else 0, *host]
        table = self.all_gather(buffer, torch.tensor(own, device=buffer.device).int()).tolist()
        return ", ".join(
            f"rank {rank} (job rank {job_rank} on {bytes(letters).decode().strip()})"
            for rank, (job_rank, *letters) in enumerate(table)
            if rank in ranks
        )

    def close(self) -> None:
        self._closed = True
        for buffer in {*self._exact.values(), *self._static.values(), *self._captured}:
            buffer.close()
        self._exact, self._static, self._gather_plans, self._captured = {}, {}, {}, set()

    def _build(
        self,
        device: torch.device,
        experts: int,
        sizes: Sizes,
        num_sms: int | None,
        replaced: Buffer | None,
    ) -> Buffer:
        if self._closed:
            raise HybridEPError("This buffer has been destroyed.")
        _refuse_capture(device)
        buffer = Buffer(
            self._group,
            hidden_size=max(4, -(-sizes.row_bytes // 2)),
            num_experts=experts,
            top_k=max(1, sizes.top_k),
            max_tokens=max(1, sizes.tokens),
            dtype=torch.bfloat16,
            device=device,
            num_sms=num_sms,
            ranks_per_node=self._ranks_per_node,
            **self._settings,
        )
        if replaced is not None and replaced not in self._captured:
            self._gather_plans.pop(replaced, None)
        return buffer


def _refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise HybridEPError(
            "This call has to allocate or grow a buffer, which cannot be done while a CUDA graph "
            "is being captured. Make the same call once before the capture, on every rank."
        )


def row_bytes(x: Tensor) -> int:
    """Quantised tokens come back as bf16."""
    return x.shape[1] * max(2, x.itemsize)


def likely_device(group: dist.ProcessGroup | None) -> torch.device:
    """For a buffer that is built before it has seen a tensor. A wrong guess costs only memory."""
    is_nccl = False
    with contextlib.suppress(ValueError):  # a wrapped group is not in torch's tables
        is_nccl = group is not None and dist.get_backend(group) == "nccl"
    if torch.cuda.is_initialized() or is_nccl:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
