"""The kernel backends, and what each needs."""

from importlib import import_module
from importlib.util import find_spec
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Backend = Literal["hopper", "portable", "xla"]

_UPGRADE = "on Python 3.12 or later, run pip install -U 'jaxmind[cuda13]' 'jax>=0.11' flax"


def obstacle(backend: Backend, device: jax.Device, dtype: DTypeLike) -> str | None:
    """Why `backend` cannot run here, or None if it can. Each operation also has `kernels_take`."""
    if backend == "xla":
        return None
    capability = getattr(device, "compute_capability", "")
    if backend == "hopper" and capability != "9.0":
        return f"it needs a Hopper GPU (H100, H200), and this device is {device.device_kind!r}"
    major = capability.partition(".")[0]
    if not major.isdecimal() or int(major) < 8:
        return f"it needs an NVIDIA GPU from Ampere on, and this device is {device.device_kind!r}"
    if jax.__version_info__ < (0, 11):
        return f"it needs JAX 0.11 or later, and this is {jax.__version__}; {_UPGRADE}"
    if jnp.dtype(dtype).itemsize != 2:
        return f"it needs bfloat16 or float16, not {jnp.dtype(dtype).name}"
    if backend == "portable" and not find_spec("jax_triton"):
        return f"it needs jax-triton; {_UPGRADE}"
    return None


def load_runtime(backend: Backend) -> None:
    """A program from another process finds its kernels' launcher only after this."""
    if backend != "xla":
        import_module("jax.experimental.mosaic.gpu" if backend == "hopper" else "jax_triton")
