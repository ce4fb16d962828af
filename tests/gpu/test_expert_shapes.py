"""The kernels around experts at published shapes whose widths are odd multiples of 64, or large."""

import pytest

from pallas_kernels.gates import ClampedGate
from tests.gpu.test_kernels import assert_right_and_steady
from tests.support import fused, grouped, int4, matvec, routing

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("engine_sized_allocator")]

OSS_GATE = {"gate": ClampedGate(7.0, 1.702), "biased": True}
# For eight experts, of which each token takes two, these fill tiles of 8, 32 and 128 rows.
TOKENS = 1, 50, 600
PROJECTIONS = {
    "gpt-oss, gate and up": {"outputs": 2880, "inputs": 2880, "gated": True, **OSS_GATE},
    "gpt-oss, down": {"outputs": 2880, "inputs": 2880, "biased": True},
    "gpt-oss, down at tp 2": {"outputs": 2880, "inputs": 1472, "biased": True},
    "Gemma 4, gate and up": {"outputs": 704, "inputs": 2816, "gated": True, "gate": "gelu"},
    "Gemma 4, down": {"outputs": 2816, "inputs": 704},
    "GLM-4.7-Flash, gate and up": {"outputs": 1536, "inputs": 2048, "gated": True},
    "Moonlight, down": {"outputs": 2048, "inputs": 1408},
}
GROUPED = {
    f"{name}, {kind.__name__}, {tokens} tokens": kind(tokens, 8, 2, **shape)
    for name, shape in PROJECTIONS.items()
    for kind in (grouped.Case, grouped.Fp8Case)
    for tokens in TOKENS
}
GROUPED |= {
    "DeepSeek V3, beyond 32-bit offsets": grouped.Fp8Case(
        9, 256, 8, outputs=2048, inputs=7168, gated=True, popular=8, groups=56
    ),
    "DeepSeek V3, down at tp 8": grouped.Fp8Case(600, 8, 2, outputs=7168, inputs=256, groups=2),
}
MXFP4 = {
    f"{name}, tiles of {size}": int4.Mxfp4Case(size, **shape)
    for name, shape in {
        "gate and up": {"outputs": 5760, "inputs": 2880, **OSS_GATE},
        "down": {"outputs": 2880, "inputs": 2880, "biased": True},
        "down at tp 2": {"outputs": 2880, "inputs": 1472, "biased": True},
    }.items()
    for size in (8, 16, 64, 128)
}
ROUTING = {
    f"{name}, {tokens} tokens": routing.Case(tokens, **shape, padding=tokens // 5, residual=True)
    for name, shape in {
        "gpt-oss-20b": {"experts": 32, "top_k": 4, "hidden": 2880},
        "gpt-oss-120b": {"experts": 128, "top_k": 4, "hidden": 2880},
        "Gemma 4": {"experts": 128, "top_k": 8, "hidden": 2816},
        "DeepSeek V3": {"experts": 256, "top_k": 8, "hidden": 7168, "scored": True},
    }.items()
    for tokens in (1, 96, 1024)
}
LINEAR = {
    "gpt-oss in FP8, one row": fused.Case(1, 5120, 2880, "row", normed=True, biased=True),
    "gpt-oss in FP8, a prompt": fused.Case(2000, 5120, 2880, "row", normed=True, biased=True),
    "gpt-oss in FP8, output": fused.Case(64, 2880, 4096, "row", biased=True, added=True),
    "Gemma 4, gated": fused.Case(1024, 4224, 2816, normed=True, gate="gelu"),
    "gpt-oss, one row": matvec.Case(5120, 2880, normed=True, added=True),
    "Gemma 4, one row": matvec.Case(2816, 2112),
}


@pytest.mark.parametrize("case", GROUPED.values(), ids=GROUPED)
def test_grouped_matmul(case, backend):
    assert_right_and_steady(case.multiply(backend), *case.build(), case.dtype)


@pytest.mark.parametrize("case", MXFP4.values(), ids=MXFP4)
def test_mxfp4(case, backend):
    if backend == "portable" and case.rows == 8:
        pytest.skip("only Hopper has tiles this small")
    assert_right_and_steady(case.multiply(backend), *case.build(backend), case.dtype)


@pytest.mark.parametrize("case", ROUTING.values(), ids=ROUTING)
def test_routing(case):
    assert_right_and_steady(case.route("hopper"), *case.build(), case.dtype)


@pytest.mark.parametrize("case", LINEAR.values(), ids=LINEAR)
def test_linear_layers(case):
    assert_right_and_steady(case.multiply(), *case.build(), case.dtype)
