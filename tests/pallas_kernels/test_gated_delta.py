from dataclasses import replace

import pytest

from tests.support import delta


@pytest.mark.parametrize("case", delta.CASES.values(), ids=delta.CASES)
def test_xla_in_float32(case):
    replace(case, key_dim=16, value_dim=8, dtype="float32").check("xla")


@pytest.mark.parametrize("name", ["decode", "mixed"])
def test_xla_in_16_bits(name):
    delta.CASES[name].check("xla")
