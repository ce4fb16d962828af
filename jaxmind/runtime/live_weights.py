"""Writes a caller's tensors into the models' own parameters, in place and from device to device.

Rules and spreads only move rows, so applying them to row numbers says where each row belongs.
A tensor then travels alone and in pieces, whatever it is fused with.
"""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxmind.checkpoint.params import Catalogue, Tensors, Use
from jaxmind.checkpoint.rules import EMBEDDING, rows_of
from jaxmind.checkpoint.spreading import Spreads
from jaxmind.interrupts import uninterrupted
from jaxmind.layers.int4_linear import Int4Linear
from jaxmind.layers.sharding import Placement, zeros_like
from jaxmind.models.decoder import Decoder
from jaxmind.runtime.devices import own_jax_settings

logger = logging.getLogger(__name__)


class _Route(NamedTuple):
    """Row numbers: in the tensor, and in the parameter."""

    sources: np.ndarray
    targets: np.ndarray


class WeightWriter:
    """For the replicas of one model."""

    def __init__(self, models: list[Decoder], catalogue: Catalogue) -> None:
        self._models, self.catalogue, first = models, catalogue, models[0]
        self._spreads = Spreads(first.spec, first.on)
        self._routes: dict[object, list[_Route]] = {}
        # A piece exists where it is cut and where it lands, so two make a block.
        self._piece_size = sum(x.size for x in jax.tree.leaves(first.blocks[0])) // 2
        self._unawaited = 0
        self.writes = 0

    def check_writable(self, name: str) -> None:
        module = self.catalogue.uses[name].path.rpartition(".")[0]
        if name.endswith(".weight") and isinstance(self._models[0].module(module), Int4Linear):
            raise ValueError(f"{name} is int4 in this engine, and only dense layers can be updated")

    def write(self, tensors: Tensors) -> set[str]:
        """Returns the names that there were. Afterwards nothing refers to the caller's arrays."""
        names, tied = set(), {}
        for name, tensor in tensors:
            self.check_writable(name)
            names.add(name)
            use = self.catalogue.uses[name]
            if use.path == EMBEDDING:
                tied[name] = tensor
            if name != self.catalogue.tied_head or len(tied) == 1:
                self._write_one(use, tensor)
        if len(tied) == 2 and not self._same(*tied.values()):
            logger.warning(
                "Ignoring %s, which differs from the embedding that the config ties it to",
                self.catalogue.tied_head,
            )
        jax.block_until_ready(self._models)
        return names

    def _write_one(self, use: Use, tensor: Any) -> None:
        columns = self._spreads[use.path].columns if tensor.ndim > 1 else None
        for targets, piece in self._pieces(self._route(use), tensor):
            for model in self._models:
                param: nnx.Param = model.module(use.path)
                with own_jax_settings(model.on), uninterrupted():  # The old array is donated.
                    landed, old = jax.device_put(piece, model.on.sharding()), param.get_value()
                    param.set_value(_put(old, targets, landed, columns, old.sharding))
                    self.writes += 1
            self._unawaited += piece.size
            if self._unawaited >= self._piece_size:  # Or pieces would pile up in the queue.
                jax.block_until_ready([model.module(use.path) for model in self._models])
                self._unawaited = 0

    def _pieces(self, route: _Route, tensor: Any) -> Iterator[tuple[np.ndarray, Any]]:
        on, rows = self._models[0].on, len(route.sources)
        width = tensor.shape[len(rows_of(tensor.shape)) :]
        # Of one size, so that they share their programs. The last overlaps the one before.
        size = -(-rows // -(-rows * math.prod(width) // self._piece_size))
        for start in range(0, rows, size):
            sources, targets = (x[min(start, rows - size) :][:size] for x in route)
            yield targets, _cut(tensor, sources, width, on)

    def _route(self, use: Use) -> _Route:
        rule = use.rule
        key = re.sub(r"\d+", "", use.path), len(rule.sources)
        if key not in self._routes:
            shapes = [rows_of(shape) for shape in rule.sources.values()]
            # Counted from 1, since padding is 0.
            starts = np.cumsum([1, *map(math.prod, shapes)], dtype=np.int32)
            numbers = np.split(np.arange(1, starts[-1], dtype=np.int32), starts[1:-1] - 1)
            origin = self._spreads[use.path].apply(rule.combine(*map(np.reshape, numbers, shapes)))
            order = np.argsort(origin, axis=None, kind="stable").astype(np.int32)
            runs = np.split(order, np.searchsorted(origin.ravel()[order], starts[:-1]))[1:]
            self._routes[key] = [
                _Route(origin.ravel()[run] - start, run)
                for run, start in zip(runs, starts[:-1], strict=True)
            ]
        return self._routes[key][use.source]

    def _same(self, one: Any, other: Any) -> bool:
        on, route = self._models[0].on, self._route(self.catalogue.uses[self.catalogue.embedding])
        pairs = zip(self._pieces(route, one), self._pieces(route, other), strict=True)
        with own_jax_settings(on):
            return one is other or all(
                jnp.array_equal(*jax.device_put((a, b), on.sharding())) for (_, a), (_, b) in pairs
            )


def blank_decoder(model: Decoder) -> Decoder:
    """An abstract decoder, filled with the zeros that its padding must keep."""
    with own_jax_settings(model.on):
        return zeros_like(model)


def _cut(tensor: Any, rows: np.ndarray, width: tuple[int, ...], on: Placement) -> Any:
    """Whole on each of the tensor's devices: from any other sharding, `device_put` may go by way
    of the host."""
    if isinstance(tensor, np.ndarray):
        return tensor.reshape(-1, *width)[rows].astype(on.dtype)
    if isinstance(sharding := tensor.sharding, NamedSharding):
        automatic = (AxisType.Auto,) * len(sharding.mesh.axis_names)
        mesh, spec = sharding.mesh.update(axis_types=automatic), sharding.spec
    else:
        mesh, spec = Mesh(np.array(list(sharding.device_set)), ("all",)), PartitionSpec()
    with own_jax_settings(replace(on, mesh=mesh)):
        relabelled = jax.device_put(tensor, NamedSharding(mesh, spec))
        return _take(relabelled, rows, width, on.dtype)


@partial(jax.jit, static_argnums=(2, 3), out_shardings=PartitionSpec())
def _take(tensor: jax.Array, rows: jax.Array, width: tuple[int, ...], dtype: Any) -> jax.Array:
    return tensor.reshape(-1, *width).at[rows].get(mode="promise_in_bounds").astype(dtype)


@partial(jax.jit, static_argnums=4, donate_argnums=0)
def _put(
    param: jax.Array, rows: jax.Array, piece: jax.Array, columns: jax.Array | None, sharding: Any
) -> jax.Array:
    if columns is not None:
        piece = jnp.where(columns >= 0, piece[:, columns], 0)
    if piece.ndim == 2:
        piece = jnp.pad(piece, ((0, 0), (0, param.shape[1] - piece.shape[1])))
    written = param.reshape(-1, *piece.shape[1:]).at[rows].set(piece, unique_indices=True)
    return jax.lax.with_sharding_constraint(written.reshape(param.shape), sharding)
