from dataclasses import replace

import pytest

from tests.support.int4 import CASES

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
def test_xla(case):
    replace(case, dtype="float32").check("xla")
    case.check("xla")


@pytest.mark.mosaic
@every_case
def test_hopper_in_the_interpreter(case, interpreted):
    case.check("hopper")


@pytest.mark.mosaic
@every_case
def test_hopper_lowers_for_cuda(case):
    traced = case.multiply("hopper").trace(*case.build("hopper")[0])
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("mosaic_gpu" in text) == (case.rows <= 128 and case.block >= 32)
