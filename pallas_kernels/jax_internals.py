"""Every use of a private part of JAX, Mosaic GPU or jax-triton in this package, and every patch.

Each library is imported on use: Mosaic GPU is slow to load, and jax-triton is optional.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np


def triton_call(*arguments: Any, **options: Any) -> Any:
    """jax-triton's function of this name, working on every JAX that can run our kernels."""
    import jax_triton

    if jax.__version_info__ >= (0, 12):
        _patch_triton_dead_code_rule()
    return jax_triton.triton_call(*arguments, **options)


def canonical_layout(tiling: Any, **dims: Any) -> Any:
    """Mosaic GPU's TiledLayout, less any dimensions of size 1. Its public form rejects those."""
    with _private_api("register layouts"):
        from jax.experimental.mosaic import gpu as mgpu

        return mgpu.TiledLayout(tiling, **dims, _check_canonical=False).canonicalize()


def map_registers(array: Any, ptx: str) -> Any:
    """Run PTX, which reads $1 and writes $0, on each 32-bit register of a Mosaic GPU array."""
    with _private_api("inline PTX"):
        from jax.experimental.mosaic import gpu as mgpu
        from jaxlib.mlir import ir
        from jaxlib.mlir.dialects import llvm

        int32, result = ir.IntegerType.get_signless(32), array.copy()
        for index, register in np.ndenumerate(array.registers):
            bits = llvm.inline_asm(int32, [mgpu.utils.bitcast(register, int32)], ptx, "=r,r")
            result.registers[index] = mgpu.utils.bitcast(bits, register.type)
        return result


def writing_refs(kernel: Any) -> Any:
    """The result of `plgpu.kernel`, for a kernel that writes to a `jax.new_ref`. In JAX 0.11.0, the
    newest that Tunix allows, refs cannot pass through the `custom_vmap` that wraps it."""
    return kernel.fun if jax.__version_info__ < (0, 11, 1) else kernel


@cache
def _patch_triton_dead_code_rule() -> None:
    """JAX 0.12 passes three arguments to dead-code rules. That of jax-triton 0.4.1 takes two, so
    no call would lower."""
    with _private_api("dead-code rules"):
        from jax.interpreters.partial_eval import dce_rules
        from jax_triton.triton_lib import triton_kernel_call_p

    rule: Any = dce_rules.get(triton_kernel_call_p)
    if rule and len(inspect.signature(rule).parameters) == 2:

        def with_three_arguments(used_outputs: Any, _live_inputs: Any, equation: Any) -> Any:
            return rule(used_outputs, equation)

        patched: Any = with_three_arguments
        dce_rules[triton_kernel_call_p] = patched


@contextmanager
def _private_api(purpose: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise RuntimeError(
            f"the GPU kernels need a private API for {purpose}, which has changed in JAX "
            f"{jax.__version__}: install JAX 0.11 or 0.12, or use the xla kernel backend"
        ) from error
