"""The protocol between nodes, as lists of steps that either back end runs in one call.

Tokens go along the rail to a *forwarder* in each node, and then within the node. There a round is a
barrier and a mover, and the next round's transfer runs beside them.

An operation opens with a *handshake* along the rail, which compares the ranks' operations, since a
transfer whose two ends differ in size never finishes. It closes with another, the
*acknowledgement*, since the host of a failed rank goes on sending, and an aborted transfer can look
finished. Each travels while a mover runs.

A *one-sided* transfer has no receiver to hold it back, and its sender never hears that it is over.
So there a handshake also says that a round's buffers are free at both ends, and where its rows go.

tests/nodes/test_model.py has spin check these very lists, and that each wait is needed.
"""

import functools
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Action(Enum):
    """A failure is recorded, not raised. After one, a step only marks the results."""

    # Waits until the node's ranks have come to this step, and compares their operations. Each has
    # then finished its earlier steps, and has published what its window holds.
    MEET = auto()
    # Sends the operation and this rank's health along the rail. The first starts the heartbeat.
    SEND_HANDSHAKE = auto()
    # Waits for the rail's handshakes, and fails unless all are healthy and for the same operation.
    CHECK_HANDSHAKE = auto()
    # The same for the last. It then fills the results with NaN after a failure, counts the
    # operation, and stops the heartbeat.
    CLOSE = auto()
    # A round's transfer, which runs beside the steps between these two.
    START = auto()
    FINISH = auto()
    # Copies tokens and their probs into this rank's window, once for each node.
    STAGE = auto()
    # Reads each token that comes here once, writes all its rows, and zeroes the padding.
    PULL = auto()
    # Sums each received token's rows into its slot at its forwarder, and sends its probs. Once the
    # node has too, it sums each token's slots and rows into the receive buffer.
    PUSH_AND_SUM = auto()
    # Adds up the nodes' sums for each of the round's tokens, and fills its probs.
    SUM_NODES = auto()
    # Sorts this rank's routes by node, into routing metadata.
    SPLIT_ROUTES = auto()
    # Publishes the rail's routes to the node, as if they were this rank's. Nothing has confirmed
    # them yet, so any bytes must be safe. If it meets, it first shares their counts with the node,
    # and balances them.
    JOIN_ROUTES = auto()
    # Reads what the node has published, and fills the plan's tables.
    COMPLETE_PLAN = auto()
    # One pass of replicas, or of their gradients, through the node's windows.
    REPLICATE = auto()


class Step(NamedTuple):
    action: Action
    round: int = 0  # of a handshake: the first that it frees, so 0 when it opens the operation
    meets: bool = False  # also `MEET`, before a handshake goes out or after it has been checked


@dataclass(frozen=True, eq=False)
class Program:
    steps: tuple[Step, ...]
    rounds: int


# It goes only after the barrier, so that the rail counts its wait for a late node as one, and not
# as a slow transfer.
_OPEN = Step(Action.SEND_HANDSHAKE, meets=True)

PLAN = Program(
    (
        _OPEN,
        Step(Action.SPLIT_ROUTES),
        Step(Action.CHECK_HANDSHAKE),
        Step(Action.START),
        Step(Action.FINISH),
        Step(Action.SEND_HANDSHAKE, 1),
        Step(Action.JOIN_ROUTES),
        Step(Action.CLOSE, meets=True),
        Step(Action.COMPLETE_PLAN),
    ),
    rounds=1,
)
BALANCED_PLAN = Program(
    tuple(
        step._replace(meets=True) if step.action is Action.JOIN_ROUTES else step
        for step in PLAN.steps
    ),
    rounds=1,
)


@functools.cache
def dispatch(rounds: int, is_one_sided: bool) -> Program:
    steps = [_OPEN, Step(Action.STAGE), Step(Action.CHECK_HANDSHAKE), Step(Action.START)]
    for this in range(rounds - 1):
        coming = this + 1
        # From the third on, a round takes the buffers that the node has been pulling from.
        if coming >= 2 and is_one_sided:
            steps += [Step(Action.SEND_HANDSHAKE, coming, meets=True)]
            steps += [Step(Action.CHECK_HANDSHAKE, coming)]
        elif coming >= 2:
            steps += [Step(Action.MEET)]
        steps += [Step(Action.STAGE, coming), Step(Action.START, coming)]
        steps += [Step(Action.FINISH, this), Step(Action.MEET), Step(Action.PULL, this)]
    steps += [Step(Action.FINISH, rounds - 1), Step(Action.SEND_HANDSHAKE, rounds, meets=True)]
    # A forwarder that finds its transfers broken has to tell those who pulled from it. A put's
    # signal never comes without its data.
    steps += [Step(Action.PULL, rounds - 1), Step(Action.CLOSE, meets=not is_one_sided)]
    return Program(tuple(steps), rounds)


@functools.cache
def combine(rounds: int, is_one_sided: bool) -> Program:
    steps = [_OPEN, Step(Action.PUSH_AND_SUM), Step(Action.CHECK_HANDSHAKE), Step(Action.START)]
    for this in range(1, rounds):
        # Before the barrier, after which the node writes probs to what an earlier put has read.
        if this >= 2 and is_one_sided:
            steps += [Step(Action.SEND_HANDSHAKE, this), Step(Action.CHECK_HANDSHAKE, this)]
        steps += [Step(Action.MEET), Step(Action.PUSH_AND_SUM, this), Step(Action.START, this)]
        steps += [Step(Action.FINISH, this - 1), Step(Action.SUM_NODES, this - 1)]
    steps += [Step(Action.FINISH, rounds - 1), Step(Action.SEND_HANDSHAKE, rounds)]
    steps += [Step(Action.SUM_NODES, rounds - 1), Step(Action.CLOSE)]
    return Program(tuple(steps), rounds)


@functools.cache
def replicate(passes: int) -> Program:
    """No replica leaves its node. The handshakes keep the rails in step, and compare the calls."""
    steps = [_OPEN, Step(Action.REPLICATE)]
    for this in range(1, passes):
        steps += [Step(Action.MEET), Step(Action.REPLICATE, this)]
    steps += [Step(Action.CHECK_HANDSHAKE), Step(Action.SEND_HANDSHAKE, 1), Step(Action.CLOSE)]
    return Program(tuple(steps), rounds=0)
