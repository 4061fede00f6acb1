"""For each seed, a job loses a random rank at a random moment. Prints whom the survivors name.

The arguments are the first seed and the number of seeds.
"""

import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import time

import torch.distributed as dist

import hybrid_ep

from . import endless

AT_ONCE, TIMEOUT = 4, 6
CONTEXT = multiprocessing.get_context("fork")


def work(rank, seed, nodes, port, pipe):
    endless.join(rank, endless.connect(port, seed))
    pipe.send("joined")
    pipe.recv()
    try:
        with endless.build(dist.group.WORLD, "cpu", nodes, TIMEOUT) as buffer:
            for number in itertools.count(100 * seed):
                endless.step(buffer, rank, number)
    except hybrid_ep.PeerTimeout as error:
        pipe.send([error.ranks, str(error)])
    except Exception as error:
        pipe.send([None, repr(error)])


def trial(seed, port, busy):
    chance = random.Random(seed)
    nodes, victim = 1 + seed % 2, chance.randrange(endless.RANKS)
    fate = chance.choice([signal.SIGKILL, signal.SIGSTOP])
    pipes = [CONTEXT.Pipe() for _ in range(endless.RANKS)]
    ranks = [
        CONTEXT.Process(target=work, args=(rank, seed, nodes, port, pipe))
        for rank, (_, pipe) in enumerate(pipes)
    ]
    with busy:  # only one job at a time needs the processor
        for process in ranks:
            process.start()
        for pipe, _ in pipes:
            pipe.recv()
        for pipe, _ in pipes:
            pipe.send("start")
        time.sleep(delay := 0.5 * chance.random() ** 2)  # often while the buffer is being built
        os.kill(ranks[victim].pid, fate)
    deadline = time.monotonic() + 8 * TIMEOUT
    answers = [
        pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else [None, "it hung"]
        for rank, (pipe, _) in enumerate(pipes)
        if rank != victim
    ]
    for process in ranks:
        process.kill()
        process.join()
    result = {"seed": seed, "fate": fate.name, "delay": delay, "victim": victim, "said": answers}
    os.write(1, f"{json.dumps(result)}\n".encode())


def trials(seeds, port, busy):
    for seed in seeds:
        trial(seed, port, busy)


first, count = map(int, sys.argv[1:])
_, store_port = endless.host_store(CONTEXT)
shares = [range(first + n, first + count, AT_ONCE) for n in range(AT_ONCE)]
lock = CONTEXT.Lock()
runners = [CONTEXT.Process(target=trials, args=(share, store_port, lock)) for share in shares]
for runner in runners:
    runner.start()
for runner in runners:
    runner.join()
