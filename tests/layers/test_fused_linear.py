"""Linear layers in Hopper's fused matmul, on one device and on several."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxmind.layers.formats.base import Epilogue, MatrixSpec
from jaxmind.layers.formats.fp8.device import Fp8Weight
from jaxmind.layers.kernel_policy import fuses_dense, shrink_splits
from jaxmind.layers.linear import Linear
from jaxmind.layers.lora import LoRA
from jaxmind.layers.norm import Normed
from jaxmind.layers.sharding import TP, Placement, fill_param
from pallas_kernels.fp8_matmul import Fp8Weights
from pallas_kernels.fp8_matmul.xla import rounded_matmul
from tests.support import adapted
from tests.support.attention import assert_close
from tests.support.fused import EPS, Case


@pytest.fixture(autouse=True)
def kernels_in_xla(monkeypatch):
    """The kernels have tests of their own, and their interpreter cannot run on two devices."""

    def twin(x, weights, *, norm_scale=None, norm_eps=0, bias=None, gate=None, residual=None):
        wide = x.astype(jnp.float32)
        if norm_scale is not None:
            wide = Normed(wide, norm_scale, norm_eps).value()
        y = rounded_matmul(wide, weights) if isinstance(weights, Fp8Weights) else wide @ weights.T
        return Epilogue(bias, gate, residual).apply(y, tp=1).astype(x.dtype)

    monkeypatch.setattr("jaxmind.layers.formats.fused.fused_matmul", twin)


def placement(tp, backend="hopper"):
    return Placement(Mesh(np.array(jax.devices()[:tp]), (TP,)), jnp.dtype("bfloat16"), backend)


def multiply(matrix, weights, x, epilogue):
    weight = Fp8Weight(matrix, 128 if weights.groups > 1 else None)
    fill_param(weight.values, weights.values)
    fill_param(weight.scales, weights.scales)
    return jax.jit(lambda weight: weight.matmul(x, None, epilogue))(weight)


@pytest.mark.parametrize("tp", [1, 2])
def test_each_device_gates_its_own_outputs(tp):
    case = Case(8, 128, 256, "row", normed=True, biased=True, gate="silu")
    (x, weights, scale, bias, _), expected = case.build()
    order = np.arange(case.outputs).reshape(2, tp, -1).swapaxes(0, 1).ravel()
    weights = weights._replace(values=weights.values[order], scales=weights.scales[:, order])
    matrix = MatrixSpec.of(placement(tp), mlp=case.outputs, hidden=case.inputs)
    y = multiply(matrix, weights, Normed(x, scale, EPS), Epilogue(bias[order], case.gate, None))
    assert_close(y, expected, case.dtype)


@pytest.mark.parametrize("tp", [1, 2])
def test_split_inputs_get_the_bias_and_the_residual_once(tp):
    case = Case(8, 64, 512, "block", biased=True, added=True)
    (x, weights, _, bias, residual), expected = case.build()
    matrix = MatrixSpec.of(placement(tp), hidden=case.outputs, mlp=case.inputs)
    y = multiply(matrix, weights, x, Epilogue(bias, None, residual))
    assert_close(y, expected, case.dtype)


@pytest.mark.parametrize(("backend", "is_reported"), [("hopper", True), ("portable", False)])
def test_a_shape_without_a_kernel_is_reported_where_others_have_one(backend, is_reported):
    matrix = MatrixSpec.of(placement(1, backend), mlp=64, hidden=544)
    obstacle = "no FP8 matmul kernel takes outputs=64, inputs=544, groups=1"
    assert Fp8Weight(matrix, None).kernel.obstacle == (obstacle if is_reported else None)


@pytest.mark.parametrize("scales", ["row", "block"])
def test_xla_rounds_activations_for_a_shape_without_a_kernel(scales):
    case = Case(8, 48, 256, scales, added=True)
    (x, weights, _, _, residual), expected = case.build()
    matrix = MatrixSpec.of(placement(1), hidden=case.outputs, mlp=case.inputs)
    assert_close(multiply(matrix, weights, x, Epilogue(None, None, residual)), expected, case.dtype)


@pytest.mark.mosaic
def test_a_dense_matmul_is_fused_for_few_rows_and_a_gate_for_many_that_fill_a_hopper_gpu():
    hopper, sizes = placement(1), (20, 32, 64, 128, 192, 256, 16384)
    assert [n for n in sizes if fuses_dense(hopper, n, 24576, 4096, False)] == [32, 64, 128]
    assert [n for n in sizes if fuses_dense(hopper, n, 24576, 4096, True)] == [
        32,
        64,
        128,
        256,
        16384,
    ]
    assert not fuses_dense(hopper, 256, 512, 4096, True)
    assert not fuses_dense(hopper, 256, 24576, 576, True)
    assert not fuses_dense(placement(1, "portable"), 256, 24576, 4096, True)


@pytest.mark.mosaic
def test_a_dense_gate_on_two_devices():
    case = Case(256, 4096, 128, normed=True, gate="gelu")
    (x, weights, scale, _, _), expected = case.build()
    linear = Linear(placement(2), mlp=case.outputs, hidden=case.inputs)
    assert fuses_dense(placement(2), case.rows, *linear.weight.matrix.local_shape, True)
    by_device = weights.reshape(2, 2, -1, case.inputs).swapaxes(0, 1)
    fill_param(linear.weight.array, by_device.reshape(weights.shape))
    y = jax.jit(lambda linear: linear(Normed(x, scale, EPS), gate=case.gate))(linear)
    assert_close(y, expected, case.dtype)


@pytest.mark.mosaic
@pytest.mark.parametrize("rows", [4, 64])
@pytest.mark.parametrize(
    ("gate", "bands", "most_ranks"), [(None, 1, 768), ("silu", 2, 384), ("silu", 1, 384)]
)
def test_the_most_ranks_that_adapters_fuse_fit_in_shared_memory(rows, gate, bands, most_ranks):
    def lowered(ranks):
        like = partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
        linear = Linear(placement(1), mlp=16384, hidden=3072)
        factors, places = (
            (like((bands * ranks, 3072)), like((16384, ranks))),
            np.zeros(rows, "int32"),
        )
        linear.lora = LoRA(*factors, bands=bands, num_places=2, places=places)
        traced = jax.jit(lambda linear, x: linear(x, gate=gate)).trace(linear, like((rows, 3072)))
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    assert "lora_expand" in lowered(most_ranks)
    assert "lora_expand" not in lowered(most_ranks + 64)


def test_adapters_with_split_inputs():
    case = adapted.Case(12, 128, 1536, 8, places=4, bands=2, gate="silu")
    (x, weights, a, b, places, *_), expected = case.build()
    portable = placement(1, "portable")
    assert shrink_splits(portable, case.rows, case.inputs) == 3
    linear = Linear(portable, mlp=case.outputs, hidden=case.inputs)
    fill_param(linear.weight.array, weights)
    linear.lora = LoRA(a, b, bands=case.bands, num_places=case.places, places=places)
    assert_close(jax.jit(lambda linear: linear(x, gate=case.gate))(linear), expected, case.dtype)
