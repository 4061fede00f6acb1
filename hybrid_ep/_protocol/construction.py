"""Building a buffer: agreeing on its config, finding its nodes, and starting its back end."""

import contextlib
import warnings
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from .._core.config import TRANSPORTS, Config
from .._core.errors import HybridEPError, PeerTimeout
from .._core.limits import MAX_EXPERTS
from .._transport.rendezvous import Rendezvous
from .._transport.topology import Nodes, Survey
from .._transport.windows import Windows
from .backend import Backend, find_backend
from .exchange import Exchange

_EQUAL = (
    *("hidden_size", "num_experts", "spare_experts", "dtype"),
    *("device", "ranks_per_node", "transport"),
)
_LARGEST = ("top_k", "max_tokens")


def construct(group: dist.ProcessGroup | None, config: Config) -> tuple[Exchange, Nodes]:
    backend_type = find_backend(config.device)
    rendezvous = Rendezvous(group, config.timeout)
    try:
        exchange, nodes = _start(backend_type, config, rendezvous)
        rendezvous.exit_barrier()
    except BaseException as error:
        with contextlib.closing(rendezvous):
            if not isinstance(error, ValueError | HybridEPError):
                rendezvous.leave()
            elif not isinstance(error, PeerTimeout):
                rendezvous.exit_barrier()
        raise
    if nodes.is_slow and config.rank == 0:
        warnings.warn(f"hybrid-ep will be slow. {nodes.finding}", RuntimeWarning, stacklevel=3)
    return exchange, nodes


def _start(
    backend_type: type[Backend], config: Config, rendezvous: Rendezvous
) -> tuple[Exchange, Nodes]:
    """Collective. Raises on every rank or on none."""
    memory = rendezvous.build(lambda: backend_type.open_memory(config.device))
    with contextlib.closing(Survey(memory, rendezvous, config.ranks_per_node)) as survey:
        offer = rendezvous.build(survey.offer)
        gpu = backend_type.identify_gpu(config.device)
        group = rendezvous.all_gather([_settings(config), offer, gpu], "Buffer()")
        settings, offers, gpus = map(list, zip(*group, strict=True))
        config = _agree(replace(config, members=rendezvous.members), settings)
        nodes = survey.find_nodes(offers)
    sharing = gpus.count(gpu) if gpu else 1
    config = replace(config, nodes=config.ranks // nodes.size, ranks_on_gpu=sharing)
    if config.nodes > 1:
        _check_transport(config)
    backend = rendezvous.build(
        lambda: backend_type(config, Windows(memory, nodes.size, fabric=nodes.fabric))
    )
    return Exchange(config, rendezvous, backend), nodes


def _check_transport(config: Config) -> None:
    if config.transport not in TRANSPORTS[config.device.type]:
        needs = "the CPU back end" if config.device.type == "cuda" else "GPUs"
        raise HybridEPError(
            f'transport="{config.transport}" needs {needs}, but this buffer of {config.nodes} '
            f"nodes is on {config.device}. Leave transport out, or choose another device."
        )


def _settings(config: Config) -> list[Any]:
    in_words = {"dtype": str(config.dtype), "device": config.device.type}
    return [in_words.get(name, getattr(config, name)) for name in _EQUAL + _LARGEST]


def _agree(config: Config, group: list[list[Any]]) -> Config:
    values = dict(zip(_EQUAL + _LARGEST, zip(*group, strict=True), strict=True))
    for name in _EQUAL:
        if found := config.members.disagreement(values[name]):
            raise ValueError(f"{name} must be the same on every rank, but is {found}.")
    if config.num_experts % config.ranks:
        raise ValueError(
            f"num_experts ({config.num_experts}) must be a multiple of the group's size "
            f"({config.ranks})."
        )
    if config.num_experts + config.ranks * config.spare_experts > MAX_EXPERTS:
        raise ValueError(
            f"{config.num_experts:,} experts and {config.ranks} ranks x spare_experts "
            f"{config.spare_experts:,} is past the limit of {MAX_EXPERTS:,} in all."
        )
    return replace(config, **{name: max(values[name]) for name in _LARGEST})
