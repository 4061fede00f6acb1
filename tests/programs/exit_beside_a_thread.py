"""Exits while a thread of ours is inside torch, with the GIL released.

The arguments name the thread, and say whether the watchdog's `close()` gets Ctrl-C.
"""

import atexit
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import hybrid_ep

inside = threading.Event()
atexit.register(inside.wait, 30)  # after the buffer's own handler


def stay_in_torch(seconds):
    assert threading.current_thread().name == f"hybrid_ep {sys.argv[1]}"
    inside.set()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        torch.ones(2**18).sum()
    print("the thread has finished", flush=True)


class SlowToFree:
    def __del__(self):
        stay_in_torch(1)


def drop_while_the_device_waits():
    backend = buffer._exchange.backend
    status = backend.status

    def drain(whole_device=False):
        while not status.abort:
            time.sleep(0.01)
        time.sleep(0.5)  # so that this thread is the last to hold the back end

    backend.wait_idle, backend.drain = lambda _: bool(status.abort), drain
    backend.tensors = SlowToFree()


dist.init_process_group("gloo")
sizes = {"hidden_size": 8, "num_experts": 2, "top_k": 1, "max_tokens": 4}
nodes = {"ranks_per_node": 1 if sys.argv[1] == "watchdog" else 2}
buffer = hybrid_ep.Buffer(dist.group.WORLD, **sizes, **nodes, device="cpu")
if sys.argv[1] == "release":
    drop_while_the_device_waits()
    del buffer
else:
    buffer._exchange._lifetime.rail.engine.close = lambda: stay_in_torch(3)
    if sys.argv[2:] == ["interrupted"]:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            buffer.close()
    else:
        buffer.close()  # which waits for two seconds
