"""Two hosts on one machine: network namespaces, joined by a veth pair and to nothing else."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

INTERFACE = "veth0"  # in each namespace
_ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples, so no name server is on the link
_LAUNCHER = Path(__file__).resolve().parent / "launch" / "two_hosts.sh"


class Unavailable(Exception):
    """This machine or user cannot make the hosts; the message says why."""


class Hosts:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def slow_down(self, rate: str) -> None:
        """To a rate in tc's notation, each way."""
        # A deep queue, so that TCP is paced and loses no packets.
        bucket = ["tbf", "rate", rate, "burst", "256kb", "limit", "64mb"]
        for name in self.names:
            _call("tc", "-n", name, "qdisc", "replace", "dev", INTERFACE, "root", *bucket)

    def describe_queues(self) -> str:
        """What tc says of each end: its rate, and what has passed through it."""
        show = ["-s", "qdisc", "show", "dev", INTERFACE]
        return "".join(_call("tc", "-n", name, *show) for name in self.names)

    def launch(
        self,
        ranks: Sequence[int],
        arguments: Sequence[str],
        *,
        environment: Mapping[str, str] = os.environ,
        output: IO[bytes] | None = None,
        seconds: float = float("inf"),
    ) -> int:
        """Runs two_hosts.sh with so many ranks on each host. The first failure ends both, and its
        status is returned. Raises TimeoutError after `seconds`."""
        shared = {"OMP_NUM_THREADS": "1", **environment}
        shared |= {"PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": INTERFACE}
        deadline = time.monotonic() + seconds
        with contextlib.ExitStack() as cleanup:
            processes = []
            for node, (name, count) in enumerate(zip(self.names, ranks, strict=True)):
                command = ["bash", str(_LAUNCHER), str(node), _ADDRESSES[0], *arguments]
                process = subprocess.Popen(
                    ["ip", "netns", "exec", name, *command],
                    env=shared | {"RANKS_PER_HOST": str(count)},
                    stdout=output,
                    stderr=output,
                )
                cleanup.callback(_stop, process)
                processes.append(process)
            while time.monotonic() < deadline:
                statuses = [process.poll() for process in processes]
                if any(statuses) or None not in statuses:
                    return next(filter(None, statuses), 0)
                time.sleep(0.1)
        raise TimeoutError(f"the job did not finish within {seconds:g} s")


@contextlib.contextmanager
def two_hosts() -> Iterator[Hosts]:
    """Deleting a namespace deletes the link too, so nothing else is left to clean up."""
    if os.geteuid():
        raise Unavailable("making network namespaces needs root")
    stem = f"hybrid-ep-{os.getpid()}-{secrets.token_hex(4)}"
    first, second = names = (f"{stem}-0", f"{stem}-1")
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                _call("ip", "netns", "add", name)
                cleanup.callback(_call, "ip", "netns", "delete", name)
            peer = ["peer", "name", INTERFACE, "netns", second]
            _call("ip", "-n", first, "link", "add", INTERFACE, "type", "veth", *peer)
        except OSError as error:
            raise Unavailable(f"cannot make network namespaces: {error}") from None
        for name, address in zip(names, _ADDRESSES, strict=True):
            _call("ip", "-n", name, "address", "add", f"{address}/30", "dev", INTERFACE)
            # Jumbo frames, as a cluster's network has.
            _call("ip", "-n", name, "link", "set", INTERFACE, "mtu", "9000", "up")
            _call("ip", "-n", name, "link", "set", "lo", "up")
        yield Hosts(names)


def _call(*command: str) -> str:
    if not shutil.which(command[0]):
        raise Unavailable(f"there is no `{command[0]}` on PATH: install iproute2")
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise OSError(f"`{' '.join(command)}` failed: {result.stderr.strip()}")
    return result.stdout


def _stop(torchrun: subprocess.Popen[bytes]) -> None:
    torchrun.terminate()  # it passes that on to its workers, and kills them after 30 s
    try:
        torchrun.wait(40)
    except subprocess.TimeoutExpired:
        torchrun.kill()
        torchrun.wait()
