"""Reads and overrides the choices of transformers' routers."""

from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np


def chosen_experts(checkpoint, tokens):
    """`[tokens, layers, top_k]`, with each token's experts sorted, and -1 in dense layers."""
    config = checkpoint.model.config
    table = np.full((len(tokens), config.num_hidden_layers, config.num_experts_per_tok), -1)

    def note(layer, router, inputs, output):
        table[:, layer] = np.sort(output[2].numpy())

    with on_routers(checkpoint, note):
        checkpoint.logits(tokens)
    return table


@contextmanager
def on_routers(checkpoint, hook):
    """A router's output is its logits, the weights of its choices, and those choices."""
    with ExitStack() as hooks:
        for index, layer in enumerate(checkpoint.model.model.layers):
            if router := getattr(layer.mlp, "gate", None) or getattr(layer.mlp, "router", None):
                hooks.enter_context(router.register_forward_hook(partial(hook, index)))
        yield
