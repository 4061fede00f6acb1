"""The buffer: a group's shared memory, and the maker of plans."""

from __future__ import annotations

from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from . import _arguments as arguments
from ._autograd import waited
from ._core.config import Config, choose_transport
from ._core.limits import MAX_EXPERTS, MAX_ROW_BYTES, MAX_TOKENS, MAX_TOP_K
from ._core.torch_private import is_under_compiler
from ._plan import Plan, make_plan
from ._protocol.construction import construct
from ._protocol.zero_copy import autograd_checks_versions
from ._stats import Report, Stats, make_report, read_stats

_BY_NUMBER: WeakValueDictionary[int, Buffer] = WeakValueDictionary()


def buffers() -> list[Buffer]:
    """This process's open buffers, oldest first, those of the adapters included."""
    # Unlike iterating, this is safe while another thread builds one.
    known = filter(None, (reference() for reference in _BY_NUMBER.valuerefs()))
    return [buffer for buffer in known if not buffer._exchange.state.closed]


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
        num_sms: The most SMs that the buffer's kernels hold at once. By default a third of
            the GPU's, or all for a rank alone. With peers in its node, at most half.
        ranks_per_node: The most adjacent ranks that share memory. By default, all that can.
        timeout: Seconds to wait for a peer.
        transport: Between nodes, "nccl" for sends and receives, or "gin" for puts from the GPU.
            By default "nccl", and on the CPU "gloo".
        spare_experts: Slots on each rank for replicas of other ranks' experts, in balanced plans.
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
        transport: str | None = None,
        spare_experts: int = 0,
    ) -> None:
        arguments.check_group(group)
        device = arguments.resolve_device(device)
        arguments.check_row_type("dtype", dtype, device)
        integer = arguments.integer
        config = Config(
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
            transport=choose_transport(transport, device),
            spare_experts=integer("spare_experts", spare_experts, 0),
        )
        self._exchange, self._nodes = construct(group, config)
        _BY_NUMBER[self._exchange.number] = self

    def plan(
        self,
        routing: Tensor,
        *,
        pad_multiple: int = 1,
        capacity: int | None = None,
        expert_capacity: int | None = None,
        zero_unused: bool = False,
        balance: bool = False,
        min_replica_rows: int = 0,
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
            balance: Whether busy experts share their rows with replicas in the node's spare slots.
            min_replica_rows: The fewest rows that a replica is made for.
        """
        exchange, routing = self._exchange, waited(routing)
        request = arguments.plan_request(
            routing,
            pad_multiple,
            capacity,
            expert_capacity,
            zero_unused,
            arguments.balancing(balance, min_replica_rows, exchange.config),
            exchange.config,
            exchange.static_layouts,
        )
        if is_under_compiler():
            from . import _compiled

            return _compiled.plan(self, exchange, routing, request)
        return make_plan(self, exchange, routing, request)

    def reserve(self, *, max_tokens: int | None = None, top_k: int | None = None) -> None:
        """Raises the sizes that static plans keep to, to the largest that any rank asks for.

        Collective. It never lowers them, and earlier plans and graphs stay valid.
        """
        # The upper limits are checked once the ranks have met, so that all of them raise.
        self._exchange.reserve(
            0 if max_tokens is None else arguments.integer("max_tokens", max_tokens, 0),
            1 if top_k is None else arguments.integer("top_k", top_k, 1),
        )

    def input_tensor(self, num_tokens: int) -> Tensor:
        """A `[num_tokens, hidden_size]` tensor that the next `dispatch` need not copy. Local.

        Call it before each fill: it makes the stream wait for earlier readers. The contents last
        until that dispatch, so a backward pass that has saved them raises.
        """
        config = self._exchange.config
        tokens = arguments.integer("num_tokens", num_tokens, 0, self.max_tokens)
        # Past the constructor's size, the place may hold an earlier plan's slots. In the other two
        # cases, nothing would notice a saved tensor being overwritten. So this one will be staged.
        if (
            torch.compiler.is_compiling()  # first, or the next line would be a guard of the graph
            or tokens > config.max_tokens
            or not autograd_checks_versions()
        ):
            shape = (tokens, config.hidden_size)
            return torch.empty(shape, dtype=config.dtype, device=config.device)
        return self._exchange.input_tensor(tokens)

    @property
    def max_tokens(self) -> int:
        """The most tokens on a rank in a static plan."""
        return self._exchange.static_layouts[-1].sizes.max_tokens

    @property
    def top_k(self) -> int:
        """The most experts for a token in a static plan."""
        return self._exchange.static_layouts[-1].sizes.top_k

    @property
    def hidden_size(self) -> int:
        """With `dtype`, the widest row."""
        return self._exchange.config.hidden_size

    @property
    def num_experts(self) -> int:
        """Of the whole group."""
        return self._exchange.config.num_experts

    @property
    def spare_experts(self) -> int:
        """Slots on each rank for replicas of other ranks' experts."""
        return self._exchange.config.spare_experts

    @property
    def dtype(self) -> torch.dtype:
        """With `hidden_size`, the widest row."""
        return self._exchange.config.dtype

    @property
    def device(self) -> torch.device:
        """Where the buffer and its tensors are."""
        return self._exchange.config.device

    @property
    def num_nodes(self) -> int:
        """The nodes that the group was found to span."""
        return self._exchange.config.nodes

    @property
    def ranks_per_node(self) -> int:
        """The ranks that were found to share memory."""
        return self._exchange.config.local_ranks

    @property
    def transport(self) -> str:
        """What carries the rows between nodes, if there are several."""
        return self._exchange.config.transport

    @property
    def nbytes(self) -> int:
        """The device memory that this rank holds for the buffer now."""
        windows = self._exchange.backend.windows
        return windows.nbytes + windows.local.nbytes

    def check(self) -> None:
        """Waits for the buffer's work on the device, and raises any pending error."""
        self._exchange.check()

    def suspend(self) -> None:
        """Gives the memory back until `resume`. Collective.

        Plans and captured graphs survive. Until then, replay no graph and touch no input tensor.
        """
        self._exchange.suspend()

    def resume(self) -> None:
        """Takes the memory again, at the same addresses. Collective."""
        self._exchange.resume()

    def stats(self) -> Stats:
        """This rank's time spent waiting and moving rows. Local; waits for the device."""
        return read_stats(self._exchange.counters(), self._exchange.config)

    def reset_stats(self) -> None:
        """Starts this rank's statistics again. Local; waits for the device."""
        self._exchange.reset_counters()

    def report(self) -> Report:
        """Every rank's statistics, and who keeps the others waiting. Collective."""
        return make_report(self._exchange)

    def abort(self) -> None:
        """Ends this rank's waits, on the device too, and tells its peers. Local, from any thread.

        It is final: the buffer can only be closed.
        """
        self._exchange.abort()

    def close(self) -> None:
        """Frees the memory once this rank's queued work has run. Local, and may be repeated."""
        self._exchange.close()

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("A Buffer cannot be copied or pickled: it is memory shared with its peers.")
