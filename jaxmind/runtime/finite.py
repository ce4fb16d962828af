"""Finds NaN and infinity in a caller's tensors, on the devices that hold them."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmind.layers.sharding import Placement
from jaxmind.runtime.devices import on_own_devices
from jaxmind.validation import some


def check_finite(tensors: Iterable[tuple[str, Any]], placement: Placement) -> dict[str, float]:
    """Raise if any of these named tensors has a value that is not finite in the model's dtype.
    Returns the largest magnitude in each."""
    # All are dispatched before the first is awaited.
    peaks = {name: _peak(tensor, placement) for name, tensor in tensors}
    with jax.transfer_guard("allow"):
        peaks = jax.device_get(peaks)
    if names := [name for name, peak in peaks.items() if not np.isfinite(peak)]:
        raise ValueError(f"there is NaN or infinity in {some(names)}: give finite weights")
    with np.errstate(over="ignore"):
        names = [name for name, peak in peaks.items() if np.isinf(peak.astype(placement.dtype))]
    if names:
        raise ValueError(
            f"there are values too large for {placement.dtype} in {some(names)}: "
            "give the engine a wider dtype"
        )
    return {name: float(peak) for name, peak in peaks.items()}


def _peak(tensor: Any, placement: Placement) -> Any:
    """The largest magnitude, which is not finite if any value is not."""
    if not isinstance(tensor, np.ndarray):
        with on_own_devices(tensor, placement) as relabelled:
            return _peak_on_devices(relabelled)
    if tensor.itemsize != 2:
        return np.maximum(tensor.max(), -tensor.min())
    # NumPy is slow with 16-bit floats. Without their signs, their bits are in the same order.
    bits = max(int(tensor.view(np.int16).max()), int(tensor.view(np.uint16).max()) & 0x7FFF)
    return np.array(bits, np.uint16).view(tensor.dtype)


@jax.jit
def _peak_on_devices(tensor: Float[Array, "*shape"]) -> Float[Array, ""]:
    # A maximum across devices may skip NaN.
    return jnp.where(jnp.isnan(tensor), jnp.inf, jnp.abs(tensor)).max()
