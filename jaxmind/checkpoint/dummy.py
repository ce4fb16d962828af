"""A decoder as its config alone describes it, and random weights for it."""

import re
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmind.checkpoint.rules import is_matmul, weight_rules
from jaxmind.layers.sharding import Placement
from jaxmind.models.decoder import Decoder
from jaxmind.models.quantization import stored_group_size
from jaxmind.models.spec import ModelSpec


def declared_decoder(spec: ModelSpec, placement: Placement) -> Decoder:
    """Abstract, and quantized wherever the config says."""
    model = Decoder(spec, placement)
    if not (declared := spec.quantization):
        return model
    for path, rule in weight_rules(spec).items():
        layers = [name.removesuffix(".weight") for name in rule.sources]
        if not is_matmul(path) or any(re.search(p, x) for p in declared.dense for x in layers):
            continue
        if (block := stored_group_size(rule.shape[1], declared.group_sizes[0])) > 1:
            model.pack(path.removesuffix(".weight"), block, reordered=declared.reordered)
    return model


def random_decoder(spec: ModelSpec, placement: Placement) -> Decoder:
    """Weights drawn on the devices, the same on every run."""
    model = declared_decoder(spec, placement)
    params = [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)]
    for seed, (path, param) in enumerate(params):
        param.set_value(_generator(path[-1], param.get_value())(seed))
    return model


@cache
def _generator(name: str, like: jax.ShapeDtypeStruct) -> Any:
    def draw(seed: int) -> jax.Array:
        key, shape = jax.random.key(seed), like.shape
        match name:
            case "codes":
                return jax.random.bits(key, shape, like.dtype)
            case "zeros":
                return jax.random.randint(key, shape, 7, 9).astype(like.dtype)
            case "order":
                return jnp.arange(shape[0], dtype=like.dtype)[::-1]
        low, high = {"scale": (0.965, 1.035), "scales": (0.003, 0.005)}.get(name, (-0.035, 0.035))
        return jax.random.uniform(key, shape, jnp.float32, low, high).astype(like.dtype)

    return jax.jit(draw, out_shardings=like.sharding)
