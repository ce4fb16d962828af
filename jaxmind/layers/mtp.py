"""A head for multi-token prediction (MTP), as Qwen3.5 ships it.

At position i it takes the model's normalised output there and the embedding of token i + 1. The
model's own LM head turns its result into logits for token i + 2. To look further ahead, that result
goes back in at position i + 1, in place of the model's output.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmind.layers.batch import BatchPlanner, PagedBatch
from jaxmind.layers.decoder_layer import DecoderLayer, LayerSpec
from jaxmind.layers.linear import Linear
from jaxmind.layers.norm import RMSNorm
from jaxmind.layers.rules import Rule, Rules, linear_rules, nested
from jaxmind.layers.sublayer import BuildContext

MTP = "mtp"  # The head's name, in a checkpoint and among the parameters' paths.


class MTPHead(nnx.Module):
    def __init__(self, layer: LayerSpec, context: BuildContext, cache_group: int) -> None:
        placement, hidden = context.placement, context.hidden
        norm = partial(RMSNorm, context.norm, placement, hidden=hidden)
        self.embedding_norm, self.hidden_norm, self.norm = norm(), norm(), norm()
        # Whole on every device: it is small, and a split one would need a collective.
        self.fc = Linear(placement, hidden=hidden, joined=2 * hidden)
        self.layer = DecoderLayer(layer, context)
        self.cache_group = cache_group

    def __call__(
        self,
        embedded: Float[Array, "tokens hidden"],
        hidden: Float[Array, "tokens hidden"],
        cache: Any,
        batch: PagedBatch,
    ) -> tuple[Float[Array, "tokens hidden"], Any]:
        """Returns the normalised output, and the cache with this batch's KV."""
        x = self.fc(
            jnp.hstack([self.embedding_norm(embedded).value(), self.hidden_norm(hidden).value()])
        )
        metadata = self.layer.mixer.plan(BatchPlanner(batch, None), self.cache_group)
        x, cache = self.layer(x, cache, metadata, batch.live)
        return self.norm(x).value(), cache


def mtp_rules(layer: LayerSpec, hidden: int, *, stacked: bool) -> Rules:
    """Paths and tensor names are relative to the head."""
    norms = {
        "embedding_norm": "pre_fc_norm_embedding",
        "hidden_norm": "pre_fc_norm_hidden",
        "norm": "norm",
    }
    for path, name in norms.items():
        yield f"{path}.scale", Rule({f"{name}.weight": (hidden,)})
    yield from linear_rules("fc", {"fc": hidden}, 2 * hidden)
    yield from nested(layer.rules(hidden, stacked=stacked), "layer", "layers.0")


def is_in_mtp(path: str) -> bool:
    """For a parameter's path, or a tensor's usual name."""
    return path.startswith(f"{MTP}.")
