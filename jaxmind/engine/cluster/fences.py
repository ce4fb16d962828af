"""Keeps the programs of a caller's thread and the steps from overlapping, on CPUs.

A GPU runs programs in the order in which they were started. A CPU does so only for those of one
thread, and Gloo pairs up whichever collectives come next in each process. So before another thread
goes on, it waits for a *fence*: an empty program that the first has started after its own.
"""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmind.engine.cluster.group import ProcessGroup
from jaxmind.layers.sharding import TP, Placement, zeros_like
from jaxmind.runtime.devices import own_jax_settings
from jaxmind.runtime.runner import Runner

_POLL_SECONDS = 0.001


class Fences:
    """Does nothing unless a replica spans processes on CPUs."""

    def __init__(self, runners: Iterable[Runner], group: ProcessGroup) -> None:
        self._group = group
        self._after_steps: dict[Runner, jax.Array] = {}
        self._placements: list[Placement] = []
        for runner in runners:
            placement = runner.placement
            if placement.platform == "cpu" and len(placement.processes) > 1:
                own = _on(placement.mesh.local_devices, placement)
                self._after_steps[runner] = _fence(own)
                runner.after_launch = partial(self._follow_step, runner, own)
                # A program on one of a process's devices does not wait for one on several.
                parts = {tuple(jax.local_devices()), *((x,) for x in jax.local_devices())}
                self._placements = [_on(devices, placement) for devices in parts]

    def await_steps(self) -> None:
        """Those that this process has started, whether or not anyone will read them."""
        self._await(list(self._after_steps.values()))

    def await_caller(self) -> None:
        """The programs that this thread has started, a user's own among them."""
        self._await([_fence(placement) for placement in self._placements])

    def _follow_step(self, runner: Runner, own: Placement) -> None:
        self._after_steps[runner] = _fence(own)

    def _await(self, fences: list[Any]) -> None:
        """It polls, since a program never ends if a process has left without starting it."""
        while not (all(fence.is_ready() for fence in fences) or self._group.departed):
            time.sleep(_POLL_SECONDS)


def _on(devices: Iterable[jax.Device], placement: Placement) -> Placement:
    return replace(placement, mesh=Mesh(np.array(list(devices)), (TP,)))


def _fence(placement: Placement) -> jax.Array:
    with own_jax_settings(placement):
        return zeros_like(jax.ShapeDtypeStruct((), bool, sharding=placement.sharding()))
