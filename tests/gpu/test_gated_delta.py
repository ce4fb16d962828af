from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.gated_delta import DeltaShape, gated_delta_sequences, state_shapes
from tests.support.delta import (
    CASES,
    DRAFTS,
    TOLERANCE,
    Case,
    Drafts,
    assert_close,
    check_drift,
    recurrence,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("engine_sized_allocator")]

LARGE = {
    "many decodes": Case((1, 1, 1, 0) * 20, is_decode=True, fresh=(5,), key_heads=16),
    "large mixed": Case((1,) * 70 + (700, 2, 333), fresh=(3, 72), padding=47, key_heads=16),
    **{
        f"{16 * group} value heads": Case((130, 1, 1), fresh=(1,), key_heads=16, group=group)
        for group in (1, 3, 4)
    },
}
LARGE_DRAFTS = {
    f"{16 * group} value heads, {width} tokens": Drafts(
        tuple(
            tuple((width, 1 + (row + number) % width) for row in range(16)) for number in range(4)
        ),
        Case((), fresh=(2,), key_heads=16, group=group),
        spoils_last=True,
    )
    for group, width in ((1, 2), (2, 5), (3, 8), (4, 16))
}


@pytest.fixture(params=["hopper", "portable", "xla"])
def backend(request):
    if request.param == "portable":
        pytest.importorskip("jax_triton")
    return request.param


@pytest.mark.parametrize("case", (CASES | LARGE).values(), ids=CASES | LARGE)
def test_a_step_is_right_and_steady(case, backend):
    case.check(backend)
    step, arguments = jax.jit(case.step(backend)), case.build()

    def bits():
        out, state = step(*arguments)
        return [np.asarray(x).tobytes() for x in (out, state.recurrent[1:], state.conv[1:])]

    first = bits()
    assert all(bits() == first for _ in range(10))  # A race would not give the same every time.


@pytest.mark.parametrize("drafts", (DRAFTS | LARGE_DRAFTS).values(), ids=DRAFTS | LARGE_DRAFTS)
def test_verifying_drafts_is_right_and_steady(drafts, backend):
    drafts.check(backend)
    burst, arguments = jax.jit(drafts.burst(backend)), drafts.build()

    def bits():
        out, state = burst(*arguments)
        return [np.asarray(x).tobytes() for x in (out, state.recurrent[1:], state.conv[1:])]

    first = bits()
    assert all(bits() == first for _ in range(10))


@pytest.mark.parametrize(("calls", "length"), [(8192, 1), (2048, 3), (8, 2000)])
@pytest.mark.parametrize("name", ["weak decay", "mixed"])
def test_the_state_does_not_drift(name, calls, length, backend):
    check_drift(replace(CASES[name], dtype="bfloat16"), backend, calls=calls, length=length)


def test_the_last_entries_of_a_pool_past_2_to_the_31_elements_change_in_place(backend):
    case = Case((70, 1), key_heads=16)
    qkvz, ba, weights, small, query_lens, entry, is_fresh = arguments = case.build()
    step = jax.jit(case.step(backend), donate_argnums=3)
    skipped = 2**31 // small.recurrent[0].size + 1
    shapes = state_shapes(skipped + 5, DeltaShape.of(qkvz, ba, weights), case.dtype, "gpu")
    fill = jax.jit(lambda pool, last: pool.at[skipped:].set(last), donate_argnums=0)
    state = jax.tree.map(lambda x, last: fill(jnp.zeros(x.shape, x.dtype), last), shapes, small)
    moved = qkvz, ba, weights, state, query_lens, entry + skipped, is_fresh
    assert step.lower(*moved).compile().memory_analysis().temp_size_in_bytes < state.conv.nbytes

    (out, state), (expected, small) = step(*moved), step(*arguments)
    np.testing.assert_array_equal(out, expected)
    for pool, right in zip(state, small, strict=True):
        np.testing.assert_array_equal(pool[skipped:][entry], right[entry])


def test_xla_keeps_float32_precision():
    case = replace(CASES["mixed"], dtype="float32")
    case.check("xla")
    rng = np.random.default_rng(0)
    weights, (qkvz, ba) = case.weights(rng), case.tokens(rng, 4096)
    out = jax.jit(gated_delta_sequences)(qkvz[None], ba[None], weights)[0]
    assert_close(out, recurrence(qkvz, ba, weights)[0], TOLERANCE["float32"])
