"""Takes tokens to their experts and back: what surrounds the grouped matmuls of a layer."""

import importlib
from types import ModuleType

import chex
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.backends import Backend
from pallas_kernels.routing import xla
from pallas_kernels.routing.routes import HeldExperts, Routes

__all__ = ["HeldExperts", "Routes", "choose_for_one", "combine", "dispatch", "kernel_chooses"]


def dispatch(
    x: Float[Array, "tokens hidden"],
    logits: Float[Array, "tokens experts"],
    live: Bool[Array, " tokens"],
    *,
    top_k: int,
    normalised: bool,
    scores: Float[Array, "tokens experts"] | None = None,
    replayed: Int32[Array, "tokens top_k"] | None = None,
    held: HeldExperts | None = None,
    backend: Backend = "xla",
) -> tuple[Float[Array, "tiles size hidden"], Routes]:
    """Copy each token to a tile of each of its `top_k` best experts. Other rows are undefined.

    Ties go to the lower index. The weights are a softmax: over the chosen experts if `normalised`,
    and otherwise over all. A token that is not `live` chooses no expert, unless it is the only one.

    With `scores`, the logits only make the choice. The weights are then the chosen experts' scores,
    divided by their sum if `normalised`.

    A token goes to its `replayed` experts instead, unless those are negative. No kernel does that.

    With `held`, the choice and the weights stay the same, but only those experts get tiles, and
    they are numbered from 0. `combine` then gives their part of each token's sum.
    """
    chex.assert_equal_shape_prefix([x, logits, live], 1)
    arguments = x, logits, live, scores, top_k, normalised, backend, held
    if replayed is not None:
        tiles, routes = xla.dispatch(*arguments, replayed)
    else:
        module = _module(backend, _takes_hidden(x.shape[1]) and kernel_chooses(logits.shape[1]))
        tiles, routes = module.dispatch(*arguments)
    return tiles, _close_gaps(routes, len(tiles) * tiles.shape[1]) if held else routes


def choose_for_one(
    logits: Float[Array, "1 experts"],
    *,
    top_k: int,
    normalised: bool,
    scores: Float[Array, "1 experts"] | None = None,
) -> tuple[Int32[Array, " top_k"], Float32[Array, " top_k"]]:
    """The experts that `dispatch` gives a single token, and their weights. Only on Hopper."""
    chosen, weight, _ = _module("hopper", True).choose(logits, None, scores, top_k, normalised)
    return chosen[:, 0], weight[:, 0]


def kernel_chooses(experts: int) -> bool:
    return experts % 32 == 0


def combine(
    y: Float[Array, "tiles size hidden"],
    routes: Routes,
    residual: Float[Array, "tokens hidden"] | None = None,
    *,
    backend: Backend = "xla",
) -> Float[Array, "tokens hidden"]:
    """The weighted sum of each token's rows, plus any `residual`."""
    tokens, hidden = len(routes.row), y.shape[2]
    module = _module(backend, _takes_hidden(hidden) and tokens > 1)
    return module.combine(y.reshape(-1, hidden), routes, residual)


def _close_gaps(routes: Routes, rows: int) -> Routes:
    """`combine` reads all of a token's rows or none, and a row that nothing wrote may hold NaN. So
    a choice without a row takes another of its token's, with a weight of 0. A token that has no
    row at all is like padding."""
    has_row = routes.row < rows
    return routes._replace(
        row=jnp.where(has_row, routes.row, routes.row.min(axis=1, keepdims=True)),
        weight=jnp.where(has_row, routes.weight, 0),
    )


def _takes_hidden(hidden: int) -> bool:
    return hidden >= 128 and hidden % 64 == 0


def _module(backend: Backend, kernel_takes: bool) -> ModuleType:
    name = "hopper" if backend == "hopper" and kernel_takes else "xla"
    return importlib.import_module(f"{__name__}.{name}")
