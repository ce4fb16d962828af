"""Sizes the pools of KV and recurrent state from what is left once the weights are in place."""

import logging
import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxmind.config import EngineConfig
from jaxmind.layers.sharding import shard_bytes
from jaxmind.models.decoder import Decoder
from jaxmind.runtime.devices import (
    MAX_FRACTION,
    allocator_bytes,
    allocator_fraction,
    own_jax_settings,
)
from jaxmind.runtime.length_limit import longest_context
from jaxmind.runtime.lowering_pool import LoweringPool
from jaxmind.runtime.workspace import Workspace, measure_workspace
from jaxmind.scheduling.limits import LEAST_STATES, Limits, capacity
from jaxmind.validation import check_int

logger = logging.getLogger(__name__)

_GIB = 2**30
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_CPU_POOL_BYTES = _GIB
_CPU_IDLE_SESSIONS = 32
# Compiled programs depend on the pool's shape. Coarse steps keep it the same from run to run,
# and so keep the compilation cache warm.
_POOL_STEP_BYTES = _GIB // 4
# Loading leaves less than this. Larger gaps come from a caller's arrays, and the pool can use them.
_MOST_IN_GAPS = 2 * _GIB
# Of the memory for caches. A state takes about as much as the KV of a typical sequence.
_MOST_FOR_STATES = 0.4
_LEAST_SNAPSHOTS = 8


def check_weights_fit(model: Decoder, replicas: int) -> None:
    """Refuse a model that is larger than the host's memory, before loading gets us killed."""
    needed = _weight_bytes(model) * model.placement.tp * replicas
    if model.placement.platform == "cpu" and needed > _host_bytes():
        raise MemoryError(
            f"the weights take {needed / _GIB:.0f} GiB in {model.placement.dtype}, "
            f"and this machine has {_host_bytes() / _GIB:.0f}: use a smaller model or dtype"
        )


@contextmanager
def explain_exhaustion(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # Eager calls raise ValueError.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).splitlines()[0]
        raise MemoryError(f"{what} does not fit in device memory: {remedy} ({cause})") from error


def foresee_workspace(
    declared: Decoder, config: EngineConfig, workers: LoweringPool | None = None
) -> Workspace | None:
    """For `size_pools`, from a model that has no weights yet, so that it can be measured while
    they load. None where it may not be needed."""
    has_states = declared.spec.cache_groups.states
    is_given = config.kv_cache_memory_bytes or (config.num_kvcache_blocks and not has_states)
    if declared.placement.platform == "cpu" or is_given:
        return None
    with own_jax_settings(declared.placement):
        return _measure(declared, config, longest_context(declared.spec, config), workers)


class PoolSizes(NamedTuple):
    blocks: int
    states: int


def size_pools(model: Decoder, config: EngineConfig, foreseen: Workspace | None) -> PoolSizes:
    with own_jax_settings(model.placement):
        max_len = longest_context(model.spec, config)
        states = count_states(model, config, max_len, foreseen)
        return PoolSizes(count_blocks(model, config, max_len, foreseen, states), states)


def count_states(
    model: Decoder, config: EngineConfig, max_len: int, foreseen: Workspace | None
) -> int:
    """Usable entries of recurrent state: one for each slot, and a quarter as many for snapshots,
    if their share of the memory holds them. One more is kept for padding."""
    if not (entry_bytes := _state_bytes(model, 0)):
        return 0
    if config.kv_cache_memory_bytes:
        room = config.kv_cache_memory_bytes * _MOST_FOR_STATES
    elif model.placement.platform == "cpu":
        devices = model.placement.tp * config.data_parallel_size
        room = 2 * _CPU_POOL_BYTES // devices * _MOST_FOR_STATES
    else:
        workspace = foreseen or _measure(model, config, max_len)
        room = _room_for_states(model, config, workspace.bytes_with(max_len))
    # Whoever asks for a small pool wants the memory, and few sequences are far short of a block.
    running = min(config.slots, config.num_kvcache_blocks or config.slots)
    wanted = running + max(running // 4, _LEAST_SNAPSHOTS)
    return max(LEAST_STATES, min(wanted, int(room) // entry_bytes - 1))


def _room_for_states(model: Decoder, config: EngineConfig, workspace_bytes: int) -> float:
    allowed, _, free = _device_bytes(model, config)
    share = config.kvcache_memory_fraction or 1
    room = _in_steps(min(allowed - workspace_bytes, int(share * free)))
    kv_bytes = ((config.num_kvcache_blocks or 0) + 1) * _block_bytes(model, config)
    return min(room * _MOST_FOR_STATES, room - kv_bytes - _POOL_STEP_BYTES)


def count_blocks(
    model: Decoder,
    config: EngineConfig,
    max_len: int,
    foreseen: Workspace | None = None,
    num_states: int = 0,
) -> int:
    """Usable blocks of `kvcache_block_size` tokens in all layers. One more is kept for padding."""
    block_bytes, asked = _block_bytes(model, config), config.num_kvcache_blocks
    state_bytes = _state_bytes(model, num_states)
    if budget := config.kv_cache_memory_bytes:
        check_int("kv_cache_memory_bytes", budget, 2 * block_bytes + state_bytes)
        asked = (budget - state_bytes) // block_bytes - 1
    if model.placement.platform == "cpu":
        room, useful = _cpu_budget(model, config, max_len, state_bytes)
    else:
        room, useful = _device_budget(model, config, max_len, asked, foreseen, state_bytes)

    fitting = room // block_bytes - 1
    if fitting < (asked or 1):
        knob = config.pool_sized_by
        wanted = f"{knob}={getattr(config, knob)}" if asked else "even one KV block"
        raise ValueError(
            config.with_aliases(
                f"there is no room for {wanted}: a block takes {block_bytes / 2**20:.1f} MiB, and "
                f"{max(room, 0) / 2**20:.0f} MiB are left; adjust {knob}, raise "
                "tensor_parallel_size, lower max_num_batched_tokens or max_num_seqs, "
                "or close other engines"
            )
        )
    return asked or min(useful, fitting)


class _Budget(NamedTuple):
    room: int  # The bytes that the pool may take on each device.
    useful_blocks: int  # More than this would lie idle.


def _cpu_budget(model: Decoder, config: EngineConfig, max_len: int, state_bytes: int) -> _Budget:
    block_bytes = _block_bytes(model, config)
    devices = model.placement.tp * config.data_parallel_size  # They share the host's memory.
    room = int(_host_bytes() * config.gpu_memory_utilization) // devices
    blocks_per_seq = -(-max_len // config.kvcache_block_size)
    useful = config.slots * blocks_per_seq
    if share := config.kvcache_memory_fraction:
        room = min(room, int(share * (_host_bytes() // devices - _weight_bytes(model))))
        useful += _CPU_IDLE_SESSIONS * blocks_per_seq
    # The pool stays small, but may double in order to hold one sequence of the full length.
    small = _CPU_POOL_BYTES // devices // block_bytes
    return _Budget(room - state_bytes, min(useful, max(1, small, min(blocks_per_seq, 2 * small))))


def _device_budget(
    model: Decoder,
    config: EngineConfig,
    max_len: int,
    asked_blocks: int | None,
    foreseen: Workspace | None,
    state_bytes: int,
) -> _Budget:
    block_bytes = _block_bytes(model, config)
    _warn_of_a_small_grant(model, config)
    allowed, allocatable, free = _device_bytes(model, config)
    allowed, allocatable = allowed - state_bytes, allocatable - state_bytes
    if asked_blocks and not 0.5 * allowed < (asked_blocks + 1) * block_bytes <= allowed:
        # Measuring takes seconds. This pool either leaves half the room, or cannot fit at all.
        return _Budget(allowed, asked_blocks)

    # A checkpoint may hold its layers in other formats than its config declares.
    workspace = (
        foreseen if foreseen and foreseen.is_for(model) else _measure(model, config, max_len)
    )

    def room_with(context: int) -> int:
        return allowed - workspace.bytes_with(context)

    def reaches_pool_capacity(context: int) -> bool:
        blocks = asked_blocks or max(room_with(context), 0) // block_bytes
        return _capacity(model, config, blocks) <= context

    # The workspace grows with the context, which the pool may cap far below the model's own.
    room = room_with(bisect_left(range(max_len), True, key=reaches_pool_capacity))
    beyond_the_pool = allowed - room
    useful = config.slots * -(-max_len // config.kvcache_block_size)
    is_cut = False
    if share := config.kvcache_memory_fraction:
        wanted = int(share * free) - state_bytes
        is_cut, room = wanted > room, min(room, wanted)
        useful = room // block_bytes  # Idle sessions can use any number.
    room = _in_steps(room)

    stats, widest = _memory_stats(model), max(_array_bytes(model, config))

    def fits_the_regions(blocks: int) -> bool:
        gaps = max(_gaps_to_come(s, (blocks + 1) * widest) for s in stats)
        return (blocks + 1) * block_bytes + gaps + beyond_the_pool <= allocatable

    useful, step = min(useful, room // block_bytes - 1), -(-_POOL_STEP_BYTES // block_bytes)
    while useful > step and not fits_the_regions(useful):
        is_cut, useful = True, useful - step
    if share and is_cut:
        logger.warning(
            "Cutting %s from %g to %.2f, which is all that JAX's share of the GPU leaves",
            config.with_aliases("kvcache_memory_fraction"),
            share,
            (max(useful, 0) * block_bytes + state_bytes) / free,
        )
    return _Budget(room, useful)


def _measure(
    model: Decoder, config: EngineConfig, max_len: int, workers: LoweringPool | None = None
) -> Workspace:
    """With no more context than a pool could hold, since the sampler may copy the history."""
    whole = min(stats["bytes_limit"] for stats in _memory_stats(model))
    longest = _capacity(model, config, max(1, whole // _block_bytes(model, config)))
    # A power of two keeps the measured programs the same from run to run.
    return measure_workspace(model, config, min(max_len, 1 << longest.bit_length()), workers)


def _block_bytes(model: Decoder, config: EngineConfig) -> int:
    return sum(_array_bytes(model, config))


def _array_bytes(model: Decoder, config: EngineConfig) -> list[int]:
    """What a block takes of each array of the pool."""
    cells = config.kvcache_block_size * len(model.spec.cache_groups.windows)
    return list(map(shard_bytes, jax.tree.leaves(model.abstract_caches(cells))))


def _state_bytes(model: Decoder, num_states: int) -> int:
    return sum(map(shard_bytes, jax.tree.leaves(model.abstract_states(num_states + 1))))


def _in_steps(room: int) -> int:
    return room - room % _POOL_STEP_BYTES if room > 4 * _POOL_STEP_BYTES else room


def _capacity(model: Decoder, config: EngineConfig, blocks: int) -> int:
    """The longest sequence that a pool of this many blocks holds."""
    windows = model.spec.cache_groups.windows
    size = blocks * len(windows), config.kvcache_block_size
    return capacity(Limits(config.max_num_batched_tokens, config.slots, *size, windows=windows))


def _weight_bytes(model: Decoder) -> int:
    return sum(map(shard_bytes, jax.tree.leaves(model)))


def _host_bytes() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(installed, int(_CONTAINER_LIMIT.read_text()))
    except (OSError, ValueError):  # No container, or one without a limit.
        return installed


def _warn_of_a_small_grant(model: Decoder, config: EngineConfig) -> None:
    granted = allocator_fraction(model.placement.platform)
    if granted < min(config.gpu_memory_utilization, MAX_FRACTION) and not config.pool_settings:
        logger.warning(
            "JAX was started with %.0f%% of GPU memory, which caps gpu_memory_utilization=%g; "
            "create the engine before using JAX, or set XLA_CLIENT_MEM_FRACTION",
            100 * granted,
            config.gpu_memory_utilization,
        )


def _device_bytes(model: Decoder, config: EngineConfig) -> tuple[int, int, int]:
    """For the fullest device, the bytes that are left of our share, of JAX's, and of the whole."""
    platform = model.placement.platform
    wanted, granted = min(config.gpu_memory_utilization, MAX_FRACTION), allocator_fraction(platform)
    jax.block_until_ready(model)
    stats = _memory_stats(model)

    def left_of(fraction: float) -> int:
        """What is unused of this fraction of a device's whole memory."""
        return min(
            int(allocator_bytes(s, platform) * fraction / granted) - s["bytes_in_use"]
            for s in stats
        )

    allocatable = left_of(granted) - max(map(_gaps_so_far, stats))
    return min(left_of(wanted), allocatable), allocatable, left_of(1)


def _gaps_so_far(stats: dict[str, Any]) -> int:
    """The bytes that lie unused between arrays. Not every allocator tells."""
    reserved, largest = stats.get("pool_bytes"), stats.get("largest_free_block_bytes")
    if not (reserved and largest):
        return 0
    return min(reserved - stats["bytes_in_use"] - largest, _MOST_IN_GAPS)


def _gaps_to_come(stats: dict[str, Any], array_bytes: int) -> int:
    """The most that arrays of this size leave unused, if the allocator has yet to grow.

    No array spans two of its regions. Their sizes are rising powers of two, of which the first may
    come twice. The last region takes whatever is left, and so has the room for the workspace.
    """
    reserved = stats.get("pool_bytes")
    if not reserved or (left := allocator_bytes(stats, "gpu") - reserved) < _POOL_STEP_BYTES:
        return 0
    least = max(array_bytes, reserved // 2)
    regions = [2**n for n in range((least - 1).bit_length(), left.bit_length())]
    pieces = [stats.get("largest_free_block_bytes", 0), *regions[:1], *regions]
    return sum(piece % array_bytes for piece in pieces)


def _memory_stats(model: Decoder) -> list[dict[str, Any]]:
    stats = [device.memory_stats() for device in model.placement.mesh.local_devices]
    if not all(s and s.get("bytes_limit") for s in stats):
        raise ValueError(
            "JAX's allocator reports no memory limit: unset XLA_PYTHON_CLIENT_ALLOCATOR"
        )
    return stats
