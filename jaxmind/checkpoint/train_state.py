"""Finds the model's weights in a training state. Other weights beside them are an error."""

import re
from collections.abc import Collection, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxmind.validation import some

# An optimizer, or one of its moments, at any depth.
_OPTIMIZER = re.compile(
    r"(\w+_)?(opt(im|imi[sz]er)?(_?states?)?|adamw?(_state)?)"
    r"|mu|nu|momentum|trace|velocity|exp_avg(_sq)?|(acc_)?grads",
    re.IGNORECASE,
)
# These name Adam's moments only at the top level. Deeper down, they may be an adapter's tensors.
_SHORT_MOMENTS = ("m", "v")


def find_weights(leaves: Mapping[str, Any], known: Container[str]) -> dict[str, str]:
    """For the branch that holds the `known` tensors, map each name within it to the full name."""
    prefix = _weights_prefix(leaves, known)
    outside = (name for name in leaves if not name.startswith(prefix))
    if dropped := [x for x in outside if not _is_optimizers(x) and _may_be_weights(leaves[x])]:
        raise ValueError(
            f"params has {some(dropped)} beside the weights under {prefix[:-1]}, and the model "
            "would not use them: give only the weights, with any adapter merged into them"
        )
    return {name.removeprefix(prefix): name for name in leaves if name.startswith(prefix)}


def _weights_prefix(names: Collection[str], known: Container[str]) -> str:
    if any(name in known for name in names):
        return ""
    found = {prefix for name in names if (prefix := _shortest_prefix(name, known))}
    prefixes = {prefix for prefix in found if not _is_optimizers(prefix)}
    if found and not prefixes:
        raise ValueError(f"params has only an optimizer's state, {some(found)}: give the weights")
    if len(prefixes) > 1:
        raise ValueError(f"params has weights under {some(prefixes)}: give one of those")
    return next(iter(prefixes), "")


def _shortest_prefix(name: str, known: Container[str]) -> str | None:
    cuts = (dot.end() for dot in re.finditer(r"\.", name))
    return next((name[:cut] for cut in cuts if name[cut:] in known), None)


def _is_optimizers(name: str) -> bool:
    parts = name.split(".")
    return parts[0] in _SHORT_MOMENTS or any(map(_OPTIMIZER.fullmatch, parts))


def _may_be_weights(node: Any) -> bool:
    """Whether a pytree holds more than counters, random keys, scalars and text."""
    arrays = (leaf for leaf in jax.tree.leaves(node) if getattr(leaf, "shape", None))
    return any(not _is_bookkeeping(array.dtype) for array in arrays)


def _is_bookkeeping(dtype: Any) -> bool:
    kinds = jnp.integer, bool, jax.dtypes.prng_key, jnp.character
    try:
        return any(jnp.issubdtype(dtype, kind) for kind in kinds)
    except TypeError:  # Another library's dtype.
        return False
