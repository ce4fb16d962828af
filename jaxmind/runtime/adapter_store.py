"""The places on the devices where adapters lie while they are in use.

They are arrays of the model, so every program takes them with its weights, and a new adapter
compiles nothing. They are only a cache: the scheduler says what to write where.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmind.checkpoint.adapter_layout import FusedFactors, LinearGroup, in_bands, linear_groups
from jaxmind.layers.lora import AdapterArray, LoRA
from jaxmind.layers.sharding import put, round_up, upload, zeros_like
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
            model.module(path).lora = LoRA(
                a, b, bands=group.bands, shards=group.shards, num_places=room.places
            )
    model.adapter_places = array(jnp.int32, slots=room.slots)


class AdapterStore:
    """One replica's. Its methods keep `weights`, the flat list of the model's arrays, in step."""

    def __init__(self, model: Decoder, room: AdapterRoom) -> None:
        self.room, self._model, self._groups = room, model, linear_groups(model)
        declare_places(model, room)
        nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, AdapterArray))
        self._indexes = {id(node): index for index, node in enumerate(nodes)}  # In `weights`.
        self._arrays = [(x, x.get_value()) for x in nodes if isinstance(x, AdapterArray)]
        # Uploading its indexes would take longer than a layer's write.
        self._number = cache(lambda n: upload(np.array(n, np.int32), model.placement.sharding()))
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
        places = upload(changes.places, self._model.placement.sharding())
        self._set(self._model.adapter_places, places, weights)
        for place, adapter in changes.loads:
            for group, fused in zip(self._groups, adapter.factors, strict=True):
                self._write(group, fused, place, weights)

    def warm_up(self, weights: list[jax.Array]) -> None:
        """Compile the writes. No place may be in use."""
        for group in self._groups:
            self._write(group, group.fuse({}, np), 0, weights)

    def _write(
        self, group: LinearGroup, fused: FusedFactors, place: int, weights: list[jax.Array]
    ) -> None:
        placement, (out_axis, in_axis) = self._model.placement, group.matrix.axes
        shardings = placement.sharding("rank", in_axis), placement.sharding(out_axis, "rank")
        with own_jax_settings(placement):
            arrays = fused.widened(self.room.rank), group.part_of_output
            fused, part_of_output = jax.tree.map(lambda x: put(x, placement.sharding()), arrays)
            for layer, path in enumerate(group.modules):
                lora, at = self._model.module(path).lora, (self._number(layer), self._number(place))
                old = weights[self._indexes[id(lora.a)]], weights[self._indexes[id(lora.b)]]
                a, b = _put(old, fused, part_of_output, at, group.bands, shardings)
                self._set(lora.a, a, weights)
                self._set(lora.b, b, weights)

    def _set(self, array: Any, value: jax.Array, weights: list[jax.Array]) -> None:
        """Flattening the model again would take longer than the write."""
        array.set_value(value)
        weights[self._indexes[id(array)]] = value


@partial(jax.jit, static_argnums=(4, 5), donate_argnums=0)
def _put(
    stacks: tuple[jax.Array, jax.Array],
    fused: FusedFactors,
    part_of_output: jax.Array,
    at: tuple[jax.Array, jax.Array],
    bands: int,
    shardings: Any,
) -> tuple[jax.Array, jax.Array]:
    (all_a, all_b), (layer, place) = stacks, at
    a, b = in_bands(fused, layer, part_of_output, bands)
    start = place * b.shape[1]
    by_band = lax.dynamic_update_slice_in_dim(all_a.reshape(bands, -1, a.shape[2]), a, start, 1)
    written = by_band.reshape(all_a.shape), lax.dynamic_update_slice_in_dim(all_b, b, start, 1)
    return lax.with_sharding_constraint(written, shardings)
