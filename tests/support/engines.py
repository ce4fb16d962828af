"""How engines run in the CPU tests: on a GPU's paths, and with few programs that are built once.

Programs are found by the digest of their settings. So a test that patches code which gets traced
must take the `empty_store` fixture, or it would use another test's program, or spoil it.
"""

import gc
import threading
from contextlib import contextmanager
from functools import partial, partialmethod
from pathlib import Path

import jax
import pytest
import xxhash
from jax._src import compiler
from jax.experimental.serialize_executable import _JaxPjrtPickler

from jaxmind.runtime import platforms
from jaxmind.runtime.buckets import Ladder
from jaxmind.runtime.program_store import ProgramStore
from jaxmind.runtime.programs import Programs
from jaxmind.scheduling.limits import Sharing
from tests.support.plugin import FUSED, OPTIMISED

# Any page that two rows have in common is shared, and longer ranges are split.
EAGER_SHARING = Sharing(max_parts=3, min_rows=2, min_keys=1, min_saving=1, parallel_tiles=4)
_CPU, _FULL_LADDER, _OWN_OPTIONS = platforms.CPU, Ladder.up_to, Programs._options
# Each executable holds memory mappings, of which Linux allows a process only 65,530.
_KEPT, _MOST_MAPPINGS = 120, 40_000
_SMALL_TEXT = 10_000  # Bytes. Programs of single operations would only push the others out.


@contextmanager
def engine_defaults(markers, scope="function"):
    """For engines that start meanwhile. `scope` is that of the fixture that starts them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Programs, "_options", partialmethod(_options, markers))
        if "cpu_defaults" in markers:
            patch.setattr(platforms, "CPU", _CPU)
        else:
            warms_up = scope != "function" or "warm_up" in markers
            sharing = EAGER_SHARING if "shares_prefixes" in markers else None
            defaults = platforms.ACCELERATOR._replace(warms_up=warms_up, sharing=sharing)
            patch.setattr(platforms, "CPU", defaults)
        is_full = scope == "session" or "all_buckets" in markers
        patch.setattr(Ladder, "up_to", _FULL_LADDER if is_full else _short_ladder)
        yield


def _options(programs, markers, key):
    own = _OWN_OPTIONS(programs, key)
    if "optimised" in markers:
        return OPTIMISED | own
    # The sampler is slow to fuse, and alone it never sees the pool.
    return FUSED | own if "fused" in markers and key.kind != "sample" else own


def _short_ladder(limit, first):
    """Without the rungs that are too small to save time: a small engine is left with one."""
    least = min(limit, 8 * first[0])
    return Ladder(tuple(size for size in _FULL_LADDER(limit, first).sizes if size >= least))


@contextmanager
def programs_in_memory(folder):
    """Each program of the store in `folder` is loaded once, and each lowered text compiled once."""
    with pytest.MonkeyPatch.context() as patch:
        _load_once(patch, folder)
        _compile_once(patch)
        yield


def limit_mappings():
    """JAX keeps executables too, and one process that runs the whole suite would run out."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > _MOST_MAPPINGS:
        for recent in (_programs, _executables, _serialized):
            recent.clear()
        jax.clear_caches()
        gc.collect()


def _load_once(patch, folder):
    load = ProgramStore.load

    def load_once(store, name):
        if not (store._folder and store._folder.is_relative_to(folder)):
            return load(store, name)
        if program := _programs.find(store._folder / name, lambda: load(store, name)):
            # A test that forbids compiling must fail even if another has stored the program.
            jax.monitoring.record_event_duration_secs("/stored/backend_compile_duration", 0)
        return program

    patch.setattr(ProgramStore, "load", load_once)


def _compile_once(patch):
    """Engines with different digests have many programs in common, such as the sampler."""
    build, serialize = compiler.compile_or_get_cached, _JaxPjrtPickler.persistent_id

    def build_once(backend, module, devices, options, callbacks, *more, **keywords):
        run = partial(build, backend, module, devices, options, callbacks, *more, **keywords)
        text = module.operation.get_asm(enable_debug_info=False).encode()
        if callbacks or len(text) < _SMALL_TEXT:
            return run()
        key = xxhash.xxh3_128_digest(text + options.SerializeAsString())
        return _executables.find((key, *devices.flat), run)

    def serialize_once(pickler, part):
        """XLA cannot serialize an executable that has run a sort."""
        run = partial(serialize, pickler, part)
        return _serialized.find(part, run) if part in _executables else run()

    patch.setattr(compiler, "compile_or_get_cached", build_once)
    patch.setattr(_JaxPjrtPickler, "persistent_id", serialize_once)


class _Recent:
    """The values that were asked for last. Several threads compile at once."""

    def __init__(self):
        self._values, self._lock = {}, threading.Lock()

    def __contains__(self, value):
        with self._lock:
            return any(value is kept for kept in self._values.values())

    def clear(self):
        with self._lock:
            self._values.clear()

    def find(self, key, make):
        if value := self._values.get(key) or make():
            with self._lock:
                self._values.pop(key, None)
                self._values[key] = value
                if len(self._values) > _KEPT:
                    del self._values[next(iter(self._values))]
        return value


_programs, _executables, _serialized = _Recent(), _Recent(), _Recent()
