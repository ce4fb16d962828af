from dataclasses import replace

import pytest

from tests.support.int4 import CASES

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
def test_xla(case):
    replace(case, dtype="float32").check("xla")
    case.check("xla")


def test_without_a_kernel_every_backend_runs_the_same_program():
    case = CASES["a shape that no kernel takes"]
    lowered = [case.multiply(b).lower(*case.build(b)[0]) for b in ("hopper", "portable", "xla")]
    assert len({program.as_text() for program in lowered}) == 1


@pytest.mark.mosaic
@every_case
def test_hopper_in_the_interpreter(case, interpreted):
    case.check("hopper")


@pytest.mark.mosaic
@every_case
def test_hopper_lowers_for_cuda(case):
    traced = case.multiply("hopper").trace(*case.build("hopper")[0])
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("mosaic_gpu" in text) == (case.group_size >= 32)
    assert ("dot_general" in text) == (case.rows > 256 or case.group_size < 32)
