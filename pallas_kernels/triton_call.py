"""jax-triton's `triton_call`, mended to work on every version of JAX that can run our kernels."""

from typing import Any

from jax.interpreters import partial_eval
from jax_triton import triton_call
from jax_triton.triton_lib import triton_kernel_call_p

__all__ = ["triton_call"]


def _keep_call(*arguments: Any) -> tuple[list[bool], Any]:
    equation = arguments[-1]
    return [True] * len(equation.invars), equation


# JAX 0.12 passes one more argument to dead-code rules than jax-triton 0.4.1's accepts, so no call
# would lower. This is the same rule, for either signature.
partial_eval.dce_rules[triton_kernel_call_p] = _keep_call
