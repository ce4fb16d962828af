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
        from jaxlib.mlir.dialects import llvm

        result = array.copy()
        for index, vector in np.ndenumerate(array.registers):
            words = [llvm.inline_asm(word.type, [word], ptx, "=r,r") for word in _unpack(vector)]
            result.registers[index] = _pack(words, vector.type)
        return result


def multiply_in_warps(sums: Any, matrices: Any, vectors: Any) -> Any:
    """Adds to `sums`, for Mosaic GPU arrays in the layouts of `matvec/fragments.py`. Pallas has
    this instruction only for warps that share their right operand."""
    with _private_api("inline PTX"):
        from jaxlib.mlir import ir
        from jaxlib.mlir.dialects import llvm

        def words_of(registers: Any) -> list[Any]:
            return [word for vector in registers.flat for word in _unpack(vector)]

        types = f"f32.{vectors.mlir_dtype}.{vectors.mlir_dtype}.f32"
        registers = "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13}"
        ptx = f"mma.sync.aligned.m16n8k16.row.col.{types} {registers};"
        constraints = ",".join(["=r"] * 4 + ["r"] * 10)
        four_words = ir.Type.parse("!llvm.struct<(i32, i32, i32, i32)>")
        result, x = sums.copy(), words_of(vectors.registers)
        for first in range(0, len(sums.registers), 2):  # Each index stands for eight outputs.
            halves = [words_of(matrices.registers[first + half]) for half in range(2)]
            own = words_of(sums.registers[first : first + 2])
            for at in range(0, len(x), 2):
                weights = [half[word] for word in (at, at + 1) for half in halves]
                four = llvm.inline_asm(
                    four_words, [*weights, *x[at : at + 2], *own], ptx, constraints
                )
                own = [llvm.extractvalue(word.type, four, [i]) for i, word in enumerate(own)]
            for half in range(2):
                pair = _pack(own[2 * half : 2 * half + 2], sums.registers.flat[0].type)
                result.registers.flat[first + half] = pair
        return result


def writing_refs(kernel: Any) -> Any:
    """The result of `plgpu.kernel`, for a kernel that writes to a `jax.new_ref`. In JAX 0.11.0, the
    newest that Tunix allows, refs cannot pass through the `custom_vmap` that wraps it."""
    return kernel.fun if jax.__version_info__ < (0, 11, 1) else kernel


def _unpack(vector: Any) -> list[Any]:
    """An MLIR vector's 32-bit words."""
    from jax.experimental.mosaic import gpu as mgpu
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import vector as ops

    count = mgpu.utils.bitwidth(vector.type) // 32
    words = ops.bitcast(ir.VectorType.get((count,), ir.IntegerType.get_signless(32)), vector)
    return [ops.extract(words, [], [index]) for index in range(count)]


def _pack(words: list[Any], vector_type: Any) -> Any:
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import vector as ops

    packed = ops.from_elements(ir.VectorType.get((len(words),), words[0].type), words)
    return ops.bitcast(vector_type, packed)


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
