from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.paged_attention import write_cache
from tests.support import grouped, int4, matvec, qkv
from tests.support.attention import CASES, QUANTIZED_CASES, Case, assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("engine_sized_allocator")]

LARGE = {
    "many decodes": Case(tuple(range(1, 900, 11)), kv_heads=8, head_dim=128, page_size=256),
    "many small decodes": Case(tuple(range(5, 400, 10)), kv_heads=8, page_size=32),
    "one unsplit head each": Case((200, 7), group=71, page_size=32, window=70),
    "decode, eight heads": Case((130, 5), kv_heads=2, group=8, head_dim=128),
    "decode, sixteen heads": Case((130, 0, 5), group=16, head_dim=128),
    "decode, a full tile of heads": Case((70,), group=64, head_dim=256),
    "one long decode": Case((9000,), kv_heads=8, group=4, head_dim=128, page_size=256),
    "long wide decode": Case((1500, 900), kv_heads=2, head_dim=256, window=1000, dtype="float16"),
    "large mixed": Case(
        (700, 900, 333, 1200), (700, 1, 200, 1), padding=122, kv_heads=8, group=4, head_dim=128
    ),
    "many double tiles": Case(
        (700, 900, 333, 1200),
        (700, 1, 200, 1),
        padding=122,
        kv_heads=8,
        group=4,
        head_dim=128,
        page_size=32,
        double_tiles=True,
    ),
    "many shared tiles": Case(
        tuple(range(330, 730, 2)),
        kv_heads=8,
        group=4,
        head_dim=128,
        page_size=32,
        shared=(
            *((tuple(range(i, i + 5)), 0, 96) for i in range(0, 200, 5)),
            *((tuple(range(i, i + 3)), 96, 320) for i in range(0, 200, 5)),
        ),
    ),
}
QUANTIZED = QUANTIZED_CASES | {
    f"{name}, int{bits}": replace(LARGE[name], bits=bits)
    for name, bits in (("many decodes", 8), ("large mixed", 4), ("many shared tiles", 8))
}
PUBLISHED_HEADS = {
    "gpt-oss, full": {"kv_heads": 8, "group": 8, "sinks": True},
    "gpt-oss, sliding": {"kv_heads": 8, "group": 8, "sinks": True, "window": 128},
    "Gemma 4 26B, sliding": {"kv_heads": 8, "group": 2, "head_dim": 256, "window": 1024},
    "Gemma 4 26B, global": {"kv_heads": 2, "group": 8, "head_dim": 512},
    "Gemma 4 12B, global": {"kv_heads": 1, "group": 16, "head_dim": 512},
    "Gemma 4 E4B, global, on 8 cards": {"kv_heads": 1, "group": 1, "head_dim": 512},
    "Qwen3-8B": {"kv_heads": 8, "group": 4, "head_dim": 128},
}
STEPS = {
    "decode": Case((*range(1, 500, 4), 1100, 1500, 0)),
    "a long decode, int8": Case((5000,), bits=8),
    "drafts": Case((2100, 700, 4, 0), (4, 2, 4, 0), padding=6, max_query_len=4),
    "seven drafts": Case((1300, 90), (8, 8), max_query_len=8),
    "mixed": Case((300, 1200, 333), (300, 1, 50), padding=33),
    "shared, int4": Case((400, 300, 170), (1, 1, 40), bits=4, shared=(((0, 1), 0, 288),)),
}
PUBLISHED = {
    f"{model}, {name}": replace(step, page_size=32, **heads)
    for model, heads in PUBLISHED_HEADS.items()
    for name, step in STEPS.items()
}
PUBLISHED["gpt-oss, double tiles"] = replace(PUBLISHED["gpt-oss, full, mixed"], double_tiles=True)
MATMULS = int4.CASES | {
    "a wide layer": int4.Case(16, 12288, 1024),
    "a deep layer": int4.Case(64, 1024, 12288, group_size=64),
    "a wide gated layer": int4.Case(256, 24576, 1024, gate="silu"),
    "a prompt": int4.Case(2048, 4096, 1024, group_size=32, dtype="float16"),
    "a real layer's experts": int4.ExpertsCase(64, 1536, 2048, gate="silu"),
}
GROUPED = grouped.CASES | {
    "a real layer": grouped.Case(600, 16, 4, outputs=768, inputs=2048, gated=True),
    "64 rows to a tile": grouped.Case(100, 16, 4, outputs=2048, inputs=768),
}


def assert_right_and_steady(function, arguments, expected, dtype):
    arguments = jax.device_put(arguments)
    first = function(*arguments)
    jax.tree.map(lambda ours, right: assert_close(ours, right, dtype), first, expected)
    for _ in range(20):  # A race would not give the same bits every time.
        jax.tree.map(np.testing.assert_array_equal, function(*arguments), first)


@pytest.mark.parametrize("case", (CASES | LARGE).values(), ids=CASES | LARGE)
def test_attention(case, backend):
    assert_right_and_steady(case.attend(backend), *case.build(), case.dtype)


@pytest.mark.parametrize("case", QUANTIZED.values(), ids=QUANTIZED)
def test_attention_on_a_quantized_cache(case, backend):
    assert_right_and_steady(case.attend(backend), *case.build(), case.dtype)


@pytest.mark.parametrize("case", PUBLISHED.values(), ids=PUBLISHED)
def test_attention_at_published_shapes(case, backend):
    assert_right_and_steady(case.attend(backend), *case.build(), case.dtype)


@pytest.mark.parametrize("case", MATMULS.values(), ids=MATMULS)
def test_int4_matmul(case, backend):
    assert_right_and_steady(case.multiply(backend), *case.build(backend), case.dtype)


def test_int4_experts_in_the_smallest_tiles():
    case = int4.HOPPER_CASES["gated experts in the smallest tiles"]
    assert_right_and_steady(case.multiply("hopper"), *case.build("hopper"), case.dtype)


@pytest.mark.parametrize("case", GROUPED.values(), ids=GROUPED)
def test_grouped_matmul(case, backend):
    assert_right_and_steady(case.multiply(backend), *case.build(), case.dtype)


@pytest.mark.parametrize("case", matvec.CASES.values(), ids=matvec.CASES)
def test_matvec(case):
    assert_right_and_steady(case.multiply(), *case.build(), case.dtype)


@pytest.mark.parametrize("case", qkv.CASES.values(), ids=qkv.CASES)
def test_prepare_qkv(case):
    assert_right_and_steady(case.prepare("hopper"), *case.build(), case.dtype)


def test_prepare_qkv_writes_past_2_to_the_31_elements():
    case = qkv.Case(3, 8, 2, 128)
    (*operands, small, cells), (_, expected) = case.build()
    skipped = 2**31 // small[0].size + 5
    pool = jnp.zeros((skipped + len(small), *small.shape[1:]), small.dtype)
    _, pool = case.prepare("hopper")(*operands, pool, skipped + cells)
    assert_close(np.asarray(pool[skipped:])[cells], expected[cells], case.dtype)


def test_xla_in_float32():
    replace(CASES["mixed, seven heads"], dtype="float32").check("xla")


@pytest.mark.parametrize("backend", ["hopper", "portable", "xla"], indirect=True)
def test_the_last_pages_of_a_pool_past_2_to_the_31_elements(backend):
    case = Case((300, 20), (7, 1), kv_heads=8, head_dim=128, page_size=256)
    (q, small, query_lens, kv_lens, table), expected = case.build()
    skipped = 2**31 // small[0].size + 4 * case.page_size
    pool = jnp.zeros((skipped + len(small), *small.shape[1:]), small.dtype)
    pool = jax.jit(write_cache, donate_argnums=0)(pool, small, skipped + np.arange(len(small)))
    out = case.attend(backend)(q, pool, query_lens, kv_lens, table + skipped // case.page_size)
    assert_close(out, expected, case.dtype)
