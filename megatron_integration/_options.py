"""The adapter's options: what `install()` was told, and what holds where it was not."""

import dataclasses
import math
import os
from numbers import Integral, Real
from typing import Any

# Under an overlap: the fewest that fill an H100's NVLink in the scale model.
OVERLAP_SMS = 24
# For moe_virtual_expert_load_balance, which gives no number: enough to level recorded routing.
USUAL_SPARE_EXPERTS = 2
TRANSPORTS = ("nccl", "gin", "gloo")
_NODE_SIZE = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"  # Hybrid-EP's, which recipes set


@dataclasses.dataclass(frozen=True)
class Options:
    """`install()` describes them. A layer keeps those that held when it was built."""

    fp8: bool = False
    fp8_dispatch: bool = False
    min_replica_rows: int | None = None
    ranks_per_node: int | None = None
    report_every: int = 0
    spare_experts: int = 0
    timeout: float | None = None
    transport: str | None = None
    group_timeout: float = 600.0  # what Megatron's groups were given

    def __post_init__(self) -> None:
        for name in ("fp8", "fp8_dispatch"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True, False or None, not {value!r}.")
        counts = {"min_replica_rows": 0, "ranks_per_node": 1, "report_every": 0, "spare_experts": 0}
        for name, least in counts.items():
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral | None):
                raise TypeError(f"{name} must be an integer, not {value!r}.")
            if value is not None and value < least:
                raise ValueError(f"{name} must be at least {least}, not {value}.")
        if isinstance(self.timeout, bool) or not isinstance(self.timeout, Real | None):
            raise TypeError(f"timeout must be a number of seconds, not {self.timeout!r}.")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout must be positive and finite, not {self.timeout}.")
        if self.transport not in (None, *TRANSPORTS):
            raise ValueError(f"transport must be one of {TRANSPORTS}, not {self.transport!r}.")

    def changed(self, **changes: Any) -> "Options":
        """None leaves an option as it is."""
        given = {name: value for name, value in changes.items() if value is not None}
        return dataclasses.replace(self, **given)

    def for_buffer(self) -> dict[str, Any]:
        return {
            "ranks_per_node": self.ranks_per_node or _node_size_of_the_recipe(),
            "timeout": self.timeout or self.group_timeout,
            "transport": self.transport,
        }


current = Options()


def take_over_balancing(config: Any) -> None:
    """Megatron reads its flag in a dozen places to run its own balancer, so it must see it off."""
    if getattr(config, "moe_virtual_expert_load_balance", False):
        config.moe_virtual_expert_load_balance, config.hybrid_ep_balances = False, True


def spare_experts(config: Any) -> int:
    """For a layer that is being built."""
    is_asked_for = getattr(config, "hybrid_ep_balances", False)
    return current.spare_experts or USUAL_SPARE_EXPERTS * is_asked_for


def _node_size_of_the_recipe() -> int | None:
    text = os.environ.get(_NODE_SIZE)
    if text and not (text.isdecimal() and int(text)):
        raise ValueError(f"{_NODE_SIZE} must be a positive integer, not {text!r}.")
    return int(text) if text else None
