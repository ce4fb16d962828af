"""Writes a caller's tensors into the models' own parameters, in place and from device to device.

Rules and layouts only move rows, so applying them to row numbers says where each row belongs.
Each tensor can then be copied in pieces, without the tensors that it is fused with, and
quantized on the way. Across processes, each makes the same calls, and so runs the same programs.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec

from jaxmind.checkpoint.params import CallerTensors, TensorIndex, TensorTarget
from jaxmind.checkpoint.rules import EMBEDDING, ShardLayouts
from jaxmind.interrupts import uninterrupted
from jaxmind.layers.formats.base import DeviceWeight, OnlineFormat
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.mtp import is_in_mtp
from jaxmind.layers.rules import Rule, rows_of, swap_last_axes
from jaxmind.layers.shard_layout import ShardLayout
from jaxmind.layers.sharding import Placement, check_reachable, put, zeros_like
from jaxmind.models.decoder import Decoder
from jaxmind.runtime.devices import on_own_devices, own_jax_settings
from jaxmind.runtime.finite import check_finite
from jaxmind.runtime.memory import explain_exhaustion
from jaxmind.validation import some

logger = logging.getLogger(__name__)

_LARGEST_PIECE = 2**26  # Elements. A few pieces must fit in any engine's workspace.

# Opens a block that must end alike in all processes, with the same facts in its dictionary.
Agreeing = Callable[[], AbstractContextManager[dict[str, Any]]]


class _Route(NamedTuple):
    """Row `sources[i]` of a tensor belongs in row `targets[i]` of its parameter."""

    sources: np.ndarray
    targets: np.ndarray


class WeightWriter:
    """Writes the same tensors into every replica of a model."""

    def __init__(self, models: list[Decoder], index: TensorIndex, agreeing: Agreeing) -> None:
        self._models, self.index, first = models, index, models[0]
        self._agreeing = agreeing
        self._layouts = ShardLayouts(first)
        self._routes: dict[object, list[_Route]] = {}
        # A piece takes memory on both sides of the copy, so half a layer's size costs one layer.
        half_a_layer = sum(x.size for x in jax.tree.leaves(first.blocks[0])) // 2
        self._piece_size = min(half_a_layer, _LARGEST_PIECE)
        self._unawaited = 0
        self.writes = 0
        self._is_allocated = True
        self._held = set(index.targets)  # The tensors whose values the models have.
        # An MTP head is never freed, since few trainers could send it again.
        self._freeable = [name for name in index.targets if not is_in_mtp(name)]

    def check(self, tensors: Iterable[tuple[str, Any]]) -> None:
        """Raise unless all of these can be written, and are finite."""
        with self._agreeing() as facts:
            peaks = check_finite(map(self._writable, tensors), self._models[0].placement)
            # This catches most processes that pass their own weights, or only their own shards.
            facts |= {f"the largest magnitude in {name}": peak for name, peak in peaks.items()}

    def write(self, tensors: CallerTensors, *, is_checked: bool = False) -> set[str]:
        """Returns the tensors' names. Afterwards nothing refers to the caller's arrays."""
        names, head = set(), None
        self.allocate()
        for name, tensor in tensors:
            if not is_checked:
                self.check([(name, tensor)])
            names.add(name)
            if name == self.index.tied_head:
                head = tensor
            else:
                self._write_one(self.index.targets[name], tensor)
                self._held.add(name)
        can_compare = head is not None and self.index.embedding in self._held
        if can_compare and not self._is_the_embedding(head):
            logger.warning(
                "Ignoring %s, which differs from the %s that the config ties it to. "
                "If the head is trained on its own, set tie_word_embeddings to false",
                self.index.tied_head,
                self.index.embedding,
            )
        jax.block_until_ready(self._models)
        return names

    def check_restorable(self) -> None:
        if fixed := [name for name in self._freeable if self._fixed_format(name)]:
            raise ValueError(
                f"level=2 would lose {some(fixed)}: they are {self._fixed_format(fixed[0])}, and "
                "update_weights brings back only dense, FP8 and MXFP4 layers; use level=1"
            )

    def free(self) -> None:
        """Free the weights, and leave their parameters abstract."""
        self._held.difference_update(self._freeable)
        self._is_allocated = False
        for _, param in self._params():
            if isinstance(array := param.get_value(), jax.Array):
                like = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
                param.set_value(like)
                array.delete()

    def allocate(self) -> None:
        """Take back the memory that `free` gave up, as zeros."""
        if self._is_allocated:
            return
        try:
            with explain_exhaustion("the weights", "free some, and try again"):
                for model, param in self._params():
                    with own_jax_settings(model.placement):
                        param.set_value(zeros_like(param.get_value()))
                jax.block_until_ready(self._models)
        except BaseException:
            with uninterrupted():
                self.free()
            raise
        self._is_allocated = True

    def check_complete(self) -> None:
        if missing := self.index.missing(self._held):
            raise RuntimeError(
                f"sleep(level=2) has freed the weights, and the engine still lacks "
                f"{some(missing)}: pass them to update_weights first"
            )

    def _params(self) -> Iterator[tuple[Decoder, nnx.Param]]:
        """Those that `free` gives up, in every replica."""
        targets = self.index.targets
        paths = {targets[name].path for name in self._freeable if name != self.index.tied_head}
        for model, path in product(self._models, sorted(paths)):
            for _, node in nnx.iter_graph(model.module(path)):
                if isinstance(node, nnx.Param):
                    yield model, node

    def _writable(self, pair: tuple[str, Any]) -> tuple[str, Any]:
        name, tensor = pair
        if isinstance(tensor, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise ValueError(f"{name} has no values yet: pass real arrays, outside jax.jit")
        check_reachable(name, tensor)
        if format_name := self._fixed_format(name):
            raise ValueError(
                f"{name} is {format_name} in this engine, "
                "and only dense, FP8 and MXFP4 layers can be updated"
            )
        return pair

    def _fixed_format(self, name: str) -> str | None:
        """The format of the tensor's weight, if the devices cannot quantize to it."""
        model = self._models[0]
        # A tied head has no parameter of its own.
        if name == self.index.tied_head or isinstance(model.spec.weight_format, OnlineFormat):
            return None
        weight = model.module(self.index.targets[name].path)
        return weight.format_name if _is_quantized(weight) else None

    def _write_one(self, target: TensorTarget, tensor: Any) -> None:
        columns = self._layouts[target.path].columns if tensor.ndim > 1 else None
        first = self._models[0]
        is_matrix = isinstance(node := first.module(target.path), DeviceWeight)
        # A few vectors stay in float32, whatever the model's dtype.
        placement = first.placement if is_matrix else replace(first.placement, dtype=node.dtype)
        pieces = self._pieces(self._route(target), tensor, placement, target.rule.transposed)
        for targets, piece in pieces:
            for model in self._models:
                # The old arrays are donated, so no interrupt may come before they are replaced.
                with own_jax_settings(model.placement), uninterrupted():
                    landed = put(piece, model.placement.sharding())
                    _write_rows(model, target.path, targets, landed, columns)
                    self.writes += 1
            self._unawaited += piece.size
            if self._unawaited >= self._piece_size:  # Or pieces would pile up in the queue.
                jax.block_until_ready([model.module(target.path) for model in self._models])
                self._unawaited = 0

    def _pieces(
        self, route: _Route, tensor: Any, placement: Placement, transposed: bool = False
    ) -> Iterator[tuple[np.ndarray, Any]]:
        shape = swap_last_axes(tensor.shape) if transposed else tensor.shape
        rows, width = len(route.sources), shape[len(rows_of(shape)) :]
        # Pieces are of one size, so that they share compiled programs. The last may overlap.
        count = math.ceil(rows * math.prod(width) / self._piece_size)
        size = math.ceil(rows / count)
        for start in range(0, rows, size):
            sources, targets = (x[min(start, rows - size) :][:size] for x in route)
            yield targets, _cut(tensor, sources, transposed, placement)

    def _route(self, target: TensorTarget) -> _Route:
        # The number of sources tells stacked experts from separate ones.
        key = self._layouts.first_alike(target.path), len(target.rule.sources)
        if key not in self._routes:
            self._routes[key] = _routes(target.rule, self._layouts[target.path])
        return self._routes[key][target.source]

    def _is_the_embedding(self, tensor: Any) -> bool:
        """Every replica takes part, since one that spans processes needs all of them."""
        route = self._route(self.index.targets[self.index.embedding])
        ours = [
            self._pieces(route, model.dense_param(EMBEDDING).get_value(), model.placement)
            for model in self._models
        ]
        theirs = self._pieces(route, tensor, self._models[0].placement)
        for (_, piece), *owns in zip(theirs, *ours, strict=True):
            placement, (_, own) = self._models[0].placement, owns[0]
            with own_jax_settings(placement):
                everywhere = placement.sharding()
                if not jnp.array_equal(put(own, everywhere), put(piece, everywhere)):
                    return False
        return True


def blank_decoder(model: Decoder) -> Decoder:
    """Fill an abstract decoder with zeros. Writes never touch its padding, which must be zero."""
    with own_jax_settings(model.placement):
        return zeros_like(model)


def _is_quantized(node: object) -> bool:
    return isinstance(node, DeviceWeight) and not isinstance(node, DenseWeight)


def _write_rows(
    model: Decoder, path: str, rows: np.ndarray, piece: jax.Array, columns: np.ndarray | None
) -> None:
    weight, weight_format = model.module(path), model.spec.weight_format
    if _is_quantized(weight) and isinstance(weight_format, OnlineFormat):
        inputs = weight.matrix.shape[1]
        if columns is not None or piece.shape[1] != inputs:
            piece = _arrange_columns(piece, columns, inputs)
        weight_format.write_rows(weight, rows, piece)
    else:
        param = model.dense_param(path)
        old = param.get_value()
        param.set_value(_put(old, rows, piece, columns, old.sharding))


def _routes(rule: Rule, layout: ShardLayout) -> list[_Route]:
    """A route for each of the rule's sources."""
    numbers, firsts = rule.number_rows()
    origins = layout.apply(numbers).ravel()
    targets = np.argsort(origins, kind="stable").astype(np.int32)
    _padding, *by_source = np.split(targets, np.searchsorted(origins[targets], firsts))
    return [_Route(origins[run] - first, run) for run, first in zip(by_source, firsts, strict=True)]


def _cut(tensor: Any, rows: np.ndarray, transposed: bool, placement: Placement) -> Any:
    """Some rows of a tensor, replicated on its devices. From any other sharding, `device_put` may
    copy through the host."""
    if isinstance(tensor, np.ndarray):
        return _pick_rows(tensor, rows, transposed).astype(placement.dtype)
    with on_own_devices(tensor, placement) as relabelled:
        return _take(relabelled, rows, transposed, placement.dtype)


@partial(jax.jit, static_argnums=(2, 3), out_shardings=PartitionSpec())
def _take(tensor: jax.Array, rows: jax.Array, transposed: bool, dtype: Any) -> jax.Array:
    return _pick_rows(tensor, rows, transposed).astype(dtype)


def _pick_rows(tensor: Any, rows: Any, transposed: bool) -> Any:
    if transposed:  # Without transposing all of it for each piece.
        experts, outputs = divmod(rows, tensor.shape[2])
        return tensor[experts, :, outputs]
    return tensor.reshape(-1, *tensor.shape[len(rows_of(tensor.shape)) :])[rows]


@partial(jax.jit, static_argnums=2)
def _arrange_columns(piece: jax.Array, columns: jax.Array | None, width: int) -> jax.Array:
    if columns is not None:
        piece = jnp.where(columns >= 0, piece[:, columns], 0)
    return jnp.pad(piece, ((0, 0), (0, width - piece.shape[1])))


@partial(jax.jit, static_argnums=4, donate_argnums=0)
def _put(
    param: jax.Array, rows: jax.Array, piece: jax.Array, columns: jax.Array | None, sharding: Any
) -> jax.Array:
    if piece.ndim == 2:
        piece = _arrange_columns(piece, columns, param.shape[1])
    written = param.reshape(-1, *piece.shape[1:]).at[rows].set(piece, unique_indices=True)
    return jax.lax.with_sharding_constraint(written.reshape(param.shape), sharding)
