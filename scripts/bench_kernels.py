"""Times the quantized kernels on a GPU against their bfloat16 counterparts, at Qwen3-8B's shapes.

Usage: python scripts/bench_kernels.py BACKEND...   (hopper, portable)
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.backends import Backend, obstacle
from pallas_kernels.int4_matmul import Int4Weights, codes_dtype, int4_matmul
from pallas_kernels.paged_attention import cache_shapes, paged_attention, plan_decode

LAYER = ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288))
LAYERS = 8  # In one call, to outlast its launch and overflow the L2 cache.
GROUP, PAGE, SEQS, CONTEXT = 128, 256, 256, 1024


def micros_per_layer(function: Callable[..., Any], *arguments: Any) -> float:
    options: Any = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
    compiled = jax.jit(function).lower(*arguments).compile(options)
    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(10):
            result = compiled(*arguments)
        jax.block_until_ready(result)
        rounds.append((time.perf_counter() - start) / 10)
    return statistics.median(rounds[1:]) / LAYERS * 1e6


@partial(jax.jit, static_argnums=(0, 1))
def random(shape: tuple[int, ...], dtype: Any = jnp.bfloat16) -> jax.Array:
    """Not zeros, which multiply faster."""
    bits = jax.random.bits(jax.random.key(0), shape, jnp.uint8)
    return (bits / 256 - 0.5 if jnp.issubdtype(dtype, jnp.floating) else bits).astype(dtype)


def packed(outputs: int, inputs: int, backend: Backend) -> Int4Weights:
    dtype, table = codes_dtype(backend, outputs, inputs, GROUP), (inputs // GROUP, outputs)
    codes = random((outputs, inputs // 2 if dtype == jnp.uint8 else inputs), dtype)
    return Int4Weights(codes, random(table), random(table))


def time_matmuls(rows: int, multiply: Callable[..., Any], weights: list[Any]) -> float:
    multiply = jax.jit(multiply)  # Traced once for each shape.
    xs = [random((rows, inputs)) for _, inputs in LAYER * LAYERS]
    return micros_per_layer(lambda xs, ws: list(map(multiply, xs, ws)), xs, weights)


def time_decode(backend: Backend, bits: int) -> float:
    table = np.random.default_rng(0).permutation(SEQS * CONTEXT // PAGE).reshape(SEQS, -1)
    tiles = plan_decode(jnp.full(SEQS, CONTEXT), jnp.asarray(table), page_size=PAGE)
    shapes = cache_shapes(SEQS * CONTEXT, 8, 128, jnp.bfloat16, "gpu", bits)
    cache = jax.tree.map(lambda x: random(x.shape, x.dtype), shapes)
    attend = jax.jit(partial(paged_attention, backend=backend))
    qs = [random((SEQS, 32, 128)) for _ in range(LAYERS)]
    return micros_per_layer(lambda qs, *rest: [attend(q, *rest) for q in qs], qs, cache, tiles)


def main(backends: list[Any]) -> None:
    for backend in backends:
        for bits in (0, 8, 4):
            if not obstacle(backend, jax.devices()[0], jnp.bfloat16, 128, bits):
                took = time_decode(backend, bits)
                print(
                    f"Decode attention, {backend}, {bits or 16}-bit KV: {took:.0f} us", flush=True
                )
    dense = [random(shape) for shape in LAYER * LAYERS]
    int4 = {name: [packed(*shape, name) for shape in LAYER * LAYERS] for name in backends}
    for rows in (1, 16, 64, 2048):
        baseline = time_matmuls(rows, lambda x, w: x @ w.T, dense)
        for backend, weights in int4.items():
            took = time_matmuls(rows, partial(int4_matmul, backend=backend), weights)
            print(
                f"A layer's int4 matmuls, {backend}, {rows} rows: {took:.0f} us, "
                f"{baseline / took:.2f}x bfloat16's {baseline:.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
