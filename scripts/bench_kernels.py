"""Times the kernels on a GPU, mostly at Qwen3-8B's shapes, against a roofline or a baseline.

Usage: python scripts/bench_kernels.py BACKEND...   (hopper, portable)
"""

import math
import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmind.jobs.roofline import measure_ceilings
from jaxmind.layers.formats.base import Epilogue
from jaxmind.layers.norm import Normed
from pallas_kernels.backends import Backend
from pallas_kernels.fp8_matmul import BLOCK, FP8, Fp8Weights, fp8_matmul
from pallas_kernels.fused_matmul import fused_matmul
from pallas_kernels.gated_delta import (
    DeltaShape,
    DeltaWeights,
    gated_delta,
    plan_delta,
    state_shapes,
)
from pallas_kernels.gates import ClampedGate, Gate
from pallas_kernels.grouped_matmul import fp8_grouped_matmul, grouped_matmul
from pallas_kernels.int4_matmul import (
    Int4Weights,
    Mxfp4Weights,
    codes_dtype,
    int4_grouped_matmul,
    int4_matmul,
    mxfp4_grouped_matmul,
)
from pallas_kernels.latent_attention import latent_attention
from pallas_kernels.latent_attention import tile_size as latent_tile_size
from pallas_kernels.paged_attention import (
    Tiles,
    cache_shapes,
    paged_attention,
    plan_decode,
    plan_ragged,
    tile_rows,
    tokens_per_tile,
)
from pallas_kernels.routing import combine, dispatch

LAYER = ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288))
LAYERS = 8  # This many layers' weights do not fit in the L2 cache.
HEADS, KV_HEADS, HEAD_DIM, GROUP, PAGE = 32, 8, 128, 128, 256
LATENT_HEADS = {"GLM-4.7-Flash": 20, "DeepSeek V3": 128}
LATENT_RANK, LATENT_ROPE = 512, 64
MAX_DRAFTED = 8
L2_BYTES = 50 * 2**20


def compile_repeats(count: int, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """Compile a loop that runs `function` `count` times on the device. One call from the host can
    take longer than the kernel itself."""

    def repeat(first: Any, *rest: Any) -> Any:
        def again(_: int, state: tuple[Any, Any]) -> tuple[Any, Any]:
            # The barrier stops XLA from hoisting the work out of the loop.
            first, _ = lax.optimization_barrier(state)
            return first, function(first, *rest)

        shapes = jax.eval_shape(function, first, *rest)
        return lax.fori_loop(0, count, again, (first, jax.tree.map(jnp.zeros_like, shapes)))

    options: Any = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
    return partial(jax.jit(repeat).lower(*arguments).compile(options), *arguments)


def micros_per_layer(count: int, run: Callable[[], Any]) -> float:
    rounds = timeit.repeat(lambda: jax.block_until_ready(run()), number=1, repeat=6)
    return statistics.median(rounds[1:]) / count / LAYERS * 1e6


@partial(jax.jit, static_argnums=(0, 1))
def random(shape: tuple[int, ...], dtype: Any = jnp.bfloat16) -> jax.Array:
    """Random values, because a GPU multiplies zeros faster."""
    if jnp.issubdtype(dtype, jnp.floating):
        return jax.random.uniform(jax.random.key(0), shape, dtype, -0.5, 0.5)
    return jax.random.bits(jax.random.key(0), shape, dtype)


def packed(outputs: int, inputs: int, backend: Backend) -> Int4Weights:
    codes = random((outputs, inputs // 4), codes_dtype(backend, outputs, inputs, GROUP))
    return Int4Weights(codes, *(random((inputs // GROUP, outputs)) for _ in range(2)))


def time_matmuls(rows: int, multiply: Callable[..., Any], weights: list[Any]) -> float:
    multiply = jax.jit(multiply)  # Traced once for each shape.
    xs = [random((rows, inputs)) for _, inputs in LAYER * LAYERS]
    count = 200 if rows <= 64 else 20
    run = compile_repeats(count, lambda *both: list(map(multiply, *both)), xs, weights)
    return micros_per_layer(count, run)


def time_attention(attend: Callable[..., jax.Array], q: jax.Array, *others: Any) -> float:
    def layers(q: jax.Array, *others: Any) -> jax.Array:
        for _ in range(LAYERS):
            q = once(q, *others)
        return q

    once = jax.jit(attend)
    return micros_per_layer(40, compile_repeats(40, layers, q, *others))


class Heads(NamedTuple):
    heads: int = HEADS
    kv_heads: int = KV_HEADS
    head_dim: int = HEAD_DIM
    window: int | None = None
    sinks: bool = False
    page_size: int = PAGE

    def bytes_read(self, keys: int) -> int:
        return min(keys, self.window or keys) * self.kv_heads * self.head_dim * 4


QWEN3 = Heads()
PUBLISHED_HEADS = {
    "Qwen3-8B": Heads(page_size=32),
    "Gemma 4 26B-A4B, global": Heads(16, 2, 512, page_size=32),
    "Gemma 4 26B-A4B, sliding": Heads(16, 8, 256, window=1024, page_size=32),
    "gpt-oss, full": Heads(64, 8, 64, sinks=True, page_size=32),
    "gpt-oss, sliding": Heads(64, 8, 64, window=128, sinks=True, page_size=32),
}


def plan_tiles(seqs: int, keys: int, page_size: int, queries: int = 1, size: int = 1) -> Tiles:
    """Up to MAX_DRAFTED queries are a row of drafts, and more are a prompt."""
    table = np.random.default_rng(0).permutation(seqs * -(-keys // page_size)).reshape(seqs, -1)
    plan = partial(
        plan_ragged,
        jnp.full(seqs, queries),
        tokens=seqs * queries,
        size=size,
        max_query_len=queries if queries <= MAX_DRAFTED else None,
    )
    batch = jnp.full(seqs, keys), jnp.asarray(table)
    return jax.jit(partial(plan if queries > 1 else plan_decode, page_size=page_size))(*batch)


def time_paged(
    backend: Backend, seqs: int, keys: int, shape: Heads = QWEN3, *, queries: int = 1, bits: int = 0
) -> float:
    size = tokens_per_tile(shape.heads // shape.kv_heads, tile_rows(shape.head_dim))
    tiles = plan_tiles(seqs, keys, shape.page_size, queries, size)
    cells = tiles.page_table.size * shape.page_size
    shapes = cache_shapes(cells, shape.kv_heads, shape.head_dim, jnp.bfloat16, "gpu", bits)
    # The keys of a short window would stay in the L2 cache, so layers take turns among caches.
    count = -(-2 * L2_BYTES // (seqs * shape.bytes_read(keys)))
    caches = jax.tree.map(lambda x: random(x.shape, x.dtype), [shapes] * count)

    def attend(q: jax.Array, caches: list[Any], tiles: Tiles, sinks: Any) -> jax.Array:
        for cache in caches:
            q = paged_attention(q, cache, tiles, window=shape.window, sinks=sinks, backend=backend)
        return q

    q = random((seqs * queries, shape.heads, shape.head_dim))
    sinks = random((shape.heads,), jnp.float32) if shape.sinks else None
    return time_attention(attend, q, caches, tiles, sinks) / count


def report_published_attention(backends: list[Backend]) -> None:
    """With the engine's pages, and a length that is no multiple of them."""
    ceiling = measure_ceilings(jax.devices()[0], jnp.dtype("bfloat16")).bytes_per_second / 1e6
    steps = (128, 2000, 1), (8, 16000, 1), (8, 16000, 4), (32, 4000, 8)

    def share(read: int, took: float) -> str:
        return f"{took:.0f} us, {read / took / ceiling:.0%} of {ceiling / 1e3:,.0f} GB/s"

    for backend in backends:
        for name, shape in PUBLISHED_HEADS.items():
            for seqs, keys, queries in steps:
                took = time_paged(backend, seqs, keys, shape, queries=queries)
                print(
                    f"{name}, {backend}, {seqs} x {keys} keys, {queries} tokens a row: "
                    f"{share(seqs * shape.bytes_read(keys), took)}"
                )
            took = time_paged(backend, 8, 2048, shape, queries=2048)
            print(f"{name}, {backend}, prefill of 8 x 2048: {took:.0f} us")


def time_latent(backend: Backend, heads: int, seqs: int, keys: int, queries: int = 1) -> float:
    """With the engine's pages. Each layer has a cache, so that none stays in L2."""
    tiles = plan_tiles(seqs, keys, 32, queries, latent_tile_size(heads))
    cells = tiles.page_table.size * tiles.page_size
    once = jax.jit(partial(latent_attention, scale=1 / 16, backend=backend))

    def attend(q: jax.Array, q_rope: jax.Array, caches: list[jax.Array], tiles: Any) -> jax.Array:
        for cache in caches:
            q = once(q, q_rope, cache, tiles)
        return q

    q = [random((seqs * queries, heads, width)) for width in (LATENT_RANK, LATENT_ROPE)]
    caches = [random((cells, 1, LATENT_RANK + LATENT_ROPE)) for _ in range(LAYERS)]
    return micros_per_layer(10, compile_repeats(10, attend, *q, caches, tiles))


def report_latent_attention(backends: list[Backend]) -> None:
    ceilings = measure_ceilings(jax.devices()[0], jnp.dtype("bfloat16"))
    for backend, (name, heads) in product(backends, LATENT_HEADS.items()):
        for seqs, keys in ((128, 2000), (128, 500), (16, 4000), (1, 8000), (1, 64000)):
            took = time_latent(backend, heads, seqs, keys)
            rate = 2 * seqs * keys * (LATENT_RANK + LATENT_ROPE) / took * 1e6
            print(
                f"{name}, latent, {backend}, {seqs} x {keys} keys: {took:.0f} us, "
                f"{rate / ceilings.bytes_per_second:.0%} of the read bandwidth"
            )
        took = time_latent(backend, heads, 4, 2048, queries=2048)
        rate = 4 * 2048**2 * heads * (2 * LATENT_RANK + LATENT_ROPE) / took * 1e6
        print(
            f"{name}, latent, {backend}, prefill of 4 x 2048: {took:.0f} us, "
            f"{rate / ceilings.flops_per_second:.0%} of the matmul rate"
        )


def report_attention(backends: list[Backend]) -> None:
    ceiling = measure_ceilings(jax.devices()[0], jnp.dtype("bfloat16")).bytes_per_second / 1e9
    dense = partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    cudnn = time_attention(dense, *(random((8, 2048, n, HEAD_DIM)) for n in (HEADS, 8, 8)))
    for backend in backends:
        for seqs, keys in ((1, 32768), (256, 1024)):
            took = time_paged(backend, seqs, keys)
            rate = seqs * keys * KV_HEADS * HEAD_DIM * 4 / took / 1e3
            print(
                f"Decode attention, {backend}, {seqs} x {keys}: {took:.0f} us, "
                f"{rate / ceiling:.0%} of {ceiling:,.0f} GB/s"
            )
        for bits in (8, 4):
            quantized = time_paged(backend, seqs, keys, bits=bits)
            print(f"The same on int{bits} KV: {quantized:.0f} us, {took / quantized:.2f}x")
        took = time_paged(backend, 8, 2048, queries=2048)
        print(
            f"Prefill attention, {backend}, 8 x 2048: {took:.0f} us, "
            f"{cudnn / took:.0%} of the rate of cuDNN, at {cudnn:.0f} us"
        )


def report_matmuls(backends: list[Backend]) -> None:
    dense = [random(shape) for shape in LAYER * LAYERS]
    int4 = [packed(*shape, backends[0]) for shape in LAYER * LAYERS]
    for rows in (1, 16, 64, 128, 256, 2048):
        baseline = time_matmuls(rows, lambda x, w: x @ w.T, dense)
        for backend in backends:
            took = time_matmuls(rows, partial(int4_matmul, backend=backend), int4)
            print(
                f"A layer's int4 matmuls, {backend}, {rows} rows: {took:.0f} us, "
                f"{baseline / took:.2f}x bfloat16's {baseline:.0f}"
            )


def linear_in_xla(x: Any, weights: Any, gate: Gate | None, residual: Any) -> jax.Array:
    rows = x.value() if isinstance(x, Normed) else x
    is_fp8 = isinstance(weights, Fp8Weights)
    y = fp8_matmul(rows, weights, backend="hopper") if is_fp8 else rows @ weights.T
    return Epilogue(None, gate, residual).apply(y, tp=1)


def fused_linear(x: Any, weights: Any, gate: Gate | None, residual: Any) -> jax.Array:
    rows, scale, eps = x if isinstance(x, Normed) else (x, None, 0.0)
    return fused_matmul(rows, weights, norm_scale=scale, norm_eps=eps, gate=gate, residual=residual)


def time_linear_layers(
    rows: int, weights: list[Any], gated: Callable[..., Any], others: Callable[..., Any]
) -> float:
    """A layer without its attention. Its weights alone are too large for the L2 cache."""

    @jax.jit
    def once(x: jax.Array, scale: jax.Array, weights: list[Any]) -> jax.Array:
        qkv, out, gate_up, down = weights
        heads = lax.optimization_barrier(others(Normed(x, scale, 1e-6), qkv, None, None))
        x = others(lax.optimization_barrier(heads[:, : HEADS * HEAD_DIM]), out, None, x)
        return others(gated(Normed(x, scale, 1e-6), gate_up, "silu", None), down, None, x)

    def layers(x: jax.Array, scale: jax.Array, weights: list[Any]) -> jax.Array:
        for _ in range(LAYERS):
            x = once(x, scale, weights)
        return x

    hidden, count = LAYER[0][1], 20 if rows <= 512 else 2
    run = compile_repeats(count, layers, random((rows, hidden)), random((hidden,)), weights)
    return micros_per_layer(count, run)


def report_fused_matmuls() -> None:
    def in_fp8(outputs: int, inputs: int, groups: int) -> Fp8Weights:
        values = (512 * random((outputs, inputs))).astype(FP8)
        return Fp8Weights(values, jnp.full((groups, outputs), 1e-4, jnp.float32))

    dense = [random(shape) / 16 for shape in LAYER]
    by_row = [in_fp8(*shape, 1) for shape in LAYER]
    by_block = [in_fp8(*shape, shape[1] // BLOCK) for shape in LAYER]
    variants = {
        "bfloat16 in XLA": (dense, linear_in_xla, linear_in_xla),
        "with a fused gate": (dense, fused_linear, linear_in_xla),
        "FP8 in XLA": (by_row, linear_in_xla, linear_in_xla),
        "fused": (by_row, fused_linear, fused_linear),
        "with block scales": (by_block, fused_linear, fused_linear),
    }
    for rows in (16, 64, 256, 8192):
        times = (f"{name} {time_linear_layers(rows, *v):.0f} us" for name, v in variants.items())
        print(f"A layer's matmuls and norms, {rows} rows: {', '.join(times)}")


class Mixture(NamedTuple):
    experts: int
    chosen: int
    hidden: int
    width: int
    formats: tuple[str, ...]
    gate: Gate = "silu"
    biased: bool = False


MIXTURES = {
    "Qwen3-30B-A3B": Mixture(128, 8, 2048, 768, ("bfloat16", "fp8", "int4")),
    "gpt-oss-20b": Mixture(32, 4, 2880, 2880, ("bfloat16", "mxfp4"), ClampedGate(7, 1.702), True),
    "Gemma 4 26B-A4B": Mixture(128, 8, 2816, 704, ("bfloat16", "fp8"), "gelu"),
    "GLM-4.7-Flash": Mixture(64, 4, 2048, 1536, ("bfloat16", "fp8")),
    "DeepSeek V3 at tp 8": Mixture(256, 8, 7168, 256, ("block fp8",)),
}


def random_experts(
    name: str, shape: tuple[int, int, int, int], backend: Backend
) -> tuple[Callable[..., jax.Array], Any]:
    """A format's grouped matmul, and weights so small that no layer overflows."""
    (experts, parts, _, inputs), rows = shape, math.prod(shape[:3])
    if name == "bfloat16":
        return grouped_matmul, random(shape) / 2**12
    if name == "int4":
        stack = packed(rows, inputs, backend)
        stack = stack._replace(scales=stack.scales / 2**16)
        return partial(int4_grouped_matmul, experts=experts), stack
    if name == "mxfp4":
        padded = inputs + -inputs % 128
        codes = random((rows, padded // 4), jnp.uint16)
        exponents = jnp.full((padded // 32, rows), 110, jnp.uint8)
        return partial(mxfp4_grouped_matmul, experts=experts), Mxfp4Weights(codes, exponents)
    scales = jnp.full((1 if name == "fp8" else inputs // BLOCK, rows), 2**-21, jnp.float32)
    weights = Fp8Weights((512 * random((rows, inputs))).astype(FP8), scales)
    return partial(fp8_grouped_matmul, experts=experts, parts=parts), weights


def report_mixture(model: str, format_name: str, backend: Backend) -> None:
    """Time a layer's experts, from the router's logits to the sum with the residual."""
    experts, chosen, hidden, width, _, gate, biased = MIXTURES[model]
    shapes = (experts, 2, width, hidden), (experts, 1, hidden, width)
    (gate_up, first), (down, second) = (random_experts(format_name, x, backend) for x in shapes)
    biases = [random((math.prod(shape[:3]),)) if biased else None for shape in shapes]
    expert_bytes = sum(x.nbytes for x in jax.tree.leaves((first, second))) / experts

    @jax.jit
    def once(x: jax.Array, logits: jax.Array, weights: Any, biases: Any) -> jax.Array:
        live = jnp.ones(len(x), bool)
        y, routes = dispatch(x, logits, live, top_k=chosen, normalised=True, backend=backend)
        y = gate_up(y, weights[0], routes.expert, gate=gate, bias=biases[0], backend=backend)
        y = down(y, weights[1], routes.expert, bias=biases[1], backend=backend)
        return combine(y, routes, x, backend=backend)

    def layers(x: jax.Array, logits: jax.Array, *others: Any) -> jax.Array:
        for layer in range(LAYERS):
            x = once(x, jnp.roll(logits, chosen * layer, axis=1), *others)
        return x

    for rows in (1, 8, 64, 256, 8192):
        logits = np.random.default_rng(0).random((rows, experts), np.float32)
        choices = logits.argsort()[:, -chosen:]
        operands = random((rows, hidden)), jnp.asarray(logits), (first, second), biases
        took = micros_per_layer(5, compile_repeats(5, layers, *operands))
        print(
            f"A layer's experts, {model}, {format_name}, {backend}, {rows} rows: {took:.0f} us, "
            f"{len(np.unique(choices)) * expert_bytes / took / 1e3:,.0f} GB/s, "
            f"{6 * choices.size * width * hidden / took / 1e6:.0f} TFLOP/s"
        )


def report_experts(backends: list[Backend]) -> None:
    for model, mixture in MIXTURES.items():
        for format_name, backend in product(mixture.formats, backends):
            report_mixture(model, format_name, backend)


def time_gated_delta(backend: Backend, shape: DeltaShape, query_lens: list[int]) -> float:
    rows, tokens = len(query_lens), sum(query_lens)
    lens = None if tokens == rows else jnp.array(query_lens)
    plan = plan_delta(lens, 1 + jnp.arange(rows), jnp.zeros(rows, bool), tokens=tokens)
    qkvz = random((tokens, shape.key_heads, shape.head_channels + shape.group * shape.value_dim))
    ba = random((tokens, shape.key_heads, 2 * shape.group))
    sizes = (shape.conv_width, shape.channels), *[(shape.value_heads,)] * 2, (shape.value_dim,)
    conv, a_log, dt_bias, norm = map(random, sizes)
    weights = DeltaWeights(conv, a_log, dt_bias, norm, eps=1e-6)
    # Enough pools that one row's states, too, do not fit in the L2 cache.
    pools, count = max(LAYERS, 64 // rows), 10
    shapes = state_shapes(rows + 1, shape, jnp.bfloat16, "gpu")
    states = jax.tree.map(lambda x: random(x.shape, x.dtype), [shapes] * pools)
    once = jax.jit(partial(gated_delta, backend=backend))

    @partial(jax.jit, donate_argnums=0)  # Unlike in compile_repeats, the pools change in place.
    def repeat(states: list[Any], inputs: Any, plan: Any) -> list[Any]:
        def layers(_: int, carry: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
            states, inputs = list(carry[0]), carry[1]
            for layer in range(pools):
                out, states[layer] = once(*inputs, states[layer], plan)
                # The barrier makes the layers run in turn, each on inputs of its own.
                inputs, out = lax.optimization_barrier((inputs, out))
            return states, inputs

        return lax.fori_loop(0, count, layers, (states, inputs))[0]

    def run() -> list[Any]:
        states[:] = repeat(states, (qkvz, ba, weights), plan)
        return states

    return micros_per_layer(count, run) * LAYERS / pools


def report_gated_delta(backends: list[Backend]) -> None:
    """Time one of Qwen3.5-9B's recurrent layers, between its projections."""
    shape = DeltaShape(key_heads=16, value_heads=32, key_dim=128, value_dim=128, conv_width=4)
    ceiling = measure_ceilings(jax.devices()[0], jnp.dtype("bfloat16")).bytes_per_second / 1e9
    prefills = {"1 x 8192": [8192], "8 x 1024": [1024] * 8, "mixed": [1] * 256 + [1984] * 4}
    for backend in backends:
        for rows in (1, 8, 64, 256):
            took = time_gated_delta(backend, shape, [1] * rows)
            rate = 2 * 4 * rows * math.prod(shape.recurrent) / took / 1e3
            print(
                f"Gated DeltaNet decode, {backend}, {rows} rows: {took:.1f} us, "
                f"{rate / ceiling:.0%} of {ceiling:,.0f} GB/s"
            )
        for name, query_lens in prefills.items():
            took = time_gated_delta(backend, shape, query_lens)
            print(f"Gated DeltaNet prefill, {backend}, {name}: {took:.0f} us")


if __name__ == "__main__":
    named: Any = sys.argv[1:]
    report_attention(named)
    report_published_attention(named)
    report_latent_attention(named)
    report_matmuls(named)
    if "hopper" in named:
        report_fused_matmuls()
    report_experts(named)
    report_gated_delta(named)
