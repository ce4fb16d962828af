from importlib.util import find_spec

import jax
import pytest
from jax.sharding import PartitionSpec

from tests.support import delta
from tests.support.triton import CARDS, interpreting, lowering_for

pytestmark = [
    pytest.mark.mosaic,
    pytest.mark.skipif(not find_spec("jax_triton"), reason="needs jax-triton"),
]


@pytest.mark.parametrize("case", delta.CASES.values(), ids=delta.CASES)
def test_in_the_interpreter(case):
    with interpreting():
        case.check("portable")


@pytest.mark.parametrize("drafts", delta.DRAFTS.values(), ids=delta.DRAFTS)
def test_drafts_in_the_interpreter(drafts):
    with interpreting():
        drafts.check("portable")


@pytest.mark.parametrize(("card", "group"), [("A100", 2), ("L40S", 3)])
def test_verifying_and_committing_share_a_kernel_that_fits(card, group):
    drafts = delta.Drafts((((5, 1),) * 2,), delta.Case((), key_heads=16, group=group))
    traced = jax.jit(drafts.burst("portable")).trace(*drafts.build())
    with lowering_for(card) as kernels:
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert len(kernels) == 1
    assert text.count("stablehlo.output_operand_alias") == 2 * 4  # The pools, and what is pending.


def lower(case, wrap=lambda function: function):
    arguments = jax.eval_shape(case.build)
    return (
        jax.jit(wrap(case.step("portable"))).trace(*arguments).lower(lowering_platforms=("cuda",))
    )


@pytest.mark.parametrize(
    ("card", "group", "dtype"),
    [
        ("A100", 2, "bfloat16"),
        ("L40S", 3, "float16"),
        ("H100", 1, "bfloat16"),
        ("B200", 4, "bfloat16"),
    ],
)
def test_kernels_compile_and_fit(card, group, dtype):
    with lowering_for(card) as kernels:
        text = lower(delta.Case((70, 1), key_heads=16, group=group, dtype=dtype)).as_text()
    assert len(kernels) == 3
    assert all(f".target sm_{CARDS[card].capability}" in kernel.ptx for kernel in kernels)
    # Two kernels write both pools in place, and the last one writes the output too.
    assert text.count("stablehlo.output_operand_alias") == 5


def test_sizes_share_their_kernels_under_shard_map():
    mesh, whole = jax.sharding.Mesh(jax.devices()[:2], "tp"), PartitionSpec()
    sharded = jax.shard_map(mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    with lowering_for("A100") as kernels:
        for lens in ((1,), (1,) * 16):
            lower(delta.Case(lens, is_decode=True), sharded)
        assert len(kernels) == 1
        for lens in ((2,), (300, 1, 1, 18)):
            lower(delta.Case(lens), sharded)
        assert len(kernels) == 4
