"""Every private part of JAX that this package uses. None has a public equivalent."""

import jax

try:
    from jax._src import xla_bridge
    from jax._src.config import persistent_cache_min_compile_time_secs
    from jax._src.xla_bridge import backends_are_initialized
except ImportError as error:
    raise ImportError(
        f"jaxmind needs a private function that JAX {jax.__version__} lacks: "
        "install a JAX from 0.10 to 0.12, or upgrade jaxmind"
    ) from error

__all__ = [
    "backends_are_initialized",
    "backends_have_begun_to_start",
    "persistent_cache_min_compile_time_secs",
]


def backends_have_begun_to_start() -> bool:
    """Takes no lock, since in a forked child the thread that holds it may be gone."""
    return bool(xla_bridge._backends) or xla_bridge._backend_lock.locked()
