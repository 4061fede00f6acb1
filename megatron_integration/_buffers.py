"""Layers that share a process group share a buffer.

Building a buffer and `Buffer.reserve` are collective, so each decision to call them rests on
something that every rank knows.
"""

import _thread
import contextlib
import itertools
import queue
import socket
import time
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

import hybrid_ep

from ._restarts import close_aborted

CLOCK = itertools.count()  # orders the building of layers and the checking of buffers


class SharedBuffer:
    """Reserves what static plans need. Holding its group would keep both alive for good."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        place: int,
        tokens: Tensor,
        top_k: int,
        settings: dict[str, Any],
    ) -> None:
        """`place` tells it from the group's other buffers."""
        _refuse_capture(tokens.device)
        close_aborted()
        self.place, self.settings = place, settings
        self.is_announced = False
        self.is_wrapped = unwrapped(group) is not group
        # Disjoint groups can share a store, and the buffers of one group always do.
        store = dist.distributed_c10d._get_process_group_store(unwrapped(group))
        first = dist.get_global_rank(unwrapped(group), 0)
        self._store = dist.PrefixStore(f"megatron_integration/{first}/{place}", store)
        # Counts that an earlier attempt left must not be read. Once the buffer is built, this one's
        # number is there for any rank that needs it.
        if group.rank() == 0:
            self._add("attempt", 1)
        self.buffer = hybrid_ep.Buffer(
            group,
            hidden_size=tokens.shape[1],
            top_k=top_k,
            max_tokens=len(tokens),
            dtype=tokens.dtype,
            **settings,
        )
        self.row_bytes = tokens.shape[1] * tokens.itemsize
        self._ranks, self._static_plans = group.size(), 0
        self._checked = next(CLOCK)

    def serves(self, layer_built: int) -> bool:
        """False if a new model finds the buffer broken on any rank. Collective, once a model."""
        if layer_built < self._checked or is_capturing(self.buffer.device):
            return True
        self._checked = next(CLOCK)
        try:
            self.buffer.reserve()
        except hybrid_ep.HybridEPError as error:
            if "is suspended" in str(error):
                raise
            self.buffer.abort()
            self.buffer.close()
            return False
        return True

    def reserve(self, *, tokens: int = 0, top_k: int = 0) -> None:
        """Every rank gives the same sizes, so no rank need ask the others when they fit."""
        if tokens > self.buffer.max_tokens or top_k > self.buffer.top_k:
            _refuse_capture(self.buffer.device)
            self.buffer.reserve(max_tokens=tokens or None, top_k=top_k or None)

    def exact_plan_and_reserve(self, routing: Tensor, **options: Any) -> hybrid_ep.Plan:
        """An exact plan, after which static plans fit every rank's batch too.

        A rank whose batch is too large tells the others by planning an id out of range, which
        raises on all of them. So a batch that fits costs no extra communication.
        """
        fits = len(routing) <= self.buffer.max_tokens
        with contextlib.suppress(hybrid_ep.RoutingError):
            sent = routing if fits else torch.full((1, 1), -2, device=routing.device)
            return self.buffer.plan(sent, **options)
        self.buffer.reserve(max_tokens=None if fits else self._with_headroom(len(routing)))
        # If the router itself gave such an id, this raises again.
        return self.buffer.plan(routing, **options)

    def static_plan(self, routing: Tensor, **options: Any) -> tuple[hybrid_ep.Plan, int]:
        """The plan and its number of tokens: too few, if only some ranks have outgrown the buffer.

        Ranks whose batch fits never wait, so they cannot be asked. The others add one to a counter
        in the store, and then plan the tokens that fit. No plan ends before every rank has begun
        it, so by then the count is final. If it includes every rank, they grow the buffer.
        """
        buffer = self.buffer
        self._static_plans += 1
        if len(routing) > buffer.max_tokens:
            _refuse_capture(buffer.device)
            key = f"{self._add('attempt', 0)}/outgrown/{self._static_plans}"
            self._add(key, 1)
            truncated = buffer.plan(routing[: buffer.max_tokens], **options)
            buffer.check()
            if self._add(key, 0) < self._ranks:
                return truncated, buffer.max_tokens
            buffer.reserve(max_tokens=self._with_headroom(len(routing)))
        return buffer.plan(routing, **options), len(routing)

    def _add(self, key: str, amount: int) -> int:
        """On a thread, since the store's own call has no timeout and is deaf to Ctrl-C."""
        store, answer = self._store, queue.SimpleQueue[int | None]()

        def ask() -> None:
            count = None
            with contextlib.suppress(RuntimeError):
                count = store.add(key, amount)
            answer.put(count)

        # A restart's exception could leave `threading` waiting for good, and is heard only between
        # waits. The thread outlives this call only if the store has stopped.
        _thread.start_new_thread(ask, ())
        deadline = time.monotonic() + self.settings["timeout"]
        while time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                if (count := answer.get(timeout=0.05)) is None:
                    break
                return count
        raise hybrid_ep.PeerTimeout(
            f"Job rank {dist.get_rank()} on {socket.gethostname()} lost the group's store. Look "
            "for a crash or a stall at the store's host, usually the first rank or its launcher."
        )

    def _with_headroom(self, tokens: int) -> int:
        """So that a batch size that creeps upwards does not grow the buffer at every step."""
        return max(tokens, self.buffer.max_tokens * 9 // 8)


# A buffer lives as long as its group, not its layers. Ranks collect garbage at different times, so
# one could otherwise find a buffer that another has to build again.
_BY_GROUP: WeakKeyDictionary[dist.ProcessGroup, list[SharedBuffer]] = WeakKeyDictionary()


def shared_buffer(
    group: dist.ProcessGroup, layer_built: int, tokens: Tensor, top_k: int, **settings: Any
) -> SharedBuffer:
    """The group's first buffer with these settings that is wide enough. Collective, if new.

    `layer_built` is from `CLOCK`.
    """
    known = _BY_GROUP.setdefault(group, [])
    for shared in list(known):
        if shared.settings == settings and tokens.shape[1] * tokens.itemsize <= shared.row_bytes:
            if shared.serves(layer_built):
                return shared
            known.remove(shared)
    place = min(set(range(len(known) + 1)) - {shared.place for shared in known})
    known.append(SharedBuffer(group, place, tokens, top_k, settings))
    return known[-1]


def unwrapped(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """The group in torch's tables. RL trainers wrap theirs, so that they can build it again."""
    held = getattr(group, "__dict__", {}).values()
    inner = next((value for value in held if isinstance(value, dist.ProcessGroup)), None)
    return group if inner is None else unwrapped(inner)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def not_warmed_up() -> hybrid_ep.HybridEPError:
    return hybrid_ep.HybridEPError(
        "The hybrid_ep dispatcher cannot prepare for a batch while a CUDA graph is being captured. "
        "Run one of this size through the layer first (cuda_graph_warmup_steps)."
    )


def _refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise not_warmed_up()


def every_buffer() -> list[tuple[dist.ProcessGroup, hybrid_ep.Buffer]]:
    """Oldest first. Building was collective, so collective calls in this order cannot deadlock."""
    # The model of a group that was destroyed, as by a restart, is gone. A wrapper's goes on.
    groups = {
        shared.buffer: group
        for group, known in _BY_GROUP.items()
        for shared in known
        if shared.is_wrapped or _exists(group)
    }
    return [(groups[buffer], buffer) for buffer in hybrid_ep.buffers() if buffer in groups]


def _exists(group: dist.ProcessGroup) -> bool:
    try:
        dist.get_global_rank(group, 0)
    except ValueError:
        return False
    return True


def suspend() -> None:
    """Gives back the memory of every MoE layer's buffer. Every rank of the model calls it."""
    for _, buffer in every_buffer():
        buffer.suspend()


def resume() -> None:
    """Takes it again, before the model's next forward or backward pass."""
    for _, buffer in every_buffer():
        buffer.resume()
