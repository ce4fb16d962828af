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

import flax
import jax
import jaxlib
import xxhash
from jax._src.config import persistent_cache_min_compile_time_secs  # Has no public twin.
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered

import pallas_kernels
from jaxmind.layers.sharding import Placement
from jaxmind.shipped import IMPORTED_AT, IMPORTED_FROM, PACKAGE, XLA_FLAGS_AT_IMPORT
from pallas_kernels.backends import load_runtime

logger = logging.getLogger(__name__)

_PLATFORMS = {"gpu"}  # A CPU lowers few programs, and quickly.
_KEPT_ENGINES = 32
_DIGEST_BYTES = 16


class ProgramStore:
    """One engine's folder inside JAX's cache. Without a local cache, it keeps nothing."""

    def __init__(self, on: Placement, *ingredients: object) -> None:
        own = list(on.mesh.devices.flat)
        self._place = {"backend": own[0].client, "execution_devices": own}
        self._folder: Path | None = None
        self._writable = True
        options = jax.config.values
        root = options["jax_compilation_cache_dir"]
        local = root and "://" not in root and options["jax_enable_compilation_cache"]
        if not local or own[0].platform not in _PLATFORMS:
            return
        if not _all_is_as_imported():
            logger.warning("The source or XLA_FLAGS changed after the import, so starts are slower")
            return
        devices = [(d.id, d.device_kind, d.client.platform_version) for d in own]
        name = _digest(_software(), devices, on.dtype, on.backend, on.kv_bits, ingredients)
        self._folder = Path(root, "jaxmind-engines", name)
        load_runtime(on.backend)

    def name(self, *ingredients: object) -> str:
        """Of a program that is lowered now, on this thread, whose settings count too."""
        return _digest(sorted(jax.config.values.items()), XLA_FLAGS_AT_IMPORT, ingredients)

    def load(self, name: str | None) -> Compiled | None:
        if not name or self._folder is None or not os.path.exists(path := self._folder / name):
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

    def compile(self, name: str | None, lowered: Lowered, options: dict[str, Any]) -> Compiled:
        """A program without a name is left to JAX's own cache."""
        if not name or self._folder is None:
            return lowered.compile(options)
        # Kept out of JAX's cache: a program that has been loaded may not serialize whole again.
        with persistent_cache_min_compile_time_secs(math.inf):
            program = lowered.compile(options)
        if self._writable and _all_is_as_imported():
            try:
                _write(self._folder / name, pickle.dumps(serialize_executable.serialize(program)))
            except Exception as error:
                logger.warning("Cannot keep compiled programs in %s: %s", self._folder, error)
                self._writable = False
        return program


def _write(path: Path, stored: bytes) -> None:
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _forget_the_oldest(path.parents[1])
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, "draft")
        draft.write_bytes(xxhash.xxh3_128_digest(stored) + stored)
        draft.replace(path)


def _forget_the_oldest(engines: Path) -> None:
    with suppress(OSError):  # Another process may be at it too.
        for folder in sorted(engines.iterdir(), key=os.path.getmtime)[:-_KEPT_ENGINES]:
            shutil.rmtree(folder, ignore_errors=True)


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
def _software() -> str:
    versions = [jax.__version__, jaxlib.__version__, flax.__version__]
    versions += [
        d.version for n in ("jax-triton", "triton") for d in metadata.distributions(name=n)
    ]
    return _digest([path.read_bytes() for path in _source_files()], versions)


def _digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())
