"""Ending processes that hang, so that their test fails and shows where each of them was."""

import contextlib
import signal
import time

import psutil

_DUMP_SECONDS = 2


def end_with_stacks(*pids):
    """Ends their descendants too. A Python with `faulthandler` enabled writes its stacks first."""
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    # All are stopped first, so that none moves on when its peer dies.
    for step in (psutil.Process.suspend, _abort, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                step(process)


def _abort(process):
    with contextlib.suppress(OSError, psutil.AccessDenied):
        process.rlimit(psutil.RLIMIT_CORE, (0, 0))
    process.send_signal(signal.SIGABRT)
    process.resume()
    deadline = time.monotonic() + _DUMP_SECONDS
    while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
        time.sleep(0.01)
