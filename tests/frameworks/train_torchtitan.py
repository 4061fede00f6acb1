"""Trains a small Qwen3 MoE with torchtitan's own trainer, under each of its back ends."""

import collections
import dataclasses
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch._library import opaque_object
from torch._library.infer_schema import SUPPORTED_RETURN_TYPES
from torch.distributed import distributed_c10d, fsdp
from torchtitan.tools import utils

import hybrid_ep

from . import training

# Of 8 experts. So every rank gets rows, as torchtitan's hybridep needs (docs/frameworks.md).
TOP_K = 7


def adapt_an_older_torch():
    """torchtitan 0.3 is written for torch 2.14. This is what 2.11 to 2.13 lack."""
    if hasattr(opaque_object, "CustomClassBase"):
        return
    opaque_object.CustomClassBase = opaque_object.OpaqueBase
    vars(torch.distributed).setdefault("set_timeout", distributed_c10d._set_pg_timeout)
    vars(torch.compiler).setdefault("_is_non_strict_tracing", lambda: False)
    register = opaque_object.register_opaque_type

    def register_as_a_result_too(kind, **options):
        register(kind, **options)
        SUPPORTED_RETURN_TYPES[kind] = opaque_object.get_opaque_type_name(kind)

    opaque_object.register_opaque_type = register_as_a_result_too
    if not hasattr(fsdp, "DataParallelMeshDims"):
        fsdp.DataParallelMeshDims = object
        from torchtitan.models.qwen3 import parallelize

        parallelize.apply_fsdp_to_decoder = shard_experts_apart


def shard_experts_apart(model, mesh, *, param_dtype, reduce_dtype, edp_mesh, **_):
    """In torch 2.11, all the parameters of an FSDP module have the same mesh."""
    from torchtitan.distributed.fsdp import disable_fsdp_gradient_division

    policy = fsdp.MixedPrecisionPolicy(param_dtype, reduce_dtype, cast_forward_inputs=False)
    for block in model.layers.values():
        fsdp.fully_shard(block.moe.routed_experts.inner_experts, mesh=edp_mesh, mp_policy=policy)
    fsdp.fully_shard(model, mesh=mesh, mp_policy=policy)
    disable_fsdp_gradient_division(model)


def stand_in_for_the_gpu():
    """Before the rest of torchtitan is imported, which takes its device from here."""

    def nothing(*_):
        pass

    utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
    utils.device_module = SimpleNamespace(
        **dict.fromkeys(("set_device", "reset_peak_memory_stats", "empty_cache"), nothing),
        synchronize=nothing,
        current_device=lambda: 0,
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: SimpleNamespace(total_memory=2**34),
        memory_stats=lambda _: collections.defaultdict(int),
    )


def offer_its_operators_on_the_cpu():
    """They are registered for CUDA alone. These are the same functions."""
    from torchtitan.distributed.deepep import deepep, hybridep

    for name in ("dispatch", "combine"):
        torch.library.impl(f"deepep::{name}", "cpu", getattr(deepep, f"_{name}_op_impl"))
    for name in ("dispatch", "combine", "dispatch_bwd", "combine_bwd"):
        operator = getattr(hybridep, f"_{name}_impl")
        operator.register_kernel("cpu", operator._init_fn)


def make_config(backend, folder):
    from torchtitan.components.dataloader import BaseDataLoader
    from torchtitan.config import Configurable
    from torchtitan.models import qwen3
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.qwen3.config_registry import qwen3_moe_deepep

    class NoTokenizer(Configurable):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(Configurable.Config):
            pass

        def __init__(self, config, **_):
            pass

    class Bytes(BaseDataLoader):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(BaseDataLoader.Config):
            pass

        def __init__(self, config, *, dp_rank, **_):
            self.replica = dp_rank

        def __iter__(self):
            for step in itertools.count():
                tokens = training.batch(step, self.replica)
                positions = torch.arange(training.LENGTH).repeat(training.BATCH, 1)
                yield (
                    {"input": tokens[:, :-1].clone(), "positions": positions},
                    tokens[:, 1:].clone(),
                )

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    config = qwen3_moe_deepep()
    config.model_spec = spec = qwen3.model_registry("debugmodel_moe", moe_comm_backend=backend)
    spec.model.layers = qwen3._build_qwen3_moe_layers(
        n_layers=2,
        dim=spec.model.dim,
        n_heads=2,
        n_kv_heads=1,
        head_dim=128,
        moe_hidden_dim=64,
        num_experts=8,
        top_k=TOP_K,
        attn_backend="flex",
        rope=spec.model.layers[0].attention.rope,
        moe_comm_backend=backend,
    )
    for layer in spec.model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()  # needs no compiler
    config.dataloader, config.dump_folder = Bytes.Config(), str(folder / backend)
    config.loss = config.loss.loss_fn  # not in chunks, which reaches into FSDP
    config.tokenizer = NoTokenizer.Config()
    config.training.steps = training.STEPS
    config.training.local_batch_size, config.training.seq_len = training.BATCH, training.LENGTH
    config.debug.seed = 0
    config.parallelism.spmd_backend = "partial_dtensor"  # gloo refuses the default's all-to-all
    return config


def train(backend, folder):
    before, trainer = len(hybrid_ep.buffers()), make_config(backend, folder).build()
    (model,), losses, norms = trainer.model_parts, [], {}

    def log(step, loss, *_, **__):
        losses.append(loss)
        if step == 1:
            for name, parameter in model.named_parameters():
                norms[name] = parameter.grad.full_tensor().norm().item()

    trainer.metrics_processor.log = log
    for module in model.modules():
        if isinstance(module, fsdp.FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # the only one that gloo has
    trainer.train()
    trainer.close()
    buffers = [buffer.device.type for buffer in hybrid_ep.buffers()[before:]]
    return {"losses": losses, "gradient norms": norms, "buffers": buffers}


def main(folder):
    if on_cpu := training.start().type == "cpu":
        stand_in_for_the_gpu()
    adapt_an_older_torch()
    if on_cpu:
        offer_its_operators_on_the_cpu()
    results = {name: train(name, folder) for name in ("standard", "deepep", "hybridep")}
    training.finish(results, folder / "results.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
