"""What the adapter has to know of Transformer Engine, which may be absent or unusable."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def hide_if_unusable() -> None:
    """The bare wheel, which is all that the benchmark needs, raises RuntimeError on import, and
    Megatron expects only ImportError. A run that needs Transformer Engine still fails, later."""
    try:
        importlib.import_module("transformer_engine")
    except ImportError:
        pass
    except (RuntimeError, OSError) as error:
        warnings.warn(f"Treating Transformer Engine as absent: {error}", stacklevel=2)
        for name in [name for name in sys.modules if name.startswith("transformer_engine.")]:
            del sys.modules[name]
        sys.modules["transformer_engine"] = None  # type: ignore[assignment]


def keeps_this_layer_in_bf16(config: Any) -> bool:
    """During a forward pass. A dispatcher is not told its layer's number."""
    from megatron.core import fp8_utils

    if not (config.first_last_layers_bf16 and (config.fp8 or config.fp4) and fp8_utils.HAVE_TE):
        return False
    return not fp8_utils.FP8GlobalStateManager.is_fp8_enabled()


def computes_in_fp8(config: Any) -> bool:
    """During a forward pass."""
    from megatron.core import fp8_utils

    return bool(
        config.fp8 and fp8_utils.HAVE_TE and fp8_utils.FP8GlobalStateManager.is_fp8_enabled()
    )


@contextlib.contextmanager
def weights_in_fp8(config: Any, enabled: bool) -> Iterator[None]:
    """For building modules. With gradients on, a weight has the transpose that backward needs."""
    if not enabled:
        yield
        return
    from megatron.core.fp8_utils import get_fp8_recipe

    engine = importlib.import_module("transformer_engine.pytorch")
    initialising = getattr(engine, "quantized_model_init", None) or engine.fp8_model_init
    with torch.enable_grad(), initialising(enabled=True, recipe=get_fp8_recipe(config)):
        yield


def is_quantised(weight: Tensor) -> bool:
    return hasattr(weight, "quantize_")


def values_and_scales(weight: Any) -> list[Tensor]:
    """Of a blockwise FP8 weight. Its transpose follows from them."""
    metadata = weight.get_metadata()
    return [metadata["rowwise_data"], metadata["rowwise_scale_inv"]]


def fill_quantised(weight: Any, given: list[Tensor]) -> None:
    """In place, with its transpose: from a plain weight, or from another's `values_and_scales`."""
    if len(given) == 1:
        weight.quantize_(given[0])
        return
    for part, source in zip(values_and_scales(weight), given, strict=True):
        part.data.copy_(source)
    transposer()(weight)


def transposer() -> Any:
    """What rebuilds an FP8 weight's transpose after its values have changed. None if too old."""
    utils = sys.modules.get("transformer_engine.pytorch.tensor.utils")
    return getattr(utils, "post_all_gather_processing", None)


def splits_on_the_host(config: Any) -> bool:
    """Whether its grouped tensors fall back to a split of the rows, which must leave none over.

    It does that without a word, where cuBLASLt is too old for the GPU and the recipe.
    """
    from megatron.core.fp4_utils import get_fp4_recipe
    from megatron.core.fp8_utils import get_fp8_recipe

    module, question = "module", "is_module_grouped_tensor_path_supported"
    if uses_op_fuser := getattr(config, "use_transformer_engine_op_fuser", False):
        module, question = "ops.basic", "is_op_fuser_grouped_tensor_path_supported"
    supports = getattr(sys.modules.get(f"transformer_engine.pytorch.{module}"), question, None)
    if supports is None or not config.moe_grouped_gemm:
        return False
    if uses_op_fuser and (config.fp8 or config.fp4) and torch.cuda.get_device_capability() >= (10,):
        return False  # Blackwell's fused MLP does without cuBLASLt
    recipe = get_fp8_recipe(config) if config.fp8 else config.fp4 and get_fp4_recipe(config)
    if supports(recipe or None, config.params_dtype):
        return False
    warnings.warn(
        "Transformer Engine has no grouped-tensor GEMM for this GPU, recipe and cuBLASLt. So under "
        "moe_expert_rank_capacity_factor its experts wait for the host, compute the unused rows "
        "too, and cannot be captured. Install a newer cuBLASLt (on Hopper 13.4 for bf16, and 13.6 "
        "for blockwise FP8), or leave the factor out.",
        stacklevel=1,
    )
    return True
