import jax
import pytest

from pallas_kernels.fp8_matmul import fp8_matmul
from tests.gpu.test_kernels import assert_right_and_steady
from tests.support import adapted, skinny
from tests.support.attention import assert_close
from tests.support.fused import CASES, Case

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("engine_sized_allocator")]

LARGE = {
    "a deep layer in decoding": Case(64, 4096, 12288, "row", added=True),
    "four rows of a wide layer": Case(4, 6144, 1024, "row", normed=True),
    "three consumers": Case(192, 24576, 512, "row", normed=True, gate="silu"),
    "a half-empty tile": Case(192, 4096, 1024, "row", added=True),
    "a prompt, with a residual": Case(2000, 4096, 1024, "row", added=True),
    "a prompt, gated in chunks": Case(1024, 8192, 512, "row", normed=True, gate="silu"),
    "a prompt, gated": Case(2500, 6144, 512, normed=True, gate="silu"),
    "a prompt, in odd rows": Case(2047, 4096, 512, biased=True, added=True),
    "a prompt, in blocks": Case(1800, 3072, 1024, "block", normed=True, gate="silu"),
    "a deep layer in blocks": Case(256, 1024, 11008, "block", added=True, dtype="float16"),
}
SKINNY = skinny.CASES | {
    "two blocks on a multiprocessor": skinny.Case(8, 6144, 4096, normed=True),
    "three, gated": skinny.Case(16, 24576, 1024, normed=True, gate="silu"),
    "a deep layer": skinny.Case(4, 4096, 6144, added=True),
    "a head": skinny.Case(8, 49152, 512),
}
ADAPTED = adapted.CASES | {
    "Q, K and V of four rows": adapted.Case(4, 6144, 1024, 96, normed=True),
    "a wide gate": adapted.Case(16, 24576, 512, 32, bands=2, normed=True, gate="silu"),
    "the most ranks": adapted.Case(64, 6144, 1024, 96, places=8, normed=True),
    "the most ranks, gated": adapted.Case(32, 4096, 512, 48, places=8, bands=2, gate="silu"),
    "the most rows": adapted.Case(256, 4096, 2048, 32, added=True),
}


@pytest.mark.parametrize("case", (CASES | LARGE).values(), ids=CASES | LARGE)
def test_fused_matmul(case):
    assert_right_and_steady(case.multiply(), *case.build(), case.dtype)


@pytest.mark.parametrize("case", SKINNY.values(), ids=SKINNY)
def test_skinny_matmul(case):
    assert_right_and_steady(case.multiply(), *case.build(), case.dtype)


@pytest.mark.parametrize("case", ADAPTED.values(), ids=ADAPTED)
def test_adapters(case):
    assert_right_and_steady(case.multiply(), *case.build(), case.dtype)


@pytest.mark.parametrize("scales", ["row", "block"])
def test_xla_rounds_activations_as_the_kernels_do(scales):
    case = Case(24, 48, 256, scales)
    (x, weights, *_), expected = case.build()
    multiply = jax.jit(lambda *operands: fp8_matmul(*operands, backend="hopper"))
    options = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
    compiled = multiply.lower(x, weights).compile(options)
    assert_close(compiled(x, weights), expected, case.dtype)
    assert ("cublas$lt$matmul$f8" in compiled.as_text()) == (scales == "row")
