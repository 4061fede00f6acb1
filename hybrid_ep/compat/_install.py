"""Puts our classes where DeepEP's callers import them from."""

from __future__ import annotations

import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from .._errors import HybridEPError
from ._buffer import Buffer
from ._config import Config, HybridEpConfigInstance
from ._hybrid import HybridEPBuffer
from ._streams import EventHandle, EventOverlap

_EVENTS = {"EventHandle": EventHandle, "EventOverlap": EventOverlap}
_PROBED = {"HybridEpConfigInstance": HybridEpConfigInstance}
_CLASSES = {"Buffer": Buffer, "Config": Config, "HybridEPBuffer": HybridEPBuffer}
_MODULES: dict[str, dict[str, object]] = {
    "deep_ep": {**_CLASSES, **_EVENTS, **_PROBED, "topk_idx_t": torch.int64},
    "deep_ep.utils": {**_EVENTS},
    "hybrid_ep_cpp": {**_PROBED},
}
_ORIGIN = "hybrid_ep.compat"
_MEGATRONS_IMPORTER = "megatron.core.transformer.moe.fused_a2a"


def install() -> None:
    """Makes `import deep_ep` give DeepEP's classes on top of hybrid-ep, in this process.

    Call it before anything imports `deep_ep`, as Megatron does. It may be repeated.
    """
    loaded = {name: module for name in _MODULES if (module := sys.modules.get(name)) is not None}
    for name, module in loaded.items():
        if getattr(getattr(module, "__spec__", None), "origin", None) != _ORIGIN:
            raise HybridEPError(
                f"Another {name} is already imported: {module!r}. Call "
                "hybrid_ep.compat.install() before anything imports it."
            )
    if len(loaded) == len(_MODULES):
        return
    if _MEGATRONS_IMPORTER in sys.modules:
        warnings.warn(
            "Megatron has already looked for DeepEP, and will go on saying that it is not "
            "installed. Call hybrid_ep.compat.install() before importing Megatron.",
            RuntimeWarning,
            stacklevel=2,
        )
    for name, members in _MODULES.items():
        sys.modules[name] = module = ModuleType(name, "DeepEP's interface, on top of hybrid-ep.")
        # `importlib.util.find_spec` raises for a module that has none.
        module.__spec__ = ModuleSpec(name, None, origin=_ORIGIN)
        vars(module).update(members)
    vars(sys.modules["deep_ep"]).update(__path__=[], utils=sys.modules["deep_ep.utils"])
