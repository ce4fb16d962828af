"""The least time that a workload can take, given the device's measured ceilings.

time = (weight bytes x decode steps + KV bytes read) / read bandwidth + prefill FLOPs / matmul rate
"""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp

from jaxmind.jobs.workloads import Workload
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
    attention = spec.attention
    q_width, kv_width = (n * attention.head_dim for n in (attention.heads, attention.kv_heads))

    @cache
    def block_weights(tokens: int) -> float:
        """Those that a step of so many tokens reads, if they choose their experts at random."""
        rows = float(spec.layers * (2 * q_width + 2 * kv_width))
        for experts in map(spec.experts_in, range(spec.layers)):
            if experts:
                read = experts.count * (1 - (1 - experts.chosen / experts.count) ** tokens)
                rows += experts.count + 3 * (read * experts.width + experts.shared_width)
            else:
                rows += 3 * spec.mlp
        return rows * spec.hidden

    def keys_seen(length: int) -> int:
        """By the first `length` tokens together, over all layers."""
        reaches = (min(length, window or length) for window in spec.windows)
        return sum(reach * (reach + 1) // 2 + (length - reach) * reach for reach in reaches)

    # A quantized vector, or group of weights, also has a scale and a zero.
    head_dim, weight_bytes = attention.head_dim, float(itemsize)
    kv_bytes = kv_bits / 8 + 2 * itemsize / head_dim if kv_bits else itemsize
    if spec.quantization:
        weight_bytes = 0.5 + 2 * itemsize / math.gcd(max(spec.quantization.group_sizes[0], 0), 128)

    flops = kv_values = 0.0
    for prompt, output_len in zip(workload.prompts, workload.output_lens, strict=True):
        flops += 2 * block_weights(1) * len(prompt) + 4 * q_width * keys_seen(len(prompt))
        kv_values += (
            2 * kv_width * (keys_seen(len(prompt) + output_len - 1) - keys_seen(len(prompt)))
        )
    read = kv_values * kv_bytes
    for step in range(1, max(workload.output_lens)):
        rows = sum(length > step for length in workload.output_lens)
        read += block_weights(rows) * weight_bytes + spec.vocab * spec.hidden * itemsize
    return read / ceilings.bytes_per_second + flops / ceilings.flops_per_second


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
