from dataclasses import replace

import pytest

from tests.support.grouped import CASES, Case, Fp8Case

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

OVERLAPPING = {
    "gated": Case(40, 1, 1, outputs=192, inputs=64, gated=True, biased=True),
    "a band with nothing new": Fp8Case(40, 1, 1, outputs=320, biased=True),
}


@every_case
def test_xla(case):
    replace(case, dtype="float32").check("xla")


@pytest.mark.mosaic
@every_case
def test_hopper_in_the_interpreter(case, interpreted, monkeypatch):
    monkeypatch.setattr("pallas_kernels.mosaic.multiprocessors", lambda: 2)  # Each has many jobs.
    case.check("hopper")


@pytest.mark.mosaic
@pytest.mark.parametrize("case", OVERLAPPING.values(), ids=OVERLAPPING)
def test_hopper_with_wide_bands_that_overlap(case, interpreted, monkeypatch):
    monkeypatch.setattr("pallas_kernels.grouped_matmul.hopper._MANY_OUTPUTS", 256)
    case.check("hopper")


@pytest.mark.mosaic
@every_case
def test_hopper_lowers_for_cuda(case):
    lowered = case.multiply("hopper").trace(*case.build()[0]).lower(lowering_platforms=("cuda",))
    assert ("mosaic_gpu" in lowered.as_text()) == (case.inputs % 64 == 0)
