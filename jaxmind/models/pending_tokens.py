"""The recurrent layers' caches during a burst that verifies drafts.

Attention can write a draft's KV and overwrite it later, but a recurrent state cannot be wound back.
So a pass leaves its tokens pending beside each state, and the next pass, which knows from
`PagedBatch.accepted` how many of them stand, takes those in first. A pass thus reads and writes
each state once, as plain decoding does. Models without recurrent layers keep their caches as they
are.
"""

from collections.abc import Iterator
from typing import Any

import jax
from jaxtyping import Array, Int32

from jaxmind.layers.delta_net import DeltaNet
from jaxmind.models.decoder import Decoder

_commit_layer = jax.jit(DeltaNet.commit)  # So that layers that are alike are traced once.


def begin(model: Decoder, caches: list[Any], *, rows: int, width: int) -> list[Any]:
    """The caches for passes of up to `width` tokens in each row. A row must be the same sequence
    in all of them."""
    caches = list(caches)
    for mixer, array in _recurrent_layers(model):
        caches[array] = mixer.with_pending(caches[array], rows, width)
    return caches


def commit(
    model: Decoder,
    caches: list[Any],
    state_entries: Int32[Array, " rows"] | None,
    accepted: Int32[Array, " rows"],
) -> list[Any]:
    """The ordinary caches again, with the `accepted` tokens of the last pass taken in."""
    caches = list(caches)
    for mixer, array in _recurrent_layers(model):
        caches[array] = _commit_layer(mixer, caches[array], state_entries, accepted)
    return caches


def device_bytes(model: Decoder, *, rows: int, width: int) -> int:
    """What `begin` adds on each device. All layers hold theirs at once."""
    layers = [mixer for mixer, _ in _recurrent_layers(model)]
    arrays = jax.eval_shape(lambda: [mixer.with_pending((), rows, width) for mixer in layers])
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays)) // model.placement.tp


def _recurrent_layers(model: Decoder) -> Iterator[tuple[DeltaNet, int]]:
    """Each with the index of its cache."""
    for layer, index in zip(model.blocks, model.spec.cache_groups.indexes, strict=True):
        if isinstance(layer.mixer, DeltaNet):
            yield layer.mixer, index.array
