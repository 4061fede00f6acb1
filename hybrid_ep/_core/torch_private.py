"""Every private name of torch that we use. None has a public form that does the same as quickly.

A name that torch drops is listed in `MISSING`, which a test holds empty, and its fallback takes
over. Most are bound here without a wrapper, since every operation calls them.
"""

import contextlib
import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

MISSING: list[str] = []


def _find(path: str, fallback: Any) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        MISSING.append(path)
        return fallback


# The way past torch's dispatcher that compiled graphs take. It halves the time of an allocation,
# of which a static plan makes five.
empty_on_current_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _find(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
# A CPU build lacks these two. The public stream takes as long to build as a launch.
current_gpu: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)
current_stream_handle: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)

# Without these, selective checkpointing sees the torch operations inside ours.
count_dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", lambda: 0)
without_dispatch_modes: Callable[[], Any] = _find(
    "_C._DisableTorchDispatch", contextlib.nullcontext
)

# There is a getter too, but torch 2.6's returns a reference that it does not own.
_swap_frame_compiler: Callable[[Any], Any] = _find(
    "_C._dynamo.eval_frame.set_eval_frame", lambda _: None
)


def is_under_compiler() -> bool:
    """Also in a frame that it has given up on, since it would still compile those below."""
    if torch.compiler.is_compiling():
        return True
    compiler = _swap_frame_compiler(None)
    _swap_frame_compiler(compiler)
    return bool(compiler)


is_profiling: Callable[[], bool] = _find("autograd._profiler_enabled", lambda: True)
profiler_range: Callable[[str], Any] = _find(
    "_C._profiler._RecordFunctionFast", torch.profiler.record_function
)

is_lazy_zero: Callable[[Tensor], bool] = _find(
    "Tensor._is_zerotensor", lambda tensor: tensor.numel() > 0 and not tensor.data_ptr()
)

# -1 outside forward-mode differentiation. The fallback sends every call through autograd.
_find("autograd.forward_ad._current_level", None)
forward_ad_level: Callable[[], int] = functools.partial(
    getattr, torch.autograd.forward_ad, "_current_level", 0
)
is_functorch_active: Callable[[], bool] = _find("_C._are_functorch_transforms_active", lambda: True)


def direct_apply(function: Any) -> Any:
    """`Function.apply` without its Python wrapper, which serves only functorch."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


# The public form is missing from the oldest torch that we accept.
group_store: Callable[[dist.ProcessGroup], dist.Store] = _find(
    "distributed.distributed_c10d._get_process_group_store", lambda group: group.get_group_store()
)

# Two of `TCPStore`'s requests, from c10d/TCPStoreBackend.hpp: torch has no wait that can be called
# off. The store answers the second with one byte, once the key is there.
STORE_GREETING = struct.pack("=BI", 0, 0x3C85F7CE)


def store_wait_request(key: str) -> bytes:
    encoded = f"/{key}".encode()
    return struct.pack("=BQQ", 6, 1, len(encoded)) + encoded


# Holds the stream for so many cycles. Only the tools need it, to make a rank or a kernel late.
spin_gpu: Callable[[int], None] = _find("cuda._sleep", lambda _: None)
# For the benchmark, and None before torch 2.7.
keep_cublas_off_sms: Any = getattr(torch._C, "_set_sm_carveout_experimental", None)


def keep_in_order(custom_op: Any) -> None:
    """The compiler may neither move such operators past each other, nor drop one whose result is
    unused. There is no fallback: without this, compiling has to fail."""
    from torch._higher_order_ops import effects

    effects._register_effectful_op(custom_op._opoverload, effects._EffectType.ORDERED)


def register_tracing_rule(custom_op: Any, rule: Callable[..., Any]) -> None:
    """`rule` stands in for the two dispatch modes under which the compiler marks an operator for
    recomputation: that of a checkpoint's policy, and without a policy the tracer's own."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode
    from torch.utils.checkpoint import _CachingTorchDispatchMode

    for mode in (_CachingTorchDispatchMode, FunctionalTensorMode):
        custom_op.register_torch_dispatch(mode, rule)


def show_ordered_calls_to_policies() -> None:
    """A graph that is not lowered, as under `aot_eager`, runs an ordered operator in a wrapper, for
    which a selective checkpoint around the graph has no rule. This one takes the wrapper off."""
    from torch._higher_order_ops.effects import with_effects
    from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

    def unwrapped(mode: Any, token: Any, op: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        results = mode.__torch_dispatch__(op, (), args, kwargs)
        return (token, *results) if isinstance(results, tuple) else (token, results)

    for mode in (_CachingTorchDispatchMode, _CachedTorchDispatchMode):
        if mode not in with_effects.python_key_table:
            with_effects.py_impl(mode)(unwrapped)


def activation_memory_budget() -> float:
    return torch._functorch.config.activation_memory_budget


def empty_of_dynamic_length(length: int, device: torch.device) -> Tensor:
    """A tensor with no memory, whose length a compiled graph takes as an input. It is marked as by
    `maybe_mark_dynamic`, whose module takes seconds to import."""
    with without_dispatch_modes(), torch.inference_mode(False):
        tensor = torch.empty((length, 0), device=device)
    vars(tensor).update(_dynamo_weak_dynamic_indices={0}, _has_dynamo_dim_marking=True)
    return tensor


def cuda_graphs_need_fixed_sizes() -> bool:
    """Whether the user has told inductor to capture no graph with a symbol, or only listed ones."""
    from torch._inductor.config import triton

    listed = getattr(triton, "cudagraph_capture_sizes", None)  # not in the oldest torch
    return triton.cudagraph_skip_dynamic_graphs or listed is not None
