"""The engine's decoder, around a trainer's arrays as they are traced."""

import logging

import jax.numpy as jnp
from jaxtyping import Array

from jaxmind.checkpoint.params import TensorIndex
from jaxmind.checkpoint.rules import EMBEDDING, HEAD, PER_LAYER_TABLE, ShardLayouts
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.formats.unfused import Fusion, UnfusedWeight
from jaxmind.layers.sharding import Unplaced
from jaxmind.models.decoder import Decoder
from jaxmind.models.spec import ModelSpec

logger = logging.getLogger(__name__)

_TABLES = EMBEDDING, HEAD, PER_LAYER_TABLE  # Each has a row for every token.


def decoder_of(spec: ModelSpec, dtype: jnp.dtype, arrays: dict[str, Array]) -> Decoder:
    model = Decoder(spec, Unplaced(dtype))
    layouts, index = ShardLayouts(model), TensorIndex(spec)
    if index.tied_head in arrays:
        logger.warning(
            "Ignoring %s, so its gradient is 0: the config ties it to %s. Leave it out, or to "
            "train it on its own, set tie_word_embeddings to false",
            index.tied_head,
            index.embedding,
        )
    fusions: dict[object, Fusion] = {}
    for path, rule in index.choose_rules(arrays).items():
        alike = layouts.first_alike(path), *rule.sources.values()
        fusion = fusions.setdefault(alike, Fusion(rule, layouts[path]))
        node, tensors = model.module(path), [arrays[name] for name in rule.sources]
        if isinstance(node, DenseWeight) and path not in _TABLES:
            model.set_weight(path, UnfusedWeight(node, tensors, fusion))
            continue
        param = model.dense_param(path)
        fused = fusion.apply(tensors, param.shape, param.dtype)
        # The gradients of tables are long sums, which 16 bits would lose.
        param.set_value(fused.astype(jnp.float32) if path in _TABLES else fused)
    return model
