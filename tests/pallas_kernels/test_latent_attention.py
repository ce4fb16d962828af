from dataclasses import replace
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind.layers.batch import BatchPlanner, PagedBatch
from jaxmind.layers.formats.dense import DENSE
from jaxmind.layers.latent_attention import LatentAttentionSpec
from jaxmind.layers.norm import NormSpec
from jaxmind.layers.rope import Rope
from jaxmind.layers.sharding import Placement
from jaxmind.layers.sublayer import BuildContext
from pallas_kernels.latent_attention import latent_attention
from pallas_kernels.latent_attention.tiling import MAX_SPLITS
from pallas_kernels.paged_attention import plan_decode, plan_ragged
from pallas_kernels.paged_attention.splits import count_splits, merge_any_splits
from pallas_kernels.paged_attention.tiles import NO_SCORE
from tests.support.attention import assert_close
from tests.support.latent import CASES, PUBLISHED_ROWS, ROW_CASES, Case
from tests.support.triton import CARDS, interpreting, lowering_for

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
needs_triton = pytest.mark.skipif(not find_spec("jax_triton"), reason="needs jax-triton")
# The shapes that need the most shared memory, with each way of finding a block's pages.
PUBLISHED = {
    "decode": Case((300, 40), rank=512, heads=16, page_size=16),
    "prefill": Case((300, 40), (40, 1), rank=512),
}


def lower(case, backend):
    return case.attend(backend).trace(*case.build()[0]).lower(lowering_platforms=("cuda",))


@every_case
def test_xla(case):
    replace(case, dtype="float32").check("xla")


def test_a_tile_with_too_many_rows_is_refused():
    case = Case((20,), (9,))
    (*operands, query_lens, kv_lens, table), _ = case.build()
    tiles = plan_ragged(query_lens, kv_lens, table, page_size=32, tokens=9, size=4)
    with pytest.raises(AssertionError, match=r"must be in \[1, 3\]"):
        latent_attention(*operands, tiles, scale=1.0)


@pytest.mark.parametrize(
    ("seqs", "capacity", "splits"),
    [(1, 4096, 8), (1, 8192, 16), (1, 202752, 64), (4, 202752, 32), (128, 202752, 1)],
)
def test_few_long_sequences_are_spread_over_the_gpu(seqs, capacity, splits):
    table = np.zeros((seqs, capacity // 32), np.int32)
    tiles = plan_decode(table[:, 0], table, page_size=32)
    assert count_splits(tiles, 2, None, 64, MAX_SPLITS) == splits
    assert count_splits(tiles, 2, None, 64) == min(splits, 16)


@pytest.mark.parametrize("splits", [8, 64])
def test_splits_without_keys_add_nothing_to_the_merge(splits):
    rng = np.random.default_rng(0)
    parts, logs = rng.normal(size=(splits, 3, 2, 8)), rng.normal(200, 5, (splits, 3, 2, 1))
    is_live = np.arange(splits)[:, None, None, None] < np.array([splits, 5, 0])[:, None, None]
    weights = np.exp2(logs) * is_live
    expected = (parts * weights).sum(0) / np.maximum(weights.sum(0), 1)
    operands = parts * is_live, np.where(is_live, logs, NO_SCORE)
    merged = jax.jit(merge_any_splits)(*map(np.float32, operands))
    np.testing.assert_allclose(merged, expected, atol=2e-4)


@pytest.mark.mosaic
@every_case
def test_hopper_in_the_interpreter(case, interpreted):
    case.check("hopper")


@pytest.mark.mosaic
@pytest.mark.parametrize("case", (CASES | PUBLISHED).values(), ids=CASES | PUBLISHED)
def test_hopper_lowers_for_cuda(case):
    assert "mosaic_gpu" in lower(case, "hopper").as_text()


@pytest.mark.mosaic
@pytest.mark.parametrize("case", ROW_CASES.values(), ids=ROW_CASES)
def test_a_single_row_in_the_interpreter(case, interpreted):
    arguments, expected = case.build()
    for ours, right in zip(case.prepare()(*arguments), expected, strict=True):
        assert_close(ours, right, case.dtype)


@pytest.mark.mosaic
@pytest.mark.parametrize("case", PUBLISHED_ROWS.values(), ids=PUBLISHED_ROWS)
def test_a_single_row_lowers_for_cuda(case):
    lowered = case.prepare().trace(*case.build()[0]).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


@pytest.mark.mosaic
def test_a_layer_decodes_one_token_as_it_does_in_xla(interpreted):
    """The layer hands that kernel whole arrays, and drops the heads that it adds."""
    spec = LatentAttentionSpec(Rope(64, 500.0), 3, 128, 64, nope_dim=64, value_dim=8, scale=0.1)
    mesh, dtype = jax.sharding.Mesh(jax.devices()[:1], "tp"), jnp.dtype("float16")
    [row, length], table = np.int32([[0], [40]]), np.int32([[2, 1]])
    batch = PagedBatch(length - 1, np.ones(1, "f4"), row, row == 0, None, length, (table,), 32)

    def run(backend):
        rng, placement = np.random.default_rng(0), Placement(mesh, dtype, backend)
        layer = spec.build(BuildContext(24, NormSpec(1e-6), DENSE, placement))
        layer = jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.3, x.shape), dtype), layer)
        x, cache = (rng.normal(size=shape).astype(dtype) for shape in [(1, 24), (96, 1, 192)])
        assert layer._fuses_row(1) == (backend == "hopper")
        metadata = layer.plan(BatchPlanner(batch, None), 0)
        return jax.jit(lambda layer, *inputs: layer(*inputs, None))(layer, x, cache, metadata)

    for ours, plain in zip(run("hopper"), run("xla"), strict=True):
        assert_close(ours, np.float64(plain), "float16")


@pytest.mark.mosaic
@needs_triton
@every_case
def test_portable_in_the_interpreter(case):
    with interpreting():
        case.check("portable")


@pytest.mark.mosaic
@needs_triton
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("case", PUBLISHED.values(), ids=PUBLISHED)
def test_portable_compiles_and_fits(case, card):
    with lowering_for(card) as kernels:
        lower(case, "portable")
    [kernel] = kernels
    assert 0 < kernel.shared_memory <= CARDS[card].shared_memory
    assert "cp.async.cg" in kernel.ptx  # Loads are pipelined, 16 bytes at a time.
