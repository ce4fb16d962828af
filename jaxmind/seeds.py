"""Reads a seed, which may be an integer or a JAX key, as an integer."""

import sys
from typing import Any

import numpy as np

from jaxmind.setting_kinds import Kind
from jaxmind.validation import brief

_KEY_SHAPES = ((2,), (4,))  # The words of a Threefry key, and of an RBG one.


def check_seed(name: str, value: Any) -> int:
    """A key's words are the digits of its integer, so `jax.random.key(7)` is the seed 7."""
    if type(value) is int:
        return value
    words = _on_host(name, value)
    if words.ndim == 0 and words.dtype.kind in "iu":
        return int(words)
    if words.shape in _KEY_SHAPES and words.dtype == np.uint32:
        return int.from_bytes(words.astype(">u4").tobytes(), "big")
    raise ValueError(f"{name}={brief(value)} is invalid: use an integer, or one JAX key")


def _on_host(name: str, value: Any) -> np.ndarray:
    jax = sys.modules.get("jax")  # It is slow to import, and whoever has a key has done so.
    if jax is None or not isinstance(value, jax.Array):
        return np.asarray(value if isinstance(value, np.ndarray | np.integer | int) else None)
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} has no value yet: pass a real key, outside jax.jit")
    with jax.transfer_guard("allow"):
        is_typed = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(value) if is_typed else value)


SEED = Kind(check_seed, int)
