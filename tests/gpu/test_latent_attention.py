from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.paged_attention import write_cache
from tests.gpu.test_kernels import assert_right_and_steady
from tests.support.attention import assert_close
from tests.support.latent import CASES, PUBLISHED_ROWS, ROW_CASES, Case

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("engine_sized_allocator")]

MIXED = Case((700, 900, 333, 1200), (700, 1, 200, 1), padding=122, rank=512)
LARGE = {
    "128 decodes": Case(tuple(range(1, 1409, 11)), rank=512),
    "one long decode": Case((9000,), rank=512, heads=16),
    "a long and a short decode, in 64 splits": Case((40000, 300), rank=512),
    "DeepSeek V3's decodes": Case(tuple(range(5, 900, 90)), rank=512, heads=128),
    "large mixed": MIXED,
    "large mixed, three heads, half precision": replace(MIXED, heads=3, dtype="float16"),
    "many drafts": Case(tuple(range(5, 645, 40)), (5,) * 16, rank=512, max_query_len=5),
}
ROWS = ROW_CASES | PUBLISHED_ROWS


@pytest.mark.parametrize("case", (CASES | LARGE).values(), ids=CASES | LARGE)
def test_attention(case, backend):
    assert_right_and_steady(case.attend(backend), *case.build(), case.dtype)


@pytest.mark.parametrize("case", ROWS.values(), ids=ROWS)
def test_a_single_row(case):
    assert_right_and_steady(case.prepare(), *case.build(), case.dtype)


def test_the_last_pages_of_a_pool_past_2_to_the_31_elements(backend):
    case = Case((300, 20), (7, 1), rank=512)
    (*q, small, query_lens, kv_lens, table), expected = case.build()
    skipped_pages = 2**31 // small[: case.page_size].size + 1
    cells = skipped_pages * case.page_size + np.arange(len(small))
    pool = jnp.zeros((cells[-1] + 1, *small.shape[1:]), small.dtype)
    pool = jax.jit(write_cache, donate_argnums=0)(pool, small, cells)
    out = case.attend(backend)(*q, pool, query_lens, kv_lens, table + skipped_pages)
    assert_close(out, expected, case.dtype)
