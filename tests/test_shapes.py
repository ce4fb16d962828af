"""The suite checks jaxtyping's annotations. These tests fail if it has stopped doing so."""

import jax
import numpy as np
import pytest
from jaxtyping import Array, Float, TypeCheckError, jaxtyped

from jaxmind.sampling.filters import truncate
from jaxmind.sampling.logprobs import Logprobs
from pallas_kernels.int4_matmul.weights import store_codes
from tests.support.shapes import checked


def floats(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    "floor", [floats(1, 1), floats(3, 3), floats(3), np.zeros((3, 1), np.int32)]
)
def test_an_argument_that_would_broadcast_is_refused_while_tracing(floor):
    jax.eval_shape(truncate, floats(3, 3), floats(3, 1))
    with pytest.raises(TypeCheckError, match="floor"):
        jax.eval_shape(truncate, floats(3, 3), floor)


def test_the_kernels_are_checked_too():
    with pytest.raises(TypeCheckError, match="nibbles"):
        store_codes(np.zeros(4, np.uint8), np.uint8)


@pytest.mark.parametrize(
    ("hint", "wrap"),
    [
        (Float[Array, " rows"], lambda x: x),
        (Float[Array, " rows"] | None, lambda x: x),
        (tuple[int, list[Float[Array, " rows"]]], lambda x: (0, [floats(2), x])),
        (Logprobs, lambda x: Logprobs(x, np.zeros((2, 5), np.int32), floats(2, 5))),
    ],
    ids=["array", "optional", "nested", "record"],
)
def test_results_are_checked(hint, wrap):
    @jaxtyped(typechecker=checked)
    def resize(x: Float[Array, " rows"], rows: int) -> hint:
        return wrap(floats(rows))

    resize(floats(2), 2)
    with pytest.raises(TypeCheckError, match="return value"):
        resize(floats(2), 3)
