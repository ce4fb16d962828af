from dataclasses import replace

import jax
import pytest

from tests.support.delta import CASES, DRAFTS, Case, Drafts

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


@pytest.mark.parametrize("drafts", DRAFTS.values(), ids=DRAFTS)
def test_drafts_in_the_interpreter(drafts, interpreted):
    drafts.check("hopper")


@pytest.mark.parametrize(
    ("key_heads", "group", "width", "kernels"),
    [(16, 1, 2, 2), (16, 2, 5, 2), (4, 3, 8, 2), (2, 4, 16, 2), (2, 5, 16, 0)],
)
def test_verifying_and_committing_are_one_kernel_each_if_they_fit(key_heads, group, width, kernels):
    drafts = Drafts((((width, 1),) * 2,), Case((), key_heads=key_heads, group=group))
    lowered = jax.jit(drafts.burst("hopper")).trace(*drafts.build())
    text = lowered.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == kernels
