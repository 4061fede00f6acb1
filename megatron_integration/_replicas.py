"""The module that runs a rank's replicas, and the slots that hold their weights.

It is a second instance of the layer's own experts, which no model, optimizer or checkpoint knows.
So the layer's own experts stay as Megatron built them.
"""

import copy
import re
from typing import Any, cast
from weakref import WeakValueDictionary

import torch
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from torch import Tensor

from . import _transformer_engine

# For each kind of parameter, such as "linear_fc1.weight", one for each expert.
Weights = dict[str, list[Tensor]]

_GROUPED = re.compile(r"(linear_fc[12]\.(?:weight|bias))\d+")
_SEQUENTIAL = re.compile(r"local_experts\.\d+\.(linear_fc[12]\.(?:weight|bias))")
# Replicas draw no random numbers, cache no weights, and give their gradients to autograd at once.
_SETTINGS = {
    "perform_initialization": False,
    "use_cpu_initialization": False,
    "init_model_with_meta_device": False,
    "disable_parameter_transpose_cache": True,
    "gradient_accumulation_fusion": False,
    "delay_wgrad_compute": False,
    "overlap_dispatch_backward_with_experts_wgrad": False,
    "fine_grained_activation_offloading": False,
}


class Slots:
    """One set of replicas' weights, for all of a group's layers that have experts of this shape.

    Autograd saves aliases of them. They are filled behind its back, and filled with the same values
    again before backward reads them.
    """

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.holder: object = None  # stands for the layer and micro-batch that filled them last

    def fill(self, fetched: dict[str, list[Tensor]], used: list[int]) -> None:
        """`fetched` has what `replicate` made of each of a weight's `parts`."""
        for kind, slots in self.weights.items():
            for index in used:
                slot, given = slots[index], [part[index] for part in fetched[kind]]
                if _transformer_engine.is_quantised(slot):
                    _transformer_engine.fill_quantised(slot, given)
                else:
                    slot.data.copy_(given[0])


_SLOTS: WeakValueDictionary[tuple[Any, ...], Slots] = WeakValueDictionary()


class Blueprint:
    """How a layer's experts were built. Replicas come later, when type and device are known."""

    def __init__(self, layer: Any, groups: Any, count: int) -> None:
        self.build, self.groups, self.count = layer.submodules.experts, groups, count
        self.group = layer.token_dispatcher.tp_ep_group
        # Training adds methods of the whole model to the config, which `SequentialMLP` deep-copies.
        self.config = copy.copy(layer.config)


class Replicas:
    def __init__(self, blueprint: Blueprint, own: Weights, in_fp8: bool) -> None:
        """With `in_fp8` the slots are FP8, or Transformer Engine would keep a copy for backward."""
        build, groups, count = blueprint.build, blueprint.groups, blueprint.count
        config = copy.copy(blueprint.config)
        vars(config).update(_SETTINGS, params_dtype=next(iter(own.values()))[0].dtype)
        with torch.inference_mode(False), _transformer_engine.weights_in_fp8(config, in_fp8):
            if isinstance(build, ModuleSpec):
                self._module = build_module(build, count, config, pg_collection=groups)
            else:
                self._module = build(count, config, pg_collection=groups)
            self._module.requires_grad_(False)
        self._classes = set(map(type, self._module.modules()))
        self._names = _names_by_kind(self._module)
        weights = weights_of(self._module)
        self._shapes = _shapes(weights)
        key = (id(blueprint.group), count, in_fp8, *self._shapes)
        self.slots = _SLOTS.setdefault(key, Slots(weights))
        for kind, names in self._names.items():
            for name, slot in zip(names, self.slots.weights[kind], strict=True):
                path, _, attribute = name.rpartition(".")
                setattr(self._module.get_submodule(path), attribute, slot)

    def check(self, experts: torch.nn.Module, own: Weights) -> None:
        """A replica must compute what its expert does."""
        if others := set(map(type, experts.modules())) - self._classes:
            names = ", ".join(sorted(kind.__name__ for kind in others))
            raise cannot_balance(f"experts that were given {names} after they were built")
        if _shapes(own) != self._shapes:
            raise cannot_balance(
                f"experts that were built as {self._shapes}, but are {_shapes(own)}"
            )

    def run(self, aliases: Weights, rows: Tensor, counts: Tensor, probs: Tensor) -> Tensor:
        """`aliases` stand in for the slots whose gradients are wanted."""
        named = {
            name: alias
            for kind, each in aliases.items()
            for name, alias in zip(self._names[kind], each, strict=True)
        }
        arguments = (rows, counts, probs)
        results = torch.func.functional_call(self._module, named, arguments, tie_weights=False)
        return cast(Tensor, results[0])  # the second is a bias, which experts have already added


def weights_of(experts: torch.nn.Module) -> Weights:
    weights: Weights = {}
    for name, weight in experts.named_parameters():
        weights.setdefault(_kind(name), []).append(weight)
    return weights


def parts(weight: Tensor) -> list[Tensor]:
    """The plain tensors in which it travels."""
    if _transformer_engine.is_quantised(weight):
        return _transformer_engine.values_and_scales(weight)
    return [weight.detach()]


def cannot_balance(what: str, reason: str = "") -> ValueError:
    return ValueError(
        f"Spare experts cannot serve {what}{reason and ': '}{reason}. Do without it, or without "
        "spare_experts and moe_virtual_expert_load_balance."
    )


def _names_by_kind(experts: torch.nn.Module) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, _ in experts.named_parameters():
        names.setdefault(_kind(name), []).append(name)
    return names


def _kind(name: str) -> str:
    if match := _GROUPED.fullmatch(name) or _SEQUENTIAL.fullmatch(name):
        return match[1]
    raise cannot_balance(f"the experts' parameter {name}", "it is not one expert's weight or bias")


def _shapes(weights: Weights) -> list[tuple[Any, ...]]:
    firsts = ((kind, each[0]) for kind, each in weights.items())
    return [(kind, tuple(first.shape), first.dtype, first.device) for kind, first in firsts]
