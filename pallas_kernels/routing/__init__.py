"""Takes tokens to their experts and back: what surrounds the grouped matmuls of a layer."""

import importlib
from types import ModuleType

import chex
from jaxtyping import Array, Bool, Float, Int32

from pallas_kernels.backends import Backend
from pallas_kernels.routing import xla
from pallas_kernels.routing.routes import Routes

__all__ = ["Routes", "combine", "dispatch"]


def dispatch(
    x: Float[Array, "tokens hidden"],
    logits: Float[Array, "tokens experts"],
    live: Bool[Array, " tokens"],
    *,
    top_k: int,
    normalised: bool,
    scores: Float[Array, "tokens experts"] | None = None,
    replayed: Int32[Array, "tokens top_k"] | None = None,
    backend: Backend = "xla",
) -> tuple[Float[Array, "tiles size hidden"], Routes]:
    """Copy each token to a tile of each of its `top_k` best experts. Other rows are undefined.

    Ties go to the lower index. The weights are a softmax: over the chosen experts if `normalised`,
    and otherwise over all. A token that is not `live` chooses no expert, unless it is the only one.

    With `scores`, the logits only make the choice. The weights are then the chosen experts' scores,
    divided by their sum if `normalised`.

    A token goes to its `replayed` experts instead, unless those are negative. No kernel does that.
    """
    chex.assert_equal_shape_prefix([x, logits, live], 1)
    if replayed is not None:
        return xla.dispatch(x, logits, live, scores, top_k, normalised, backend, replayed)
    module = _module(backend, x.shape[1] % 128 == logits.shape[1] % 32 == 0)
    return module.dispatch(x, logits, live, scores, top_k, normalised, backend)


def combine(
    y: Float[Array, "tiles size hidden"],
    routes: Routes,
    residual: Float[Array, "tokens hidden"] | None = None,
    *,
    backend: Backend = "xla",
) -> Float[Array, "tokens hidden"]:
    """The weighted sum of each token's rows, plus any `residual`."""
    tokens, hidden = len(routes.row), y.shape[2]
    module = _module(backend, hidden % 128 == 0 and tokens > 1)
    return module.combine(y.reshape(-1, hidden), routes, residual)


def _module(backend: Backend, kernel_takes: bool) -> ModuleType:
    name = "hopper" if backend == "hopper" and kernel_takes else "xla"
    return importlib.import_module(f"{__name__}.{name}")
