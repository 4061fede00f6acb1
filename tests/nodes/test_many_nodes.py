"""More nodes than there can be processes: one plays them all, a step at a time, with no barrier."""

from dataclasses import replace

import pytest
import torch

from hybrid_ep._core.config import Config
from hybrid_ep._core.layout import ceil_div, lay_out, list_rounds, wire_pitch
from hybrid_ep._core.payload import Payload, Reduction
from hybrid_ep._core.tables import Request
from hybrid_ep._protocol.backend import find_backend
from hybrid_ep._tools.bench.simulated import LocalWindows

from ..cases import Case, Group, assert_same


class Player:
    """One rank. Each step runs at once, on the current stream."""

    def __init__(self, config, windows):
        self.config = config
        self.backend = find_backend(config.device)(config, windows)

    def step(self, call, *arguments):
        with self.backend.steps():
            return call(*arguments)

    def split(self, routing, layout):
        request = Request(*routing.shape, int(routing.dtype is torch.bool), 4)
        self.tables = self.backend.new_tables(request, layout)
        return self.backend.split_routes(self.tables, routing)

    def complete(self):
        tables, rounds = self.tables, self.tables.layout.sizes.rounds
        needed = ceil_div(self.backend.complete_plan(tables).tokens, rounds.tokens)
        counts = self.backend.round_counts(tables)[:needed]
        tables.rounds = list_rounds(rounds, self.config.node, tables.request.tokens, counts)

    def move(self, name, rows, number, pitch):
        mover = getattr(self.backend.movers, name)
        self.step(mover, self.tables, rows, self.tables.rounds[number]._replace(pitch=pitch))

    def buffers(self, number, pitch):
        """What the round sends to each node, and receives from it."""
        this, windows = self.tables.rounds[number], self.backend.windows
        window = self.backend.view(windows.address(self.config.local_rank), windows.nbytes)
        offsets = self.backend.movers.transfer_offsets(self.tables, this._replace(pitch=pitch))
        return [
            window[offset:][: sum(counts) * pitch].split([n * pitch for n in counts])
            for offset, counts in zip(offsets, (this.sent, this.received), strict=True)
        ]


def links(players, number, pitch):
    """Both ends of every message of a round, as dispatch sends it."""
    ends = [player.buffers(number, pitch) for player in players]
    for (outgoing, _), player in zip(ends, players, strict=True):
        rail = ends[player.config.local_rank :: player.config.local_ranks]
        for sent, (_, incoming) in zip(outgoing, rail, strict=True):
            received = incoming[player.config.node]
            assert len(sent) == len(received)
            if len(sent):
                yield sent, received


@pytest.mark.ranks(1, slow=["cpu"])
@pytest.mark.parametrize(
    ("nodes", "node_size"),
    [
        pytest.param(32, 8, marks=pytest.mark.slow),
        (3, 36),
        pytest.param(128, 1, marks=pytest.mark.slow),
    ],
)
def test_groups_up_to_the_limits(me, nodes, node_size):
    me.use_rounds(2)
    case = Case((5, 0, 2), 24, 2, (8, 40), (4,), (torch.int64, torch.bool), "holes")
    group = Group(case, nodes * node_size, nodes)
    first = Config(0, nodes * node_size, 24, group.num_experts, 40, 5, case.dtype, me.device)
    memory = find_backend(me.device).open_memory(me.device)
    windows = [LocalWindows(memory, node_size) for _ in range(nodes)]
    players = [
        Player(replace(first, rank=rank, nodes=nodes), windows[rank // node_size])
        for rank in range(first.ranks)
    ]
    layout = lay_out(players[0].config, 5, 40, players[0].backend.place)
    for node in windows:
        node.grow_alone(layout.nbytes)
        me.cleanup.callback(node.release)
    for player in players:
        me.choose_mover(player.backend)
        me.cleanup.callback(player.backend.drain)

    routings = [routing.to(me.device).contiguous() for routing in group.routings]
    sent = [p.step(p.split, r, layout) for p, r in zip(players, routings, strict=True)]
    for player, own in zip(players, sent, strict=True):
        rail = sent[player.config.local_rank :: node_size]
        arrived = torch.stack([theirs[player.config.node] for theirs in rail])
        player.step(player.backend.join_routes, player.tables, own, arrived)
    all_rows = group.random_rows()
    for rank, player in enumerate(players):
        player.step(player.complete)
        x, probs = group.xs[rank].to(me.device), group.probs[rank].to(me.device)
        player.results, player.y = all_rows[rank].to(me.device), torch.empty_like(x)
        rows = torch.empty_like(player.results)
        player.payload = Payload(x, rows, probs, probs.new_empty(len(rows)))
        player.reduction = Reduction(player.results, player.y)

    pitch = wire_pitch(24 * 2, 40 * 4)
    for number in range(len(players[0].tables.rounds)):
        for player in players:
            player.move("stage", player.payload, number, pitch)
        for sent, received in links(players, number, pitch):
            received.copy_(sent)
        for player in players:
            player.move("pull", player.payload, number, pitch)
        for player in players:
            player.move("push", player.reduction, number, pitch)
        for player in players:
            player.move("sum_slots", player.reduction, number, pitch)
        for sent, received in links(players, number, pitch):
            sent.copy_(received)
        for player in players:
            player.move("sum_nodes", player.reduction, number, pitch)

    for rank in (0, 33, 35, len(players) // 2, len(players) - 1):
        player = players[rank]
        group.assert_dispatched(rank, player.payload.rows, group.xs)
        assert_same(
            player.payload.row_probs,
            group.reference.dispatch_probs(rank, group.probs),
            torch.float32,
        )
        group.assert_combined(rank, player.y, all_rows)
