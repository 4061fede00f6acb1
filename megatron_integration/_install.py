"""Makes `hybrid_ep` a dispatcher type that Megatron accepts.

Megatron has no plug-in hook, and some twenty places test the dispatcher's name to decide such
things as which tensors backward still needs. So `hybrid_ep` is an alias: by the time Megatron
looks, the config says `flex` with backend `hybridep`, whose behaviour we share.
"""

import argparse
import functools
import importlib
import importlib.util
import inspect
import warnings
from types import ModuleType
from typing import Any

from hybrid_ep import HybridEPError

from . import _options, _reports, _restarts, _transformer_engine

OLDEST, NEWEST = 16, 21  # the supported releases of megatron-core are 0.16 to 0.21
_NAME = "hybrid_ep"
_MOE = "megatron.core.transformer.moe"


def install(
    *,
    fp8: bool | None = None,
    fp8_dispatch: bool | None = None,
    min_replica_rows: int | None = None,
    ranks_per_node: int | None = None,
    report_every: int | None = None,
    spare_experts: int | None = None,
    timeout: float | None = None,
    transport: str | None = None,
) -> None:
    """Lets `moe_token_dispatcher_type` be "hybrid_ep", in configs and on the command line.

    Call it before the config is made; it may be called again. From then on `flex` with backend
    `hybridep` runs on hybrid-ep too, and every other dispatcher behaves as before.

    None leaves an option as it is. All but `report_every` hold for layers built from now on.

    Args:
        fp8: Whether tokens, and the gradients of the layers' outputs, travel as FP8 with the
            scales of the model's recipe. At first they do not.
        fp8_dispatch: Whether tokens otherwise travel as with `dispatch(fp8=True)`.
        min_replica_rows: The fewest rows for which an expert is copied to a spare slot. At first
            each layer chooses it from the size of its experts.
        ranks_per_node: The buffer's. At first it is NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN, if
            the environment has that.
        report_every: Training steps between summaries of who keeps the others waiting. At first
            it is 0, which is never.
        spare_experts: Slots on each rank for copies of its node's hottest experts. At first there
            are none, or 2 where the config has `moe_virtual_expert_load_balance`.
        timeout: Seconds to wait for a peer. At first it is the `distributed_timeout_minutes` that
            Megatron's groups are given after this call, or else 600.
        transport: The buffer's, between nodes.
    """
    options = _options.current.changed(
        fp8=fp8,
        fp8_dispatch=fp8_dispatch,
        min_replica_rows=min_replica_rows,
        ranks_per_node=ranks_per_node,
        report_every=report_every,
        spare_experts=spare_experts,
        timeout=timeout,
        transport=transport,
    )
    _transformer_engine.hide_if_unusable()
    # Everything is looked up before anything is changed, so a failure leaves Megatron as it was.
    config_type = _require("megatron.core.transformer", "TransformerConfig").TransformerConfig
    for field in ("__post_init__", "moe_token_dispatcher_type", "moe_flex_dispatcher_backend"):
        if not hasattr(config_type, field):
            raise _unsupported(f"TransformerConfig has no {field}")
    moe_layer = _require(f"{_MOE}.moe_layer", "MoEFlexTokenDispatcher", "MoELayer")
    moe_utils = _require(f"{_MOE}.moe_utils", "get_align_size_for_quantization")
    bases = ("MoETokenDispatcher", "MoEFlexTokenDispatcher", "_HybridEPManager")
    _require(f"{_MOE}.token_dispatcher", *bases)
    parallel_state = _require("megatron.core.parallel_state", "initialize_model_parallel")
    release = _require("megatron.core.package_info", "MAJOR", "MINOR")
    if report_every and not importlib.util.find_spec("megatron.bridge"):
        _require(_reports.MEGATRON_LM, "train_step")
    arguments = _training_arguments()
    from ._dispatcher import FlexTokenDispatcher

    _options.current = options
    _reports.watch_training_loops()
    _restarts.abort_with_nccl()
    if moe_layer.MoEFlexTokenDispatcher is FlexTokenDispatcher:
        return
    if (release.MAJOR, release.MINOR) > (0, NEWEST):
        warnings.warn(
            f"megatron-core {release.MAJOR}.{release.MINOR} is newer than 0.{NEWEST}, the last "
            "that hybrid-ep was tested with. Compare a few steps' loss with alltoall's.",
            stacklevel=2,
        )
    if arguments:
        _offer_on_the_command_line(arguments)
    _resolve_the_alias(config_type)
    _follow_the_groups_timeout(parallel_state)
    _show_dispatchers_their_layers(moe_layer.MoELayer)
    vars(moe_layer)["MoEFlexTokenDispatcher"] = FlexTokenDispatcher
    # Without Transformer Engine, the router of 0.16 uses this name but never defines it.
    vars(moe_utils).setdefault("te_general_gemm", None)


def _resolve_the_alias(config_type: Any) -> None:
    from ._manager import WIRE_TYPES
    from ._refusals import refuse_settings

    validate = config_type.__post_init__

    @functools.wraps(validate)
    def resolve_then_validate(config: Any) -> None:
        # Every rank makes a config, and by then it has imported its trainer.
        _reports.watch_training_loops()
        if is_ours := _choose_our_backend(config):
            _options.take_over_balancing(config)
        if config.moe_token_dispatcher_type == _NAME:
            # Before Megatron asks for whatever else they need, or builds no dispatcher at all.
            refuse_settings(config)
            config.moe_token_dispatcher_type = "flex"
        if is_ours and getattr(config, "sequence_packing_scheduler", None):
            # Megatron insists on it. We pad nothing, and only a rank capacity looks at it.
            config.moe_hybridep_pad_uneven_dispatch_inputs = True
        # Megatron would refuse these for any backend but ncclep.
        hidden = {n: getattr(config, n) for n in WIRE_TYPES if is_ours and hasattr(config, n)}
        vars(config).update(dict.fromkeys(hidden, "bf16"))
        try:
            validate(config)
        finally:
            vars(config).update(hidden)

    config_type.__post_init__ = resolve_then_validate


def _choose_our_backend(settings: Any) -> bool:
    """If a config or the parsed arguments ask for us. Returns whether they do."""
    kind, backend = settings.moe_token_dispatcher_type, settings.moe_flex_dispatcher_backend
    if kind != _NAME and (kind, backend) != ("flex", "hybridep"):
        return False
    overridden = ["moe_enable_deepep"] if getattr(settings, "moe_enable_deepep", False) else []
    if backend not in ("hybridep", "deepep", None):  # the last two are defaults
        overridden.append(f"moe_flex_dispatcher_backend={backend!r}")
    if overridden:
        chosen = "moe_token_dispatcher_type" if kind == _NAME else "moe_flex_dispatcher_backend"
        warnings.warn(
            f"{chosen}={getattr(settings, chosen)!r} overrides {' and '.join(overridden)}: "
            "hybrid-ep moves the tokens. Take one or the other out of the recipe.",
            stacklevel=3,
        )
    settings.moe_enable_deepep, settings.moe_flex_dispatcher_backend = False, "hybridep"
    return True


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
        parse = parser.parse_known_args  # which parse_args calls

        def parse_and_choose(*args: Any, **kwargs: Any) -> Any:
            """So that Megatron's dump of its arguments names the backend that runs."""
            known, unknown = parse(*args, **kwargs)
            _choose_our_backend(known)
            return known, unknown

        vars(parser)["parse_known_args"] = parse_and_choose
        return parser

    vars(arguments)["add_megatron_arguments"] = add_arguments_and_choice


def _follow_the_groups_timeout(parallel_state: ModuleType) -> None:
    """Torch has no public way to read a group's timeout, so it is noted as they are made."""
    initialize = parallel_state.initialize_model_parallel

    @functools.wraps(initialize)
    def note_then_initialize(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(initialize).bind(*args, **kwargs).arguments
        if minutes := given.get("distributed_timeout_minutes"):
            _options.current = _options.current.changed(group_timeout=60.0 * minutes)
        return initialize(*args, **kwargs)

    vars(parallel_state)["initialize_model_parallel"] = note_then_initialize


def _show_dispatchers_their_layers(layer_type: Any) -> None:
    """Balancing needs the experts, which a layer builds after its dispatcher."""
    from ._dispatcher import HybridEPTokenDispatcher

    build = layer_type.__init__

    @functools.wraps(build)
    def build_then_show(layer: Any, *args: Any, **kwargs: Any) -> None:
        build(layer, *args, **kwargs)
        if isinstance(layer.token_dispatcher, HybridEPTokenDispatcher):
            layer.token_dispatcher._balance(layer)

    layer_type.__init__ = build_then_show


def _training_arguments() -> ModuleType | None:
    """None if there is only the core: 0.16's wheel, or training code that lacks a dependency."""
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
        f"are 0.{OLDEST} to 0.{NEWEST}."
    )
