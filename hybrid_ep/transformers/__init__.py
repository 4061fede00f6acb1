"""Expert parallelism for Hugging Face transformers. Importing this changes nothing."""

from functools import partial
from typing import Any

from .. import HybridEPError

__all__ = ["install"]


def install(*, timeout: float | None = None, transport: str | None = None) -> None:
    """Registers `ep_implementation="hybrid_ep"`. Call it before the model is loaded.

    Args:
        timeout: Seconds to wait for a peer, in models that are loaded from now on.
        transport: Theirs between nodes. Both are as for `Buffer`, and None is its default.
    """
    try:
        from transformers.distributed.expert_parallel import EPImplementationInterface
    except ImportError as error:
        raise HybridEPError(
            f"This needs a transformers that has ep_implementation, such as 5.27: {error}."
        ) from error
    from ._experts import HybridEP

    given: dict[str, Any] = {"timeout": timeout, "transport": transport}
    settings = {name: value for name, value in given.items() if value is not None}
    EPImplementationInterface.register("hybrid_ep", partial(HybridEP, **settings))
