"""Where a model spans processes, each reads only the rows or columns that its devices hold."""

import math
from collections.abc import Mapping
from typing import Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmind.layers.formats.base import (
    DeviceWeight,
    HostWeight,
    MatrixSpec,
    OnlineFormat,
    WeightFormat,
)
from jaxmind.layers.formats.dense import DenseArray, DenseWeight
from jaxmind.layers.rules import Rule, Shape
from jaxmind.layers.shard_layout import ShardLayout, is_identity, pad_indexes
from jaxmind.layers.sharding import fill_own_shards, is_sharded, zeros_like
from jaxmind.models.decoder import Decoder

_PIECE_SIZE = 2**26  # How many weights the devices quantize at once.


class Checkpoint(Protocol):
    @property
    def rules(self) -> Mapping[str, Rule]: ...

    def read_part(self, path: str, part: ShardLayout) -> HostWeight | None: ...


def load_own_shards(checkpoint: Checkpoint, model: Decoder, path: str, layout: ShardLayout) -> bool:
    """Returns False, in all processes alike, for a parameter that must be read whole."""
    target = model.module(path)
    if not isinstance(target, DeviceWeight) or not any(map(is_sharded, target.matrix.axes)):
        return False
    matrix, devices = target.matrix, model.placement.mesh.devices
    own = [i for i, device in enumerate(devices) if device.process_index == jax.process_index()]
    weight = checkpoint.read_part(path, part_of(layout, checkpoint.rules[path].shape, matrix, own))
    if weight is None:
        return False
    if isinstance(weight, DenseArray) and not isinstance(target, DenseWeight):
        model.set_weight(path, _quantized(weight.array, target, model.spec.weight_format))
    else:
        model.set_weight(path, weight.to_device(matrix, fill_own_shards))
    return True


def part_of(
    layout: ShardLayout, shape: Shape, matrix: MatrixSpec, shards: list[int]
) -> ShardLayout:
    """The layout of just these shards of a matrix, padded. `shape` is that of the rule's result."""

    def arranged(indexes: np.ndarray | None, axis: int) -> np.ndarray:
        every = np.arange(shape[axis]) if indexes is None else indexes
        by_shard = pad_indexes(every, matrix.shape[axis]).reshape(-1, matrix.local_shape[axis])
        return by_shard[shards].ravel() if is_sharded(matrix.axes[axis]) else by_shard.ravel()

    rows = arranged(layout.rows, 0)
    if not is_sharded(matrix.axes[1]) and layout.columns is None and shape[1] == matrix.shape[1]:
        return ShardLayout(rows)
    # Groups of columns that share a scale must shrink as they would in the whole matrix.
    run = matrix.local_shape[1]
    if layout.columns is not None and not is_identity(layout.columns, shape[1]):
        run = math.gcd(run, layout.column_run)
    return ShardLayout(rows, arranged(layout.columns, 1), run)


def spread(shape: Shape, mesh: Mesh, chunk: Shape | None = None) -> NamedSharding:
    """Deals a caller's tensor out to all devices, along the first axis that they can share. If it
    is stored in chunks, each of which is read whole, then along the axis with the most of those."""
    axes = [axis for axis, size in enumerate(shape) if size % mesh.size == 0]
    best = max(axes, key=lambda axis: shape[axis] // (chunk or shape)[axis], default=None)
    spec = (mesh.axis_names if axis == best else None for axis in range(len(shape)))
    return NamedSharding(mesh, PartitionSpec(*spec))


def _quantized(
    own: np.ndarray, abstract: DeviceWeight, weight_format: WeightFormat
) -> DeviceWeight:
    """On the devices, where a row that spans processes can get one scale. A piece has the same
    rows of every shard."""
    assert isinstance(weight_format, OnlineFormat)
    weight, matrix = zeros_like(abstract), abstract.matrix
    placement, (outputs, inputs), height = matrix.placement, matrix.shape, matrix.local_shape[0]
    by_shard, sharding = own.reshape(-1, height, own.shape[1]), placement.sharding(*matrix.axes)
    every_row = np.arange(outputs, dtype=np.int32).reshape(-1, height)
    # Pieces are of one size, so that they share a compiled program. The last may overlap.
    rows = math.ceil(height / math.ceil(outputs * inputs / _PIECE_SIZE))
    for start in (*range(0, height - rows, rows), height - rows):
        indexes = every_row[:, start : start + rows].ravel()
        piece = by_shard[:, start : start + rows].astype(placement.dtype).reshape(-1, own.shape[1])
        landed = jax.make_array_from_process_local_data(sharding, piece, (len(indexes), inputs))
        weight_format.write_rows(weight, indexes, landed)
        jax.block_until_ready(weight)  # Or pieces would pile up in the queue.
    return weight
