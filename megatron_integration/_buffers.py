"""Layers that share a process group share a buffer.

Building one is collective, so every decision to build rests on something that all ranks know.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

import hybrid_ep
from hybrid_ep._core.config import is_capturing as is_capturing

_NUMBERS = itertools.count()


class Purpose(NamedTuple):
    """What layers must have in common to share a buffer, beside the group and the device."""

    num_experts: int
    num_sms: int | None
    timeout: float


class SharedBuffer:
    """Exact plans grow a buffer, but static ones cannot: for them a larger one takes its place.

    It holds no reference to its group, which would keep both alive for good.
    """

    def __init__(
        self, group: dist.ProcessGroup, purpose: Purpose, tokens: Tensor, top_k: int
    ) -> None:
        self.purpose, self.device = purpose, tokens.device
        self._width, self._dtype = tokens.shape[1], tokens.dtype
        self.alive: dict[int, hybrid_ep.Buffer] = {}  # by the order of their building
        self._captured = False
        self._live_plans: WeakSet[hybrid_ep.Plan] = WeakSet()
        self._retired: list[tuple[hybrid_ep.Buffer, WeakSet[hybrid_ep.Plan]]] = []
        self._build(group, len(tokens), top_k)

    def carries(self, tokens: Tensor) -> bool:
        fits = tokens.shape[1] * tokens.itemsize <= self._width * self._dtype.itemsize
        return fits and tokens.device == self.device

    def plan(self, routing: Tensor, **options: Any) -> hybrid_ep.Plan:
        if is_capturing(self.device):
            self._captured = True
        elif self._retired:
            self.close_retired()
        self._plans += 1
        plan = self._buffer.plan(routing, **options)
        self._live_plans.add(plan)
        return plan

    def close_retired(self) -> None:
        """Left to go with its last plan, a buffer might be unmapped in the middle of a capture."""
        for buffer, plans in self._retired.copy():
            if not plans:
                buffer.close()
                self._retired.remove((buffer, plans))

    def make_room(self, group: dist.ProcessGroup, tokens: int = 0, top_k: int = 0) -> None:
        """For static plans. Every rank gives the same sizes."""
        if tokens > self.max_tokens or top_k > self._top_k:
            self._build(group, max(tokens, self.max_tokens), max(top_k, self._top_k))

    def catch_up(self, group: dist.ProcessGroup, top_k: int) -> None:
        """Makes room for every batch that an exact plan has served."""
        self.make_room(group, self._buffer._exchange.layouts.latest.max_tokens, top_k)

    def static_plan(
        self, group: dist.ProcessGroup, routing: Tensor, **options: Any
    ) -> tuple[hybrid_ep.Plan, int]:
        """Also says for how many tokens: too few, if only some ranks have outgrown the buffer.

        Ranks that fit never wait, so they cannot be asked. Those that do not fit sign a list and
        then plan with the others. No plan ends before every rank has begun it, so by then the list
        is complete, and all who read it see the same.
        """
        if len(routing) <= self.max_tokens:
            return self.plan(routing, **options), len(routing)
        _refuse_under_capture(self.device)
        store, key = self._buffer._exchange.rendezvous.store, f"outgrown/{self._plans}"
        if store is not None:
            store.add(key, 1)
            plan = self.plan(routing[: self.max_tokens], **options)
            self._buffer.check()
            if store.add(key, 0) < group.size():
                return plan, self.max_tokens
        # With room to spare, so that counts which creep upwards do not build one every step.
        self.make_room(group, max(len(routing), self.max_tokens + self.max_tokens // 8))
        return self.plan(routing, **options), len(routing)

    def _build(self, group: dist.ProcessGroup, max_tokens: int, top_k: int) -> None:
        _refuse_under_capture(self.device)
        buffer = hybrid_ep.Buffer(
            group,
            hidden_size=self._width,
            top_k=top_k,
            max_tokens=max_tokens,
            dtype=self._dtype,
            device=self.device,
            **self.purpose._asdict(),
        )
        # Nothing says when a graph has had its last replay, so a captured buffer stays.
        if self.alive and not self._captured:
            self._retired.append((self.alive.popitem()[1], self._live_plans))
        self.alive[next(_NUMBERS)] = self._buffer = buffer
        self._captured, self._plans, self._live_plans = False, 0, WeakSet()
        agreed = buffer._exchange.settings
        self.max_tokens: int = agreed.max_tokens
        self._top_k: int = agreed.top_k


# A buffer lives as long as its group, not its layers. Ranks collect garbage at different times, so
# one could otherwise find a buffer that another has to build again.
_BY_GROUP: WeakKeyDictionary[dist.ProcessGroup, list[SharedBuffer]] = WeakKeyDictionary()


def shared_buffer(
    group: dist.ProcessGroup, purpose: Purpose, tokens: Tensor, top_k: int
) -> SharedBuffer:
    """The group's buffer that can carry these tokens. Collective, if it has to be built."""
    known = _BY_GROUP.setdefault(group, [])
    for shared in known:
        if shared.purpose == purpose and shared.carries(tokens):
            return shared
    known.append(SharedBuffer(group, purpose, tokens, top_k))
    return known[-1]


def not_warmed_up() -> hybrid_ep.HybridEPError:
    return hybrid_ep.HybridEPError(
        "The hybrid_ep dispatcher cannot prepare for a batch while a CUDA graph is being captured. "
        "Run one of this size through the layer first (cuda_graph_warmup_steps)."
    )


def _refuse_under_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise not_warmed_up()


def every_buffer() -> list[tuple[dist.ProcessGroup, hybrid_ep.Buffer]]:
    """In the order of their building, which was collective too."""
    found = {
        number: (group, buffer)
        for group, known in _BY_GROUP.items()
        for shared in known
        for number, buffer in shared.alive.items()
    }
    return [found[number] for number in sorted(found)]


def suspend() -> None:
    """Gives back the memory of every MoE layer's buffer. Every rank of the model calls it."""
    for shared in itertools.chain.from_iterable(_BY_GROUP.values()):
        shared.close_retired()
    for _, buffer in every_buffer():
        buffer.suspend()


def resume() -> None:
    """Takes it again, before the model's next forward or backward pass."""
    for _, buffer in every_buffer():
        buffer.resume()
