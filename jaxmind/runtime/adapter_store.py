"""The places on the devices where adapters lie while they are in use.

They are arrays of the model, so every program takes them with its weights, and a new adapter
compiles nothing. They are only a cache: the scheduler says what to write where.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmind.checkpoint.adapter_layout import FusedFactors, LinearGroup, in_bands, linear_groups
from jaxmind.layers.lora import AdapterArray, LoRA
from jaxmind.layers.sharding import round_up, zeros_like
from jaxmind.models.decoder import Decoder
from jaxmind.runtime.devices import own_jax_settings
from jaxmind.scheduling.step import AdapterChanges

_RANK_MULTIPLE = 8  # Tensor cores need rows of whole 16-byte words.


class AdapterRoom(NamedTuple):
    """What an engine has room for."""

    places: int
    max_rank: int
    slots: int

    @property
    def rank(self) -> int:
        return round_up(self.max_rank, _RANK_MULTIPLE)


def declare_places(model: Decoder, room: AdapterRoom) -> None:
    """Give the model abstract arrays for its adapters."""

    def array(dtype: Any = None, **sizes: int) -> AdapterArray:
        return AdapterArray(model.placement.param(dtype, **sizes).get_value())

    for group in linear_groups(model):
        (out_axis, in_axis), (outputs, inputs) = group.matrix.axes, group.matrix.shape
        ranks = room.places * group.parts * room.rank
        for path in group.modules:
            a = array(**{"rank": ranks, in_axis: inputs})
            b = array(**{out_axis: outputs, "rank": ranks // group.bands})
            sizes = {"bands": group.bands, "shards": group.shards, "num_places": room.places}
            model.module(path).lora = LoRA(a, b, **sizes)
    model.adapter_places = array(jnp.int32, slots=room.slots)


class AdapterStore:
    """One replica's. Its methods keep `weights`, the flat list of the model's arrays, in step."""

    def __init__(self, model: Decoder, room: AdapterRoom) -> None:
        self.room, self._model, self._groups = room, model, linear_groups(model)
        declare_places(model, room)
        nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, AdapterArray))
        self._table_index = next(i for i, x in enumerate(nodes) if x is model.adapter_places)
        self._arrays = [(x, x.get_value()) for x in nodes if isinstance(x, AdapterArray)]
        self.restore([])

    def restore(self, weights: list[jax.Array]) -> None:
        """Make zeros for the arrays that are missing, as after a write that failed."""
        with own_jax_settings(self._model.placement):
            for array, abstract in self._arrays:
                if not isinstance(value := array.get_value(), jax.Array) or value.is_deleted():
                    array.set_value(zeros_like(abstract))
        weights[:] = jax.tree.leaves(self._model)

    def free(self) -> None:
        """Until `restore`."""
        for array, abstract in self._arrays:
            if isinstance(value := array.get_value(), jax.Array):
                array.set_value(abstract)
                value.delete()

    def apply(self, changes: AdapterChanges, weights: list[jax.Array]) -> None:
        model = self._model
        assert model.adapter_places is not None
        weights[self._table_index] = jax.device_put(changes.places, model.placement.sharding())
        model.adapter_places.set_value(weights[self._table_index])
        if changes.loads:
            for place, adapter in changes.loads:
                for group, fused in zip(self._groups, adapter.factors, strict=True):
                    self._write(group, fused, place)
            weights[:] = jax.tree.leaves(model)

    def warm_up(self, weights: list[jax.Array]) -> None:
        """Compile the writes. No place may be in use."""
        for group in self._groups:
            self._write(group, group.fuse({}, 1, np), 0)
        weights[:] = jax.tree.leaves(self._model)

    def _write(self, group: LinearGroup, fused: FusedFactors, place: int) -> None:
        placement = self._model.placement
        with own_jax_settings(placement):
            arrays = fused.widened(self.room.rank), group.part_of_output
            fused, part_of_output = jax.device_put(arrays, placement.sharding())
            for layer, path in enumerate(group.modules):
                lora = self._model.module(path).lora
                old, at = (lora.a.get_value(), lora.b.get_value()), np.int32([layer, place])
                shardings = tuple(placement.sharding(*x) for x in _axes(group))
                a, b = _put(old, fused, part_of_output, at, group.bands, shardings)
                lora.a.set_value(a)
                lora.b.set_value(b)


def _axes(group: LinearGroup) -> tuple[tuple[str, str], ...]:
    out_axis, in_axis = group.matrix.axes
    return ("rank", in_axis), (out_axis, "rank")


@partial(jax.jit, static_argnums=(4, 5), donate_argnums=0)
def _put(
    stacks: tuple[jax.Array, jax.Array],
    fused: FusedFactors,
    part_of_output: jax.Array,
    at: jax.Array,
    bands: int,
    shardings: Any,
) -> tuple[jax.Array, jax.Array]:
    (all_a, all_b), (layer, place) = stacks, at
    a, b = in_bands(fused, layer, part_of_output, bands)
    start = place * b.shape[1]
    by_band = lax.dynamic_update_slice_in_dim(all_a.reshape(bands, -1, a.shape[2]), a, start, 1)
    written = by_band.reshape(all_a.shape), lax.dynamic_update_slice_in_dim(all_b, b, start, 1)
    return lax.with_sharding_constraint(written, shardings)
