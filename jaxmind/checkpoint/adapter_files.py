"""Finds and reads an adapter that PEFT has saved, and the base model that it names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from jaxmind.checkpoint.adapter_config import AdapterConfig
from jaxmind.checkpoint.adapter_factors import Factors, pair_factors
from jaxmind.checkpoint.siblings import ADAPTER_CONFIG, is_adapter, is_weights
from jaxmind.checkpoint.source import Source
from jaxmind.config import EngineConfig
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import some

ADAPTER_WEIGHTS = "adapter_model.safetensors"


class AdapterFiles(NamedTuple):
    source: Source

    @classmethod
    def find(
        cls, path: str | os.PathLike[str], download_dir: str | None, revision: str | None = None
    ) -> "AdapterFiles":
        """A folder or a hub id, whose files are then on this machine."""
        if os.path.isfile(os.path.expanduser(path)):
            raise ValueError(f"{path} is a file: give the folder that holds {ADAPTER_CONFIG}")
        source = Source.find(path, revision, download_dir)
        if not (source.folder / ADAPTER_CONFIG).is_file():
            deeper = [name for name in source.files if name.endswith(f"/{ADAPTER_CONFIG}")]
            advice = f"the folder of {some(deeper)}" if deeper else "a folder that PEFT has saved"
            raise ValueError(f"{source.name} has no {ADAPTER_CONFIG}: give {advice}")
        if not (source.folder / ADAPTER_WEIGHTS).is_file():
            others = {name for name in source.files if is_adapter(name) and "/" not in name}
            if ADAPTER_WEIGHTS not in others and (others := others - {ADAPTER_CONFIG}):
                raise ValueError(
                    f"{source.name} has {some(others)}, and only {ADAPTER_WEIGHTS} can be read: "
                    "save it again with PEFT's save_pretrained"
                )
            source.fetch([ADAPTER_WEIGHTS])
        if not (source.folder / ADAPTER_WEIGHTS).is_file():
            raise ValueError(f"{source.name} has no {ADAPTER_WEIGHTS}: fetch or save it again")
        return cls(source)

    def stamp(self) -> object:
        """Changes when a file does, and is quick to take."""
        stats = [(self.source.folder / name).stat() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
        return tuple((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)

    def digest(self) -> str:
        """Of both files, byte for byte."""
        digest = xxhash.xxh3_128()
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            with (self.source.folder / name).open("rb") as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
        return digest.hexdigest()

    def config(self) -> AdapterConfig:
        return AdapterConfig(self.source.read_json(ADAPTER_CONFIG))

    def factors(self, spec: ModelSpec) -> dict[str, Factors]:
        config = self.config()  # First, since it names a variant better than its tensors do.
        return pair_factors(self._tensors().items(), config, spec)

    def _tensors(self) -> dict[str, np.ndarray]:
        try:
            with safe_open(self.source.folder / ADAPTER_WEIGHTS, framework="numpy") as file:
                names = list(file.keys())
                for name in names:
                    if (dtype := file.get_slice(name).get_dtype()).startswith(("F8_", "F6_", "F4")):
                        raise ValueError(f"{name} is {dtype}: use floats of 16 bits or more")
                return {name: file.get_tensor(name) for name in names}
        except SafetensorError as error:
            raise ValueError(
                f"{ADAPTER_WEIGHTS} is damaged or incomplete, so fetch it again: {error}"
            ) from None


def is_folder(adapter: object, lora_config: object) -> bool:
    """Whether a caller has given an adapter's path, and not its arrays."""
    if not isinstance(adapter, str | os.PathLike):
        return False
    if lora_config is not None:
        raise ValueError("a folder has its own config: leave lora_config out")
    return True


@contextmanager
def naming_adapter(name: object) -> Iterator[None]:
    """Errors say which adapter they are about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"adapter {name}: {error}") from None


def base_and_adapter(source: Source, config: EngineConfig) -> tuple[Source, EngineConfig]:
    """If `source` holds an adapter and no model, its base, with settings that apply the adapter.
    Otherwise the arguments."""
    if not (source.folder / ADAPTER_CONFIG).is_file() or any(
        is_weights(name) for name in source.files if "/" not in name
    ):
        return source, config
    if config.lora_path:
        raise ValueError(f"{source.name} is an adapter, and so is lora_path: give the base model")
    with naming_adapter(source.name):
        AdapterFiles(source).config()  # A variant is refused before anything is downloaded.
        source.fetch([ADAPTER_WEIGHTS])
        declared = source.read_json(ADAPTER_CONFIG)
        remedy = "give the base as the model, and this adapter as lora_path"
        if not (name := declared.get("base_model_name_or_path")):
            raise ValueError(f"{ADAPTER_CONFIG} has no base_model_name_or_path: {remedy}")
        try:
            base = Source.find(name, declared.get("revision"), config.download_dir)
        except ValueError as error:
            raise ValueError(f"its base cannot be found ({error}): {remedy}") from None
    config = replace(config, lora_path=str(source.folder), revision=declared.get("revision"))
    # A trainer saves the tokenizer too, which may have a chat template that the base lacks.
    has_tokenizer = any((source.folder / f"tokenizer.{x}").is_file() for x in ("json", "model"))
    if has_tokenizer and not (config.tokenizer or config.skip_tokenizer_init):
        config = replace(config, tokenizer=str(source.folder))
    return base, config
