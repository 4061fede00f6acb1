"""pretrain.py with a router that favours the first ranks' experts."""

import pretrain
import torch
from megatron.core.transformer.moe.router import TopKRouter

gating = TopKRouter.gating


def skewed(router, tokens):
    logits = gating(router, tokens)
    # Made on the device, since the router may be captured in a graph.
    return logits - 1.5 * torch.arange(logits.shape[-1], device=logits.device)


TopKRouter.gating = skewed
if __name__ == "__main__":  # older releases save from children that import this file
    pretrain.main()
