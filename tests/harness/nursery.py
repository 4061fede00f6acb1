"""A process that forks the tests' workers, and is itself forked before any test has run.

So workers have every test module, with pytest's asserts, at no cost. Pytest's own process would not
do: once a test there has made torch start CUDA, no child of it can.
"""

import contextlib
import multiprocessing
import os
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

_FORK = multiprocessing.get_context("fork")
_GONE = (EOFError, ConnectionError)  # after Ctrl-C, and the workers with it


class Nursery:
    def __init__(self):
        self._pipe, theirs = _FORK.Pipe()
        self._process = _FORK.Process(target=_serve, args=(theirs, self._pipe))
        self._process.start()
        theirs.close()

    def start(self, target, *arguments):
        """Runs `target(pipe, *arguments)` in a new process. Returns its id, and the other end."""
        self._pipe.send((target, arguments))
        return self._pipe.recv(), Connection(recv_handle(self._pipe))

    def kill(self, pid):
        """Returns once it is gone."""
        with contextlib.suppress(*_GONE):
            self._pipe.send(pid)
            self._pipe.recv()

    def close(self):
        with contextlib.suppress(*_GONE):
            self._pipe.send(None)
        self._process.join()


def _serve(pipe, other_end):
    other_end.close()
    workers = {}
    try:
        while request := pipe.recv():
            if isinstance(request, int):
                workers[request].kill()
                workers.pop(request).join()
                pipe.send(None)
                continue
            ours, theirs = _FORK.Pipe()
            worker = _FORK.Process(target=request[0], args=(theirs, *request[1]), daemon=True)
            worker.start()
            workers[worker.pid] = worker
            pipe.send(worker.pid)
            send_handle(pipe, ours.fileno(), os.getppid())
            ours.close()
            theirs.close()
    except (EOFError, KeyboardInterrupt):
        pass  # pytest has gone, or is going
    finally:
        for worker in workers.values():
            worker.kill()
