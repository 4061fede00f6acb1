"""What dispatch and combine must give, in float64 on one process. Shares no code with hybrid_ep.

Dispatch from a source to a rank is a 0/1 matrix times the tokens. Combine is its transpose.
"""

import torch


def routes_of(routing):
    """(token, column, expert) for each route, in order."""
    boolean = routing.dtype == torch.bool
    for token, row in enumerate(routing.tolist()):
        for column, value in enumerate(row):
            if boolean and value:
                yield token, column, column
            elif not boolean and value != -1:
                yield token, column, value


class Reference:
    def __init__(self, routings, num_experts, options, blocks=None):
        """`options` are each rank's keyword arguments to `plan`. Of a balanced plan, `blocks` has
        each rank's routes, as (source, token, column) for each of its experts and slots."""
        self.tokens = [len(routing) for routing in routings]
        by_expert = [[] for _ in range(num_experts)]
        for source, routing in enumerate(routings):
            for token, column, expert in routes_of(routing):
                by_expert[expert].append((source, token, column))
        share = num_experts // len(routings)
        self.counts, self.padded_counts, self.offsets = [], [], []
        self.origins, self.defined, self.overflowed = [], [], []
        for rank, theirs in enumerate(options):
            own = by_expert[rank * share : (rank + 1) * share]
            self._lay_out(own if blocks is None else blocks[rank], **theirs)

    def _lay_out(
        self, wanted, pad_multiple, capacity=None, expert_capacity=None, zero_unused=False
    ):
        origins, defined, counts, padded_counts, offsets = [], [], [], [], []

        def leave_unused(rows):
            origins.extend([None] * rows)
            defined.extend([zero_unused] * rows)

        for block in wanted:
            room = expert_capacity if capacity is None else capacity - len(origins)
            padded = (block + [None] * (-len(block) % pad_multiple))[:room]
            origins += padded
            defined += [True] * len(padded)
            if expert_capacity is not None:
                leave_unused(expert_capacity - len(padded))
            counts.append(len(padded) - padded.count(None))
            padded_counts.append(len(padded))
            offsets.append(len(origins))
        if capacity is not None:
            leave_unused(capacity - len(origins))
        self.counts.append(counts)
        self.padded_counts.append(padded_counts)
        self.offsets.append(offsets)
        self.origins.append(origins)
        self.defined.append(torch.tensor(defined, dtype=torch.bool))  # which rows must be right
        self.overflowed.append(sum(counts) < sum(map(len, wanted)))

    def real(self, rank):
        """Which of the rank's rows are neither padding nor unused."""
        return torch.tensor([origin is not None for origin in self.origins[rank]], dtype=torch.bool)

    def block(self, rank, source):
        """The rank's rows that come from the source, and their part of the matrix."""
        origins = self.origins[rank]
        rows = [row for row, origin in enumerate(origins) if origin and origin[0] == source]
        tokens = torch.tensor([origins[row][1] for row in rows]).view(-1, 1)
        return rows, (tokens == torch.arange(self.tokens[source])).double()

    def dispatch(self, rank, xs):
        result = torch.zeros(len(self.origins[rank]), xs[0].shape[1], dtype=torch.float64)
        for source, x in enumerate(xs):
            rows, matrix = self.block(rank, source)
            result[rows] = matrix @ x.double()
        return result

    def dispatch_probs(self, rank, probs):
        lists = [theirs.double().tolist() for theirs in probs]
        values = [lists[o[0]][o[1]][o[2]] if o else 0.0 for o in self.origins[rank]]
        return torch.tensor(values, dtype=torch.float64)

    def combine(self, rank, rows):
        """`rows` has every rank's."""
        blocks = (self.block(theirs, rank) for theirs in range(len(rows)))
        return sum(matrix.T @ rows[r][mine].double() for r, (mine, matrix) in enumerate(blocks))

    def return_probs(self, rank, row_probs, shape):
        """The inverse of `dispatch_probs`, with zeros where there is no route."""
        result = [[0.0] * shape[1] for _ in range(shape[0])]
        for origins, values in zip(self.origins, row_probs, strict=True):
            for origin, value in zip(origins, values.double().tolist(), strict=True):
                if origin is not None and origin[0] == rank:
                    result[origin[1]][origin[2]] = value
        return torch.tensor(result, dtype=torch.float64).view(shape)


def quantise(x):
    """e4m3 values, their scales, and the two multiplied in the type of `x`. For finite values."""
    values, scales, restored = [], [], []
    for block in x.float().split(128, 1):
        scale = (block.abs().amax(1, keepdim=True) / 448).clamp(min=2.0**-126)
        values.append((block * (1 / scale)).to(torch.float8_e4m3fn))
        scales.append(scale)
        restored.append(values[-1].float() * scale)
    return torch.cat(values, 1), torch.cat(scales, 1), torch.cat(restored, 1).to(x.dtype)


def through_fp8(x, recipe):
    """What arrives of finite tokens, for a value of `fp8` or `fp8_backward`."""
    if isinstance(recipe, bool):
        return quantise(x)[2] if recipe else x
    powers = torch.tensor([2.0**exponent for exponent in range(-127, 128)], dtype=torch.float64)
    restored = []
    for block in x.float().double().split({"blockwise": 128, "mxfp8": 32}[recipe], 1):
        too_small = (448 * powers < block.abs().amax(1, keepdim=True)).sum(1, keepdim=True)
        scale = powers[too_small]
        restored.append((block / scale).to(torch.float8_e4m3fn).double() * scale)
    limit = min(torch.finfo(x.dtype).max, torch.finfo(torch.float32).max)
    return torch.cat(restored, 1).clamp(-limit, limit).to(x.dtype)
