"""The device that kernels are traced for. Traced code asks here and never asks JAX, because a
process without a GPU may be lowering for one that has."""

from typing import NamedTuple

import jax

_H100_SXM_MULTIPROCESSORS = 132


class Target(NamedTuple):
    platform: str
    multiprocessors: int  # Without a GPU, those of an H100 SXM.


_assumed: Target | None = None


def current_target() -> Target:
    if _assumed:
        return _assumed
    device = jax.local_devices()[0]
    count = getattr(device, "core_count", _H100_SXM_MULTIPROCESSORS)
    return Target(device.platform, int(count))


def assume_target(target: Target) -> None:
    """For the rest of this process. Call it before tracing anything, since traces are cached."""
    global _assumed
    _assumed = target
