"""Times a decoding pass through a shape's first layers, without the head, the sampler or the host.

It compiles in seconds, so it suits tuning. The passes are too short to reach a GPU's power limit.

Usage: python scripts/bench_layers.py [SHAPE] [--rows 1 16 64] [--layers 3] [--adapters 0]
"""

import argparse
import time
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxmind._package import CONFIGS
from jaxmind.checkpoint.dummy import random_decoder
from jaxmind.checkpoint.finding import find_model_or_base
from jaxmind.config import EngineConfig
from jaxmind.layers.lora import AdapterArray, with_places
from jaxmind.models.decoder import Decoder
from jaxmind.models.families import read_spec
from jaxmind.runtime.adapter_store import AdapterRoom, declare_places
from jaxmind.runtime.devices import choose_placements, own_jax_settings
from jaxmind.runtime.step_inputs import Tables, decode_batch

KEYS, PAGE_SIZE, MAX_LEN, RANK, VOCAB = 640, 32, 4096, 32, 1024
PASSES, CALLS, ROUNDS = 8, 5, 3
AS_IN_A_STEP = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


def noise(like: Any, spread: float) -> jax.Array:
    return (spread * jax.random.normal(jax.random.key(0), like.shape)).astype(like.dtype)


def first_layers(shape: str, layers: int, adapters: int) -> Decoder:
    config = EngineConfig(load_format="dummy")
    _, hf_config, _ = find_model_or_base(CONFIGS / "models" / shape, config)
    spec = read_spec(hf_config)
    spec = replace(spec.with_layers(spec.layers[:layers]), vocab=VOCAB)
    model = random_decoder(spec, choose_placements(config, hf_config, spec)[0])
    if adapters:
        declare_places(model, AdapterRoom(adapters, RANK, slots=1))
        for _, node in nnx.iter_graph(model):
            if isinstance(node, AdapterArray):
                node.set_value(noise(node.get_value(), 0.02))
    return model


def decode(model: Decoder, caches: Any, tables: Tables, tokens: Any, places: Any) -> Any:
    model, ones = with_places(model.precomputed(), places), jnp.ones_like(tokens)

    def one_pass(i: jax.Array, carry: Any) -> Any:
        batch = decode_batch(ones * (KEYS + i), ones > 0, ones * 1.0, tables, PAGE_SIZE)
        hidden, caches = model((tokens + i) % VOCAB, carry[0], batch)
        return caches, hidden[-1]

    hidden = jnp.zeros((len(tokens), model.spec.hidden), model.placement.dtype)
    return lax.fori_loop(0, PASSES, one_pass, (caches, hidden))


def seconds_for_a_pass(model: Decoder, rows: int, adapters: int) -> float:
    groups, row = model.spec.cache_groups, jnp.arange(rows)
    pages = -(-(KEYS + PASSES) // PAGE_SIZE)
    used = 1 + jnp.arange(len(groups.windows) * rows * pages).reshape(-1, rows, pages)
    table = jnp.pad(used, ((0, 0), (0, 0), (0, MAX_LEN // PAGE_SIZE - pages)))
    pools = model.abstract_caches((used.size + 1) * PAGE_SIZE) + model.abstract_states(rows + 1)
    caches = jax.tree.map(lambda pool: noise(pool, 0.5), pools)
    inputs = Tables(tuple(table), row + 1 if groups.states else None), row, row % max(adapters, 1)
    options = AS_IN_A_STEP if model.placement.platform == "gpu" else {}
    step, times = jax.jit(decode, donate_argnums=1, compiler_options=options), []
    for _ in range(1 + ROUNDS):  # The first compiles.
        start = time.perf_counter()
        for _ in range(CALLS):
            caches, hidden = step(model, caches, *inputs)
        hidden.block_until_ready()
        times.append((time.perf_counter() - start) / (CALLS * PASSES))
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="8b")
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[1, 4, 16, 32, 64, 96, 128, 192, 256]
    )
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--adapters", type=int, default=0)
    asked = parser.parse_args()
    model = first_layers(asked.shape, asked.layers, asked.adapters)
    with own_jax_settings(model.placement):
        for rows in asked.rows:
            print(f"{rows} rows: {1e6 * seconds_for_a_pass(model, rows, asked.adapters):.0f} µs")


if __name__ == "__main__":
    main()
