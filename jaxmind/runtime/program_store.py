"""Keeps compiled programs on disk, under a name that is known without tracing them.

JAX's own cache is keyed by the lowered program, and lowering takes most of a start. So this key
has to cover all that a program is made from: our source, the libraries, and what the caller names.
"""

import logging
import math
import os
import pickle
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import xxhash
from jax._src.config import persistent_cache_min_compile_time_secs  # Has no public twin.
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered

import pallas_kernels
from jaxmind.layers.sharding import Placement
from pallas_kernels.backends import load_runtime

logger = logging.getLogger(__name__)

_LIBRARIES = ("jax", "jaxlib", "flax", "jax-triton", "triton")
_PLATFORMS = {"gpu"}  # A CPU lowers few programs, and quickly.
_KEPT_ENGINES = 32
_DIGEST_BYTES = 16


class ProgramStore:
    """One engine's folder inside JAX's cache. Without a local cache, it keeps nothing."""

    def __init__(self, on: Placement, *ingredients: object) -> None:
        own = list(on.mesh.devices.flat)
        self._place = {"backend": own[0].client, "execution_devices": own}
        self._folder: Path | None = None
        options = jax.config.values
        root = options["jax_compilation_cache_dir"]
        local = root and "://" not in root and options["jax_enable_compilation_cache"]
        if local and own[0].platform in _PLATFORMS:
            devices = [(d.id, d.device_kind, d.client.platform_version) for d in own]
            machine = devices, sorted(options.items()), os.environ.get("XLA_FLAGS")
            name = _digest(_software(), machine, on.dtype, on.backend, on.kv_bits, ingredients)
            self._folder = Path(root, "jaxmind-engines", name)
            load_runtime(on.backend)

    def load(self, key: object, options: dict[str, Any]) -> Compiled | None:
        if self._folder is None or not (path := self._folder / _digest(key, options)).exists():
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
            os.utime(path.parent)
        return program

    def compile(self, key: object, options: dict[str, Any], lowered: Lowered) -> Compiled:
        if (folder := self._folder) is None:
            return lowered.compile(options)
        # Kept out of JAX's cache: a program that has been loaded may not serialize whole again.
        with persistent_cache_min_compile_time_secs(math.inf):
            program = lowered.compile(options)
        try:
            stored = pickle.dumps(serialize_executable.serialize(program))
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                _forget_the_oldest(folder.parent)
            with tempfile.TemporaryDirectory(dir=folder) as drafts:
                draft = Path(drafts, "draft")
                draft.write_bytes(xxhash.xxh3_128_digest(stored) + stored)
                draft.replace(folder / _digest(key, options))
        except Exception as error:
            logger.warning("Cannot keep compiled programs in %s: %s", folder, error)
            self._folder = None
        return program


def _forget_the_oldest(engines: Path) -> None:
    with suppress(OSError):  # Another process may be at it too.
        for folder in sorted(engines.iterdir(), key=os.path.getmtime)[:-_KEPT_ENGINES]:
            shutil.rmtree(folder)


@cache
def _software() -> str:
    packages = Path(__file__).parents[1], Path(pallas_kernels.__file__).parent
    source = [path.read_bytes() for package in packages for path in sorted(package.rglob("*.py"))]
    versions = [[found.version for found in metadata.distributions(name=n)] for n in _LIBRARIES]
    return _digest(source, versions)


def _digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())
