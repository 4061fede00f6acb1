"""A stock `megatron.training.pretrain` script for 0.21. It knows nothing of hybrid-ep."""

import os
from pydoc_data.topics import topics

import torch
from megatron.core.datasets import utils
from megatron.core.enums import ModelType
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config


class Text(torch.utils.data.Dataset):
    def __init__(self, samples):
        self.samples, self.text = samples, "\n".join(topics.values()).encode()

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        length = get_args().seq_length + 1
        start = index * 7919 % (len(self.text) - length)
        return torch.tensor(list(self.text[start : start + length]))


def datasets(sizes, **_):
    return Text(sizes[0]), None, None


def forward_step(batches, model):
    batch = next(batches).cuda()
    tokens, labels = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    future = (positions[0] > positions[0, :, None])[None, None]
    losses = model(tokens, positions, future, labels=labels)
    if torch.distributed.get_rank() == 0:
        found = {
            type(m.token_dispatcher) for m in model.modules() if hasattr(m, "token_dispatcher")
        }
        print("dispatcher:", *(kind.__name__ for kind in found))

    def loss_function(losses):
        total, count = losses.sum(), torch.tensor(losses.numel(), device=losses.device)
        return total, count.int(), {"lm loss": torch.stack([total.detach(), count.float()])}

    return losses, loss_function


def main(step=forward_step, **options):
    config = pretrain_cfg_container_from_args(parse_and_validate_args())
    set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, step, **options)


if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
    # Ranks share a card, which NCCL allows if it takes them for different hosts.
    os.environ |= {"LOCAL_RANK": "0", "NCCL_HOSTID": f"rank-{os.environ['RANK']}"}
utils.compile_helpers = lambda: None  # the wheel has no Makefile for them
if __name__ == "__main__":
    main()
