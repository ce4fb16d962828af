"""The soak of `tests/support/soak`, within one process."""

from itertools import combinations

import pytest

from jaxmind import LLM
from tests.support.soak.cases import CASES, REFUSED, Model
from tests.support.soak.short import assert_equal_to_solo_runs, run_busy

QUICK = "full attention"


@pytest.mark.shares_prefixes
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name, marks=() if name == QUICK else pytest.mark.integration)
        for name, case in CASES.items()
        if case.processes == 1
    ],
)
def test_each_result_equals_its_solo_run(tiny, tmp_path, case):
    model = Model.save(case, tiny, tmp_path)
    assert_equal_to_solo_runs(model, run_busy(model))


def test_each_pair_of_features_is_soaked_or_refused():
    together = [case.features for case in CASES.values()]
    pairs = map(set, combinations(sorted(set.union(*together)), 2))
    assert [pair for pair in pairs if not any(pair <= each for each in together)] == REFUSED


def test_int4_weights_are_not_rounded_to_fp8(tiny, tmp_path):
    model = Model.save(CASES["int4, two processes"], tiny, tmp_path)
    with pytest.raises(ValueError, match=r"quantization='fp8'.*int4"):
        LLM(model.folder, quantization="fp8")
