"""Whole GPT models, stepped by Megatron's own schedules."""

import torch

from .layers import make_config, seeded_spec

SEQUENCE, BATCH, VOCABULARY = 12, 2, 64


def make_model(me, dispatcher, make_spec=seeded_spec, **settings):
    from megatron.core import parallel_state
    from megatron.core.enums import ModelType
    from megatron.core.models.gpt import GPTModel

    defaults = {"num_layers": 2, "hidden_dropout": 0.0, "attention_dropout": 0.0}
    config = make_config(dispatcher, **defaults | settings)
    model = GPTModel(
        config,
        make_spec(config),
        VOCABULARY,
        SEQUENCE,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )
    model.model_type = ModelType.encoder_or_decoder
    return model.to(me.device, config.params_dtype)


def step_model(me, model, seed=0, micro_batches=3):
    """Every token's loss, and every gradient. The embedding's stands for the inputs'."""
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    generator = torch.Generator().manual_seed(100 * seed + parallel_state.get_data_parallel_rank())
    texts = torch.randint(VOCABULARY, (micro_batches, BATCH, SEQUENCE + 1), generator=generator)
    positions = torch.arange(SEQUENCE, device=me.device).repeat(BATCH, 1)
    future = (positions[0] > positions[0, :, None])[None, None]
    losses = []

    def loss_function(token_losses):
        losses.append(token_losses.detach().clone())
        return token_losses.mean(), {}

    def forward_step(batches, model, return_schedule_plan=False):
        text = next(batches)
        forward = model.build_schedule_plan if return_schedule_plan else model
        tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
        return forward(tokens, positions, future, labels=labels), loss_function

    model.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(texts.to(me.device)),
        model=model,
        num_microbatches=micro_batches,
        seq_length=SEQUENCE,
        micro_batch_size=BATCH,
        forward_only=False,
    )
    torch.cuda.synchronize()
    results = {n: getattr(p, "main_grad", p.grad) for n, p in model.named_parameters()}
    return results | ({"losses": torch.cat(losses)} if losses else {})
