import re
from dataclasses import replace
from importlib.util import find_spec

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from pallas_kernels.paged_attention import paged_attention, plan_decode
from tests.support import attention, grouped, int4
from tests.support.gates import CLAMPED
from tests.support.triton import CARDS, interpreting, lowering_for

pytestmark = [
    pytest.mark.mosaic,
    pytest.mark.skipif(not find_spec("jax_triton"), reason="needs jax-triton"),
]

DECODE = attention.Case((300, 40), kv_heads=2, group=4, head_dim=128, page_size=64)
PREFILL = replace(DECODE, query_lens=(40, 1))
ATTENTION = {
    **attention.CASES,
    **attention.QUANTIZED_CASES,
    "int8 in half precision": replace(PREFILL, bits=8, dtype="float16"),
    "too many tiles to split": attention.Case((70, 3) * 9, kv_heads=8, group=1),
}
MATMULS = int4.CASES | {"a partial tile of rows": int4.Case(70, 128, 128 * 18, group_size=64)}

# Each path through the kernels, and the shapes that need the most shared memory.
COMPILED = {
    "decode": DECODE,
    "decode, int8, wide heads": replace(DECODE, bits=8, head_dim=256, dtype="float16"),
    "decode, int4, small pages": replace(DECODE, bits=4, head_dim=64, page_size=16, window=70),
    "decode, shared": attention.QUANTIZED_CASES["groups under an instruction, int8"],
    "prefill, shared": attention.CASES["shared chunks in a window"],
    "prefill": PREFILL,
    "prefill, wide heads": replace(PREFILL, head_dim=256, page_size=48, window=50),
    "prefill, int4, wide heads": replace(PREFILL, bits=4, head_dim=256),
    "decode, sinks, heads of 512": replace(DECODE, group=16, head_dim=512, sinks=True),
    "prefill, int8, heads of 512": replace(PREFILL, bits=8, head_dim=512),
    "matmul": int4.Case(1, 64, 1024),
    "matmul, most stages": int4.Case(32, 64, 256, group_size=64, dtype="float16"),
    "matmul, most rows": int4.Case(256, 128, 256, group_size=32),
    "int4 experts, fewest rows": int4.ExpertsCase(16, 128, 256, gate="silu"),
    "int4 experts, most rows": int4.ExpertsCase(128, 128, 256),
    "MXFP4 experts": int4.Mxfp4Case(128, 128, 320, gate=CLAMPED, biased=True),
    "experts, odd panels": grouped.Case(1, 4, 2, outputs=192, inputs=512, biased=True),
    "experts, clamped": grouped.Case(1, 4, 2, inputs=512, gated=True, gate=CLAMPED, biased=True),
    "experts, fewest rows": grouped.Case(1, 4, 2, inputs=512),
    "experts, FP8": grouped.Fp8Case(200, 2, 1, inputs=512, gated=True, groups=4),
    "experts, most rows": grouped.Case(200, 2, 1, inputs=512, gated=True),
}


def lower(case, wrap=lambda function: function):
    if isinstance(case, int4.Case):
        function, (arguments, _) = case.multiply("portable"), case.build("portable")
    elif isinstance(case, grouped.Case):
        function, (arguments, _) = case.multiply("portable"), case.build()
    else:
        function, (arguments, _) = case.attend("portable"), case.build()
    return jax.jit(wrap(function)).trace(*arguments).lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize("case", ATTENTION.values(), ids=ATTENTION)
def test_attention_in_the_interpreter(case):
    with interpreting():
        case.check("portable")


@pytest.mark.parametrize("case", MATMULS.values(), ids=MATMULS)
def test_int4_matmul_in_the_interpreter(case):
    with interpreting():
        case.check("portable")


@pytest.mark.parametrize("case", grouped.CASES.values(), ids=grouped.CASES)
def test_grouped_matmul_in_the_interpreter(case):
    with interpreting():
        case.check("portable")


@pytest.mark.parametrize("page_size", [16, 64])
def test_a_pool_may_exceed_32_bit_offsets(page_size):
    case = attention.Case((100,), page_size=page_size)
    (q, cache, _, kv_lens, table), expected = case.build()
    skipped = 2**31 // cache[0].size
    pool = np.zeros((skipped + len(cache), *cache.shape[1:]), np.uint16)  # Untouched, it is free.
    pool[skipped:] = cache.view(np.uint16)
    tiles = plan_decode(kv_lens, table + skipped // page_size, page_size=page_size)
    with interpreting():
        out = paged_attention(q, pool, tiles, backend="portable")
    attention.assert_close(out, expected, case.dtype)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("case", COMPILED.values(), ids=COMPILED)
def test_kernels_compile_and_fit(case, card):
    with lowering_for(card) as kernels:
        lower(case)
    assert len(kernels) == (2 if getattr(case, "shared", None) else 1)
    for kernel in kernels:
        assert f".target sm_{CARDS[card].capability}" in kernel.ptx
        assert 0 < kernel.shared_memory <= CARDS[card].shared_memory
        assert "cp.async.cg" in kernel.ptx  # Loads are pipelined, 16 bytes at a time.
        assert not re.search(r"\.ftz\S*\.b?f16", kernel.ptx)  # Codes pass through subnormals.


@pytest.mark.parametrize(
    "cases",
    [
        [replace(DECODE, kv_lens=lens) for lens in ((100,), (900, 5), (70,) * 130)],
        [replace(PREFILL, padding=padding) for padding in (0, 23, 2000)],
        [int4.Case(1, 64, 1024), int4.Case(2, 128, 128), int4.Case(16, 192, 384)],
    ],
    ids=["decode", "prefill", "matmul"],
)
def test_sizes_share_a_kernel(cases):
    with lowering_for("A100") as kernels:
        for case in cases:
            lower(case)
    assert len(kernels) == 1


@pytest.mark.parametrize("name", ["decode", "matmul"])
def test_kernels_lower_under_shard_map(name):
    mesh, whole = jax.sharding.Mesh(jax.devices()[:2], "tp"), PartitionSpec()
    sharded = jax.shard_map(mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    with lowering_for("A100"):
        assert "triton_kernel_call" in lower(COMPILED[name], sharded).as_text()
