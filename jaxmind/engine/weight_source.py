"""Where an engine's weights and tokenizer come from: a model's files, or a caller's arrays."""

import logging
import os
from functools import partial
from typing import Any, Protocol

from jaxmind.checkpoint.converted import is_converted
from jaxmind.checkpoint.dummy import declared_decoder, random_decoder
from jaxmind.checkpoint.loader import explain_siblings, load_decoder
from jaxmind.checkpoint.orbax_reader import find_orbax
from jaxmind.checkpoint.params import Params, TensorIndex
from jaxmind.checkpoint.source import Source
from jaxmind.checkpoint.weight_files import has_safetensors
from jaxmind.config import EngineConfig
from jaxmind.engine.cluster.group import ProcessGroup
from jaxmind.engine.cluster.tensors import agreeing, open_tensors
from jaxmind.layers.sharding import Placement
from jaxmind.models.decoder import Decoder
from jaxmind.models.spec import ModelSpec
from jaxmind.runtime.devices import own_jax_settings
from jaxmind.runtime.live_weights import WeightWriter, blank_decoder
from jaxmind.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class WeightSource(Protocol):
    name: str

    def models(
        self, spec: ModelSpec, placements: list[Placement], group: ProcessGroup | None
    ) -> list[Decoder]: ...

    def tokenizer(self, spec: ModelSpec) -> Tokenizer | None: ...

    def generation_config(self) -> dict[str, Any]: ...


class FileWeights:
    def __init__(self, source: Source, config: EngineConfig) -> None:
        self.source, self.config, self.name = source, config, source.name
        self._tokenizer_source = source
        if config.tokenizer or config.tokenizer_revision:  # A wrong name fails before weights load.
            name = config.tokenizer or source.name
            revision = config.tokenizer_revision or (
                config.revision if name == source.name else None
            )
            self._tokenizer_source = Source.find(name, revision, config.download_dir)

    def models(
        self, spec: ModelSpec, placements: list[Placement], group: ProcessGroup | None
    ) -> list[Decoder]:
        source, load_format = self.source, self.config.load_format
        may_be_orbax = load_format == "auto" and not (
            is_converted(source) or has_safetensors(source)
        )
        if may_be_orbax and find_orbax(source.folder):
            return _from_params(source.folder, spec, placements, group)
        if load_format != "dummy":
            explain_siblings(source)
        return [self._model(spec, placement) for placement in placements]

    def tokenizer(self, spec: ModelSpec) -> Tokenizer | None:
        if self.config.skip_tokenizer_init:
            return None
        source = self._tokenizer_source
        if trusted := self.config.trust_remote_code:
            source.fetch(["*.py"])
        loaded = Tokenizer.load(source.folder, trusted, native=spec.native_tokenizer)
        if loaded is None and source is not self.source:
            raise ValueError(f"{source.name} has no tokenizer")
        return loaded

    def generation_config(self) -> dict[str, Any]:
        return self.source.read_json("generation_config.json", optional=True)

    def _model(self, spec: ModelSpec, placement: Placement) -> Decoder:
        with own_jax_settings(placement):
            if self.config.load_format == "dummy":
                return random_decoder(spec, placement)
            return load_decoder(self.source, spec, placement)


class ArrayWeights:
    def __init__(self, params: Params, tokenizer: Any, config: EngineConfig) -> None:
        named = isinstance(tokenizer, str | os.PathLike)
        unused = ["load_format", "model_format", "skip_tokenizer_init"]
        unused += (
            [] if named else ["revision", "tokenizer_revision", "download_dir", "trust_remote_code"]
        )
        for name in unused:
            if getattr(config, name) != getattr(EngineConfig, name):
                raise ValueError(f"{name} is for files, and from_params reads none: leave it out")
        self._params, self._files, self._tokenizer = params, None, None
        self.name = os.fspath(params) if isinstance(params, str | os.PathLike) else "arrays"
        if named:
            self._files = FileWeights(
                Source.find(tokenizer, config.revision, config.download_dir), config
            )
        elif tokenizer is not None:
            self._tokenizer = Tokenizer.wrap(tokenizer)
        self._generation_config = (
            self._files.generation_config() if self._files else _generation_config_beside(tokenizer)
        )

    def models(
        self, spec: ModelSpec, placements: list[Placement], group: ProcessGroup | None
    ) -> list[Decoder]:
        return _from_params(self._params, spec, placements, group)

    def tokenizer(self, spec: ModelSpec) -> Tokenizer | None:
        if self._files is None:
            return self._tokenizer
        if (loaded := self._files.tokenizer(spec)) is None:
            raise ValueError(f"{self._files.source.folder} has no tokenizer")
        return loaded

    def generation_config(self) -> dict[str, Any]:
        return self._generation_config


def _generation_config_beside(tokenizer: Any) -> dict[str, Any]:
    """A tokenizer object remembers where it came from. Some chat models name the token that ends
    a turn only in the generation_config.json there."""
    if not (name := getattr(tokenizer, "name_or_path", None)):
        return {}
    try:
        source = Source.find(name, None, None)
    except ValueError as error:
        logger.warning("Going on without the tokenizer's generation_config.json: %s", error)
        return {}
    return source.read_json("generation_config.json", optional=True)


def _from_params(
    params: Params, spec: ModelSpec, placements: list[Placement], group: ProcessGroup | None
) -> list[Decoder]:
    if spec.is_quantized and not spec.weight_format.quantizes_at_load:
        raise ValueError("arrays and Orbax checkpoints must be dense: drop the quantization_config")
    index = TensorIndex(spec)
    tensors = open_tensors(group, "LLM()", params, index)
    if tensors.headers is not None:
        index.check_complete(tensors.headers)
    models = [blank_decoder(declared_decoder(spec, placement)) for placement in placements]
    writer = WeightWriter(models, index, partial(agreeing, group, "LLM()"))
    index.check_complete(writer.write(tensors))
    return models
