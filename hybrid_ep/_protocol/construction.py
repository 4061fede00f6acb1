"""Building a buffer: agreeing on its config, finding its nodes, and starting its back end."""

import warnings
from dataclasses import replace

import torch.distributed as dist

from .._core.config import Config
from .._core.errors import HybridEPError, PeerTimeout, disagreement
from .._transport.rendezvous import Rendezvous
from .._transport.topology import Nodes, find_nodes
from .._transport.windows import Windows
from .backend import find_backend
from .exchange import Exchange


def construct(group: dist.ProcessGroup | None, config: Config) -> tuple[Exchange, Nodes]:
    backend_type = find_backend(config.device)
    rendezvous = Rendezvous(group, config.timeout)
    try:
        config = _agree(config, rendezvous)
        memory = rendezvous.build(lambda: backend_type.open_memory(config.device))
        nodes = find_nodes(memory, rendezvous, config.ranks_per_node)
        config = replace(config, nodes=config.ranks // nodes.size)
        backend = rendezvous.build(
            lambda: backend_type(config, Windows(memory, nodes.size, fabric=nodes.fabric)),
            undo=lambda backend: backend.windows.release(),
        )
        exchange = Exchange(config, rendezvous, backend)
    except (ValueError, HybridEPError) as error:
        if not isinstance(error, PeerTimeout):
            rendezvous.exit_barrier()
        raise
    rendezvous.exit_barrier()
    if nodes.is_slow and config.rank == 0:
        warnings.warn(f"hybrid-ep will be slow. {nodes.finding}", RuntimeWarning, stacklevel=3)
    return exchange, nodes


def _agree(config: Config, rendezvous: Rendezvous) -> Config:
    """Collective. Raises on every rank or on none."""
    equal = {
        "hidden_size": config.hidden_size,
        "num_experts": config.num_experts,
        "dtype": str(config.dtype),
        "device": config.device.type,
        "ranks_per_node": config.ranks_per_node,
    }
    largest = {"top_k": config.top_k, "max_tokens": config.max_tokens}
    group = rendezvous.all_gather(equal | largest, "Buffer()")
    for name in equal:
        if found := disagreement(theirs[name] for theirs in group):
            raise ValueError(f"{name} must be the same on every rank, but is {found}.")
    if config.num_experts % config.ranks:
        raise ValueError(
            f"num_experts ({config.num_experts}) must be a multiple of the group's size "
            f"({config.ranks})."
        )
    return replace(config, **{name: max(theirs[name] for theirs in group) for name in largest})
