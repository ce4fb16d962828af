"""Decodes the int4 layouts of AWQ, GPTQ and compressed-tensors.

In all three, eight codes share an int32, the first in its lowest bits. Words are transposed before
they are unpacked, which moves an eighth of the elements.
"""

import logging
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxmind.layers.formats.base import FLOATS, StoredWeight, TensorKind
from jaxmind.layers.formats.int4.config import Int4Config, stored_group_size
from jaxmind.layers.formats.int4.host import Int4Matrix
from jaxmind.layers.rules import Shape
from jaxmind.layers.shard_layout import PADDING, ShardLayout, take
from pallas_kernels.nibbles import pack_nibbles, unpack_nibbles

logger = logging.getLogger(__name__)

_INTEGERS = TensorKind("integers", ("I64", "I32", "U32"))
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where each of a word's eight outputs lies.


class _Names(NamedTuple):
    codes: str
    scales: str
    zeros: str
    groups: str


_PLAIN = _Names("qweight", "scales", "qzeros", "g_idx")
_COMPRESSED = _Names("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx")


class PackedLayer(StoredWeight):
    """One layer's tensors. Their names and shapes are known before any is read."""

    def __init__(
        self, declared: Int4Config, layer: str, shape: Shape, found: Mapping[str, Shape]
    ) -> None:
        self._declared, self._layer, (self._outputs, self._inputs) = declared, layer, shape
        self._names = names = _names(declared, layer)
        compressed = declared.method == "compressed-tensors"
        self._group = self._find_group(found.get(names.scales, ()), int(compressed))

        outputs, inputs, groups = self._outputs, self._inputs, -(-self._inputs // self._group)
        in_words, out_words = -(-inputs // 8), -(-outputs // 8)
        if compressed:
            shapes: list[Shape] = [(outputs, in_words), (outputs, groups), (out_words, groups)]
        else:
            codes = (inputs, out_words) if declared.method == "awq" else (in_words, outputs)
            shapes = [codes, (groups, outputs), (groups, out_words)]
        every = dict(zip(names, [*shapes, (inputs,)], strict=True)) | {
            f"{layer}.weight_shape": (2,)
        }
        needed = {names.codes, names.scales}
        needed |= {names.zeros} if not compressed or declared.symmetric is False else set()
        needed |= {names.groups} if declared.reordered else set()
        self.shapes = {name: every[name] for name in every if name in needed or name in found}
        self.kinds = dict.fromkeys(self.shapes, _INTEGERS) | {names.scales: FLOATS}

    def decode(self, tensors: Mapping[str, np.ndarray]) -> Int4Matrix:
        words = self._words(tensors)
        scales, zeros, order = self._decode_groups(tensors)
        if self._declared.method == "awq":
            codes = pack_nibbles(_unpack_rows(words, _AWQ_NIBBLES)[: self._outputs])
        else:
            codes = np.ascontiguousarray(words).view(np.uint8)[:, : self._inputs // 2]
        return Int4Matrix(_sorted_by_group(codes, order), scales, zeros, order)

    def decode_part(
        self, tensors: Mapping[str, np.ndarray], part: ShardLayout
    ) -> Int4Matrix | None:
        """Scales and zeros are small, and are read whole so that every process checks them all."""
        words = self._words(tensors)
        scales, zeros, order = self._decode_groups(tensors)
        if order is not None and part.columns is not None:
            return None
        rows = np.arange(self._outputs) if part.rows is None else part.rows
        columns = np.arange(self._inputs) if part.columns is None else part.columns
        codes = _sorted_by_group(self._some_codes(words, rows, columns), order)
        # A group is selected by its first column, as in `Int4Matrix.rearrange`.
        stored_size = self._inputs // scales.shape[1]
        size = stored_size if part.columns is None else math.gcd(stored_size, part.column_run)
        groups = ShardLayout(rows, columns[::size] // stored_size)
        return Int4Matrix(codes, groups.apply(scales), groups.apply(zeros), order)

    def _words(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        """The codes, with the outputs along the first axis."""
        words, zeros = tensors[self._names.codes], tensors.get(self._names.zeros)
        if words.itemsize != 4 or (zeros is not None and zeros.itemsize != 4):
            raise ValueError(f"{self._layer}'s codes and zeros must be packed into int32")
        return words if self._declared.method == "compressed-tensors" else words.T

    def _some_codes(self, words: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Touches only the words that hold these rows and columns."""
        is_real = columns != PADDING
        if self._declared.method == "awq":
            needed, place = np.unique(rows // 8, return_inverse=True)
            unpacked = _unpack_rows(words[np.ix_(needed, columns[is_real])], _AWQ_NIBBLES)
            found = ShardLayout(
                8 * place + rows % 8, np.where(is_real, is_real.cumsum() - 1, PADDING)
            )
            return pack_nibbles(found.apply(unpacked))
        needed = np.unique(columns[is_real] // 8)
        pairs = np.ascontiguousarray(words[np.ix_(rows, needed)]).view(np.uint8)
        place = 4 * np.searchsorted(needed, columns // 8) + columns % 8 // 2
        return take(pairs, np.where(is_real, place, PADDING)[::2], axis=1)

    def _decode_groups(
        self, tensors: Mapping[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The scales, the zeros, and the order of the inputs."""
        names, method = self._names, self._declared.method
        scales, zeros = tensors[names.scales], tensors.get(names.zeros)
        if method != "compressed-tensors":
            scales, zeros = scales.T, tensors[names.zeros].T
        nibbles = _AWQ_NIBBLES if method == "awq" else range(8)
        if zeros is None:
            zeros = np.full(scales.shape, 8, np.uint8)
        else:
            # GPTQ's first format subtracts 0x11111111 from the whole word, so a zero of 0 borrows
            # from its neighbour. Adding to the whole word undoes that.
            zeros = zeros.view(np.uint32) + np.uint32(0x11111111 * self._declared.zeros_less_one)
            zeros = _unpack_rows(zeros, nibbles)[: self._outputs]
            if self._declared.symmetric and not self._declared.names_layout and (zeros == 9).all():
                zeros -= 1  # Qwen3.5's are in the second format, and do not say so.
            self._check_symmetry(zeros)

        order = self._order(tensors.get(names.groups))
        # Our groups are all of one size, even if the checkpoint's last is short or spans the row.
        group_starts = np.arange(0, self._inputs, stored_group_size(self._inputs, self._group))
        source_group = group_starts // self._group
        return scales[:, source_group], zeros[:, source_group], order

    def _find_group(self, scales: Shape, axis: int) -> int:
        if self._inputs % 2:
            raise ValueError(
                f"{self._layer} has an odd number of inputs, which int4 does not support"
            )
        sizes = [self._inputs if size < 0 else size for size in self._declared.group_sizes]
        fitting = (size for size in sizes if scales[axis : axis + 1] == (-(-self._inputs // size),))
        return next(fitting, sizes[0])

    def _order(self, groups: np.ndarray | None) -> np.ndarray | None:
        """The inputs sorted by group, unless they already are."""
        natural = np.arange(self._inputs) // self._group
        if groups is None or np.array_equal(groups, natural) or (groups == -1).all():
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], natural):
            raise ValueError(f"{self._names.groups} does not make groups of {self._group} inputs")
        if not self._declared.reordered:
            logger.warning(
                "%s reorders inputs, against the config: following it", self._names.groups
            )
        return order

    def _check_symmetry(self, zeros: np.ndarray) -> None:
        if self._declared.symmetric is False or (zeros == 8).all():
            return
        if self._declared.method == "gptq" and any((zeros == off).all() for off in (7, 9)):
            other = "gptq_v2" if self._declared.zeros_less_one else "gptq"
            raise ValueError(
                f"{self._names.zeros} contradicts quantization_config: symmetric zeros must be 8, "
                f"and are {zeros.flat[0]}; its checkpoint_format is probably {other!r}"
            )
        if self._declared.symmetric:
            logger.warning(
                "%s is not symmetric, against the config: following it", self._names.zeros
            )


def is_packed(declared: Int4Config, layer: str, found: Mapping[str, Shape]) -> bool:
    return _names(declared, layer).codes in found


def _names(declared: Int4Config, layer: str) -> _Names:
    names = _COMPRESSED if declared.method == "compressed-tensors" else _PLAIN
    return _Names(*(f"{layer}.{name}" for name in names))


def _sorted_by_group(codes: np.ndarray, order: np.ndarray | None) -> np.ndarray:
    return codes if order is None else pack_nibbles(unpack_nibbles(codes)[:, order])


def _unpack_rows(words: np.ndarray, nibbles: tuple[int, ...] | range) -> np.ndarray:
    """Eight rows of codes from each row of words."""
    words = np.ascontiguousarray(words)
    rows = [((words >> 4 * nibble) & 15).astype(np.uint8) for nibble in nibbles]
    return np.stack(rows, axis=1).reshape(8 * len(words), words.shape[1])
