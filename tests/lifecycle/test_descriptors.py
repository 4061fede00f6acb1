"""Windows' descriptors go only between the group's own processes."""

import os
import socket
from contextlib import ExitStack, closing

import pytest
import torch.distributed as dist

from hybrid_ep._transport import file_descriptors


@pytest.fixture
def inbox():
    with closing(file_descriptors.Inbox()) as inbox:
        yield inbox


def test_strangers_get_nothing_give_nothing_and_block_nothing(inbox, tmp_path):
    with ExitStack() as stack:
        window, fake = (stack.enter_context(open(tmp_path / name, "w")) for name in "wf")
        silent, noisy = (
            stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) for _ in "sn"
        )
        for stranger in (silent, noisy):
            stranger.connect("\0" + inbox.address["name"])
        noisy.send(b"hello")
        file_descriptors.give(fake.fileno(), 1, inbox.address | {"secret": "0" * 32}, 5)
        file_descriptors.give(window.fileno(), 1, inbox.address, 5)
        received = inbox.collect({1}, 5)
        assert os.path.sameopenfile(received[1], window.fileno())
        inbox.close()
        assert silent.recv(100) == noisy.recv(100) == b""


def test_a_peer_that_sends_nothing_ends_the_wait(inbox):
    assert inbox.collect({1}, 0.05) == {}


@pytest.mark.ranks(2, backends=["cpu"])
def test_nothing_is_given_to_another_process_than_the_one_named(me):
    with closing(file_descriptors.Inbox()) as inbox:
        addresses = [None, None]
        dist.all_gather_object(addresses, inbox.address, me.group)
        with pytest.raises(PermissionError, match="another process"):
            file_descriptors.give(0, me.rank, addresses[1 - me.rank] | {"pid": 1}, 5)
        me.meet()
        assert inbox.collect({1 - me.rank}, 0.05) == {}


def test_a_crowd_of_silent_strangers_blocks_nothing_and_holds_few_descriptors(inbox):
    with ExitStack() as stack:
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(300):
            stranger = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            stranger.connect("\0" + inbox.address["name"])
        file_descriptors.give(stranger.fileno(), 1, inbox.address, 5)
        assert list(inbox.collect({1}, 5)) == [1]
        assert len(os.listdir("/proc/self/fd")) < before + 300 + 100
