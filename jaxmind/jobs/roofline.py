"""The least time that a workload can take, given the device's measured ceilings.

Prefill is bound by its FLOPs. A decode step is bound by its FLOPs or by the weights and KV that it
reads, whichever takes longer. What prompts share is computed once, and read once in each step.
Recurrent state is each row's own, and a decode step both reads and writes it.
"""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxmind.jobs.workloads import Workload
from jaxmind.layers.attention import AttentionSpec
from jaxmind.layers.delta_net import DeltaNetSpec
from jaxmind.layers.latent_attention import LatentAttentionSpec
from jaxmind.layers.sublayer import MixerSpec
from jaxmind.models.spec import ModelSpec
from pallas_kernels.gated_delta import DeltaShape


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_per_second: float
    fp8_flops_per_second: float | None = None  # Measured only for FP8 weights.

    def times(self, devices: int) -> "Ceilings":
        return Ceilings(*(rate and rate * devices for rate in astuple(self)))


def measure_ceilings(device: jax.Device, dtype: jnp.dtype, fp8: bool = False) -> Ceilings:
    """On random data, since zeros multiply faster, and for long enough to reach a steady clock."""
    read, multiply = _read_rate(device, dtype), _matmul_rate(device, dtype, dtype)
    if not fp8 or device.platform == "cpu":
        return Ceilings(read, multiply)
    # A device without FP8 matmuls does best by multiplying dequantized weights.
    return Ceilings(read, multiply, max(multiply, _matmul_rate(device, jnp.float8_e4m3fn, dtype)))


def roofline_seconds(
    workload: Workload, spec: ModelSpec, itemsize: int, ceilings: Ceilings, kv_bits: int = 0
) -> float:
    mixers = Counter(layer.mixer for layer in spec.layers)
    parts = (part for x in spec.layers for part in (x.mixer, x.mlp, x.per_layer_input))
    sublayers = Counter(filter(None, parts))
    attentions = {mixer: n for mixer, n in mixers.items() if not isinstance(mixer, DeltaNetSpec)}
    delta_nets = [x.mixer.shape for x in spec.layers if isinstance(x.mixer, DeltaNetSpec)]

    @cache
    def layer_weights(tokens: int) -> float:
        """The weights that a step of so many tokens reads in all decoder layers."""
        return sum(n * part.weights_read(spec.hidden, tokens) for part, n in sublayers.items())

    def layer_bytes(tokens: int) -> float:
        # A step without tokens would read all weights but those of the routed experts.
        unquantized = layer_weights(0) if spec.weight_format.experts_only else 0
        each = spec.weight_format.bytes_per_weight(itemsize)
        return unquantized * itemsize + (layer_weights(tokens) - unquantized) * each

    # Seconds for one token. The head and the mixing itself are never multiplied in FP8.
    rate, head = ceilings.flops_per_second, spec.vocab * spec.hidden
    in_layers = 2 * layer_weights(1) / (ceilings.fp8_flops_per_second or rate)
    in_layers += sum(map(_delta_flops, delta_nets)) / rate
    in_head = 2 * head / rate
    is_scored = workload.sampling.get("prompt_logprobs") is not None

    prefill = 0.0
    rows, computing, read = np.zeros((3, max(workload.output_lens) - 1))  # For each decode step.
    requests = workload.prompts, workload.output_lens, workload.shared_lens()
    for prompt, output_len, shared in zip(*requests, strict=True):
        prefill += (len(prompt) - shared) * (in_layers + is_scored * in_head)
        steps = slice(output_len - 1)
        rows[steps] += 1
        lengths = np.arange(shared, len(prompt) + output_len - 1) + 1  # Of what each token sees.
        for mixer, count in attentions.items():
            keys = np.minimum(lengths, mixer.cache.window or np.inf)
            own_keys = np.minimum(keys, lengths - shared)
            in_prefill, in_decode = slice(len(prompt) - shared), slice(len(prompt) - shared, None)
            cost = _key_cost(mixer, itemsize, kv_bits)
            prefill += count * cost.prefill_flops / rate * keys[in_prefill].sum()
            computing[steps] += count * cost.decode_flops / rate * keys[in_decode]
            read[steps] += count * cost.size * own_keys[in_decode]
    read += [layer_bytes(int(n)) + head * itemsize for n in rows]
    read += rows * sum(2 * _state_bytes(shape, itemsize) for shape in delta_nets)
    computing += rows * (in_layers + in_head)
    return float(prefill + np.maximum(read / ceilings.bytes_per_second, computing).sum())


class _KeyCost(NamedTuple):
    """What it takes for a token to attend to one other, in one layer."""

    size: int  # Bytes of the cache. A layer that shares another's KV has to read it again.
    prefill_flops: int
    decode_flops: int


def _key_cost(mixer: MixerSpec, itemsize: int, kv_bits: int) -> _KeyCost:
    if isinstance(mixer, LatentAttentionSpec):
        # A prompt can expand its latents to heads. Decoding has to multiply the latents themselves.
        cached = mixer.rank + mixer.rope.dim
        expanded, latent = mixer.query_dim + mixer.value_dim, cached + mixer.rank
        return _KeyCost(cached * itemsize, 2 * mixer.heads * expanded, 2 * mixer.heads * latent)
    assert isinstance(mixer, AttentionSpec)
    dim, flops = mixer.head_dim, 4 * mixer.heads * mixer.head_dim
    # A quantized vector also has a scale and a zero.
    vector = dim * kv_bits // 8 + 2 * itemsize if kv_bits else dim * itemsize
    return _KeyCost(2 * mixer.kv_heads * vector, flops, flops)


def _state_bytes(shape: DeltaShape, itemsize: int) -> int:
    """One sequence's state in one layer: float32 matrices, and the convolution's last inputs."""
    return 4 * math.prod(shape.recurrent) + itemsize * math.prod(shape.history)


def _delta_flops(shape: DeltaShape) -> int:
    """A token has three products with the state: by its key, by its query, and the update."""
    return 3 * 2 * math.prod(shape.recurrent)


@cache
def _read_rate(device: jax.Device, dtype: DTypeLike) -> float:
    big = jnp.tile(_random_square(device, dtype), (32, 1))
    return big.nbytes / _seconds(jax.jit(lambda x: x.sum(axis=1, dtype=jnp.float32)), big)


@cache
def _matmul_rate(device: jax.Device, operands: DTypeLike, result: DTypeLike) -> float:
    square = _random_square(device, result).astype(operands)
    # XLA would spend seconds on tuning kernels of its own.
    options = {"xla_gpu_enable_triton_gemm": False} if device.platform == "gpu" else {}
    multiply = jax.jit(
        lambda x: jnp.matmul(x, x.T, preferred_element_type=result), compiler_options=options
    )
    return 2 * len(square) ** 3 / _seconds(multiply, square)


def _random_square(device: jax.Device, dtype: DTypeLike) -> jax.Array:
    side = 2048 if device.platform == "cpu" else 8192
    with jax.default_device(device):
        return jax.device_put(jax.random.normal(jax.random.key(0), (side, side), dtype), device)


def _seconds(function: Callable[[jax.Array], jax.Array], argument: jax.Array) -> float:
    [device] = argument.devices()
    calls = 3 if device.platform == "cpu" else 60
    function(argument).block_until_ready()
    rounds = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            result = function(argument)
        result.block_until_ready()
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds)
