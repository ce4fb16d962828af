"""A decoder as its config alone describes it, and random weights for it."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
from flax import nnx

from jaxmind.checkpoint.rules import HEAD, stays_dense, weight_rules
from jaxmind.layers.formats.base import DeviceWeight
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.mtp import MTP
from jaxmind.layers.sharding import Placement
from jaxmind.models.decoder import Decoder
from jaxmind.models.spec import ModelSpec


def declared_decoder(spec: ModelSpec, placement: Placement) -> Decoder:
    """An abstract decoder, quantized wherever the config says."""
    model = Decoder(spec, placement)
    if spec.is_quantized:
        # Only a quantizer's own config can ask for a quantized head.
        spared = {HEAD} if spec.weight_format.quantizes_at_load else set()
        for path, rule in weight_rules(spec).items():
            if rule.quantizable and not stays_dense(path) and path not in spared:
                model.set_weight(path, spec.weight_format.declare(model.module(path).matrix, rule))
    return model


def random_decoder(spec: ModelSpec, placement: Placement) -> Decoder:
    """Weights drawn on the devices, the same on every run."""
    model = declared_decoder(spec, placement)
    params = [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)]
    params.sort(key=lambda item: item[0][0] == MTP)  # An MTP head changes no other weight.
    for seed, ((*parents, name), param) in enumerate(params):
        owner = model.module(".".join(map(str, parents)))
        draw = (owner if isinstance(owner, DeviceWeight) else DenseWeight).random_param
        param.set_value(_generator(draw, name, param.get_value())(seed))
    return model


@cache
def _generator(draw: Callable[..., jax.Array], name: str, like: jax.ShapeDtypeStruct) -> Any:
    return jax.jit(lambda seed: draw(name, jax.random.key(seed), like), out_shardings=like.sharding)
