import pytest


@pytest.fixture
def interpreted():
    """Runs Mosaic GPU kernels on the CPU, watching for races and for reads of unwritten memory."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    checks = plgpu.InterpretGPUParams(
        detect_races=True, on_race="raise", uninitialized_memory="nan"
    )
    with plgpu.force_gpu_interpret_mode(checks):
        yield
