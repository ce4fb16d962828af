from dataclasses import replace

import pytest

from tests.support.grouped import CASES

pytestmark = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def test_xla(case):
    replace(case, dtype="float32").check("xla")


@pytest.mark.mosaic
def test_hopper_in_the_interpreter(case, interpreted, monkeypatch):
    monkeypatch.setattr("pallas_kernels.mosaic.multiprocessors", lambda: 2)  # Each has many jobs.
    case.check("hopper")


@pytest.mark.mosaic
def test_hopper_lowers_for_cuda(case):
    lowered = case.multiply("hopper").trace(*case.build()[0]).lower(lowering_platforms=("cuda",))
    assert ("mosaic_gpu" in lowered.as_text()) == (case.inputs % 64 == 0)
