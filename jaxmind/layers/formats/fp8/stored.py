"""Decodes the FP8 layouts of published checkpoints. In all of them, weight = value x scale."""

from collections.abc import Iterator, Mapping

import ml_dtypes
import numpy as np

from jaxmind.layers.formats.base import FLOATS, StoredWeight, TensorKind
from jaxmind.layers.formats.fp8.config import Strategy
from jaxmind.layers.formats.fp8.host import Fp8Matrix
from jaxmind.layers.rules import Shape
from pallas_kernels.fp8_matmul import BLOCK

SCALE_SUFFIXES = "_scale_inv", "_scale"  # The first too is a multiplier, despite its name.

_VALUES = TensorKind("8-bit floats (F8_E4M3)", ("F8_E4M3",))
_SCALES = TensorKind("floats and UE8M0 exponents", (*FLOATS.dtypes, "F8_E8M0", "U8"))

_Tile = tuple[int, int]  # The outputs and inputs that share a scale.


class Fp8Tensors(StoredWeight):
    """The values and scales of one layer, or of all the experts that a tensor stacks."""

    def __init__(
        self, strategies: tuple[Strategy, ...], name: str, shape: Shape, scales: str, found: Shape
    ) -> None:
        """`found` is the shape of the tensor `scales`. It decides among the strategies."""
        *experts, outputs, inputs = shape
        tables = {
            (rows, columns): (*experts, -(-outputs // rows), -(-inputs // columns))
            for rows, columns in _tiles(strategies, name, shape)
        }
        fitting = [tile for tile, table in tables.items() if _squeezed(table) == _squeezed(found)]
        self._tile = next(iter(fitting or tables))
        self._table = tables[self._tile]
        self.shapes = {name: shape, scales: found if fitting else self._table}
        self.kinds = {name: _VALUES, scales: _SCALES}

    def decode(self, tensors: Mapping[str, np.ndarray]) -> Fp8Matrix:
        values_name, scales_name = self.shapes
        values, scales = tensors[values_name], tensors[scales_name]
        if scales.dtype == np.uint8:
            scales = scales.view(ml_dtypes.float8_e8m0fnu)
        table = scales.astype(np.float32).reshape(self._table)
        if not np.isfinite(table).all():
            raise ValueError(f"{scales_name} has values that are not finite")
        by_output = table.take(np.arange(values.shape[-2]) // self._tile[0], axis=-2)
        return Fp8Matrix.in_blocks(values.view(np.uint8), by_output)


def _tiles(strategies: tuple[Strategy, ...], name: str, shape: Shape) -> Iterator[_Tile]:
    outputs, inputs = shape[-2:]
    tiles = {"tensor": (outputs, inputs), "channel": (1, inputs), "block": (BLOCK, BLOCK)}
    for rows, columns in (tiles[strategy] for strategy in strategies):
        yield rows, columns
        if name.endswith(".gate_up_proj") and rows >= outputs:
            yield outputs // 2, columns  # transformers keeps a scale for each of the two halves.


def _squeezed(shape: Shape) -> Shape:
    """Writers differ in whether they keep last axes of size 1."""
    return _squeezed(shape[:-1]) if shape[-1:] == (1,) else shape
