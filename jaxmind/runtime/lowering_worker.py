"""The process that `lowering_pool.py` starts. It lowers programs until its connection closes."""

import gc
import pickle
import sys
from contextlib import suppress
from functools import lru_cache, partial
from multiprocessing.connection import Connection
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmind.layers.sharding import TP, Placement
from jaxmind.runtime import programs as programs  # Imported while the engine loads its weights.
from jaxmind.runtime.lowering_messages import LoweredProgram, Setup, pack, unpack
from jaxmind.runtime.program_store import imported_software
from pallas_kernels.backends import load_runtime
from pallas_kernels.target import assume_target, current_target

# These choose the devices, which are the one thing that a worker does not share with the engine.
_OWN_OPTIONS = {"jax_platforms", "jax_platform_name", "jax_num_cpu_devices"}


class _StandIn(Placement):
    @property
    def platform(self) -> str:
        return current_target().platform


def serve(engine: Connection) -> None:
    setup: Setup = engine.recv()
    if setup.software != imported_software():
        sys.exit("it found another version of jaxmind or of JAX than the engine runs")
    assume_target(setup.target)
    load_runtime(setup.backend)
    jax.config.update("jax_num_cpu_devices", setup.tp)
    mesh = Mesh(np.array(jax.devices()), (TP,))
    placement = _StandIn(mesh, setup.dtype, setup.backend, setup.kv_bits, setup.expert_parallel)
    unpack_once = lru_cache(1)(partial(unpack, placement=placement))
    gc.disable()  # Collecting takes a tenth of the time, and JAX's caches keep most objects anyway.
    engine.send_bytes(b"")
    while True:
        lower, options, key = engine.recv()
        _follow(pickle.loads(options))
        lowered = unpack_once(lower)(key, setup.lowering_platform)
        engine.send_bytes(pack(LoweredProgram.of(lowered)))


def _follow(options: dict[str, Any]) -> None:
    for name, own in jax.config.values.items():
        if name not in _OWN_OPTIONS and options.get(name, own) != own:
            jax.config.update(name, options[name])


if __name__ == "__main__":
    # The connection stays open until the process ends, when any traceback has been written.
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        serve(connection)
