"""More nodes than there can be processes: one plays them all, a step at a time, with no barrier."""

from dataclasses import replace

import pytest
import torch

from hybrid_ep._core.config import Config
from hybrid_ep._core.layout import lay_out, wire_pitch
from hybrid_ep._core.payload import Payload, Reduction
from hybrid_ep._core.steps import Action, Program, Step
from hybrid_ep._core.tables import Request
from hybrid_ep._protocol.backend import find_backend
from hybrid_ep._tools.bench.simulated import LocalWindows

from ..cases import Case, Group, assert_same


class Player:
    """One rank. Each step runs at once, on the current stream."""

    def __init__(self, config, windows):
        self.config = config
        self.backend = find_backend(config.device)(config, windows)

    def begin_plan(self, routing, layout):
        request = Request(*routing.shape, int(routing.dtype is torch.bool), 4)
        self.tables, self.routing = self.backend.new_tables(request, layout), routing
        self.plan(Action.SPLIT_ROUTES)

    def plan(self, action):
        self.backend.plan_between(Program((Step(action),), 1), 0, self.tables, self.routing)

    def move(self, action, number, pitch):
        program = Program((Step(action, number),), self.tables.rounds)
        if action in (Action.STAGE, Action.PULL):
            self.backend.dispatch_between(program, 0, self.tables, self.payload, pitch)
        else:
            self.backend.combine_between(program, 0, self.tables, self.reduction, pitch)


def links(players, number, pitch):
    """Both ends of every message of a round, as dispatch sends it."""
    ends = [player.backend.list_parts(player.tables, number, pitch) for player in players]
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

    for player, routing in zip(players, group.routings, strict=True):
        player.begin_plan(routing.to(me.device).contiguous(), layout)
    for sent, received in links(players, 0, 0):
        received.copy_(sent)
    for player in players:
        player.plan(Action.JOIN_ROUTES)
    all_rows = group.random_rows()
    for rank, player in enumerate(players):
        player.plan(Action.COMPLETE_PLAN)
        x, probs = group.xs[rank].to(me.device), group.probs[rank].to(me.device)
        player.results, player.y = all_rows[rank].to(me.device), torch.empty_like(x)
        rows = torch.empty_like(player.results)
        player.payload = Payload(x, rows, probs, probs.new_empty(len(rows)))
        player.reduction = Reduction(player.results, player.y)

    pitch = wire_pitch(24 * 2, 40 * 4)
    for number in range(layout.sizes.rounds.most):
        for player in players:
            player.move(Action.STAGE, number, pitch)
        for sent, received in links(players, number, pitch):
            received.copy_(sent)
        for player in players:
            player.move(Action.PULL, number, pitch)
        for player in 2 * players:  # the second sums what the first has pushed
            player.move(Action.PUSH_AND_SUM, number, pitch)
        for sent, received in links(players, number, pitch):
            sent.copy_(received)
        for player in players:
            player.move(Action.SUM_NODES, number, pitch)

    for rank in (0, 33, 35, len(players) // 2, len(players) - 1):
        player = players[rank]
        group.assert_dispatched(rank, player.payload.rows, group.xs)
        assert_same(
            player.payload.row_probs,
            group.reference.dispatch_probs(rank, group.probs),
            torch.float32,
        )
        group.assert_combined(rank, player.y, all_rows)
