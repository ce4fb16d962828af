from dataclasses import replace

import jax
import pytest

from tests.support.delta import CASES, Case

pytestmark = pytest.mark.mosaic


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_in_the_interpreter(case, interpreted, monkeypatch):
    # On so small a GPU, each thread block takes several items, and reuses its shared memory.
    monkeypatch.setattr("pallas_kernels.mosaic.multiprocessors", lambda: 1)
    case.check("hopper")


@pytest.mark.parametrize(("key_heads", "group"), [(16, 1), (8, 2), (2, 3), (4, 4)])
@pytest.mark.parametrize(("name", "kernels"), [("decode", 1), ("mixed", 5)])
def test_lowers_for_cuda(name, kernels, key_heads, group):
    arguments = replace(CASES[name], key_heads=key_heads, group=group).build()
    lowered = jax.jit(Case.step("hopper")).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("custom_call @mosaic_gpu") == kernels
