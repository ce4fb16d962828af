import itertools

import pytest

from pallas_kernels.fused_matmul import kernels_take
from pallas_kernels.fused_matmul.tiling import Matmul, choose_tiling
from tests.support.fused import CASES, Case

# With few multiprocessors, tiles are large, and a thread block takes several.
CROWDED = {
    "two chunks, and a ring that wraps": Case(256, 256, 512, added=True),
    "three consumers": Case(192, 384, 256, "row", gate="silu"),
    "a short last band": Case(1784, 32, 128),
    "block scales in a ring that wraps": Case(128, 384, 768, "block", added=True),
}
ALL = CASES | CROWDED
LAYERS = [(6144, 4096), (4096, 12288), (24576, 4096), (1024, 2048), (1152, 896), (37888, 3584)]


@pytest.mark.mosaic
@pytest.mark.parametrize("name", ALL)
def test_in_the_interpreter(name, interpreted, monkeypatch):
    monkeypatch.setattr("pallas_kernels.mosaic.multiprocessors", lambda: 2 - (name in CROWDED))
    ALL[name].check()


@pytest.mark.mosaic
@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize("case", ALL.values(), ids=ALL)
def test_lowers_for_cuda(case, multiprocessors, monkeypatch):
    monkeypatch.setattr("pallas_kernels.mosaic.multiprocessors", lambda: multiprocessors)
    lowered = case.multiply().trace(*case.build()[0]).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("@mosaic_gpu") == 1 + bool(case.scales or case.normed)


def test_every_shape_that_is_taken_has_a_tiling_that_can_overlap_its_steps():
    for rows, (outputs, inputs), panels in itertools.product(
        (1, 50, 96, 192, 384, 1000, 16384), LAYERS, (1, 2)
    ):
        assert kernels_take(outputs, inputs, inputs // 128)
        for itemsize, groups in ((2, 0), (1, 1), (1, inputs // 128)):
            tiling = choose_tiling(Matmul(rows, outputs, itemsize * inputs, groups, panels), 132)
            assert tiling.grid[1] * tiling.columns == outputs
            assert tiling.stages >= 3


@pytest.mark.parametrize("rows", [1, 64, 128, 256, 4096])
@pytest.mark.parametrize(("outputs", "panels"), [(6144, 1), (4096, 1), (24576, 2)])
def test_a_large_layer_keeps_nearly_every_multiprocessor_busy(rows, outputs, panels):
    tiles = choose_tiling(Matmul(rows, outputs, 4096, 1, panels), 132).tiles
    assert tiles / (-(-tiles // 132) * 132) > 0.95


def test_partial_tiles_and_small_groups_are_not_taken():
    assert not kernels_take(48, 128)
    assert not kernels_take(64, 544)
    assert not kernels_take(64, 576, groups=4)
    assert not kernels_take(64, 256, groups=4)
