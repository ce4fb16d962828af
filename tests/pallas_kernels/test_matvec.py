import pytest

from tests.support.matvec import CASES

pytestmark = [pytest.mark.mosaic, pytest.mark.parametrize("case", CASES.values(), ids=CASES)]


def test_in_the_interpreter(case, interpreted):
    case.check()


def test_lowers_for_cuda(case):
    lowered = case.multiply().trace(*case.build()[0]).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()
