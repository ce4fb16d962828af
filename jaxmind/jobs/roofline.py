"""The least time that a workload can take, given the device's measured ceilings.

time = (weight bytes x decode steps + KV bytes read) / read bandwidth + prefill FLOPs / matmul rate
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp

from jaxmind.jobs.workloads import Workload
from jaxmind.layers.attention import AttentionSpec
from jaxmind.models.spec import ModelSpec


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_per_second: float


def measure_ceilings(device: jax.Device, dtype: jnp.dtype) -> Ceilings:
    """On random data, since zeros multiply faster, and for long enough to reach a steady clock."""
    side, copies, calls = (2048, 32, 3) if device.platform == "cpu" else (8192, 32, 60)
    with jax.default_device(device):
        square = jax.random.normal(jax.random.key(0), (side, side), dtype)
        big = jnp.tile(square, (copies, 1))
    read = _seconds(jax.jit(lambda x: x.sum(axis=1, dtype=jnp.float32)), big, calls)
    multiply = _seconds(jax.jit(lambda x: x @ x.T), square, calls)
    return Ceilings(big.nbytes / read, 2 * side**3 / multiply)


def roofline_seconds(
    workload: Workload, spec: ModelSpec, itemsize: int, ceilings: Ceilings, kv_bits: int = 0
) -> float:
    mixers = Counter(layer.mixer for layer in spec.layers)
    sublayers = Counter(part for layer in spec.layers for part in (layer.mixer, layer.mlp))

    @cache
    def layer_weights(tokens: int) -> float:
        """The weights that a step of so many tokens reads in all decoder layers."""
        return sum(n * part.weights_read(spec.hidden, tokens) for part, n in sublayers.items())

    flops = read = 0.0
    for prompt, output_len in zip(workload.prompts, workload.output_lens, strict=True):
        flops += 2 * layer_weights(1) * len(prompt)
        for mixer, count in mixers.items():
            if isinstance(mixer, AttentionSpec):
                in_prefill = _keys_seen(len(prompt), mixer.window)
                in_decode = _keys_seen(len(prompt) + output_len - 1, mixer.window) - in_prefill
                flops += count * 4 * mixer.heads * mixer.head_dim * in_prefill
                read += count * _kv_bytes(mixer, itemsize, kv_bits) * in_decode
    weight_bytes = spec.weight_format.bytes_per_weight(itemsize)
    for step in range(1, max(workload.output_lens)):
        rows = sum(length > step for length in workload.output_lens)
        read += layer_weights(rows) * weight_bytes + spec.vocab * spec.hidden * itemsize
    return read / ceilings.bytes_per_second + flops / ceilings.flops_per_second


def _keys_seen(length: int, window: int | None) -> int:
    """How many keys the first `length` tokens of a sequence attend to together, in one layer."""
    reach = min(length, window or length)
    return reach * (reach + 1) // 2 + (length - reach) * reach


def _kv_bytes(attention: AttentionSpec, itemsize: int, kv_bits: int) -> int:
    """One token's keys and values in one layer. A quantized vector also has a scale and a zero."""
    dim = attention.head_dim
    vector = dim * kv_bits // 8 + 2 * itemsize if kv_bits else dim * itemsize
    return 2 * attention.kv_heads * vector


def _seconds(function: Callable[[jax.Array], jax.Array], argument: jax.Array, calls: int) -> float:
    function(argument).block_until_ready()
    rounds = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            result = function(argument)
        result.block_until_ready()
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds)
