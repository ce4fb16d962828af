"""Reads a trainer's Orbax checkpoint, whatever devices wrote it, a few tensors at a time.

A folder may be one of Orbax's remote paths, which have only some of the methods of a `Path`.
"""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmind.checkpoint.own_shards import spread
from jaxmind.checkpoint.siblings import ORBAX_MARKER, explain_unused, orbax_markers
from jaxmind.checkpoint.source import Source, is_remote

_BATCH_ELEMENTS = 2**28  # Each call to Orbax walks the whole tree, so it takes many tensors.
_BATCH_ON_A_DEVICE = 2**25  # Elements, which must fit beside a running engine.
_STEP = re.compile(r"(?:.*_)?(\d+)")


def find_orbax(folder: Path) -> Path | None:
    """The checkpoint in `folder`: itself, or the latest of a CheckpointManager's steps."""
    if (folder / ORBAX_MARKER).is_file():
        return folder
    numbered = ((_STEP.fullmatch(path.name), path) for path in folder.glob("*"))
    newest_first = sorted(((int(step[1]), path) for step, path in numbered if step), reverse=True)
    places = [path for _, path in newest_first] or [folder]
    return next((place for place in places if _item_folders(place)), None)


def lone_checkpointer() -> Any:
    """By default, Orbax waits after each read for all other processes to make one too."""
    import orbax.checkpoint as ocp

    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(), multiprocessing_options=alone)


def _item_folders(step: Path) -> list[Path]:
    if (step / ORBAX_MARKER).is_file():
        return [step]
    return sorted(marker.parent for marker in step.glob(f"*/{ORBAX_MARKER}"))


def _explain_siblings(source: Source, step: Path) -> None:
    """A run's earlier steps are expected beside the latest, and need no explanation."""
    markers = orbax_markers(source)
    if step != source.folder:
        markers = [name for name in markers if _STEP.fullmatch(name.partition("/")[0])]
    explain_unused(source, [str(step), *markers])


class OrbaxReader:
    """A step with several items reads as one tree, with a branch for each."""

    def __init__(self, folder: Path) -> None:
        if (step := find_orbax(folder)) is None:
            raise ValueError(f"there is no Orbax checkpoint in {folder}")
        if not is_remote(folder):
            _explain_siblings(Source(folder), step)
        folders = _item_folders(step)
        items = [_Item(path, f"{path.name}." if len(folders) > 1 else "") for path in folders]
        self._items = {name: item for item in items for name in item.headers}
        self.headers = {name: item.headers[name] for name, item in self._items.items()}

    def read(self, names: Iterable[str], mesh: Mesh | None = None) -> Iterator[tuple[str, Any]]:
        """Into NumPy, or spread over a `mesh`, so that each process reads only its share."""
        for item, run in groupby(names, self._items.__getitem__):
            yield from item.read(run, mesh)


class _Item:
    """One saved tree. Its leaves' names start with `prefix`."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder = folder if is_remote(folder) else folder.absolute()
        try:
            with lone_checkpointer() as checkpointer:
                tree = checkpointer.metadata(self._folder).item_metadata.tree
        except Exception as error:  # Orbax and TensorStore raise errors of every kind.
            raise self._damaged(error) from error
        self._structure: Any
        leaves, self._structure = jax.tree.flatten_with_path(tree)
        names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
        # NNX stores each variable as its "value".
        self._places = {prefix + name.removesuffix(".value"): i for i, name in enumerate(names)}
        self.headers: dict[str, Any] = {name: leaves[i][1] for name, i in self._places.items()}

    def read(self, names: Iterable[str], mesh: Mesh | None) -> Iterator[tuple[str, Any]]:
        batch, elements = [], 0
        limit = _BATCH_ELEMENTS if mesh is None else _BATCH_ON_A_DEVICE * mesh.size
        for name in names:
            batch.append(name)
            if (elements := elements + math.prod(self.headers[name].shape)) >= limit:
                yield from self._restore(batch, mesh)
                batch, elements = [], 0
        yield from self._restore(batch, mesh) if batch else ()

    def _restore(self, names: list[str], mesh: Mesh | None) -> Iterator[tuple[str, Any]]:
        import orbax.checkpoint as ocp

        places, count = {self._places[name] for name in names}, self._structure.num_leaves
        item = self._structure.unflatten(
            0 if i in places else ocp.PLACEHOLDER for i in range(count)
        )
        each = [ocp.RestoreArgs(restore_type=np.ndarray)] * count
        if mesh is not None:
            for name in names:
                header = self.headers[name]
                sharding = spread(header.shape, mesh, header.storage and header.storage.chunk_shape)
                each[self._places[name]] = ocp.ArrayRestoreArgs(sharding=sharding)
        arguments = self._structure.unflatten(each)
        try:
            with lone_checkpointer() as checkpointer:
                tree = checkpointer.restore(self._folder, item=item, restore_args=arguments)
        except Exception as error:
            raise self._damaged(error) from error
        leaves = self._structure.flatten_up_to(tree)
        return ((name, leaves[self._places[name]]) for name in names)

    def _damaged(self, error: Exception) -> ValueError:
        cause = str(error).partition("\n")[0][:200]
        return ValueError(f"{self._folder} is damaged or incomplete: {cause}")
