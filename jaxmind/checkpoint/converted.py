"""jaxmind's own checkpoint format, which loads without renaming, fusing or repacking.

Version 1 is a folder of config.json, the tokenizer's files, the manifest, and under weights/ one
Orbax checkpoint for each decoder layer and each other module. Parameters are laid out as for one
device.
"""

import json
import logging
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash

from jaxmind.checkpoint.orbax_reader import lone_checkpointer
from jaxmind.checkpoint.rules import weight_rules
from jaxmind.checkpoint.safetensors_reader import map_array
from jaxmind.checkpoint.source import Source
from jaxmind.interrupts import uninterrupted
from jaxmind.layers.formats.base import HostWeight
from jaxmind.layers.formats.dense import DENSE
from jaxmind.layers.mtp import is_in_mtp
from jaxmind.layers.shard_layout import ShardLayout
from jaxmind.models.spec import ModelSpec

MANIFEST, FORMAT_VERSION = "jaxmind.json", 1

Tree = dict[str, Any]  # For each parameter's path, an array, or a quantized weight's named arrays.


def is_converted(source: Source) -> bool:
    return (source.folder / MANIFEST).is_file() or any(source.folder.glob("weights/*/_METADATA"))


def check_version(source: Source) -> None:
    if not (source.folder / MANIFEST).is_file():
        raise _damaged(source.folder, f"{MANIFEST} is missing")
    version = source.read_json(MANIFEST).get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError(
            f"{source.folder / MANIFEST} has no format_version: convert the model again"
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source.name} has format version {version}, and this jaxmind reads "
            f"up to {FORMAT_VERSION}: upgrade it"
        )


def write_weights(folder: Path, weights: Iterable[tuple[str, HostWeight]]) -> None:
    """Holds one part in memory at a time. The manifest comes last, and lists every other file."""
    import orbax.checkpoint as ocp

    digests: dict[str, str] = {}
    # Orbax's default store, OCDBT, loses data in a folder with brackets in its path. With OCDBT
    # off, Orbax warns after every part that there is nothing to merge.
    logging.getLogger("absl").addFilter(_is_not_about_merging)
    # Without compression, a process can read just its own rows or columns.
    with ocp.PyTreeCheckpointer(use_ocdbt=False, use_compression=False) as checkpointer:
        for part, items in groupby(weights, lambda item: _part_of(item[0])):
            tree = {path: weight.to_tree() for path, weight in items}
            with uninterrupted():  # Otherwise Orbax's threads would write during the clean-up.
                checkpointer.save((folder / "weights" / part).absolute(), tree)
            digests |= {path: _digest(stored) for path, stored in tree.items()}
    for marker in folder.glob("weights/*/commit_success.txt"):
        marker.write_text("")  # Orbax writes a local path there, which should not be shared.
    files = sorted(path for path in (folder / "weights").rglob("*") if path.is_file())
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    manifest = {"format_version": FORMAT_VERSION, "files": sizes, "digests": digests}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


class ConvertedCheckpoint:
    def __init__(self, source: Source, spec: ModelSpec) -> None:
        check_version(source)
        manifest, self._folder, self.spec = source.read_json(MANIFEST), source.folder, spec
        sizes, digests = manifest.get("files"), manifest.get("digests")
        if not isinstance(sizes, dict) or not isinstance(digests, dict):
            raise _damaged(self._folder, f"{MANIFEST} lacks its lists")
        source.fetch(list(sizes))
        for name, size in sizes.items():
            path = source.folder / name
            if not path.is_file() or path.stat().st_size != size:
                raise _damaged(self._folder, f"{name} is missing, or is not {size} bytes long")
        if spec.mtp is None:
            digests = {path: digest for path, digest in digests.items() if not is_in_mtp(path)}
        elif not any(map(is_in_mtp, digests)):
            raise ValueError(
                f"{source.name} was converted without an MTP head: convert the original with "
                "--keep-mtp, or speculate with the method 'suffix'"
            )
        self._digests, self.rules = digests, weight_rules(spec)
        self.paths = list(self.rules)
        if odd := sorted(digests.keys() ^ self.paths):
            raise ValueError(f"{source.folder}'s weights and config.json disagree about {odd[0]}")
        self._tree: Tree = {}

    def read(self, path: str) -> HostWeight:
        if (mapped := self._map(path)) is not None:
            stored = jax.tree.map(np.array, mapped)
        else:
            if path not in self._tree:
                self._tree = self._restore(_part_of(path))
            stored = self._tree.pop(path, None)
        if stored is None or _digest(stored) != self._digests[path]:
            raise _damaged(self._folder, f"{path} does not match its checksum")
        return self._as_weight(path, stored)

    def read_part(self, path: str, part: ShardLayout) -> HostWeight | None:
        """`read` and `select`, which leaves the rest unread, and so cannot check the digest."""
        mapped = self._map(path)
        return None if mapped is None else self._as_weight(path, mapped).select(part)

    def _map(self, path: str) -> Any:
        """The parameter's arrays in their files. None if only Orbax can read them."""
        part = self._folder / "weights" / _part_of(path)
        if (part / path).is_dir():
            return _map_zarr(part / path)
        arrays = {folder.suffix[1:]: _map_zarr(folder) for folder in part.glob(f"{path}.*")}
        return arrays if arrays and all(x is not None for x in arrays.values()) else None

    def _as_weight(self, path: str, stored: Any) -> HostWeight:
        is_quantized = isinstance(stored, dict)
        if is_quantized and not self.spec.is_quantized:
            raise _damaged(self._folder, f"{path} is quantized, and config.json does not say how")
        weight = (self.spec.weight_format if is_quantized else DENSE).from_tree(stored)
        if weight.shape != (expected := self.rules[path].shape):
            raise ValueError(f"{path} has shape {weight.shape}, but config.json implies {expected}")
        return weight

    def _restore(self, part: str) -> Tree:
        try:
            with lone_checkpointer() as checkpointer:
                return checkpointer.restore((self._folder / "weights" / part).absolute())
        except Exception as error:  # Orbax and TensorStore raise errors of every kind.
            raise _damaged(
                self._folder, f"weights/{part} cannot be read ({str(error)[:200]})"
            ) from error


def _map_zarr(folder: Path) -> np.ndarray | None:
    """Zarr keeps an array that is one uncompressed chunk as its plain bytes."""
    try:
        header = json.loads((folder / ".zarray").read_bytes())
        shape = tuple(header["shape"])
        if header["compressor"] or header["order"] != "C" or tuple(header["chunks"]) != shape:
            return None
        return map_array(folder / ".".join("0" * len(shape)), np.dtype(header["dtype"]), shape)
    except (OSError, ValueError, KeyError, TypeError):  # Orbax will say what is wrong.
        return None


def _damaged(folder: Path, cause: str) -> ValueError:
    return ValueError(f"{folder} is damaged or incomplete: {cause}; copy or convert it again")


def _is_not_about_merging(record: logging.LogRecord) -> bool:
    return "Skipping merge of OCDBT" not in str(record.msg)


def _part_of(path: str) -> str:
    return ".".join(path.split(".")[: 2 if path.startswith("blocks.") else 1])


def _digest(stored: Any) -> str:
    digest = xxhash.xxh3_64()
    arrays = [stored[name] for name in sorted(stored)] if isinstance(stored, dict) else [stored]
    for array in arrays:
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()
