"""Reads a trainer's Orbax checkpoint, whatever devices wrote it, a few tensors at a time."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmind.validation import some

_BATCH_ELEMENTS = 2**28  # Each call to Orbax walks the whole tree, so it takes many tensors.


def find_orbax(folder: Path) -> Path | None:
    """The checkpoint itself, one step of a CheckpointManager, or the folder of its steps."""
    numbered = ((re.fullmatch(r"(?:.*_)?(\d+)", path.name), path) for path in folder.glob("*/"))
    newest_first = sorted(((int(step[1]), path) for step, path in numbered if step), reverse=True)
    for place in (folder, *(path for _, path in newest_first)):
        if (place / "_METADATA").is_file():
            return place
        if place == folder and newest_first:
            continue
        items = {marker.parent.name: marker.parent for marker in place.glob("*/_METADATA")}
        named = [items[name] for name in ("params", "model_params", "default") if name in items]
        if len(items) > 1 and not named:
            raise ValueError(f"{place} holds {some(items)}: give the folder of the weights")
        if items:
            return next(iter(named or items.values()))
    return None


class OrbaxReader:
    def __init__(self, folder: Path) -> None:
        import orbax.checkpoint as ocp

        if (found := find_orbax(folder)) is None:
            raise ValueError(f"there is no Orbax checkpoint in {folder}")
        self._folder = found.absolute()
        try:
            with ocp.PyTreeCheckpointer() as checkpointer:
                tree = checkpointer.metadata(self._folder).item_metadata.tree
        except Exception as error:  # Orbax and TensorStore raise errors of every kind.
            raise self._damaged(error) from error
        self._structure: Any
        leaves, self._structure = jax.tree.flatten_with_path(tree)
        names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
        # NNX stores each variable as its "value".
        self._places = {name.removesuffix(".value"): place for place, name in enumerate(names)}
        self.headers: dict[str, Any] = {name: leaves[i][1] for name, i in self._places.items()}

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        batch, elements = [], 0
        for name in names:
            batch.append(name)
            if (elements := elements + math.prod(self.headers[name].shape)) >= _BATCH_ELEMENTS:
                yield from self._restore(batch)
                batch, elements = [], 0
        yield from self._restore(batch) if batch else ()

    def _restore(self, names: list[str]) -> Iterator[tuple[str, np.ndarray]]:
        import orbax.checkpoint as ocp

        places, count = {self._places[name] for name in names}, self._structure.num_leaves
        item = self._structure.unflatten(
            0 if i in places else ocp.PLACEHOLDER for i in range(count)
        )
        on_host = self._structure.unflatten([ocp.RestoreArgs(restore_type=np.ndarray)] * count)
        try:
            with ocp.PyTreeCheckpointer() as checkpointer:
                tree = checkpointer.restore(self._folder, item=item, restore_args=on_host)
        except Exception as error:
            raise self._damaged(error) from error
        leaves = self._structure.flatten_up_to(tree)
        return ((name, leaves[self._places[name]]) for name in names)

    def _damaged(self, error: Exception) -> ValueError:
        cause = str(error).partition("\n")[0][:200]
        return ValueError(f"{self._folder} is damaged or incomplete: {cause}")
