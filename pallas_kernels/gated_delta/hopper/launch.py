"""How the kernels share out the work of a ragged batch.

A plan has room for the worst case, so most of its runs are spare. A thread block for each would
cost more than a small step's work. Instead, a few blocks take items in turn until the first spare.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.jax_internals import writing_refs
from pallas_kernels.mosaic import Ref

START, LENGTH, ENTRY, IS_FRESH = range(4)  # The columns of `Runs.table`.


def launch(kernel: Callable[..., None], name: str, items: int, per_sm: int, **others: Any) -> Any:
    """`per_sm` should be a multiple of the thread blocks that fit on a multiprocessor."""
    call = plgpu.kernel(
        kernel,
        grid=(min(items, per_sm * mosaic.multiprocessors()),),
        grid_names=("block",),
        compiler_params=mosaic.options(reduction_scratch_bytes=0),
        kernel_name=name,
        **others,
    )
    return writing_refs(call)


def for_each_item(runs_ref: Ref, parts: int) -> Callable[[Callable[[Array, Array], None]], None]:
    """Decorates a loop's body, which takes the index of a run and that of one of its `parts`."""
    runs = runs_ref.shape[0]

    def is_live(item: Array) -> Array:
        run = lax.div(item, parts)
        return (run < runs) & (runs_ref[jnp.minimum(run, runs - 1), LENGTH] > 0)

    def loop(body: Callable[[Array, Array], None]) -> None:
        def take(item: Array) -> Array:
            body(*mosaic.divide(item, parts))
            return item + lax.axis_size("block")

        lax.while_loop(is_live, take, lax.axis_index("block"))

    return loop
