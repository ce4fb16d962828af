import jax
import jax.numpy as jnp
import pytest


@pytest.fixture
def interpreted(monkeypatch):
    """Runs Mosaic GPU kernels on the CPU, watching for races and for reads of unwritten memory."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if jax.__version_info__ < (0, 12):
        pytest.skip("the Mosaic GPU interpreter needs JAX 0.12")

    def decode_plane(words, plane, bits, zero):
        return (words >> plane * bits & 2**bits - 1).astype(zero.dtype) - zero[:, None]

    def load_column(table, rows, index):
        return table[...].reshape(rows, -1)[:, index]

    def load_flat(plain, layout):
        return plain[...].reshape(-1, plain.shape[2])[:64]

    def store_flat(plain, rows):
        spare = plain.shape[0] * plain.shape[1] - len(rows)
        plain[...] = jnp.pad(rows, ((0, spare), (0, 0))).reshape(plain.shape)

    # The interpreter can neither run PTX nor reshape a ref. The GPU's tests run the real ones.
    monkeypatch.setattr("pallas_kernels.mosaic.load_column", load_column)
    monkeypatch.setattr("pallas_kernels.mosaic.decode_plane", decode_plane)
    monkeypatch.setattr("pallas_kernels.paged_attention.hopper.rows.load_flat", load_flat)
    monkeypatch.setattr("pallas_kernels.paged_attention.hopper.rows.store_flat", store_flat)
    checks = plgpu.InterpretGPUParams(
        detect_races=True, on_race="raise", uninitialized_memory="nan"
    )
    with plgpu.force_gpu_interpret_mode(checks):
        yield
