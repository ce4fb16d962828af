from dataclasses import replace

import jax
import pytest

from tests.support.qkv import CASES

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
def test_xla(case):
    replace(case, dtype="float32").check("xla")


@pytest.mark.mosaic
@every_case
def test_hopper_in_the_interpreter(case, interpreted):
    case.check("hopper")


@pytest.mark.mosaic
@every_case
def test_hopper_lowers_for_cuda(case):
    lowered = case.prepare("hopper").trace(*case.build()[0]).lower(lowering_platforms=("cuda",))
    is_fused = case.kv_heads > 1 or jax.__version_info__ >= (0, 11, 1)
    assert ("mosaic_gpu" in lowered.as_text()) == is_fused
