"""A network for GIN that needs no NIC. It can delay puts, reorder them, and lose its peers.

It is plugin.cpp, which runs under NCCL's own GIN proxy.
"""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
BUILD = SOURCES.parents[2] / "build" / "gin"
# NCCL unloads a plugin with its last communicator. The CUDA context and the counts have to stay.
COMPILE = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-Wl,-z,nodelete"]


def environment(*, seed=0, longest_delay_s=0.0, lose_after_puts=-1):
    """The variables of a rank, beside an `NCCL_HOSTID` for each node.

    The arguments serve whole programs. The first two are those of `Network.reorder`. With the
    third, a rank calls `Network.lose_peers` once it has started that many puts, before the next.
    """
    return {
        "NCCL_RMA_PLUGIN": str(_build()),
        "NCCL_NET_PLUGIN": "none",
        "NCCL_IB_DISABLE": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_FAMILY": "AF_INET",
        "NCCL_RAS_ENABLE": "0",
        # The plugin has a context of its own, and MPS has queues for only 15 contexts of 8 each.
        "CUDA_DEVICE_MAX_CONNECTIONS": "4",
        "TEST_GIN_SEED": str(seed),
        "TEST_GIN_LONGEST_DELAY_S": str(longest_delay_s),
        "TEST_GIN_LOSE_AFTER_PUTS": str(lose_after_puts),
    }


def network():
    """In a process that has `environment()`, before or after NCCL has loaded the plugin."""
    return Network(ctypes.CDLL(os.environ["NCCL_RMA_PLUGIN"]))


class Network:
    """This process's end. The counts are of all its communicators, since it began."""

    def __init__(self, plugin):
        self._plugin = plugin
        plugin.test_gin_bytes_put.restype = plugin.test_gin_overtakes.restype = ctypes.c_int64

    def reorder(self, seed, longest_delay_s):
        """Delays half of the later puts, each by a random time. A longest delay of 0 ends that.

        A delay follows from the seed, the two ranks, and the put's number in its communicator.
        """
        self._plugin.test_gin_reorder(ctypes.c_uint32(seed), ctypes.c_double(longest_delay_s))

    def lose_peers(self):
        """Cuts off the communicators that exist now, both ways. Later ones work.

        No put completes or fails, so NCCL's queues fill. The peers' puts fail only once this rank
        destroys the communicator.
        """
        self._plugin.test_gin_lose_peers()

    def bytes_put(self):
        """Counted when NCCL's proxy starts a put, and without the signals."""
        return self._plugin.test_gin_bytes_put()

    def overtakes(self):
        """How many puts went before an earlier one to the same peer."""
        return self._plugin.test_gin_overtakes()


def _build():
    text = [(SOURCES / name).read_text() for name in ("plugin.cpp", "regions.h")]
    plugin = BUILD / f"{hashlib.sha256(repr([COMPILE, text]).encode()).hexdigest()[:16]}.so"
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not plugin.exists():
            unfinished = BUILD / "unfinished"
            subprocess.run([*COMPILE, SOURCES / "plugin.cpp", "-o", unfinished, "-ldl"], check=True)
            unfinished.rename(plugin)
    return plugin
