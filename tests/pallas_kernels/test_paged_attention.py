from dataclasses import replace

import jax
import numpy as np
import pytest

from pallas_kernels.paged_attention import cache_shapes, plan_ragged, write_cache
from tests.support.attention import CASES, QUANTIZED_CASES, Case, quantize

EVERY_CASE = CASES | QUANTIZED_CASES
every_case = pytest.mark.parametrize("case", EVERY_CASE.values(), ids=EVERY_CASE)


@every_case
def test_xla(case):
    replace(case, dtype="float32").check("xla")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("bits", [8, 4])
def test_writing_quantizes_each_vector_by_its_range(bits, dtype):
    kv = np.random.default_rng(0).normal(1, 3, (5, 4, 32)).astype(jax.numpy.dtype(dtype))
    kv[0, 0] = 7  # No range at all.
    cache = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), cache_shapes(16, 2, 32, dtype, "cpu", bits)
    )
    codes, ranges = jax.jit(write_cache)(cache, kv, np.arange(3, 8))
    expected, _ = quantize(kv, bits)
    np.testing.assert_array_equal(codes[3:8], expected.codes)
    np.testing.assert_allclose(
        *(np.float32(x) for x in (ranges[3:8].view(dtype), expected.ranges)), rtol=2e-7
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_xla_in_half_precision_with_an_odd_head_size(dtype):
    Case((70, 33, 9, 120, 64, 1), (5, 33, 1, 1, 1, 1), head_dim=96, dtype=dtype).check("xla")


@pytest.mark.mosaic
@every_case
def test_hopper_in_the_interpreter(case, interpreted):
    case.check("hopper")


@pytest.mark.mosaic
@every_case
def test_hopper_lowers_for_cuda(case):
    lowered = case.attend("hopper").trace(*case.build()[0]).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


def test_xla_memory_does_not_follow_the_page_table():
    case = Case((20, 40), dtype="float32")
    *arguments, table = case.build()[0]

    def scratch(table):
        compiled = case.attend("xla").lower(*arguments, table).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    wide = np.pad(table, ((0, 0), (0, 4096)))
    assert scratch(wide) - scratch(table) <= 2 * wide.nbytes


def test_one_token_is_written_in_place_through_a_reshape():
    """As when layers whose heads differ share an array."""

    def two_layers(pool, kv, cells):
        pool = write_cache(pool, kv, cells)
        seen = pool[cells + 1]
        view = write_cache(pool.reshape(-1, 2, 128), seen.reshape(1, 2, 128), cells)
        return view.reshape(pool.shape), view[cells + 1]

    pool = np.zeros((4096, 4, 64), np.float32)
    lowered = jax.jit(two_layers, donate_argnums=0).lower(pool, pool[:1], np.int32([3]))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < pool.nbytes // 2


@pytest.mark.parametrize("size", [1, 8, 21, 64, 128])
def test_tiles_cover_each_token_once(size):
    plan = jax.jit(plan_ragged, static_argnames=("page_size", "tokens", "size"))
    rng = np.random.default_rng(size)
    for _ in range(50):
        lens = rng.multinomial(rng.integers(0, 201), rng.dirichlet(np.ones(9) / 2))
        tiles = plan(lens, lens * 2, np.zeros((9, 1), int), page_size=16, tokens=200, size=size)
        spans = zip(tiles.start.tolist(), tiles.count.tolist(), strict=True)
        assert sorted(t for start, n in spans for t in range(start, start + n)) == list(range(200))


def test_shapes_are_checked_at_the_door():
    case = Case((20,))
    q, *rest = case.build()[0]
    with pytest.raises(AssertionError, match="Chex"):
        case.attend("xla")(q[..., :32], *rest)
