"""How many distinct experts a decode step reads, on jaxmind's random weights and on vLLM's.

Usage: python scripts/count_experts.py SHAPE [--rows N] [--context N] [--layers N]

Each row is the last token of its own random prompt. Only one layer's weights exist at a time.
"""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmind._package import CONFIGS
from jaxmind.layers.batch import BatchPlanner, DenseBatch
from jaxmind.layers.experts import ExpertsSpec
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.sharding import Unplaced
from jaxmind.models.decoder import Decoder
from jaxmind.models.families import read_spec
from jaxmind.models.spec import ModelSpec

Draw = Callable[[str, jax.Array, jax.ShapeDtypeStruct], jax.Array]


def draw_like_vllm(name: str, key: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    """vLLM draws every parameter from one seed, norms included, so all its layers are the same."""
    flat = jax.random.uniform(jax.random.key(0), (math.prod(like.shape),), minval=-1, maxval=1)
    return (flat / 1000).astype(like.dtype).reshape(like.shape)


@partial(jax.jit, static_argnums=(0, 1))
def run_layer(spec: ModelSpec, draw: Draw, key: jax.Array, x: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the layer's output, and its router's logits for the last token of each row."""
    layer: Any = Decoder(replace(spec, layers=spec.layers[-1:]), Unplaced(x.dtype)).blocks[0]
    for index, (path, node) in enumerate(list(nnx.iter_graph(layer))):
        if isinstance(node, nnx.Param):
            node.set_value(draw(str(path[-1]), jax.random.fold_in(key, index), node.get_value()))
    rows, context, hidden = x.shape
    batch = DenseBatch(jnp.tile(jnp.arange(context), rows), jnp.ones(rows * context), context)
    plan, x = layer.mixer.plan(BatchPlanner(batch, None), 0), x.reshape(-1, hidden)
    x, _ = layer.mixer(layer.attention_norm(x), None, plan, x)
    logits = layer.experts.router(layer.mlp_norm(x[context - 1 :: context]), jnp.float32)
    return layer.experts(layer.mlp_norm(x), x).reshape(rows, context, hidden), logits


def report(spec: ModelSpec, experts: ExpertsSpec, rows: int, context: int, layers: int) -> None:
    sizes = [2**power for power in range(rows.bit_length())]
    print(f"{'Rows':8}", *(f"{size:6}" for size in sizes))
    unused = 1 - experts.top_k / experts.count
    print(f"{'Uniform':8}", *(f"{experts.count * (1 - unused**size):6.1f}" for size in sizes))
    draws: dict[str, Draw] = {"jaxmind": DenseWeight.random_param, "vLLM": draw_like_vllm}
    for name, draw in draws.items():
        first, *keys = jax.random.split(jax.random.key(0), 1 + layers)
        # A random token's embedding is a random vector. The first rows are left out, since on
        # vLLM's weights they repeat the router's.
        table = jax.ShapeDtypeStruct((rows + experts.count, context, spec.hidden), jnp.bfloat16)
        x, counts = draw("array", first, table)[experts.count :], []
        for key in keys:
            x, logits = run_layer(spec, draw, key, x)
            chosen = np.argsort(-np.asarray(logits))[:, : experts.top_k]
            counts.append([mean_distinct(chosen, size) for size in sizes])
        print(f"{name:8}", *(f"{count:6.1f}" for count in np.mean(counts, axis=0)), flush=True)


def mean_distinct(chosen: np.ndarray, size: int) -> float:
    """Over all steps of `size` rows that these rows can be cut into."""
    steps = [chosen[first : first + size] for first in range(0, len(chosen) - size + 1, size)]
    return float(np.mean([len(np.unique(step)) for step in steps]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--layers", type=int, help="all of them by default")
    args = parser.parse_args()
    spec = read_spec(json.loads((CONFIGS / "models" / args.shape / "config.json").read_text()))
    experts = spec.layers[-1].mlp
    if not isinstance(experts, ExpertsSpec):
        parser.error(f"{args.shape} has no experts")
    report(spec, experts, args.rows, args.context, args.layers or len(spec.layers))


if __name__ == "__main__":
    main()
