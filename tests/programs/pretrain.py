"""A stock `megatron.training.pretrain` script, from 0.17 on. It knows nothing of hybrid-ep."""

import os
from pydoc_data.topics import topics

import torch
from megatron.core.datasets import utils
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.package_info import MAJOR, MINOR
from megatron.training import argument_utils, arguments, get_args, global_vars, pretrain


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


def forward_step(batches, model, return_schedule_plan=False):
    batch = next(batches).cuda()
    tokens, labels = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
    positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
    future = (positions[0] > positions[0, :, None]).repeat(len(tokens), 1, 1, 1)
    forward = model.build_schedule_plan if return_schedule_plan else model
    losses = forward(
        tokens, positions, future, labels=labels, loss_mask=torch.ones_like(labels).float()
    )
    if torch.distributed.get_rank() == 0:
        found = {
            type(m.token_dispatcher) for m in model.modules() if hasattr(m, "token_dispatcher")
        }
        print("dispatcher:", *(kind.__name__ for kind in found))

    def loss_function(losses):
        total, count = losses.sum(), torch.tensor(losses.numel(), device=losses.device)
        return total, count.int(), {"lm loss": torch.stack([total.detach(), count.float()])}

    return losses, loss_function


def make_model(pre_process=True, post_process=True, **_):
    """Until 0.19, a script builds its own."""
    args = get_args()
    config = arguments.core_transformer_config_from_args(args)
    spec = get_gpt_decoder_block_spec(config, args.transformer_impl == "transformer_engine")
    sizes = (args.padded_vocab_size, args.max_position_embeddings)
    return GPTModel(config, spec, *sizes, pre_process=pre_process, post_process=post_process)


def main(step=forward_step, **options):
    options |= {"model_type": ModelType.encoder_or_decoder, "forward_step_func": step}
    if (MAJOR, MINOR) < (0, 19):
        options["model_provider"] = make_model
    if (MAJOR, MINOR) >= (0, 18):
        args = arguments.parse_and_validate_args()
        model = argument_utils.gpt_config_from_args(args) if (MAJOR, MINOR) >= (0, 19) else None
        options["cfg_container"] = argument_utils.pretrain_cfg_container_from_args(args, model)
    if (MAJOR, MINOR) >= (0, 20):
        global_vars.set_run_config(options["cfg_container"])
    if (MAJOR, MINOR) == (0, 20):
        global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(
            options["cfg_container"], args.padded_vocab_size
        )
    pretrain(train_valid_test_dataset_provider=datasets, **options)


datasets.is_distributed = True  # so every tensor-parallel rank reads the batch for itself
if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
    # Ranks share a GPU, which NCCL allows if it takes them for different hosts.
    os.environ |= {"LOCAL_RANK": "0", "NCCL_HOSTID": f"rank-{os.environ['RANK']}"}
utils.compile_helpers = lambda: None  # the wheel has no Makefile for them
if __name__ == "__main__":
    main()
