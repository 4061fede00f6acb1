"""The buffer: a group's shared memory, and the maker of plans."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from . import _arguments as arguments
from ._core.config import Settings
from ._core.limits import MAX_EXPERTS, MAX_ROW_BYTES, MAX_TOKENS, MAX_TOP_K
from ._plan import Plan, make_plan
from ._protocol.construction import construct
from ._protocol.upkeep import Upkeep
from ._protocol.zero_copy import can_lend
from ._stats import Report, Stats


class Buffer:
    """The memory through which a group of ranks exchanges tokens. Building one is collective.

    Args:
        group: A gloo or NCCL process group, or None for this process alone.
        hidden_size: With `dtype`, the widest row. Narrower rows use the same buffer.
        num_experts: A multiple of the group's size. Rank r holds the r-th contiguous share.
        top_k: The most experts for a token. A plan that needs more grows the buffer.
        max_tokens: The most tokens on a rank. A plan that needs more grows the buffer.
        dtype: bfloat16, float16 or float32; on the CPU also float64.
        device: By default the current CUDA device if there is one, else the CPU.
        num_sms: The most SMs that the buffer's kernels hold at once. By default all, or
            among several nodes half, which leaves room for NCCL's.
        ranks_per_node: The most adjacent ranks that share memory. By default, all that can.
        timeout: Seconds to wait for a peer.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        *,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
        num_sms: int | None = None,
        ranks_per_node: int | None = None,
        timeout: float = 600.0,
    ) -> None:
        arguments.check_group(group)
        device = arguments.resolve_device(device)
        arguments.check_row_type("dtype", dtype, device)
        integer = arguments.integer
        settings = Settings(
            rank=0 if group is None else group.rank(),
            ranks=1 if group is None else group.size(),
            hidden_size=integer("hidden_size", hidden_size, 1, MAX_ROW_BYTES // dtype.itemsize),
            num_experts=integer("num_experts", num_experts, 1, MAX_EXPERTS),
            top_k=integer("top_k", top_k, 1, MAX_TOP_K),
            max_tokens=integer("max_tokens", max_tokens, 0, MAX_TOKENS),
            dtype=dtype,
            device=device,
            num_sms=None if num_sms is None else integer("num_sms", num_sms, 1),
            ranks_per_node=(
                None if ranks_per_node is None else integer("ranks_per_node", ranks_per_node, 1)
            ),
            timeout=arguments.seconds("timeout", timeout),
        )
        self._exchange, self._nodes = construct(group, settings)
        self._upkeep = Upkeep(self._exchange)

    def plan(
        self,
        routing: Tensor,
        *,
        pad_multiple: int = 1,
        capacity: int | None = None,
        expert_capacity: int | None = None,
        zero_unused: bool = False,
    ) -> Plan:
        """Works out who sends what, and to which row. Collective.

        By default the plan is *exact*: it drops nothing, and the host waits for its counts. With a
        capacity it is *static*: its shapes are fixed, nothing waits, and it can be captured in a
        CUDA graph. Every rank's must be of the same kind.

        Args:
            routing: Expert ids `[tokens, k]`, with -1 for none, or a boolean map
                `[tokens, num_experts]`. Ranks may bring different numbers of tokens.
            pad_multiple: Each expert's rows are padded with zeros to a multiple of this.
            capacity: The number of rows. Those that would lie past it are dropped.
            expert_capacity: Or the number that each local expert owns.
            zero_unused: Whether a static plan's unused rows, and their gradients, are zeros.
        """
        exchange = self._exchange
        request = arguments.plan_request(
            routing, pad_multiple, capacity, expert_capacity, zero_unused, exchange.settings
        )
        if torch.compiler.is_compiling():
            from . import _compiled

            return _compiled.plan(exchange, routing, request)
        return make_plan(exchange, routing, request)

    def input_tensor(self, num_tokens: int) -> Tensor:
        """A `[num_tokens, hidden_size]` tensor that the next `dispatch` need not copy. Local.

        Call it before each fill: it makes the stream wait for earlier readers. The contents last
        until that dispatch, so a backward pass that has saved them raises.
        """
        settings = self._exchange.settings
        tokens = arguments.integer("num_tokens", num_tokens, 0, settings.max_tokens)
        if torch.compiler.is_compiling() or not can_lend():
            # Nothing would notice a saved tensor being overwritten, so this one will be staged.
            shape = (tokens, settings.hidden_size)
            return torch.empty(shape, dtype=settings.dtype, device=settings.device)
        return self._exchange.input_tensor(tokens)

    @property
    def max_tokens(self) -> int:
        """The most tokens on a rank that a static plan takes."""
        return self._exchange.settings.max_tokens

    @property
    def top_k(self) -> int:
        """The most experts for a token that a static plan takes."""
        return self._exchange.settings.top_k

    @property
    def hidden_size(self) -> int:
        return self._exchange.settings.hidden_size

    @property
    def num_experts(self) -> int:
        return self._exchange.settings.num_experts

    @property
    def dtype(self) -> torch.dtype:
        return self._exchange.settings.dtype

    @property
    def device(self) -> torch.device:
        return self._exchange.settings.device

    @property
    def num_nodes(self) -> int:
        return self._exchange.settings.nodes

    @property
    def ranks_per_node(self) -> int:
        """As found, which may be fewer than were asked for."""
        return self._exchange.settings.node_size

    @property
    def nbytes(self) -> int:
        """The device memory that this rank holds for the buffer now."""
        windows = self._exchange.backend.windows
        return windows.nbytes + windows.annex.nbytes

    def check(self) -> None:
        """Waits for the buffer's work on the device, and raises any pending error."""
        self._upkeep.check()

    def suspend(self) -> None:
        """Gives the memory back until `resume`. Collective.

        Plans and captured graphs survive. Until then, replay no graph and touch no input tensor.
        """
        self._upkeep.suspend()

    def resume(self) -> None:
        """Takes the memory again, at the same addresses. Collective."""
        self._upkeep.resume()

    def stats(self) -> Stats:
        """This rank's time spent waiting and moving rows. Local; waits for the device."""
        return self._upkeep.stats()

    def reset_stats(self) -> None:
        """Starts this rank's statistics again. Local; waits for the device."""
        self._upkeep.reset_stats()

    def report(self) -> Report:
        """Every rank's statistics, and who keeps the others waiting. Collective."""
        return self._upkeep.report()

    def close(self) -> None:
        """Frees the memory once this rank's queued work has run. Local, and may be repeated."""
        self._exchange.close()

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("A Buffer cannot be copied or pickled: it is memory shared with its peers.")
