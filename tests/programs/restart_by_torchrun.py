"""Under torchrun, 2 x 2 ranks lose one at a random moment of every attempt but the last.

The arguments are the device and the number of losses.
"""

import itertools
import json
import os
import random
import signal
import sys
import threading
import time

import torch.distributed as dist

from . import endless

device, losses = sys.argv[1], int(sys.argv[2])
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
chance = random.Random(attempt)
endless.take_device(rank, device)
# Gloo itself would read an earlier attempt's addresses. Our buffers get the store as it was left.
store, _, _ = next(dist.rendezvous("env://"))
endless.join(rank, dist.PrefixStore(f"attempt/{attempt}", store))
group = dist.ProcessGroup(store, rank, endless.RANKS)

with endless.build(group, device, 2, 60) as buffer:
    for number in range(3):
        endless.step(buffer, rank, number)
    _, *while_open = endless.held(device)
# Descriptors are counted once it is closed: until then, a rank that happened to wait has one more.
time.sleep(0.3)  # for threads that are ending
descriptors, *_ = endless.held(device)
os.write(1, f"{json.dumps([attempt, rank, [descriptors, *while_open]])}\n".encode())
dist.barrier()
if attempt < losses:
    if rank == chance.randrange(endless.RANKS):
        threading.Timer(0.5 * chance.random() ** 2, signal.raise_signal, [signal.SIGKILL]).start()
    with endless.build(group, device, 2, 60) as buffer:
        for number in itertools.count(100 * attempt):
            endless.step(buffer, rank, number)
