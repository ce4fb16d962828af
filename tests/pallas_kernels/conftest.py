import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

from pallas_kernels.int4_matmul.mxfp4 import MAGNITUDES, placing_ptx


@pytest.fixture
def interpreted(monkeypatch):
    """Runs Mosaic GPU kernels on the CPU, watching for races and for reads of unwritten memory."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if jax.__version_info__ < (0, 12):
        pytest.skip("the Mosaic GPU interpreter needs JAX 0.12")

    def decode_plane(words, plane, bits, zero, layout=None):
        return (words >> plane * bits & 2**bits - 1).astype(zero.dtype) - zero[..., None]

    def scale_plane(words, ptx, factor, layout):
        codes = words >> 4 * list(map(placing_ptx, range(4))).index(ptx) & 15
        values = sum(((codes & 7) == i) * value for i, value in enumerate(MAGNITUDES))
        # In this order, nothing is subnormal. XLA on a CPU would flush that to zero.
        factor = factor.astype(jnp.float32)[..., None] * 2.0**-120
        return (jnp.where(codes < 8, values, -values) / 64 * factor).astype(jnp.bfloat16)

    def load_column(table, rows, index):
        return table[...].reshape(rows, -1)[:, index]

    def load_flat(plain, layout):
        return plain[...].reshape(-1, plain.shape[2])[:64]

    def store_flat(plain, rows):
        spare = plain.shape[0] * plain.shape[1] - len(rows)
        plain[...] = jnp.pad(rows, ((0, spare), (0, 0))).reshape(plain.shape)

    def load_vectors(x, panels, inputs, run):
        return x[pl.ds(panels.start * 128, panels.size * 128)].reshape(-1, 128)[:, inputs]

    def add_product(sums, matrices, vectors, run):
        return sums + (matrices.astype("float32") * vectors).sum(axis=2, keepdims=True)

    # The interpreter can neither run PTX nor reshape a ref. The GPU's tests run the real ones.
    monkeypatch.setattr("pallas_kernels.mosaic.load_column", load_column)
    monkeypatch.setattr("pallas_kernels.mosaic.decode_plane", decode_plane)
    monkeypatch.setattr("pallas_kernels.mosaic.scale_plane", scale_plane)
    monkeypatch.setattr("pallas_kernels.paged_attention.hopper.rows.load_flat", load_flat)
    monkeypatch.setattr("pallas_kernels.paged_attention.hopper.rows.store_flat", store_flat)
    monkeypatch.setattr("pallas_kernels.matvec.fragments.load_vectors", load_vectors)
    monkeypatch.setattr("pallas_kernels.matvec.fragments.add_product", add_product)
    checks = plgpu.InterpretGPUParams(
        detect_races=True, on_race="raise", uninitialized_memory="nan"
    )
    with plgpu.force_gpu_interpret_mode(checks):
        yield
