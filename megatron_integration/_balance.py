"""Spare experts: what moves between an expert and its replicas, and when.

    forward    dispatch, fetch | fill the slots, own experts, replicas        | combine
    backward   combine, fetch  | fill the slots, replicas, own experts, return | dispatch

Under the 1F1B overlap, the middle column is on the compute stream, and the others are not. Every
collective comes before or after all of a rank's experts: only there are the ranks level.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import utils
from torch import Tensor

import hybrid_ep

from . import _transformer_engine
from ._replicas import Blueprint, Replicas, Weights, cannot_balance, parts, weights_of

# A replica pays once its rows would take longer than its copies. For each parameter, a row costs 6
# operations, and the copies 8 bytes on the link: two fetches in bf16, and a gradient in fp32.
_OPERATIONS_A_SECOND, _BYTES_A_SECOND = 400e12, 450e9  # an H100's
_FIXED_SECONDS = 200e-6  # the launches of a second set of GEMMs

Gradients = dict[str, list[Tensor | None]]  # by kind; None for a slot that had no rows


def rows_that_pay(parameters: int) -> int:
    """The default `min_replica_rows`, for an expert of this size."""
    copies = _FIXED_SECONDS + 8 * parameters / _BYTES_A_SECOND
    return round(copies / (6 * parameters / _OPERATIONS_A_SECOND))


def delays_weight_gradients(config: Any) -> bool:
    overlaps = getattr(config, "overlap_dispatch_backward_with_experts_wgrad", False)
    return bool(config.delay_wgrad_compute or overlaps)


class Balancer:
    """One layer's."""

    def __init__(self, layer: Any, groups: Any, spare_experts: int, min_rows: int | None) -> None:
        self._layer, self._blueprint = weakref.proxy(layer), Blueprint(layer, groups, spare_experts)
        self.config, self.spare_experts = layer.config, spare_experts
        size = sum(each[0].numel() for each in weights_of(layer.experts).values())
        self.min_replica_rows = rows_that_pay(size) if min_rows is None else min_rows
        self._replicas: dict[bool, Replicas] = {}  # by whether they compute in FP8
        self._returned = torch.cuda.Event()
        self._waiting: dict[int, Tensor] = {}  # parameters whose accumulation waits for that event
        self._delayed: dict[str, deque[Callable[[], None]]] = {}
        if delays_weight_gradients(layer.config):
            # Now, so that these come before DDP's hooks, which start the reduction.
            for name in ("linear_fc1", "linear_fc2"):
                returns = self._delayed.setdefault(name, deque())
                getattr(layer.experts, name).register_wgrad_accumulation_and_reduce_hooks(
                    functools.partial(_run_oldest, returns)
                )

    def begin(self, plan: hybrid_ep.Plan, counts: Tensor) -> "BalancedBatch":
        """Collective."""
        experts = self._layer.experts
        own = weights_of(experts)
        first = next(iter(own.values()))[0]
        if hasattr(first, "__fsdp_param__") or hasattr(first, "placements"):
            raise cannot_balance("FSDP", "an owner must have its experts' whole weights")
        in_fp8 = _transformer_engine.computes_in_fp8(self.config)
        in_fp8 |= _transformer_engine.is_quantised(first)
        if in_fp8 not in self._replicas:
            self._replicas[in_fp8] = Replicas(self._blueprint, own, in_fp8)
        self._replicas[in_fp8].check(experts, own)
        _finish_gathering(experts)
        return BalancedBatch(self, self._replicas[in_fp8], own, plan, counts)

    def hold_accumulation(self, trained: Weights) -> None:
        """Megatron's DDP accumulates and reduces on a stream of its own. Autograd makes it wait
        for the gradients that it is handed, but not for what we add to `main_grad`."""
        for weight in _flat(trained):
            if id(weight) not in self._waiting:
                self._waiting[id(weight)] = weight
                weight.register_hook(functools.partial(_wait_for, self._returned))

    def give_back(
        self, plan: hybrid_ep.Plan, trained: Weights, gradients: Gradients
    ) -> list[Tensor | None]:
        """Collective. Returns what autograd is to add to each weight's gradient.

        The owner's own weight gradient must come first, because on a step's first micro-batch
        Transformer Engine overwrites `main_grad`.
        """
        for name, returns in self._delayed.items():
            if of_linear := {kind: each for kind, each in trained.items() if kind.startswith(name)}:
                returns.append(functools.partial(_return_in_place, plan, of_linear, gradients))
        dense: list[Tensor | None] = []
        for kind, owners in trained.items():
            if self._delayed:
                dense += [None] * len(owners)
            elif all(hasattr(owner, "main_grad") for owner in owners):
                _return_in_place(plan, {kind: owners}, gradients)
                dense += [None] * len(owners)
            else:
                first = owners[0]
                sums = torch.zeros(
                    len(owners), *first.shape, dtype=first.dtype, device=first.device
                )
                _return(plan, gradients[kind], list(sums))
                dense += sums.unbind()
        self._returned.record()
        return dense


class BalancedBatch:
    """One micro-batch in one layer. Every rank makes its collectives, whatever rows it got."""

    def __init__(
        self,
        balancer: Balancer,
        replicas: Replicas,
        own: Weights,
        plan: hybrid_ep.Plan,
        counts: Tensor,
    ) -> None:
        self._balancer, self._replicas, self._own, self._plan = balancer, replicas, own, plan
        spare = balancer.spare_experts
        self.own_counts, self._counts = counts[:-spare], counts[-spare:]
        self._sizes = [sum(plan.split_sizes[:-spare]), sum(plan.split_sizes[-spare:])]
        self._used = [slot for slot, rows in enumerate(plan.split_sizes[-spare:]) if rows]
        self._identity = object()  # which the slots can hold without keeping the plan alive
        self._trained: Weights = {}
        self._fetched: Weights = {}
        self._borrowed: tuple[Weights, Tensor, Tensor] | None = None  # from split to join
        self._fetch()

    def split(self, rows: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """The rows and probs of this rank's own experts."""
        self._fill()
        aliases: Weights = {}
        if torch.is_grad_enabled() and (trained := _trained(self._own)):
            self._trained = trained
            self._balancer.hold_accumulation(trained)
            rows, *flat = _Replicated.apply(self, rows, *_flat(trained))
            aliases = self._by_kind(flat) if flat else {}
        if not self._used:
            return rows, probs
        (rows, borrowed), (probs, borrowed_probs) = (
            rows.split(self._sizes),
            probs.split(self._sizes),
        )
        if self._balancer.config.fine_grained_activation_offloading:
            borrowed = borrowed.clone()  # the own experts will free the storage of their rows
        self._borrowed = (aliases, borrowed, borrowed_probs)
        return rows, probs

    def join(self, results: Tensor) -> Tensor:
        """The own experts' results, followed by the replicas'."""
        if self._borrowed:
            (aliases, rows, probs), self._borrowed = self._borrowed, None
            results = torch.cat([results, self._replicas.run(aliases, rows, self._counts, probs)])
        return _in_backward(self._fill, results)

    def before_combine(self, results: Tensor) -> Tensor:
        return _in_backward(self._fetch, results)

    def aliases(self) -> list[Tensor]:
        """Of the slots. Each call has its own, so that layers do not add up their gradients."""
        slots = self._replicas.slots.weights
        kinds = self._trained if self._used else ()
        return [slot.detach().requires_grad_() for kind in kinds for slot in slots[kind]]

    def give_back(self, of_aliases: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        self._check_slots()
        spare = range(self._balancer.spare_experts)
        given = self._by_kind(of_aliases)
        gradients = {
            kind: [given[kind][slot] if slot in self._used else None for slot in spare]
            for kind in self._trained
        }
        for kind, each in gradients.items():
            if any(each[slot] is None for slot in self._used):
                raise hybrid_ep.HybridEPError(
                    f"A replica's {kind} got no gradient, though its expert is trained. Train "
                    "these experts without spare_experts."
                )
        return self._balancer.give_back(self._plan, self._trained, gradients)

    def _fetch(self) -> None:
        """Collective. In backward, the slots may still hold these weights: then on every rank."""
        if self._replicas.slots.holder is self._identity:
            return
        for kind, owners in self._own.items():
            each_part = zip(*map(parts, owners), strict=True)
            self._fetched[kind] = [hybrid_ep.replicate(part, self._plan) for part in each_part]

    def _fill(self) -> None:
        if fetched := self._fetched:
            self._fetched = {}
            for part in _flat(fetched):
                part.record_stream(torch.cuda.current_stream())
            self._replicas.slots.fill(fetched, self._used)
            self._replicas.slots.holder = self._identity
        self._check_slots()

    def _check_slots(self) -> None:
        if self._replicas.slots.holder is not self._identity:
            raise hybrid_ep.HybridEPError(
                "Another layer's experts ran in the middle of this layer's backward pass, and took "
                "the slots that they share. Run this schedule without spare_experts."
            )

    def _by_kind(self, flat: Any) -> dict[str, Any]:
        spare = self._balancer.spare_experts
        return {kind: flat[n * spare : (n + 1) * spare] for n, kind in enumerate(self._trained)}


class _Replicated(torch.autograd.Function):
    """Ties the slots to their owners' weights.

    The rows pass through it, so its backward comes after that of all the experts. The weights are
    its inputs, so DDP's hooks wait for it.
    """

    @staticmethod
    def forward(ctx: Any, batch: BalancedBatch, rows: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.batch = batch
        ctx.set_materialize_grads(False)
        return rows, *batch.aliases()

    @staticmethod
    def backward(ctx: Any, of_rows: Tensor, *of_aliases: Tensor | None) -> Any:
        return None, of_rows, *ctx.batch.give_back(of_aliases)


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, action: Callable[[], None], tensor: Tensor) -> Tensor:
        ctx.action = action
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ctx.action()
        return None, gradient


def _in_backward(action: Callable[[], None], tensor: Tensor) -> Tensor:
    """The action runs on this stream, when the tensor's gradient is ready."""
    return _InBackward.apply(action, tensor) if tensor.requires_grad else tensor


def _finish_gathering(experts: torch.nn.Module) -> None:
    """With overlap_param_gather, a weight is stale until its module is about to run."""
    if hasattr(utils, "ensure_params_ready"):  # from 0.20
        utils.ensure_params_ready(experts.parameters())
        return
    for module in experts.modules():
        for hook in module._forward_pre_hooks.values():
            if getattr(hook, "__module__", "").startswith("megatron.core.distributed"):
                hook(module, ())


def _trained(own: Weights) -> Weights:
    for kind, owners in own.items():
        if len({owner.requires_grad for owner in owners}) > 1:
            raise cannot_balance(f"a {kind} that is frozen in only some of the experts")
    return {kind: owners for kind, owners in own.items() if owners[0].requires_grad}


def _return_in_place(plan: hybrid_ep.Plan, trained: Weights, gradients: Gradients) -> None:
    for kind, owners in trained.items():
        sums: list[Any] = [getattr(owner, "main_grad", owner.grad) for owner in owners]
        _return(plan, gradients[kind], sums)


def _return(plan: hybrid_ep.Plan, gradients: list[Tensor | None], sums: list[Tensor]) -> None:
    stacked = sums[0].new_empty(len(gradients), *sums[0].shape)
    for slot, gradient in zip(stacked, gradients, strict=True):
        if gradient is not None:  # an unused slot is never read
            slot.copy_(gradient)
    hybrid_ep.return_gradients(stacked, plan, into=sums)


def _run_oldest(actions: deque[Callable[[], None]]) -> None:
    if actions:
        actions.popleft()()


def _wait_for(event: torch.cuda.Event, _: Tensor | None) -> None:
    torch.cuda.current_stream().wait_event(event)


def _flat(weights: Weights) -> list[Tensor]:
    return [weight for each in weights.values() for weight in each]
