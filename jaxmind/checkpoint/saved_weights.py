"""Opens the folder or hub id that a caller gives in place of arrays."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmind.checkpoint.converted import is_converted
from jaxmind.checkpoint.finding import configured
from jaxmind.checkpoint.hugging_face import HuggingFaceCheckpoint
from jaxmind.checkpoint.loader import explain_siblings
from jaxmind.checkpoint.orbax_reader import OrbaxReader, find_orbax
from jaxmind.checkpoint.own_shards import spread
from jaxmind.checkpoint.rules import EMBEDDING, HEAD, weight_rules
from jaxmind.checkpoint.safetensors_reader import SafetensorsReader
from jaxmind.checkpoint.siblings import refuse_lone_adapter
from jaxmind.checkpoint.source import Source, is_remote
from jaxmind.checkpoint.weight_files import has_safetensors
from jaxmind.config import EngineConfig
from jaxmind.layers.formats.dense import DENSE
from jaxmind.models.families import read_spec
from jaxmind.models.hf_config import as_dict
from jaxmind.models.spec import ModelSpec

# The parts of a spec that do not change what the same tensors compute.
_FREE = (
    *("max_len", "trained_len", "tied_head", "ties_missing_head", "logn"),
    *("weight_format", "native_tokenizer", "towers", "draft_layers", "mtp", "tp"),
)


class SafetensorsWeights:
    """Dense safetensors. With a config.json they must be a whole model; without, any tensors."""

    def __init__(self, source: Source, spec: ModelSpec, config: EngineConfig | None) -> None:
        if stored := as_dict(source.read_json("config.json", optional=True)):
            if stored.get("quantization_config"):
                raise ValueError(f"{source.name} is quantized: start a new engine on it")
            own = read_spec(configured(stored, config)) if config else spec
            _check_same_model(source, own, spec)
            own = replace(own, weight_format=DENSE, mtp=spec.mtp)
            checkpoint = HuggingFaceCheckpoint(source, own)
            self._reader, self._stored_names = checkpoint.reader, checkpoint.stored_names()
            self._match_head(source, checkpoint.spec, spec)
        else:
            self._reader = SafetensorsReader(source, with_mtp=bool(spec.mtp))
            self._stored_names = {name: name for name in self._reader.shapes}
        explain_siblings(source)
        self.headers: dict[str, Any] = {
            name: _Header(self._reader.shapes[stored], self._reader.dtype(stored))
            for name, stored in self._stored_names.items()
        }

    def read(self, names: Iterable[str], mesh: Mesh | None = None) -> Iterator[tuple[str, Any]]:
        """Into NumPy, or spread over a `mesh`, so that each process reads only its share."""
        return ((name, self._read_one(self._stored_names[name], mesh)) for name in names)

    def _read_one(self, name: str, mesh: Mesh | None) -> Any:
        if mesh is None:
            return self._reader.read(name)
        mapped = self._reader.map(name)
        sharding = spread(mapped.shape, mesh)
        return jax.make_array_from_callback(mapped.shape, sharding, lambda at: np.array(mapped[at]))

    def _match_head(self, source: Source, own: ModelSpec, spec: ModelSpec) -> None:
        if spec.tied_head and not own.tied_head:
            raise ValueError(
                f"{source.name} has a head of its own, and this engine's is tied to the "
                "embedding: start a new engine on it"
            )
        if own.tied_head and not spec.tied_head:
            rules = weight_rules(spec)
            [embedding], [head] = rules[EMBEDDING].sources, rules[HEAD].sources
            self._stored_names[head] = self._stored_names[embedding]


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def open_saved(
    name: str | os.PathLike[str], spec: ModelSpec, config: EngineConfig | None
) -> OrbaxReader | SafetensorsWeights:
    """With `config`, a config.json beside the weights must describe `spec` under its overrides."""
    if is_remote(name):
        return _open_remote(os.fspath(name))
    source = Source.find(name, None, config.download_dir if config else None)
    if is_converted(source):
        raise ValueError(f"{source.name} is converted: give the original, or start a new engine")
    if not source.repo and find_orbax(source.folder):
        return OrbaxReader(source.folder)
    if not (source.repo or has_safetensors(source)):
        refuse_lone_adapter(source)
        raise ValueError(f"there are no safetensors and no Orbax checkpoint in {source.name}")
    return SafetensorsWeights(source, spec, config)


def _open_remote(name: str) -> OrbaxReader:
    from etils import epath

    try:
        folder: Any = epath.Path(name)
    except KeyError:
        raise ValueError(
            f"Orbax has no reader for {name}: restore it, and pass the arrays"
        ) from None
    try:
        return OrbaxReader(folder)
    except ValueError:
        raise
    except Exception as error:  # Each store's client has errors of its own.
        cause = str(error).partition("\n")[0][:200]
        raise ValueError(f"{name} cannot be read: {cause}") from error


def _check_same_model(source: Source, own: ModelSpec, spec: ModelSpec) -> None:
    """Equal shapes are not enough: another RoPE base, say, would give wrong results silently."""
    for field in fields(spec):
        if field.name not in _FREE and getattr(own, field.name) != getattr(spec, field.name):
            raise ValueError(
                f"{source.name}'s config.json describes another model than this engine's "
                f"(they differ in {field.name}): start a new engine on it"
            )
