"""Finding the nodes, by trial. Here the ranks' memory refuses what real hosts would."""

import os
import re
import warnings
from unittest.mock import Mock

import pytest
import torch

from hybrid_ep._cpu.memory import SharedMemory
from hybrid_ep._transport import file_descriptors
from hybrid_ep._transport.topology import largest_node

from ..cases import Case, check_case
from ..harness.ranks import PLACE

CASE = Case(tokens=(40, 0, 7), top_k=(3,), pad_multiple=(4,))


def place_on_hosts(me, hosts):
    """No descriptor passes between two hosts. `hosts` has a letter for each rank."""
    pids = me.gather(os.getpid())
    give = file_descriptors.give

    def give_on_this_host(descriptor, rank, address, timeout):
        if hosts[pids.index(address["pid"])] != hosts[me.rank]:
            raise ConnectionRefusedError("nobody listens")
        give(descriptor, rank, address, timeout)

    me.patch(file_descriptors, "give", give_on_this_host)


def imitate_a_fabric(me, domains, outside):
    """A handle is the path of a descriptor. What one from `outside` the domain does varies."""

    def create(memory, address, nbytes):
        descriptor = me.cleanup.enter_context(memory.create(address, nbytes, True)).fileno()
        return f"{domains[me.rank]}/proc/{os.getpid()}/fd/{descriptor}".encode()

    def attach(memory, address, nbytes, handle):
        if handle.startswith(domains[me.rank].encode()):
            with open(handle[1:], "r+b") as file:
                memory.attach(address, nbytes, file.fileno())
        elif outside == "maps other memory":
            memory.create(address, nbytes, False)
        else:
            raise OSError("operation not permitted")

    me.patch(SharedMemory, "create_on_fabric", create)
    me.patch(SharedMemory, "attach_from_fabric", attach)


def check_nodes(me, nodes, remark, **settings):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        buffer = CASE.buffer(me, max_tokens=1, **settings)
        me.nodes = buffer._exchange.config.nodes
        assert me.nodes == nodes
        check_case(me, CASE, buffer)
    assert len(said) == (remark is not None and me.rank == 0)
    for warning in said:
        assert re.search(remark, re.sub(f" {PLACE}", "", str(warning.message))), warning.message


@pytest.mark.ranks(8, backends=["cpu"])
@pytest.mark.parametrize(
    ("hosts", "nodes", "remark"),
    [
        ("aaaaaaaa", 1, None),
        ("aaaabbbb", 2, None),
        ("aaaaaabb", 4, "among ranks 0, 1, 2, 3, 4, 5; among ranks 6, 7."),
        ("aabbaabb", 4, "work as 4 nodes of 2"),
        ("abababab", 8, "among ranks 0, 2, 4, 6; among ranks 1, 3, 5, 7."),
        ("abcdefgh", 8, "No two ranks share memory"),
    ],
)
def test_hosts(me, hosts, nodes, remark):
    place_on_hosts(me, hosts)
    check_nodes(me, nodes, remark)


@pytest.mark.ranks(4, backends=["cpu"])
@pytest.mark.parametrize("outside", ["is refused", "maps other memory"])
@pytest.mark.parametrize(("domains", "nodes"), [("xxxx", 1), ("xxyy", 2), ("wxyz", 2)])
def test_a_fabric_is_used_as_far_as_it_really_reaches(me, domains, nodes, outside):
    place_on_hosts(me, "aabb")
    imitate_a_fabric(me, domains, outside)
    check_nodes(me, nodes, None)


@pytest.mark.ranks(4, backends=["cpu"])
def test_a_fabric_that_fails_is_named_beside_the_other_obstacle(me):
    place_on_hosts(me, "aabb")
    me.patch(SharedMemory, "create_on_fabric", Mock(side_effect=OSError("not permitted")))
    check_nodes(me, 2, "within a host: .*cannot reach.*over a fabric: .*not permitted.*IMEX")


@pytest.mark.ranks(4, backends=["cuda-tma"])
def test_a_refused_fabric_leaves_torchs_cache_alone(me):
    place_on_hosts(me, "aabb")
    me.patch(torch.cuda, "empty_cache", emptied := Mock())
    CASE.buffer(me)
    emptied.assert_not_called()


@pytest.mark.ranks(4, backends=["cuda-tma"])
def test_two_hosts_with_whatever_fabric_the_card_has(me):
    place_on_hosts(me, "aabb")
    buffer = CASE.buffer(me)
    me.nodes = buffer._exchange.config.nodes
    assert me.nodes == (1 if buffer._exchange.backend.windows._fabric else 2)
    check_case(me, CASE, buffer)


@pytest.mark.ranks(4, backends=["cpu"])
@pytest.mark.parametrize(
    ("without", "visible", "cure"),
    [
        ({0, 1, 2, 3}, 4, "nvidia-smi topo"),
        ({3}, 4, "nvidia-smi topo"),
        ({0, 1, 2, 3}, 1, "only one GPU.*--gpus-per-task.*use --gpus-per-node"),
    ],
)
def test_cards_without_peer_access(me, without, visible, cure):
    me.patch(torch.cuda, "device_count", lambda: visible)
    me.patch(os, "environ", {**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    attach = SharedMemory.attach

    def attach_own(memory, address, nbytes, descriptor):
        if me.rank in without and not creating:
            raise OSError("peer access is not supported")
        attach(memory, address, nbytes, descriptor)

    def create_own(memory, *arguments, create=SharedMemory.create):
        creating.append(True)
        return create(memory, *arguments), creating.clear()

    creating = []
    me.patch(SharedMemory, "attach", attach_own)
    me.patch(SharedMemory, "create", lambda *arguments: create_own(*arguments)[0])
    check_nodes(me, 4, f"peer access is not supported.*{cure}")


@pytest.mark.ranks(6, backends=["cpu"])
@pytest.mark.parametrize(
    ("ranks_per_node", "hosts", "nodes", "remark"),
    [
        (1, "aaaaaa", 6, None),
        (3, "aaaaaa", 2, None),
        (8, "aaaaaa", 1, None),
        (4, "aaaaaa", 3, "work as 3 nodes of 2"),
        (6, "aaabbb", 2, "cannot reach rank 3"),
    ],
)
def test_ranks_per_node(me, ranks_per_node, hosts, nodes, remark):
    place_on_hosts(me, hosts)
    check_nodes(me, nodes, remark, ranks_per_node=ranks_per_node)


@pytest.mark.ranks(4, backends=["cpu"])
def test_too_many_nodes(me):
    me.patch("hybrid_ep._transport.topology.MAX_NODES", 3)
    with pytest.raises(ValueError, match="4 nodes of 1, past the limit of 3 nodes"):
        me.buffer(ranks_per_node=1)


@pytest.mark.parametrize(
    ("domains", "size"),
    [((72, 72, 72), 72), ((64, 72), 8), ((256,), 128), ((144,), 72), ((7, 1), 1)],
)
def test_the_size_of_large_nodes(domains, size):
    starts = [sum(domains[:index]) for index in range(len(domains))]
    runs = [range(start, start + count) for start, count in zip(starts, domains, strict=True)]
    assert largest_node([run for run in runs for _ in run]) == size
