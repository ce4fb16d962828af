"""Where compiled programs are kept, and how many bytes of them.

JAX's own cache serves the whole process, so its settings are only read here, and never changed.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path

import jax

logger = logging.getLogger(__name__)

_DEFAULT_MAX_BYTES = 4 * 2**30
# These lower so many programs at the start that JAX's cache, which needs them lowered, is too slow.
_SLOW_TO_LOWER = {"gpu"}


def cache_folder(platform: str) -> Path | None:
    """None if caching is off, or is left to a cache that the user has given JAX."""
    options = jax.config.values
    if not options["jax_enable_compilation_cache"] or not _max_bytes():
        return None
    if chosen := options["jax_compilation_cache_dir"]:
        is_local = "://" not in chosen
        return Path(chosen, "jaxmind-engines") if is_local and platform in _SLOW_TO_LOWER else None
    try:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    except RuntimeError:
        logger.warning("There is no home folder, so every start compiles: set XDG_CACHE_HOME")
        return None
    return caches / "jaxmind" / "programs"


def evict(folder: Path) -> int:
    """Deletes the least recently used files until the rest fit, and returns the bytes left free.
    Other processes may do so too."""
    files = []
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                status = path.lstat()
                files.append((status.st_mtime, status.st_size, path))
    room = _max_bytes() - sum(size for _, size, _ in files)
    if room >= 0:
        return room
    for _, size, path in sorted(files):
        if room >= _max_bytes() // 10:  # With less, a full cache would be scanned at every write.
            break
        room += size
        with suppress(OSError):
            path.unlink()
            path.parent.rmdir()  # Succeeds only after an engine's last program.
    return room


def _max_bytes() -> int:
    chosen = jax.config.values["jax_compilation_cache_max_size"]
    return _DEFAULT_MAX_BYTES if chosen < 0 else chosen
