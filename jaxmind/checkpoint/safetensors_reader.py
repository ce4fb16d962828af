"""Reads safetensors files one tensor at a time. Where there is an index, it alone decides."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxmind.checkpoint.source import INDEX, Source

_KINDS = {"floats": ("F64", "F32", "F16", "BF16"), "integers": ("I64", "I32", "U32")}


class SafetensorsReader:
    """Opening checks every header, so a broken checkpoint fails before any weight is read."""

    def __init__(self, source: Source) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._dtypes: dict[str, str] = {}
        self.files: dict[str, Path] = {}
        for path, names in _shards(source).items():
            with _open(path) as shard:
                present = set(shard.keys())
                for name in names or present:
                    if name not in present:
                        raise ValueError(f"{INDEX} puts {name} in {path.name}, which lacks it")
                    if name in self.files:
                        raise ValueError(f"{name} is in both {self.files[name]} and {path}")
                    header = shard.get_slice(name)
                    self._dtypes[name] = header.get_dtype()
                    self.shapes[name], self.files[name] = tuple(header.get_shape()), path

    def check_kind(self, name: str, kind: str) -> None:
        if self._dtypes[name] not in _KINDS[kind]:
            raise ValueError(f"{name} is {self._dtypes[name]}; only {kind} are supported there")

    def read(self, name: str) -> np.ndarray:
        with _open(self.files[name]) as shard:
            return shard.get_tensor(name)


def _shards(source: Source) -> dict[Path, list[str] | None]:
    """Each file, with the tensors to take from it; None means all."""
    if not (source.folder / INDEX).is_file():
        for pattern in ("model*.safetensors", "gptq_model*.safetensors"):  # AutoGPTQ's name.
            if not any(source.folder.glob("*model*.safetensors")):
                source.fetch([pattern])
        paths = sorted(source.folder.glob("model.safetensors")) or sorted(
            source.folder.glob("[!.]*.safetensors")
        )
        if not paths:
            raise ValueError(
                f"{source.repo or source.folder} has no safetensors weights; "
                "convert them, or use load_format='dummy' for random ones"
            )
        return dict.fromkeys(paths)

    files = source.read_json(INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(f"{source.folder / INDEX} needs a weight_map from tensors to files")
    wanted = sorted(set(files.values()))
    source.fetch(wanted)
    return {
        source.folder / file: [name for name in files if files[name] == file] for file in wanted
    }


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise ValueError(f"the shard {path} is missing")
    try:
        with safe_open(path, framework="numpy") as shard:
            yield shard
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or incomplete, so fetch it again: {error}") from None
