"""A test that hangs must fail, show where it was, and leave no process behind."""

import re
import time

import psutil
import pytest

from .. import programs
from . import ranks

# One child is stopped, and one has a session of its own, as torchrun's workers do.
FAMILY = """
import os, signal, time

def wait_in_the_child():
    os.write(1, b"pid %d " % os.getpid())
    time.sleep(3600)

if not os.fork():
    os.setsid()
    wait_in_the_child()
if not os.fork():
    os.write(1, b"pid %d " % os.getpid())
    signal.raise_signal(signal.SIGSTOP)
time.sleep(3600)
"""


@pytest.mark.parametrize("check", [True, False])
def test_a_program_that_hangs(monkeypatch, check):
    monkeypatch.setattr(programs, "SECONDS", 3)
    with pytest.raises(AssertionError, match=r"(?s)within 3 s.*in wait_in_the_child") as caught:
        programs.run_python("-Sc", FAMILY, check=check)
    children = {int(pid) for pid in re.findall(r"pid (\d+)", str(caught.value))}
    assert len(children) == 2
    assert not [
        process
        for process in psutil.process_iter(["status"])
        if process.pid in children and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def wait_in_the_worker(me, seconds):
    time.sleep(seconds * me.rank)


def test_a_worker_that_hangs(monkeypatch, run):
    run(2, "cpu", wait_in_the_worker, seconds=0)  # starts the workers
    monkeypatch.setattr(ranks, "CASE_SECONDS", 3)
    with pytest.raises(AssertionError, match=r"(?s)rank 1: did not finish.*in wait_in_the_worker"):
        run(2, "cpu", wait_in_the_worker, seconds=3600)
