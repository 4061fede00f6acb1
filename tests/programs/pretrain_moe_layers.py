"""pretrain.py with the one class of layer whose `local` graphs can leave the experts out."""

import pretrain
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.transformer_layer import MoETransformerLayer

gpt_layer_specs.TransformerLayer = MoETransformerLayer
if __name__ == "__main__":
    pretrain.main()
