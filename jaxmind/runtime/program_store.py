"""Keeps compiled programs on disk, under a name that is known without tracing them.

JAX's own cache is keyed by the lowered program, and lowering takes most of a start. So this key
has to cover all that a program is made from: our source, the libraries, and what the caller names.
"""

import logging
import math
import os
import pickle
import platform
import re
import tempfile
import threading
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
import xxhash
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered

import pallas_kernels
from jaxmind._package import IMPORTED_AT, IMPORTED_FROM, PACKAGE, XLA_FLAGS_AT_IMPORT
from jaxmind.layers.sharding import Placement
from jaxmind.runtime.compilation_cache import cache_folder, evict
from jaxmind.runtime.jax_internals import persistent_cache_min_compile_time_secs
from pallas_kernels.backends import load_runtime

logger = logging.getLogger(__name__)

_DIGEST_BYTES = 16
# Calls back into Python, as from jax.debug.print, mean nothing to another process.
_HOST_CALLBACK = re.compile(r"python_\w*callback|is_host_transfer")


class ProgramStore:
    """One engine's folder inside the compilation cache. Without that, it keeps nothing."""

    def __init__(self, placement: Placement, *ingredients: object) -> None:
        own = list(placement.mesh.devices.flat)
        self._place = {"backend": own[0].client, "execution_devices": own}
        self._folder: Path | None = None
        self._writable = True
        self._room = 0  # Bytes that may be written before the cache is scanned, which is slow.
        self._counting = threading.Lock()
        if (root := cache_folder(own[0].platform)) is None:
            return
        if not _all_is_as_imported():
            logger.warning("The source or XLA_FLAGS changed after the import, so starts are slower")
            return
        devices = [(d.id, d.process_index, d.device_kind, d.client.platform_version) for d in own]
        hardware = devices, own[0].platform == "cpu" and _instruction_set()
        name = _digest(
            _software(),
            hardware,
            placement.dtype,
            placement.backend,
            placement.kv_bits,
            placement.expert_parallel,
            ingredients,
        )
        self._folder = root / name
        load_runtime(placement.backend)

    def name(self, *ingredients: object) -> str:
        """Of a program that is lowered now, on this thread, whose settings count too."""
        return _digest(sorted(jax.config.values.items()), XLA_FLAGS_AT_IMPORT, ingredients)

    def load(self, name: str) -> Compiled | None:
        if self._folder is None or not os.path.exists(path := self._folder / name):
            return None
        try:
            content = path.read_bytes()
            digest, stored = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
            if digest != xxhash.xxh3_128_digest(stored):
                raise ValueError("it does not match its checksum")
            program = serialize_executable.deserialize_and_load(
                *pickle.loads(stored), **self._place
            )
        except Exception as error:  # Whatever is wrong with it, compiling is the remedy.
            logger.warning("Compiling again, since %s cannot be loaded: %s", path, error)
            return None
        with suppress(OSError):
            os.utime(path)  # Eviction goes by this time.
        return program

    def compile(self, name: str, lowered: Lowered, options: dict[str, Any]) -> Compiled:
        if self._folder is None:
            return lowered.compile(options)
        # Kept out of JAX's cache: a program that has been loaded may not serialize whole again.
        with persistent_cache_min_compile_time_secs(math.inf):
            program = lowered.compile(options)
        if self._writable and _all_is_as_imported():
            try:
                self._keep(self._folder / name, program)
            except Exception as error:
                logger.warning(
                    "Cannot keep compiled programs in %s, so every start compiles: %s",
                    self._folder,
                    error,
                )
                self._writable = False
        return program

    def load_or_compile(self, name: str, lowered: Lowered, options: dict[str, Any]) -> Compiled:
        """For a program with a user's function in it, which only its lowered text describes."""
        if self._folder is None or _HOST_CALLBACK.search(text := lowered.as_text()):
            return lowered.compile(options)
        name = _digest(name, text)
        return self.load(name) or self.compile(name, lowered, options)

    def _keep(self, path: Path, program: Compiled) -> None:
        stored = pickle.dumps(serialize_executable.serialize(program))
        try:
            _write(path, stored)
        finally:  # The disk may be full of old programs.
            with self._counting:
                self._room -= _DIGEST_BYTES + len(stored)
                if self._room < 0:
                    self._room = evict(path.parents[1])


def imported_software() -> str | None:
    """A digest of our source and the libraries, unless the files have changed since the import."""
    return _software() if _all_is_as_imported() else None


def _write(path: Path, stored: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, "draft")
        draft.write_bytes(xxhash.xxh3_128_digest(stored) + stored)
        draft.replace(path)


def _instruction_set() -> tuple[str, list[str]]:
    """A CPU's programs use its extensions, and machines that differ may share a home folder."""
    extensions = []
    with suppress(OSError):
        extensions = re.findall(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text())
    return platform.machine(), extensions[:1]


@cache
def _source_files() -> list[Path]:
    packages = PACKAGE, Path(pallas_kernels.__file__).parent
    return [path for package in packages for path in sorted(package.rglob("*.py"))]


def _all_is_as_imported() -> bool:
    """After an upgrade under a running process, the files no longer say what its programs do."""
    try:
        return (
            os.environ.get("XLA_FLAGS") == XLA_FLAGS_AT_IMPORT
            and PACKAGE.stat().st_ino == IMPORTED_FROM
            and all(path.stat().st_ctime < IMPORTED_AT for path in _source_files())
        )
    except OSError:
        return False


@cache
def source_digest() -> bytes:
    return xxhash.xxh3_128_digest(repr([path.read_bytes() for path in _source_files()]).encode())


@cache
def _software() -> str:
    versions = [jax.__version__, jaxlib.__version__, flax.__version__]
    versions += [
        d.version for n in ("jax-triton", "triton") for d in metadata.distributions(name=n)
    ]
    return _digest(source_digest(), versions)


def _digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())
