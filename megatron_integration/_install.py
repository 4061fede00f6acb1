"""Makes `hybrid_ep` a dispatcher type that Megatron accepts.

Megatron has no plug-in hook, and some twenty places test the dispatcher's name to decide such
things as which tensors backward still needs. So `hybrid_ep` is an alias: by the time Megatron
looks, the config says `flex` with backend `hybridep`, whose behaviour we share.
"""

import argparse
import functools
import importlib
import math
import sys
from numbers import Integral, Real
from types import ModuleType
from typing import Any

from hybrid_ep import HybridEPError

from . import _reports, _restarts, _transformer_engine

_NAME = "hybrid_ep"
_TRAINING = "megatron.training.training"
_MOE = "megatron.core.transformer.moe"


def install(
    *,
    fp8_dispatch: bool | None = None,
    report_every: int | None = None,
    timeout: float | None = None,
) -> None:
    """Lets `moe_token_dispatcher_type` be "hybrid_ep", in configs and on the command line.

    Call it before the config is made; it may be called again. From then on `flex` with backend
    `hybridep` runs on hybrid-ep too, and every other dispatcher behaves as before.

    Args:
        fp8_dispatch: Whether layers built from now on send their tokens as FP8.
        report_every: Steps of `megatron.training` between summaries of who keeps the others
            waiting, or 0 for never.
        timeout: Seconds that layers built from now on wait for a peer.

    None leaves an option as it is. At first they are off, never and 600.
    """
    if not isinstance(fp8_dispatch, bool | None):
        raise TypeError(f"fp8_dispatch must be True, False or None, not {fp8_dispatch!r}.")
    if isinstance(report_every, bool) or not isinstance(report_every, Integral | None):
        raise TypeError(f"report_every must be an integer, not {report_every!r}.")
    if isinstance(timeout, bool) or not isinstance(timeout, Real | None):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}.")
    if report_every is not None and report_every < 0:
        raise ValueError(f"report_every must be at least 0, not {report_every}.")
    if timeout is not None and not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be positive and finite, not {timeout}.")
    _transformer_engine.hide_if_unusable()
    # Everything is looked up before anything is changed, so a failure leaves Megatron as it was.
    config_type = _require("megatron.core.transformer", "TransformerConfig").TransformerConfig
    for field in ("__post_init__", "moe_token_dispatcher_type", "moe_flex_dispatcher_backend"):
        if not hasattr(config_type, field):
            raise _unsupported(f"TransformerConfig has no {field}")
    moe_layer = _require(f"{_MOE}.moe_layer", "MoEFlexTokenDispatcher")
    moe_utils = _require(f"{_MOE}.moe_utils", "get_align_size_for_quantization")
    _require(f"{_MOE}.token_dispatcher", "MoETokenDispatcher", "MoEFlexTokenDispatcher")
    training = _require(_TRAINING, "train_step") if report_every else None
    from ._dispatcher import FlexTokenDispatcher, HybridEPTokenDispatcher

    if report_every is not None and (training := training or sys.modules.get(_TRAINING)):
        _reports.report_every(report_every, training)
    _restarts.abort_with_nccl()
    if fp8_dispatch is not None:
        HybridEPTokenDispatcher._fp8_dispatch = fp8_dispatch
    if timeout is not None:
        HybridEPTokenDispatcher._timeout = timeout
    if moe_layer.MoEFlexTokenDispatcher is FlexTokenDispatcher:
        return
    if arguments := _training_arguments():
        _offer_on_the_command_line(arguments)
    _resolve_the_alias(config_type)
    vars(moe_layer)["MoEFlexTokenDispatcher"] = FlexTokenDispatcher
    # Without Transformer Engine, the router of 0.16.1 uses this name but never defines it.
    vars(moe_utils).setdefault("te_general_gemm", None)


def _resolve_the_alias(config_type: Any) -> None:
    from ._refusals import refuse_settings

    validate = config_type.__post_init__

    @functools.wraps(validate)
    def resolve_then_validate(config: Any) -> None:
        if config.moe_token_dispatcher_type == _NAME:
            # Before Megatron asks for whatever else they need, or builds no dispatcher at all.
            refuse_settings(config)
            config.moe_token_dispatcher_type = "flex"
            config.moe_flex_dispatcher_backend = "hybridep"
        chosen = (config.moe_token_dispatcher_type, config.moe_flex_dispatcher_backend)
        if chosen == ("flex", "hybridep") and getattr(config, "sequence_packing_scheduler", None):
            # Megatron insists on it. We pad nothing, and only a rank capacity looks at it.
            config.moe_hybridep_pad_uneven_dispatch_inputs = True
        validate(config)

    config_type.__post_init__ = resolve_then_validate


def _offer_on_the_command_line(arguments: ModuleType) -> None:
    add_arguments = arguments.add_megatron_arguments

    @functools.wraps(add_arguments)
    def add_arguments_and_choice(*args: Any, **kwargs: Any) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = add_arguments(*args, **kwargs)
        action = parser._option_string_actions.get("--moe-token-dispatcher-type")
        if action is None:
            raise _unsupported("there is no --moe-token-dispatcher-type")
        if action.choices is not None:
            action.choices = [*action.choices, _NAME]
        return parser

    vars(arguments)["add_megatron_arguments"] = add_arguments_and_choice


def _training_arguments() -> ModuleType | None:
    """None if there is only the core: 0.16.1's wheel, or training code that lacks a dependency."""
    try:
        importlib.import_module("megatron.training.arguments")
    except ImportError:
        return None
    return _require("megatron.training.arguments", "add_megatron_arguments")


def _require(module_name: str, *names: str) -> ModuleType:
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise _unsupported(f"{module_name} cannot be imported ({error})") from error
    for name in names:
        if not hasattr(module, name):
            raise _unsupported(f"{module_name} has no {name}")
    return module


def _unsupported(problem: str) -> HybridEPError:
    return HybridEPError(
        f"Cannot put hybrid-ep into Megatron: {problem}. The supported versions of megatron-core "
        "are 0.16.1 and 0.21."
    )
