"""How many distinct experts a decode step reads in a layer, on a shape's random weights.

Usage: python scripts/count_experts.py SHAPE [--rows N] [--context N]

Each row is the last token of its own random prompt. So that a CPU will do, only one layer exists at
a time. Its experts are narrowed and not quantized, and their outputs are scaled back up.
"""

import argparse
import json
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmind._package import CONFIGS
from jaxmind.layers.batch import BatchPlanner, DenseBatch
from jaxmind.layers.experts import ExpertChoices, ExpertsSpec
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.sharding import Unplaced
from jaxmind.models.decoder import Decoder
from jaxmind.models.families import read_spec
from jaxmind.models.spec import ModelSpec

WIDTH = 32


@partial(jax.jit, static_argnums=0)
def run_layer(spec: ModelSpec, key: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """Returns the output of the spec's only layer, and any experts that its tokens chose."""
    narrow = spec.with_mlps(width=WIDTH) if spec.has_experts else spec
    layer: Any = Decoder(narrow, Unplaced(x.dtype)).blocks[0]
    for index, (path, node) in enumerate(list(nnx.iter_graph(layer))):
        if isinstance(node, nnx.Param):
            own_key = jax.random.fold_in(key, index)
            node.set_value(DenseWeight.random_param(str(path[-1]), own_key, node.get_value()))
    if isinstance(experts := spec.layers[0].mlp, ExpertsSpec):
        layer.experts.down.array[...] *= math.sqrt(experts.width / WIDTH)
    rows, context, hidden = x.shape
    batch = DenseBatch(jnp.tile(jnp.arange(context), rows), jnp.ones(rows * context), context)
    plan = layer.mixer.plan(BatchPlanner(batch, None), 0)
    choices = ExpertChoices() if spec.has_experts else None
    y, _ = layer(x.reshape(-1, hidden), None, plan, choices=choices)
    return y.reshape(x.shape), choices.made if choices else None


def chosen_experts(spec: ModelSpec, rows: int, context: int) -> Iterator[np.ndarray]:
    """For each layer of experts, those of each row's last token."""
    first, *keys = jax.random.split(jax.random.key(0), 1 + len(spec.layers))
    embeddings = jax.ShapeDtypeStruct((rows, context, spec.hidden), jnp.float32)
    x = DenseWeight.random_param("array", first, embeddings) * spec.embedding_gain
    for layer, key in zip(spec.layers, keys, strict=True):
        x, chosen = run_layer(spec.with_layers([layer]), key, x)
        if chosen is not None:
            yield np.asarray(chosen[context - 1 :: context])


def mean_distinct(chosen: np.ndarray, size: int) -> float:
    """Over all steps of `size` rows that these rows can be cut into."""
    steps = [chosen[first : first + size] for first in range(0, len(chosen) - size + 1, size)]
    return float(np.mean([len(np.unique(step)) for step in steps]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--context", type=int, default=16)
    args = parser.parse_args()
    spec = read_spec(json.loads((CONFIGS / "models" / args.shape / "config.json").read_text()))
    experts = spec.layers[-1].mlp
    if not isinstance(experts, ExpertsSpec):
        parser.error(f"{args.shape} has no experts")
    sizes = [2**power for power in range(args.rows.bit_length())]
    layers = chosen_experts(spec, args.rows, args.context)
    counts = np.array([[mean_distinct(chosen, size) for size in sizes] for chosen in layers])
    unused = 1 - experts.top_k / experts.count
    lines = {
        "Rows": sizes,
        "If uniform": [experts.count * (1 - unused**size) for size in sizes],
        "Mean layer": counts.mean(axis=0),
        "Fewest": counts.min(axis=0),
    }
    for name, values in lines.items():
        print(f"{name:10}", *(f"{value:6.1f}" for value in values))


if __name__ == "__main__":
    main()
