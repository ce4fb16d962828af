import itertools

import pytest

from tests.support.skinny import CASES

pytestmark = pytest.mark.mosaic


@pytest.mark.parametrize("multiprocessors", [1, 132])  # With one, thread blocks are widest.
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_in_the_interpreter(case, multiprocessors, interpreted, monkeypatch):
    monkeypatch.setattr("pallas_kernels.mosaic.multiprocessors", lambda: multiprocessors)
    case.check()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_lowers_for_cuda(case):
    lowered = case.multiply().trace(*case.build()[0]).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("@mosaic_gpu") == 1


def test_every_shape_has_a_tiling_that_overlaps_its_steps():
    from pallas_kernels.skinny_matmul import choose_tiling

    for rows, outputs, inputs, (parts, more) in itertools.product(
        (1, 9, 16), (32, 1056, 6144, 151936), (256, 2816, 12288), ((1, 0), (2, 0), (1, 48))
    ):
        width, segments, depth, stages = choose_tiling(rows, outputs, inputs, parts, more)
        assert outputs % (parts * width) == 0 and inputs % (segments * depth) == 0
        assert stages >= min(2, inputs // (segments * depth))
