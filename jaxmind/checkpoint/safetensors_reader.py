"""Reads safetensors files one tensor at a time."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # Also teaches NumPy bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxmind.checkpoint.source import Source
from jaxmind.checkpoint.weight_files import WeightFiles
from jaxmind.layers.formats.base import TensorKind

logger = logging.getLogger(__name__)

_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
# safetensors cannot give these to NumPy, so we read their bytes ourselves.
_BYTE_FLOATS = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
_INTEGERS = {"I64": np.int64, "I32": np.int32, "I8": np.int8, "U32": np.uint32, "U8": np.uint8}


class SafetensorsReader:
    """Opening checks every header, so a broken checkpoint fails before any weight is read."""

    def __init__(self, source: Source, *, with_mtp: bool = False) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._dtypes: dict[str, str] = {}
        self.files: dict[str, Path] = {}
        self._offsets: dict[Path, dict[str, int]] = {}
        chosen = WeightFiles(source)
        source.fetch(shards := chosen.needed_shards(with_mtp=with_mtp))
        for file in shards:
            with _open(path := source.folder / file) as shard:
                for name in list(shard.keys()):
                    if name in self.files and not self._replaces(name, file, chosen.weight_map):
                        continue
                    header = shard.get_slice(name)
                    self._dtypes[name] = header.get_dtype()
                    self.shapes[name], self.files[name] = tuple(header.get_shape()), path
        # Tensors that a shard holds and the index leaves out.
        self.unlisted = self.files.keys() - chosen.weight_map.keys() if chosen.index else set()

    def _replaces(self, name: str, file: str, weight_map: dict[str, str]) -> bool:
        """Of two copies of a tensor, only an index can say which one counts."""
        both = f"{name} is in both {self.files[name]} and {file}"
        if not weight_map:
            raise ValueError(f"{both}: remove the file that does not belong to the model")
        replaces = weight_map.get(name, file) == file
        logger.warning("%s: using the %s copy", both, "second" if replaces else "first")
        return replaces

    def dtype(self, name: str) -> np.dtype:
        if (found := (_FLOATS | _BYTE_FLOATS).get(self._dtypes[name])) is None:
            raise ValueError(f"{name} is {self._dtypes[name]}: use floats")
        return np.dtype(found)

    def check_kind(self, name: str, kind: TensorKind) -> None:
        if self._dtypes[name] not in kind.dtypes:
            raise ValueError(
                f"{name} is {self._dtypes[name]}; only {kind.name} are supported there"
            )

    def read(self, name: str) -> np.ndarray:
        path, shape = self.files[name], self.shapes[name]
        if (dtype := _BYTE_FLOATS.get(self._dtypes[name])) is None:
            with _open(path) as shard:
                return shard.get_tensor(name)
        stored = np.fromfile(path, np.uint8, math.prod(shape), offset=self._offset(name))
        return stored.view(dtype).reshape(shape)

    def map(self, name: str) -> np.ndarray:
        """The tensor in its file. Only the parts that are then used are read."""
        dtype = _INTEGERS.get(self._dtypes[name]) or self.dtype(name)
        return map_array(self.files[name], np.dtype(dtype), self.shapes[name], self._offset(name))

    def _offset(self, name: str) -> int:
        if (path := self.files[name]) not in self._offsets:
            self._offsets[path] = _offsets(path)
        return self._offsets[path][name]


def map_array(path: Path, dtype: np.dtype, shape: tuple[int, ...], offset: int = 0) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    return np.asarray(np.memmap(path, np.uint8, "r", offset, size)).view(dtype).reshape(shape)


def _offsets(path: Path) -> dict[str, int]:
    """Where each tensor starts, in a file whose header has been checked."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: file.tell() + tensor["data_offsets"][0] for name, tensor in header.items()}


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise ValueError(f"the shard {path} is missing: fetch or save the model again")
    try:
        with safe_open(path, framework="numpy") as shard:
            yield shard
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or incomplete, so fetch it again: {error}") from None
