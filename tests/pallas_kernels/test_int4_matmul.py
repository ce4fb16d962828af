import operator
from dataclasses import replace

import jax
import numpy as np
import pytest

from pallas_kernels.int4_matmul import Int4Weights, int4_matmul
from pallas_kernels.int4_matmul.mxfp4 import placing_ptx
from pallas_kernels.int4_matmul.tiling import tile_linear
from tests.support import mxfp4
from tests.support.int4 import HOPPER_CASES as CASES

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

# Outputs, inputs and whether they are gated: Qwen3-8B, Llama-2-7B's MLP, and a shard of Qwen3-0.6B.
LAYERS = [
    (6144, 4096, False),
    (24576, 4096, True),
    (4096, 12288, False),
    (22016, 4096, True),
    (4096, 11008, False),
    (320, 384, False),
]


@every_case
def test_xla(case):
    replace(case, dtype="float32").check("xla")
    case.check("xla")


def test_without_a_kernel_every_backend_runs_the_same_program():
    case = CASES["a shape that no kernel takes"]
    lowered = [case.multiply(b).lower(*case.build(b)[0]) for b in ("hopper", "portable", "xla")]
    assert len({program.as_text() for program in lowered}) == 1


@pytest.mark.parametrize("plane", range(4))
def test_the_ptx_that_no_interpreter_runs_decodes_every_mxfp4_word(plane):
    operations = {"shr.u32": operator.rshift, "and.b32": operator.and_, "mul.lo.u32": operator.mul}
    words = np.random.default_rng(0).permutation(np.arange(2**16, dtype=np.uint16).repeat(2))
    registers = {"$1": words.view(np.uint32)}
    for instruction in placing_ptx(plane).replace(",", "").split(";")[:-1]:
        name, target, source, constant = instruction.split()
        registers[target] = operations[name](registers[source], np.uint32(int(constant, 0)))
    # As the upper halves of floats, bits can be compared without arithmetic on subnormals.
    expected = np.float32(mxfp4.decode_plane(words, plane).astype(float) * 2.0**-126)
    np.testing.assert_array_equal(registers["$0"].view(np.uint16), expected.view(np.uint32) >> 16)


@pytest.mark.parametrize(("outputs", "inputs", "gated"), LAYERS[:5])
@pytest.mark.parametrize("rows", [8, 32, 96, 128, 192, 256, 1024, 16384])
def test_a_real_layer_fills_the_gpu_without_padding(rows, outputs, inputs, gated):
    tiling = tile_linear(rows, outputs, inputs, 128, gated)
    assert rows % tiling.size == 0
    assert rows // tiling.size * outputs // (64 * tiling.warpgroups) * tiling.splits >= 96


@pytest.mark.mosaic
@every_case
def test_hopper_in_the_interpreter(case, interpreted):
    case.check("hopper")


@pytest.mark.mosaic
@every_case
def test_hopper_lowers_for_cuda(case):
    traced = case.multiply("hopper").trace(*case.build("hopper")[0])
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("mosaic_gpu" in text) == (case.inputs % 64 == 0)
    assert ("dot_general" in text) == (case.inputs % 64 != 0)


@pytest.mark.mosaic
@pytest.mark.parametrize(("outputs", "inputs", "gated"), LAYERS)
@pytest.mark.parametrize("rows", [32, 192, 1000])
def test_the_chosen_tilings_fit_in_shared_memory_with_the_smallest_groups(
    rows, outputs, inputs, gated
):
    table = jax.ShapeDtypeStruct((inputs // 32, outputs), "bfloat16")
    weights = Int4Weights(jax.ShapeDtypeStruct((outputs, inputs // 4), "uint16"), table, table)
    multiply = jax.jit(int4_matmul, static_argnames=("gate", "backend"))
    x = jax.ShapeDtypeStruct((rows, inputs), "bfloat16")
    traced = multiply.trace(x, weights, gate="silu" if gated else None, backend="hopper")
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
