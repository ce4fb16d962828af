import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.fp8_matmul import FP8
from pallas_kernels.grouped_matmul.quantize import quantize_tiles
from tests.gpu.test_kernels import assert_right_and_steady
from tests.support import grouped, routing

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("engine_sized_allocator")]

ROUTING = routing.CASES | {
    f"{tokens} tokens": routing.Case(tokens, 128, 8, hidden=2048, padding=tokens // 5, popular=3)
    for tokens in (96, 512, 2048)
}
ROUTING |= {
    f"{tokens} tokens, some experts": routing.Case(tokens, 128, 8, padding=9, held=range(48, 64))
    for tokens in (96, 2048)
}
MANY_JOBS = {
    "small tiles": grouped.Case(100, 64, 4, outputs=1024, inputs=768),
    "FP8": grouped.Fp8Case(600, 16, 4, outputs=768, inputs=2048, gated=True),
    "FP8 blocks, small tiles": grouped.Fp8Case(100, 64, 4, outputs=1024, inputs=768, groups=6),
    "FP8 blocks": grouped.Fp8Case(600, 16, 4, outputs=768, inputs=2048, gated=True, groups=16),
}


@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize("case", ROUTING.values(), ids=ROUTING)
def test_routing(case, backend):
    assert_right_and_steady(case.route(backend), *case.build(), case.dtype)


def test_experts_are_distinct_despite_nan():
    assert routing.choose_despite_nan("hopper") == [[0, 1, 2, 3]] * 4


@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize("case", MANY_JOBS.values(), ids=MANY_JOBS)
def test_more_jobs_than_multiprocessors(case, backend):
    if backend == "portable":
        pytest.importorskip("jax_triton")
    assert_right_and_steady(case.multiply(backend), *case.build(), case.dtype)


@pytest.mark.parametrize("groups", [1, 6])
def test_activations_round_to_the_nearest_fp8(groups):
    x = np.random.default_rng(0).standard_normal((3, 8, 768)).astype(jnp.bfloat16)
    x[1, 2] = 0
    values, scales = jax.device_get(quantize_tiles(jnp.asarray(x), jnp.arange(3), 3, groups))
    runs = x.astype(float).reshape(3, 8, groups, -1)
    scales = scales[..., :8].swapaxes(1, 2)[..., None]
    np.testing.assert_allclose(scales, abs(runs).max(3, keepdims=True) / 448, 1e-6, atol=1e-29)
    exact = runs / scales
    least_error = abs(exact.astype(FP8).astype(float) - exact)
    # A tie may go either way.
    assert (abs(values.astype(float).reshape(runs.shape) - exact) <= least_error + 1e-3).all()
