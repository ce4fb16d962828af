"""The KV pool's size on a GPU, from what a made-up card's allocator reports."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxmind.config import EngineConfig
from jaxmind.layers.sharding import TP, Placement
from jaxmind.models.decoder import Decoder
from jaxmind.runtime import devices
from jaxmind.runtime.memory import count_blocks, size_pools
from jaxmind.runtime.workspace import Workspace
from tests.support.checkpoints import shipped_spec

GIB = 2**30
CARD, WEIGHTS = 80 * GIB, 16 * GIB
BLOCK = 256 * 36 * 2 * 8 * 128 * 2  # Tokens, layers, K and V, heads, their size, bfloat16.
HYBRID_BLOCK = 256 * 8 * 2 * 4 * 256 * 2
STATE = 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)  # Each layer's matrices, and its last inputs.
WORKSPACE = Workspace(fixed_bytes=3 * GIB, bytes_per_position=512 * 4)


@pytest.fixture
def measured(monkeypatch):
    """The contexts at which the workspace has been measured."""
    contexts = []

    def measure(_model, _config, max_len, _workers):
        contexts.append(max_len)
        return WORKSPACE

    monkeypatch.setattr("jaxmind.runtime.memory.measure_workspace", measure)
    return contexts


@pytest.fixture
def on_cards(monkeypatch, measured):
    """A model and its settings, on cards of which JAX was granted a share."""
    monkeypatch.setattr(os, "environ", {})

    def place(
        spec,
        granted=0.95,
        in_use=(WEIGHTS,),
        reports=True,
        platform="gpu",
        limit=None,
        more=None,
        **settings,
    ):
        limit = limit or int(granted * CARD)
        stats = [{"bytes_limit": limit, "bytes_in_use": used} | (more or {}) for used in in_use]
        monkeypatch.setattr(devices, "_started_with", granted)
        cpus = jax.devices()[: len(in_use)]
        model = Decoder(spec, Placement(Mesh(np.array(cpus), (TP,)), jnp.dtype("bfloat16"), "xla"))
        monkeypatch.setattr(Placement, "platform", platform)
        monkeypatch.setattr(type(cpus[0]), "memory_stats", lambda cpu: reports and stats[cpu.id])
        return model, EngineConfig(**settings)

    return place


@pytest.fixture
def pool_bytes(on_cards):
    """Of Qwen3-8B, on each of the cards."""
    spec = shipped_spec("8b")

    def size(granted=0.95, layers=36, **others):
        model, config = on_cards(spec.with_layers(spec.layers[:layers]), granted, **others)
        blocks = count_blocks(model, config, config.max_model_len)
        return (blocks + 1) * BLOCK * layers // 36 // model.placement.tp

    return size


@pytest.fixture
def hybrid_pools(on_cards):
    """Of Qwen3.5-9B: the usable blocks and states, and the bytes of both on each card."""

    def size(**others):
        model, config = on_cards(shipped_spec("9b"), **others)
        blocks, states = size_pools(model, config, None)
        total = (blocks + 1) * HYBRID_BLOCK + (states + 1) * STATE
        return blocks, states, total // model.placement.tp

    return size


@pytest.mark.parametrize(("asked", "share"), [(0.5, 0.5), (0.9, 0.9), (1, 0.95)])
def test_the_pool_fills_its_share_but_for_a_steps_temporaries(pool_bytes, caplog, asked, share):
    spare = share * CARD - WEIGHTS - pool_bytes(gpu_memory_utilization=asked)
    assert 0 <= spare - WORKSPACE.bytes_with(4096) < GIB // 4 + BLOCK
    assert not caplog.text


@pytest.mark.parametrize("started_with", [None, 0.5])
def test_a_tpus_allocator_has_all_of_its_memory(pool_bytes, caplog, started_with):
    """The variables that set JAX's share of a GPU mean nothing there."""
    expected = pool_bytes(gpu_memory_utilization=0.5)
    tpu = {"platform": "tpu", "granted": started_with, "limit": CARD}
    assert pool_bytes(**tpu, gpu_memory_utilization=0.5) == expected < 0.5 * CARD - WEIGHTS
    assert pool_bytes(**tpu, gpu_memory_utilization=0.9) > 0.8 * CARD - WEIGHTS
    assert not caplog.text


def test_a_jax_that_was_started_with_less_caps_the_pool(pool_bytes, caplog):
    expected = pool_bytes(gpu_memory_utilization=0.75)
    assert pool_bytes(granted=0.75, gpu_memory_utilization=0.9) == expected
    assert "started with 75%" in caplog.text


@pytest.mark.parametrize("in_use", [(8 * GIB, 50 * GIB), (50 * GIB, 8 * GIB)])
def test_the_fullest_card_decides(pool_bytes, in_use):
    uneven = pool_bytes(in_use=in_use)
    assert uneven == pool_bytes(in_use=(50 * GIB, 50 * GIB)) < 0.9 * CARD - 50 * GIB


def test_a_fraction_is_of_what_the_weights_leave_of_the_whole_card(pool_bytes, caplog):
    assert 32 * GIB - BLOCK < pool_bytes(0.75, kvcache_memory_fraction=0.5) <= 32 * GIB
    assert not caplog.text
    assert pool_bytes(0.75, kvcache_memory_fraction=0.8) < 0.75 * CARD - WEIGHTS
    assert "Cutting kvcache_memory_fraction from 0.8" in caplog.text


def test_a_context_that_the_pool_cannot_hold_takes_no_room_from_it(pool_bytes):
    """As on a small card, where a workspace for a million tokens would leave no pool at all."""
    crowded = {"in_use": (62 * GIB,)}
    pool = pool_bytes(**crowded, max_model_len=2**20)
    tokens = pool // BLOCK * 256
    assert 0 < tokens < 2**20
    assert 0 <= pool_bytes(**crowded, max_model_len=tokens) - pool <= GIB // 4


def test_gaps_between_arrays_are_no_room(pool_bytes):
    def lost(granted, reserved, gaps):
        more = {"pool_bytes": reserved, "largest_free_block_bytes": reserved - WEIGHTS - gaps}
        return (pool_bytes(granted) - pool_bytes(granted, more=more)) / GIB

    assert lost(0.9, 72 * GIB, 0) == 0
    assert lost(0.9, 72 * GIB, GIB) == pytest.approx(1, abs=0.05)
    assert lost(0.95, 76 * GIB, GIB) == 0  # JAX's share has room for them beside the engine's.


@pytest.mark.parametrize("layers", [2, 5, 36])
@pytest.mark.parametrize("reserved", [GIB // 64, 2 * GIB, 32 * GIB])
def test_a_pool_fits_an_allocator_that_grows(pool_bytes, layers, reserved):
    stats = {"pool_bytes": reserved, "largest_free_block_bytes": reserved // 2}
    growing = {"in_use": (reserved // 2,), "more": stats, "layers": layers}
    assert pool_bytes(**growing, num_kvcache_blocks=16) == 17 * BLOCK * layers // 36
    pool = pool_bytes(**growing, kvcache_memory_fraction=1.0)
    left = int(0.95 * CARD) - reserved
    assert pool > (0.8 if layers == 36 else 0.5) * left
    assert_allocates(reserved, [pool // layers] * layers)


def assert_allocates(reserved, arrays):
    # As XLA's allocator does it: a region doubles until the array fits, or else for the next time.
    free, region, left = [reserved // 2], reserved, int(0.95 * CARD) - reserved
    for size in [*arrays, WORKSPACE.fixed_bytes]:
        if not any(chunk >= size for chunk in free):
            was_enough = region >= size
            while region < size:
                region *= 2
            free.append(min(region, left))
            left, region = left - free[-1], region * (1 + was_enough)
        assert max(free) >= size
        free[free.index(min(chunk for chunk in free if chunk >= size))] -= size


def test_stray_arrays_do_not_change_what_is_measured(pool_bytes, measured):
    for mib in (0, 100):
        pool_bytes(in_use=(62 * GIB + mib * 2**20,), max_model_len=2**22)
    assert measured == [2**20, 2**20]


def test_a_small_pool_of_a_given_size_needs_no_measuring(pool_bytes, measured):
    assert pool_bytes(num_kvcache_blocks=99) == 100 * BLOCK
    assert not measured


def test_a_few_stray_arrays_seldom_change_the_pools_shape(pool_bytes):
    assert len({pool_bytes(in_use=(WEIGHTS + mib * 2**20,)) for mib in (0, 50, 100, 150, 200)}) <= 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"in_use": (71 * GIB,)}, "no room for even one KV block"),
        ({"num_kvcache_blocks": 2000}, "no room for num_kvcache_blocks=2000"),
        ({"kv_cache_memory_bytes": 60 * GIB}, "no room for kv_cache_memory_bytes"),
        ({"kv_cache_memory_bytes": 55 * GIB}, "no room for kv_cache_memory_bytes"),
        ({"reports": None}, "unset XLA_PYTHON_CLIENT_ALLOCATOR"),
    ],
)
def test_a_pool_that_cannot_be_had_is_refused(pool_bytes, arguments, message):
    with pytest.raises(ValueError, match=message):
        pool_bytes(**arguments)


@pytest.mark.parametrize("weights", [16, 51, 67])
def test_states_and_kv_share_what_the_weights_and_a_step_leave(hybrid_pools, weights):
    _, states, total = hybrid_pools(in_use=(weights * GIB,))
    room = 0.9 * CARD - weights * GIB - WORKSPACE.bytes_with(4096)
    assert 0 <= room - total < GIB // 2
    assert 0 <= 0.4 * room - (states + 1) * STATE < GIB // 4


def test_no_more_states_than_the_slots_can_use(hybrid_pools):
    assert hybrid_pools(max_num_seqs=64)[:2] == (64 * 16, 80)
    assert hybrid_pools(in_use=(WEIGHTS // 2,) * 2)[1] == 640


@pytest.mark.parametrize(
    "settings", [{"kvcache_memory_fraction": 0.25}, {"kv_cache_memory_bytes": 16 * GIB}]
)
def test_a_given_budget_holds_the_states_too(hybrid_pools, caplog, settings):
    _, states, total = hybrid_pools(**settings)
    assert 15.7 * GIB < total <= 16 * GIB and states == 132
    assert not caplog.text


def test_states_give_way_to_a_given_number_of_blocks(hybrid_pools):
    assert hybrid_pools(num_kvcache_blocks=64)[:2] == (64, 80)
    blocks, _, total = hybrid_pools(num_kvcache_blocks=6000)
    assert blocks == 6000 and 0 <= 0.9 * CARD - WEIGHTS - WORKSPACE.bytes_with(4096) - total < GIB
    with pytest.raises(ValueError, match="no room for num_kvcache_blocks=7000"):
        hybrid_pools(num_kvcache_blocks=7000)


@pytest.mark.parametrize("reserved", [GIB // 64, 2 * GIB, 32 * GIB])
def test_both_pools_fit_an_allocator_that_grows(hybrid_pools, reserved):
    stats = {"pool_bytes": reserved, "largest_free_block_bytes": reserved // 2}
    blocks, states, _ = hybrid_pools(in_use=(reserved // 2,), more=stats, kvcache_memory_fraction=1)
    state_arrays = [(states + 1) * size for size in (32 * 128 * 128 * 4, 3 * 8192 * 2)]
    assert_allocates(reserved, [(blocks + 1) * HYBRID_BLOCK // 8] * 8 + state_arrays * 24)
