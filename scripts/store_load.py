"""What a buffer costs the job's store, counted on the wire. It needs no GPU and no launcher.

The ranks are threads, each with a connection of its own, and all of their requests pass through a
relay that counts them. One address space must hold all their mappings, so `--ranks` times
`--ranks-per-node` can be about 2,000 at most.
"""

import argparse
import contextlib
import json
import resource
import socket
import socketserver
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch.distributed as dist

import hybrid_ep
from hybrid_ep._transport.threads import Thread

_HOST = "127.0.0.1"
_SIZE = struct.Struct("=Q")
# `QueryType` in torch's c10d/TCPStoreBackend.hpp, and the fields of each request.
_REQUESTS = [
    ("greet", "4"),
    ("set", "ss"),
    ("compare_set", "sss"),
    ("get", "s"),
    ("add", "s8"),
    ("check", "*s"),
    ("wait", "*s"),
    ("num_keys", ""),
    ("delete_key", "s"),
    ("append", "ss"),
    ("multi_get", "*s"),
    ("multi_set", "*ss"),
    ("cancel_wait", ""),
    ("ping", "4"),
]
_SECOND_HALVES = {("wait", "get"), ("wait", "multi_get"), ("greet", "ping")}


class Load(NamedTuple):
    """For each rank, on average."""

    operations: float
    connections: float
    kilobytes: float  # both ways


class _Relay(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, socket.SOMAXCONN

    def __init__(self, store_port: int) -> None:
        super().__init__((_HOST, 0), _Connection)
        self.store_port = store_port
        self.requests: list[str] = []
        self.sizes: list[int] = []


class _Connection(socketserver.StreamRequestHandler):
    server: _Relay
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with socket.create_connection((_HOST, self.server.store_port)) as store:
            store.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            Thread("relay", lambda: self._answer(store)).start()
            previous = None
            with contextlib.suppress(OSError, struct.error):
                while kind := self.rfile.read(1):
                    name, fields = _REQUESTS[kind[0]]
                    request = kind + self._read(fields)
                    # Torch sends a `get` as a wait and a read, and a greeting as two requests.
                    if (previous, name) not in _SECOND_HALVES:
                        self.server.requests.append(name)
                    self.server.sizes.append(len(request))
                    store.sendall(request)
                    previous = name
                store.shutdown(socket.SHUT_RDWR)

    def _read(self, fields: str) -> bytes:
        """'4' and '8' are numbers, 's' is a string, and '*' repeats the rest so many times."""
        if not fields:
            return b""
        head = self.rfile.read(4 if fields[0] == "4" else _SIZE.size)
        if fields[0] == "*":
            return head + b"".join(self._read(fields[1:]) for _ in range(*_SIZE.unpack(head)))
        text = self.rfile.read(*_SIZE.unpack(head)) if fields[0] == "s" else b""
        return head + text + self._read(fields[1:])

    def _answer(self, store: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while answer := store.recv(1 << 16):
                self.server.sizes.append(len(answer))
                self.request.sendall(answer)


def measure(ranks: int, ranks_per_node: int, idle_seconds: float) -> dict[str, Load]:
    """The load of building one buffer, of leaving it idle, and of one report."""
    loads: dict[str, Load] = {}
    with _relay() as relay, ThreadPoolExecutor(ranks) as threads:

        def count(name: str, step: Callable[[Any], Any], inputs: list[Any]) -> list[Any]:
            requests, sizes = len(relay.requests), len(relay.sizes)
            results = list(threads.map(step, inputs))
            time.sleep(0.2)  # for requests that have no answer
            made, nbytes = relay.requests[requests:], sum(relay.sizes[sizes:])
            greetings = made.count("greet")
            loads[name] = Load(
                (len(made) - greetings) / ranks, greetings / ranks, nbytes / ranks / 1e3
            )
            return results

        def build(group: dist.ProcessGroup) -> hybrid_ep.Buffer:
            return hybrid_ep.Buffer(
                group,
                hidden_size=8,
                num_experts=ranks,
                top_k=1,
                max_tokens=1,
                device="cpu",
                ranks_per_node=ranks_per_node,
            )

        stores = [dist.TCPStore(_HOST, relay.server_address[1]) for _ in range(ranks)]
        groups = [_Group(store, rank, ranks) for rank, store in enumerate(stores)]
        time.sleep(0.2)
        buffers = count("build", build, groups)
        count("idle", time.sleep, [idle_seconds])
        count("report", hybrid_ep.Buffer.report, buffers)
        list(threads.map(hybrid_ep.Buffer.close, buffers))
    return loads


class _Group(dist.ProcessGroup):
    """A buffer needs no more of a group than this."""

    def __init__(self, store: dist.Store, rank: int, ranks: int) -> None:
        super().__init__(rank, ranks)  # type: ignore[call-arg]
        self._store = store

    def get_group_store(self) -> dist.Store:
        return self._store


@contextlib.contextmanager
def _relay() -> Iterator[_Relay]:
    store = dist.TCPStore(_HOST, 0, is_master=True, wait_for_workers=False)
    with _Relay(store.port) as relay:
        Thread("relay", lambda: relay.serve_forever(0.05)).start()
        try:
            yield relay
        finally:
            relay.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--ranks-per-node", type=int, default=8)
    parser.add_argument("--idle-seconds", type=float, default=10)
    arguments = parser.parse_args()
    # All the ranks' descriptors are one process's here.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    loads = measure(arguments.ranks, arguments.ranks_per_node, arguments.idle_seconds)
    print(json.dumps({name: load._asdict() for name, load in loads.items()}))


if __name__ == "__main__":
    main()
