"""The experts of each token as one table, `[tokens, layers, top_k]`, as vLLM and Tunix have it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Int16

from jaxmind.layers.experts import ExpertChoices, ExpertsSpec
from jaxmind.models.spec import ModelSpec

NO_EXPERT = -1  # Fills a dense layer's entries. In a replay, it leaves the choice to the router.


def require_experts(spec: ModelSpec, option: str) -> None:
    if not spec.has_experts:
        raise ValueError(f"{option} needs a mixture of experts, and this model is dense")


def row_shape(spec: ModelSpec) -> tuple[int, int]:
    return len(spec.layers), max(mlp.top_k for mlp in _mixtures(spec) if mlp)


def choices_by_layer(
    spec: ModelSpec, replayed: Int[Array, "tokens layers top_k"] | None = None
) -> list[ExpertChoices | None]:
    """For the decoder to follow, if there is a table, and to fill in."""
    choices: list[ExpertChoices | None] = [None] * len(spec.layers)
    for layer, mlp in enumerate(_mixtures(spec)):
        if mlp:
            own = None if replayed is None else replayed[:, layer, : mlp.top_k]
            choices[layer] = ExpertChoices(own)
    return choices


def table_of(choices: list[ExpertChoices | None]) -> Int16[Array, "tokens layers top_k"]:
    made = {i: x.made for i, x in enumerate(choices) if x and x.made is not None}
    tokens, top_k = max(ids.shape for ids in made.values())
    table = jnp.full((tokens, len(choices), top_k), NO_EXPERT, jnp.int16)
    for layer, ids in made.items():
        table = table.at[:, layer, : ids.shape[1]].set(ids.astype(jnp.int16))
    return table


def can_replay(spec: ModelSpec, table: Any) -> Any:
    """For each token and layer of a NumPy or JAX table, whether it names different experts that
    the layer has, or none at all. Dense layers may hold anything, since vLLM has zeros there."""
    sizes = np.array([(mlp.count, mlp.top_k) if mlp else (0, 0) for mlp in _mixtures(spec)])
    count, is_unused = sizes[:, :1], np.arange(table.shape[-1]) >= sizes[:, 1:]
    is_named = (((table >= 0) & (table < count)) | is_unused).all(-1)
    for gap in range(1, table.shape[-1]):  # All pairs at once would take top_k times the memory.
        is_named &= ((table[..., gap:] != table[..., :-gap]) | is_unused[:, gap:]).all(-1)
    return is_named | ((table == NO_EXPERT) | is_unused).all(-1)


def _mixtures(spec: ModelSpec) -> list[ExpertsSpec | None]:
    return [layer.mlp if isinstance(layer.mlp, ExpertsSpec) else None for layer in spec.layers]
