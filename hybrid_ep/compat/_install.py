"""Puts our classes where DeepEP's callers import them from."""

import os
import sys
import warnings
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import torch

from .. import HybridEPError
from . import _checks as checks
from ._buffer import Buffer, Config
from ._cache import TIMEOUT, TRANSPORT
from ._elastic import ElasticBuffer, get_logical_domain_size, get_physical_domain_size, refusal
from ._ep_handle import EPHandle
from ._hybrid import HybridEPBuffer, HybridEpConfigInstance, indices_to_map
from ._streams import EventHandle, EventOverlap

_EVENTS = {"EventHandle": EventHandle, "EventOverlap": EventOverlap}
_PROBED = {"HybridEpConfigInstance": HybridEpConfigInstance}
_CLASSES = {"Buffer": Buffer, "Config": Config, "HybridEPBuffer": HybridEPBuffer}
_V2 = {
    "ElasticBuffer": ElasticBuffer,
    "EPBuffer": ElasticBuffer,
    "EPHandle": EPHandle,
    "get_logical_domain_size": get_logical_domain_size,
    "get_physical_domain_size": get_physical_domain_size,
}
# Classes, so that annotations and `isinstance` can name them.
_REFUSED = {
    name: type(name, (), {"__init__": refusal(name)})
    for name in ("BucketBuffer", "BucketSession", "BufferAllocator", "EngramBuffer", "PPBuffer")
}
_MODULES: dict[str, dict[str, object]] = {
    "deep_ep": {**_CLASSES, **_V2, **_REFUSED, **_EVENTS, **_PROBED, "topk_idx_t": torch.int64},
    "deep_ep.hybrid_ep_buffer": {
        "HybridEPBuffer": HybridEPBuffer,
        "indices_to_map": indices_to_map,
    },
    "deep_ep.utils": {**_EVENTS},
    "hybrid_ep_cpp": {**_PROBED},
}
_TRANSPORTS = ("nccl", "gin", "gloo")
_ORIGIN = "hybrid_ep.compat"
_FOR_SPAWNED = str(Path(__file__).with_name("_spawned"))
_MEGATRONS_IMPORTER = "megatron.core.transformer.moe.fused_a2a"


def install(*, timeout: float | None = None, transport: str | None = None) -> None:
    """Makes `import deep_ep` give DeepEP's classes on top of hybrid-ep.

    Call it before anything imports `deep_ep`, as Megatron does. It may be repeated, and also holds
    in processes that `multiprocessing` starts from this one.

    Args:
        timeout: Seconds to wait for a peer, in buffers that are made from now on.
        transport: Theirs between nodes. None leaves either as an earlier call has set it.
    """
    settings = {}
    if timeout is not None:
        settings[TIMEOUT] = repr(checks.seconds("timeout", timeout))
    if transport is not None:
        if transport not in _TRANSPORTS:
            raise ValueError(f"transport must be None or one of {_TRANSPORTS}, not {transport!r}.")
        settings[TRANSPORT] = transport
    loaded = {name: module for name in _MODULES if (module := sys.modules.get(name)) is not None}
    for name, module in loaded.items():
        if getattr(getattr(module, "__spec__", None), "origin", None) != _ORIGIN:
            raise HybridEPError(
                f"Another {name} is already imported: {module!r}. Call "
                "hybrid_ep.compat.install() before anything imports it."
            )
    os.environ.update(settings)
    if len(loaded) == len(_MODULES):
        return
    if _MEGATRONS_IMPORTER in sys.modules:
        warnings.warn(
            "Megatron has already looked for DeepEP, and will go on saying that it is not "
            "installed. Call hybrid_ep.compat.install() before importing Megatron.",
            RuntimeWarning,
            stacklevel=2,
        )
    if _FOR_SPAWNED not in sys.path:
        sys.path.insert(0, _FOR_SPAWNED)
    for name, members in _MODULES.items():
        sys.modules[name] = module = ModuleType(name, "DeepEP's interface, on top of hybrid-ep.")
        # `importlib.util.find_spec` raises for a module that has none.
        module.__spec__ = ModuleSpec(name, None, origin=_ORIGIN)
        vars(module).update(members)
        parent, _, child = name.rpartition(".")
        if parent:
            vars(sys.modules[parent]).update({"__path__": [], child: module})
