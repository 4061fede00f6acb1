"""What the training programs share: their ranks, their text, and how they report."""

import json
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist

STEPS, BATCH, LENGTH, VOCABULARY = 12, 4, 32, 256
TEXT = "\n".join(topics.values()).encode()


def start():
    """On the GPU where there is one, which the ranks may share."""
    device = torch.device("cpu")
    if gpus := torch.cuda.device_count():
        rank = int(os.environ["RANK"])
        if gpus < int(os.environ["WORLD_SIZE"]):
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"
        os.environ["LOCAL_RANK"] = str(rank % gpus)
        torch.cuda.set_device(device := torch.device("cuda", rank % gpus))
    dist.init_process_group("nccl" if gpus else "gloo")
    return device


def batch(step, replica, length=LENGTH):
    """`[BATCH, length + 1]` bytes of English."""
    first = (step * 64 + replica) * BATCH
    starts = [index * 7919 % (len(TEXT) - length - 1) for index in range(first, first + BATCH)]
    return torch.tensor([list(TEXT[start : start + length + 1]) for start in starts])


def finish(results, path):
    if dist.get_rank() == 0:
        with open(path, "w") as file:
            json.dump(results, file)
    dist.barrier()
    dist.destroy_process_group()
