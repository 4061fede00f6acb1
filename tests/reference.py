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
    def __init__(self, routings, num_experts, pad_multiples):
        self.tokens = [len(routing) for routing in routings]
        self._matrices = {}
        by_expert = [[] for _ in range(num_experts)]
        for source, routing in enumerate(routings):
            for token, column, expert in routes_of(routing):
                by_expert[expert].append((source, token, column))
        share = num_experts // len(routings)
        self.counts, self.padded_counts, self.origins = [], [], []
        for rank, multiple in enumerate(pad_multiples):
            blocks = by_expert[rank * share : (rank + 1) * share]
            padded = [block + [None] * (-len(block) % multiple) for block in blocks]
            self.counts.append([len(block) for block in blocks])
            self.padded_counts.append([len(block) for block in padded])
            self.origins.append([origin for block in padded for origin in block])

    def real(self, rank):
        """Which of the rank's rows are not padding."""
        return torch.tensor([origin is not None for origin in self.origins[rank]], dtype=torch.bool)

    def matrix(self, rank, source):
        if (rank, source) not in self._matrices:
            tokens = [o[1] if o and o[0] == source else -1 for o in self.origins[rank]]
            matches = torch.tensor(tokens).view(-1, 1) == torch.arange(self.tokens[source])
            self._matrices[rank, source] = matches.double()
        return self._matrices[rank, source]

    def dispatch(self, rank, xs):
        return sum(self.matrix(rank, source) @ x.double() for source, x in enumerate(xs))

    def dispatch_probs(self, rank, probs):
        lists = [theirs.double().tolist() for theirs in probs]
        values = [lists[o[0]][o[1]][o[2]] if o else 0.0 for o in self.origins[rank]]
        return torch.tensor(values, dtype=torch.float64)

    def combine(self, rank, rows):
        """`rows` has every rank's."""
        return sum(self.matrix(r, rank).T @ theirs.double() for r, theirs in enumerate(rows))

    def return_probs(self, rank, row_probs, shape):
        """The inverse of `dispatch_probs`, with zeros where there is no route."""
        result = [[0.0] * shape[1] for _ in range(shape[0])]
        for origins, values in zip(self.origins, row_probs, strict=True):
            for origin, value in zip(origins, values.double().tolist(), strict=True):
                if origin is not None and origin[0] == rank:
                    result[origin[1]][origin[2]] = value
        return torch.tensor(result, dtype=torch.float64).view(shape)
