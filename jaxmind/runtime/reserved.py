"""Keeps a program's outputs out of the rest of its work.

Until an output is written, XLA lends its buffer to temporaries. Outputs get new addresses on each
call, so every kernel that had borrowed one would be patched in the CUDA graph, on the host's time.
A *reserved* output exists from the program's start, so there is nothing to lend.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Tree = TypeVar("Tree")

# Reserved outputs have so many rows more. XLA would drop a buffer that is overwritten whole.
SPARE_ROWS = 1


def reserve(outputs: Any, first_input: Tree) -> tuple[Any, Tree]:
    """Buffers for outputs of these shapes, and the input that all later work must start from."""
    blanks = jax.tree.map(
        lambda x: jnp.zeros((x.shape[0] + SPARE_ROWS, *x.shape[1:]), x.dtype), outputs
    )
    return lax.optimization_barrier((blanks, first_input))


def fill(reserved: Tree, outputs: Tree) -> Tree:
    return jax.tree.map(
        lambda x, rows: lax.dynamic_update_slice_in_dim(x, rows, 0, 0), reserved, outputs
    )
