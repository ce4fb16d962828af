from dataclasses import replace
from importlib.util import find_spec

import pytest

from tests.support.latent import CASES, Case
from tests.support.triton import CARDS, interpreting, lowering_for

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
needs_triton = pytest.mark.skipif(not find_spec("jax_triton"), reason="needs jax-triton")
# The shapes that need the most shared memory, with each way of finding a block's pages.
PUBLISHED = {
    "decode": Case((300, 40), rank=512, heads=16, page_size=16),
    "prefill": Case((300, 40), (40, 1), rank=512),
}


def lower(case, backend):
    return case.attend(backend).trace(*case.build()[0]).lower(lowering_platforms=("cuda",))


@every_case
def test_xla(case):
    replace(case, dtype="float32").check("xla")


def test_shapes_are_checked_at_the_door():
    case = Case((20,))
    q_latent, *rest = case.build()[0]
    with pytest.raises(AssertionError, match="Chex"):
        case.attend("xla")(q_latent[..., :64], *rest)


@pytest.mark.mosaic
@every_case
def test_hopper_in_the_interpreter(case, interpreted):
    case.check("hopper")


@pytest.mark.mosaic
@pytest.mark.parametrize("case", (CASES | PUBLISHED).values(), ids=CASES | PUBLISHED)
def test_hopper_lowers_for_cuda(case):
    assert "mosaic_gpu" in lower(case, "hopper").as_text()


@pytest.mark.mosaic
@needs_triton
@every_case
def test_portable_in_the_interpreter(case):
    with interpreting():
        case.check("portable")


@pytest.mark.mosaic
@needs_triton
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("case", PUBLISHED.values(), ids=PUBLISHED)
def test_portable_compiles_and_fits(case, card):
    with lowering_for(card) as kernels:
        lower(case, "portable")
    [kernel] = kernels
    assert 0 < kernel.shared_memory <= CARDS[card].shared_memory
    assert "cp.async.cg" in kernel.ptx  # Loads are pipelined, 16 bytes at a time.
