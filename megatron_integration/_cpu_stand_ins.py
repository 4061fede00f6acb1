"""Stand-ins for `torch.cuda`, so that stock Megatron runs on the CPU with gloo.

For debugging and tests. They change torch for the whole process, so they are applied only by the
launcher's `--cpu`.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import logging
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from . import _transformer_engine

_CPU = torch.device("cpu")
_FACTORIES = (
    "arange", "as_tensor", "empty", "empty_like", "eye", "full", "full_like", "ones", "ones_like",
    "rand", "randint", "randn", "tensor", "zeros", "zeros_like",
)  # fmt: skip
_NO_OPS = (
    "empty_cache", "manual_seed_all", "reset_peak_memory_stats", "set_device",
    "set_stream", "synchronize",
)  # fmt: skip
_ZEROS = (
    "device_memory_used", "max_memory_allocated", "max_memory_reserved", "memory_allocated",
    "memory_reserved",
)  # fmt: skip


def apply() -> None:
    # Megatron compiles its small fusions, which on the CPU takes minutes and gains nothing.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    _transformer_engine.hide_if_unusable()
    # While it is imported, Megatron must see no GPU, neither a real one nor the stand-in.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for module in ("megatron.core.models.gpt", "megatron.training"):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    _device()
    _streams()
    _random_state()
    _tensors()
    _collectives()


class _Inert:
    """A stream or an event. On the CPU, work is finished as soon as it is issued."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    record = synchronize = wait = wait_event = wait_stream = _nothing

    def record_event(self, *_: Any) -> _Inert:
        return _Inert()

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: Any) -> float:
        return 0.0


class _TorchOnTheCpu:
    def device(self, *_: Any) -> torch.device:
        return _CPU

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _always(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _patch(owner: Any, **replacements: Any) -> None:
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)


def _device() -> None:
    properties = SimpleNamespace(name="CPU", major=8, minor=0, total_memory=2**34)
    _patch(
        torch.cuda,
        is_available=_always(True),
        device_count=_always(1),
        current_device=_always(_CPU),
        get_device_properties=_always(properties),
        get_device_capability=_always((properties.major, properties.minor)),
        is_current_stream_capturing=_always(False),
        mem_get_info=_always((properties.total_memory,) * 2),
        memory_stats=_always(collections.defaultdict(int)),
        **dict.fromkeys(_NO_OPS, _always(None)),
        **dict.fromkeys(_ZEROS, _always(0)),
    )
    nothing, no_range = _always(None), _always(contextlib.nullcontext())
    _patch(torch.cuda.nvtx, range_push=nothing, range_pop=nothing, range=no_range)
    if memory := sys.modules.get("torch.accelerator.memory"):  # which older torch lacks
        _patch(memory, empty_host_cache=nothing)
    # 0.21's builds a device from the current one's index. The class itself cannot be patched.
    if rotary := sys.modules.get("megatron.core.models.common.embeddings.rotary_pos_embedding"):
        _patch(rotary, torch=_TorchOnTheCpu())


def _streams() -> None:
    stream = _always(_Inert())
    _patch(torch.cuda, Stream=_Inert, Event=_Inert, current_stream=stream, default_stream=stream)
    _patch(torch.cuda, stream=_always(contextlib.nullcontext()))
    _patch(torch.Tensor, record_stream=_always(None))


def _random_state() -> None:
    """Megatron keeps a random state for each kind of parallelism, and swaps them in the GPU's."""
    _patch(
        torch.cuda,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
        set_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
    )
    if random := sys.modules.get("megatron.core.tensor_parallel.random"):
        _patch(
            random,
            _get_cuda_rng_state=torch.cuda.get_rng_state,
            _set_cuda_rng_state=torch.cuda.set_rng_state,
        )
    # Here the GPU's generator is the CPU's, so this warning would follow every use.
    logger = logging.getLogger("megatron.core.tensor_parallel.random")
    logger.addFilter(lambda record: "CPU RNG state changed" not in record.getMessage())


def _on_cpu(value: Any) -> Any:
    named = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return _CPU if named else value


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("pin_memory", None)
        return function(*map(_on_cpu, args), **{k: _on_cpu(v) for k, v in kwargs.items()})

    return on_cpu


def _tensors() -> None:
    _patch(torch, **{name: _redirected(getattr(torch, name)) for name in _FACTORIES})
    type_of = torch.Tensor.type

    def same(self: Any, *_: Any, **__: Any) -> Any:
        return self

    def cuda_type(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The optimiser tells its parameters apart by these names."""
        result = type_of(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    _patch(torch.Tensor, cuda=same, pin_memory=same, to=_redirected(torch.Tensor.to))
    _patch(torch.Tensor, type=cuda_type)
    _patch(torch.nn.Module, cuda=same)


def _collectives() -> None:
    all_to_all: Callable[..., Any] = dist.all_to_all_single

    def with_list_splits(
        output: torch.Tensor,
        input: torch.Tensor,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Megatron passes numpy arrays, or tensors that it takes to be still on the GPU."""
        splits = (output_split_sizes, input_split_sizes)
        lists = [None if sizes is None else [int(size) for size in sizes] for sizes in splits]
        return all_to_all(output, input, *lists, **kwargs)

    def gather(outputs: list[torch.Tensor], part: torch.Tensor, group: Any = None) -> None:
        for source, output in enumerate(outputs):
            if source == dist.get_rank(group):
                output.detach().copy_(part.detach())
            dist.broadcast(output, group=group, group_src=source)

    def scatter(output: torch.Tensor, parts: list[torch.Tensor], group: Any = None) -> None:
        total = torch.cat(parts).detach()
        dist.all_reduce(total, group=group)
        output.detach().copy_(total.split([len(part) for part in parts])[dist.get_rank(group)])

    _patch(dist, all_to_all_single=with_list_splits)
    _patch(dist, all_gather=_even_or(dist.all_gather, gather))
    _patch(dist, reduce_scatter=_even_or(dist.reduce_scatter, scatter))


def _even_or(collective: Callable[..., Any], uneven: Callable[..., None]) -> Callable[..., Any]:
    """Expert tensor parallelism gathers and scatters parts of unequal size, which gloo refuses."""

    @functools.wraps(collective)
    def either(*args: Any, **kwargs: Any) -> Any:
        shapes = {part.shape for parts in args[:2] if isinstance(parts, list) for part in parts}
        return (uneven if len(shapes) > 1 else collective)(*args, **kwargs)

    return either
