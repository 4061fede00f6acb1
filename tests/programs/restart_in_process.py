"""2 x 2 ranks lose one at a random moment, again and again, and the others start over in place.

The sequence is that of nvidia-resiliency-ext: another thread aborts the buffers and raises in the
main one, and the device must then answer. A new process takes the lost rank's place. Rank 0 is
never lost, so that it shows what builds up. The arguments are the device and the number of losses.
"""

import contextlib
import ctypes
import gc
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

import hybrid_ep

from ..harness.hangs import end_with_stacks
from . import endless

CONTEXT = multiprocessing.get_context("fork")
NEVER = 10_000  # a timeout that outlasts the test


class Restart(BaseException):
    pass


def monitor(orders):
    orders.recv()
    for buffer in hybrid_ep.buffers():
        buffer.abort()
    interrupt()


def interrupt():
    main = ctypes.c_ulong(threading.main_thread().ident)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(Restart))


def train(group, rank, attempt, orders):
    threading.Thread(target=monitor, args=(orders,)).start()
    orders.send("started")
    with contextlib.suppress(hybrid_ep.HybridEPError):
        buffer = endless.build(group, DEVICE, 2, NEVER)
        for number in itertools.count(100 * attempt):
            endless.step(buffer, rank, number)
    while True:
        time.sleep(0.01)


def work(rank, first_attempt, orders):
    endless.take_device(rank, DEVICE)
    # The exception is lost if it falls in a finalizer, so it is raised again.
    sys.unraisablehook = lambda _: threading.Timer(0.1, interrupt).start()
    # The same keys every time, so each attempt finds what the last one left.
    group = dist.ProcessGroup(endless.connect(PORT, "job"), rank, endless.RANKS)
    for attempt in itertools.count(first_attempt):
        orders.send("idle")
        orders.recv()
        with endless.build(group, DEVICE, 2, 60) as buffer:
            for number in range(3):
                endless.step(buffer, rank, number)
            buffer.report()
        for thread in threading.enumerate():
            if thread.name == "hybrid_ep connect":  # to a rank that was lost just then
                thread.join(30)
        gc.collect()
        time.sleep(0.3)  # for threads that are ending
        os.write(1, f"{json.dumps([attempt, rank, endless.held(DEVICE)])}\n".encode())
        orders.send("checked")
        orders.recv()
        with contextlib.suppress(Restart):
            train(group, rank, attempt, orders)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        gc.collect()


def start(rank, attempt):
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=work, args=(rank, attempt, theirs), daemon=True)
    process.start()
    return process, ours


def hear(word, ranks, seconds=120):
    for rank, (process, pipe) in ranks.items():
        if not (has_spoken := pipe.poll(seconds)):
            end_with_stacks(process.pid)
        assert has_spoken and pipe.recv() == word, f"rank {rank} is not {word}"


def tell(ranks):
    for _, pipe in ranks.values():
        pipe.send(None)


DEVICE, LOSSES = sys.argv[1], int(sys.argv[2])
_, PORT = endless.host_store(CONTEXT)
job = {rank: start(rank, 0) for rank in range(endless.RANKS)}
try:
    hear("idle", job)
    for loss in range(LOSSES + 1):
        tell(job)
        hear("checked", job)
        if loss == LOSSES:
            break
        tell(job)
        hear("started", job)
        chance = random.Random(loss)
        time.sleep(0.5 * chance.random() ** 2)
        lost, _ = job[victim := chance.randrange(1, endless.RANKS)]
        os.kill(lost.pid, chance.choice([signal.SIGKILL, signal.SIGSTOP]))
        time.sleep(0.3 * chance.random())
        survivors = {rank: each for rank, each in job.items() if rank != victim}
        tell(survivors)
        hear("idle", survivors, 10)  # as long as Megatron's health check allows
        lost.kill()
        lost.join()
        job[victim] = start(victim, loss + 1)
        hear("idle", {victim: job[victim]})
finally:
    for process, _ in job.values():
        process.kill()
