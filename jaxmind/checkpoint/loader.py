"""Fills a decoder with weights. The host holds one parameter at a time, and each device
receives only its own shard. A missing or unexplained tensor is an error."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm import tqdm

from jaxmind.checkpoint.rules import Rule, Shape, pad_to, weight_rules
from jaxmind.checkpoint.safetensors_reader import SafetensorsReader
from jaxmind.checkpoint.source import Source
from jaxmind.layers.sharding import Placement
from jaxmind.models.decoder import Decoder
from jaxmind.models.spec import ModelSpec

logger = logging.getLogger(__name__)


def load_decoder(source: Source, spec: ModelSpec, on: Placement) -> Decoder:
    reader = SafetensorsReader(source)
    shapes = {name: shape for name, shape in reader.shapes.items() if not name.endswith("inv_freq")}
    rules = weight_rules(spec, on.tp)
    [embedding], [head] = rules["embedding.weight"].sources, rules["head.weight"].sources
    if spec.tied_head and head in shapes:
        if embedding not in shapes:
            rules["embedding.weight"] = rules["head.weight"]
        elif np.array_equal(reader.read(head), reader.read(embedding)):
            del shapes[head]
        else:
            logger.warning("config.json ties %s to the embedding, but it differs: using it", head)
            spec = replace(spec, tied_head=False)

    model = Decoder(spec, on)
    params = _parameters(model)
    _check_tensors(shapes, [rules[path] for path in params])
    total = sum(map(math.prod, shapes.values())) * on.dtype.itemsize
    with tqdm(
        total=total, desc="Loading weights", unit="B", unit_scale=True, leave=False, delay=0.3
    ) as bar:
        for path, param in params.items():
            rule, abstract = rules[path], param.get_value()
            tensors = [reader.read(name).astype(on.dtype, copy=False) for name in rule.sources]
            whole = pad_to(rule.combine(*tensors), abstract.shape)
            param.set_value(jax.device_put(whole, abstract.sharding))
            bar.update(sum(tensor.nbytes for tensor in tensors))
    return model


def random_decoder(spec: ModelSpec, on: Placement) -> Decoder:
    """Weights drawn on the devices, the same on every run."""
    model = Decoder(spec, on)
    for seed, (path, param) in enumerate(_parameters(model).items()):
        mean = 1.0 if path.endswith("scale") else 0.0
        param.set_value(_generator(param.get_value())(seed, mean))
    return model


def _parameters(model: Decoder) -> dict[str, nnx.Param]:
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Param)
    }


def _check_tensors(found: dict[str, Shape], rules: list[Rule]) -> None:
    expected = {name: shape for rule in rules for name, shape in rule.sources.items()}
    if missing := expected.keys() - found.keys():
        raise ValueError(f"the checkpoint lacks {_some(missing)}, which config.json calls for")
    if surplus := found.keys() - expected.keys():
        raise ValueError(f"the checkpoint has {_some(surplus)}, which config.json does not explain")
    for name, shape in expected.items():
        if found[name] != shape:
            raise ValueError(f"{name} has shape {found[name]}, but config.json implies {shape}")


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")


@cache
def _generator(like: jax.ShapeDtypeStruct) -> Any:
    def draw(seed: int, mean: float) -> jax.Array:
        key = jax.random.key(seed)
        spread = jax.random.uniform(key, like.shape, jnp.float32, -0.035, 0.035)
        return (mean + spread).astype(like.dtype)

    return jax.jit(draw, out_shardings=like.sharding)
