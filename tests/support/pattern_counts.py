"""How many of each pattern the pass must replace, worked out from each architecture.

A mode is INFERENCE, TRAINING or CHECKPOINTED, which is training with each block as a subgraph.
"""

from collections import Counter

import torch

INFERENCE, TRAINING, CHECKPOINTED = "inference", "training", "checkpointed"


def replaced(backend):
    """The counts of each graph that `backend` compiled."""
    return [Counter(f.pattern for f in graph if f.reason is None) for graph in backend.graphs]


def _pre_norms(name, blocks, per_block, mode):
    """The norms of a stack that has one before each sublayer, and one at its end."""
    total = blocks * per_block + 1
    if mode == CHECKPOINTED:
        # A block's first norm has no sum before it in its subgraph.
        return Counter({name: blocks + 1, f"add_{name}": total - blocks - 1})
    # The first is left to Inductor, which fuses it with the embeddings.
    if mode == INFERENCE:
        return Counter({name: total - 1})
    # Where a gradient bypasses the norm, the norm takes the sum. None bypasses the last.
    return Counter({name: 1, f"add_{name}": total - 2})


def bert(config, mode):
    """Post-norm, so products take the sums in any mode. The head is two layers around a norm."""
    n = config.num_hidden_layers
    return Counter(multi_linear=n, attention=n, linear=n + 2, mlp=n, layer_norm=2 * n + 1)


def gpt2(config, mode):
    """Q, K and V are one layer already."""
    n = config.num_hidden_layers
    return Counter(attention=n, linear=2 * n + 1, mlp=n) + _pre_norms("layer_norm", n, 2, mode)


def vit(config, mode):
    n = config.num_hidden_layers
    layers = Counter(multi_linear=n, attention=n, linear=n + 1, mlp=n)
    return layers + _pre_norms("layer_norm", n, 2, mode)


def timm_vit(blocks, mode):
    layers = Counter(attention=blocks, linear=2 * blocks + 2, mlp=blocks)
    return layers + _pre_norms("layer_norm", blocks, 2, mode)


def llama(config, mode):
    """One `rope` turns both the queries and the keys."""
    n = config.num_hidden_layers
    layers = Counter(multi_linear=n, rope=n, attention=n, linear=n + 1, gated_mlp=n)
    return layers + _pre_norms("rms_norm", n, 2, mode)


def t5_encoder(config, mode):
    n = config.num_layers
    layers = Counter(multi_linear=n, attention=n, linear=n, mlp=n)
    return layers + _pre_norms("rms_norm", n, 2, mode)


def t5_decoder(config, mode):
    """With the head."""
    n = config.num_decoder_layers
    # All blocks project the encoder's output, and one op takes four layers of a graph.
    cross = n if mode == CHECKPOINTED else n // 2
    layers = Counter(multi_linear=n + cross, attention=2 * n, linear=3 * n + 1, mlp=n)
    # Inductor fuses the last norm with the scaling before the head.
    return layers + _pre_norms("rms_norm", n, 3, mode) - Counter(rms_norm=1)


def t5(config, mode):
    return t5_encoder(config, mode) + t5_decoder(config, mode)


def of_forward(model, mode):
    """For a transformers model with its head, whose logits are returned, so the loss is left."""
    counts = {"bert": bert, "gpt2": gpt2, "llama": llama, "t5": t5, "vit": vit}
    has_patches = model.config.model_type == "vit" and model.dtype != torch.float32
    return counts[model.config.model_type](model.config, mode) + Counter(linear=has_patches)
