"""Where each row and column of a rule's result goes, to suit the devices and the kernels.

Padding at the end of an axis is not listed: whoever fills the parameter adds it.
"""

from typing import Any, NamedTuple

import numpy as np

PADDING = -1  # An index that stands for a row or column of zeros.


class ShardLayout(NamedTuple):
    """For each row and column of the parameter, its index in the rule's result. None keeps all."""

    rows: np.ndarray | None = None
    columns: np.ndarray | None = None
    column_run: int = 1  # Columns move in runs of this many neighbours.

    def apply(self, array: Any) -> Any:
        """Rearrange a NumPy or JAX array."""
        return take(take(array, self.rows, axis=0), self.columns, axis=1)


def take(array: Any, indexes: np.ndarray | None, axis: int) -> Any:
    """Like `np.take`, with zeros for PADDING."""
    if indexes is None or axis >= array.ndim or is_identity(indexes, array.shape[axis]):
        return array
    if not isinstance(array, np.ndarray):
        past_the_end = np.where(indexes == PADDING, array.shape[axis], indexes)
        return array.take(past_the_end, axis, mode="fill", fill_value=0)
    real = indexes[indexes != PADDING]
    if not real.size:  # Perhaps there is not even a last one for PADDING to index.
        return np.zeros((*array.shape[:axis], len(indexes), *array.shape[axis + 1 :]), array.dtype)
    if is_identity(indexes - real[0], len(real)):  # A slice is many times faster.
        return array[(*[slice(None)] * axis, slice(real[0], real[-1] + 1))]
    taken = array.take(indexes, axis)
    taken.swapaxes(0, axis)[indexes == PADDING] = 0
    return taken


def pad_indexes(indexes: np.ndarray, width: int) -> np.ndarray:
    """Extend the last axis of an array of indexes to `width`."""
    widths = [(0, 0)] * (indexes.ndim - 1) + [(0, width - indexes.shape[-1])]
    return np.pad(indexes, widths, constant_values=PADDING)


def is_identity(indexes: np.ndarray, size: int) -> bool:
    return np.array_equal(indexes, np.arange(size))
