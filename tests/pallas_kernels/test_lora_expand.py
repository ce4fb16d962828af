import pytest

from tests.support.adapted import CASES

pytestmark = [pytest.mark.mosaic, pytest.mark.parametrize("case", CASES.values(), ids=CASES)]


@pytest.fixture(autouse=True)
def wide_tiles(monkeypatch):
    monkeypatch.setattr("pallas_kernels.mosaic.multiprocessors", lambda: 2)


def test_in_the_interpreter(case, interpreted):
    case.check()


def test_lowers_for_cuda(case):
    lowered = case.multiply().trace(*case.build()[0]).lower(lowering_platforms=("cuda",))
    assert "lora_expand" in lowered.as_text()
