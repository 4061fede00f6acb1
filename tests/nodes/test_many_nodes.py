"""More nodes than there can be processes: one plays them all, a step at a time, with no barrier."""

from dataclasses import replace

import pytest
import torch

from hybrid_ep._core.config import Settings
from hybrid_ep._core.layout import BANKS_OFFSET, bank_pitch, lay_out
from hybrid_ep._core.payload import Cargo
from hybrid_ep._core.rounds import list_rounds
from hybrid_ep._core.tables import Request
from hybrid_ep._protocol.construction import find_backend
from hybrid_ep._transport.windows import Windows

from ..cases import Case, Group, assert_same


class Player:
    """One rank. Each step runs at once, on the current stream."""

    def __init__(self, settings, windows):
        self.settings = settings
        self.backend = find_backend(settings.device)(settings, windows)
        self.planner, self.movers = self.backend.rail_planner, self.backend.rail_movers

    def step(self, call, *arguments):
        self.backend.begin(None)
        result = call(*arguments)
        self.backend.end()
        return result

    def split(self, routing, layout):
        request = Request(*routing.shape, routing.dtype is torch.bool, 4)
        self.tables = self.backend.planner.new_tables(request, layout)
        return self.planner.split(self.tables, routing)

    def complete(self):
        planner, tables = self.backend.planner, self.tables
        planner.count(tables)
        demand = planner.demand(tables)
        planner.fill(tables)
        sizes, tokens = self.planner.sizes(tables), tables.request.tokens
        tables.rounds = list_rounds(tables.banks, self.settings.node, tokens, demand.tokens, sizes)

    def move(self, name, number, *arguments):
        self.step(getattr(self.movers, name), self.tables, self.tables.rounds[number], *arguments)

    def banks(self, number, pitch):
        """What the round sends to each node, and receives from it."""
        this, banks = self.tables.rounds[number], self.tables.banks
        windows = self.backend.windows
        window = self.backend.view(windows.address(self.settings.position), windows.nbytes)
        window = window[BANKS_OFFSET:]

        def parts(row, counts):
            return window[row * pitch :][: sum(counts) * pitch].split([n * pitch for n in counts])

        relayed = parts(banks.relayed_row(number) + this.own, this.received)
        return parts(banks.packed_row(number), this.sent), relayed


def links(players, number, pitch):
    """Both ends of every message of a round, as dispatch sends it."""
    ends = [player.banks(number, pitch) for player in players]
    for (packed, _), player in zip(ends, players, strict=True):
        rail = ends[player.settings.position :: player.settings.node_size]
        for sent, (_, relayed) in zip(packed, rail, strict=True):
            received = relayed[player.settings.node]
            assert len(sent) == len(received)
            if len(sent):
                yield sent, received


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("nodes", "node_size"), [(32, 8), (3, 36), pytest.param(128, 1, marks=pytest.mark.slow)]
)
def test_groups_up_to_the_limits(me, nodes, node_size):
    me.use_rounds(2)
    case = Case((5, 0, 2), 24, 2, (8, 40), (4,), (torch.int64, torch.bool), "holes")
    group = Group(case, nodes * node_size, nodes)
    first = Settings(0, nodes * node_size, 24, group.num_experts, 40, 5, case.dtype, me.device)
    memory = find_backend(me.device).open_memory(me.device)
    windows = [Windows(memory, node_size) for _ in range(nodes)]
    players = [
        Player(replace(first, rank=rank, nodes=nodes), windows[rank // node_size])
        for rank in range(first.ranks)
    ]
    layout = lay_out(players[0].settings, 5, 40, players[0].backend.planner.region_bytes)
    for node in windows:
        node.grow_alone(layout.nbytes)
        me.cleanup.callback(node.release)
    for player in players:
        me.choose_mover(player.backend)
        me.cleanup.callback(player.backend.drain)

    routings = [routing.to(me.device).contiguous() for routing in group.routings]
    sent = [p.step(p.split, r, layout) for p, r in zip(players, routings, strict=True)]
    for player, own in zip(players, sent, strict=True):
        rail = sent[player.settings.position :: node_size]
        arrived = torch.stack([theirs[player.settings.node] for theirs in rail])
        player.step(player.planner.join, player.tables, own, arrived)
    all_rows = group.random_rows()
    for rank, player in enumerate(players):
        player.step(player.complete)
        x, probs = group.xs[rank].to(me.device), group.probs[rank].to(me.device)
        player.results, player.y = all_rows[rank].to(me.device), torch.empty_like(x)
        rows = torch.empty_like(player.results)
        player.cargo = Cargo(x, rows, probs, probs.new_empty(len(rows)))

    pitch = bank_pitch(24 * 2, 40 * 4)
    for number in range(len(players[0].tables.rounds)):
        for player in players:
            player.move("stage", number, pitch, player.cargo)
        for sent, received in links(players, number, pitch):
            received.copy_(sent)
        for player in players:
            player.move("pull", number, pitch, player.cargo)
        for player in players:
            player.move("push", number, pitch, player.results, None, None)
        for player in players:
            player.move("sum_slots", number, pitch, player.results, None)
        for sent, received in links(players, number, pitch):
            sent.copy_(received)
        for player in players:
            player.move("sum_nodes", number, pitch, player.y, None)

    for rank in (0, 33, 35, len(players) // 2, len(players) - 1):
        player = players[rank]
        group.assert_dispatched(rank, player.cargo.rows, group.xs)
        assert_same(
            player.cargo.row_probs, group.reference.dispatch_probs(rank, group.probs), torch.float32
        )
        group.assert_combined(rank, player.y, all_rows)
