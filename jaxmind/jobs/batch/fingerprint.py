"""What decides a job's results: its model, input and settings, by content alone.

Stored jobs are compared with these values, so computing one differently needs a new format version.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import xxhash

from jaxmind.checkpoint.adapter_files import AdapterFiles, naming_adapter
from jaxmind.checkpoint.converted import MANIFEST, is_converted
from jaxmind.checkpoint.safetensors_reader import SafetensorsReader
from jaxmind.checkpoint.source import Source
from jaxmind.config import EngineConfig
from jaxmind.models.multimodal import is_multimodal
from jaxmind.sampling_params import SamplingParams
from jaxmind.settings import settings_of, values_where
from jaxmind.text.processor_template import PROCESSOR_FILES
from jaxmind.validation import brief

Fingerprint = dict[str, dict[str, Any]]

_SIDE_FILES = (
    *("config.json", "generation_config.json", "quantize_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt"),
)
_VOCABULARIES = ("tekken.json", "tiktoken.model")  # Listed from format version 3 on.
_CHUNK_BYTES = 1 << 20
_WINDOWS, _WINDOW_BYTES = 16, 4096  # What format version 1 reads of each tensor.


def describe_model(source: Source, config: EngineConfig, format_version: int) -> dict[str, str]:
    # Stored jobs of text-only models do not list the processor's files.
    has_processor = is_multimodal(source.read_json("config.json", optional=True))
    names = _SIDE_FILES + PROCESSOR_FILES * has_processor + _VOCABULARIES * (format_version >= 3)
    paths = [source.folder / name for name in names]
    files = {path.name: digest_file(path) for path in paths if path.is_file()}
    if config.load_format == "dummy":
        return files | {"weights": "dummy"}
    if is_converted(source):
        tensors = source.read_json(MANIFEST).get("digests")
    else:
        tensors = _tensors(source, _digest_windows if format_version == 1 else _digest_whole)
    return files | {
        "weights": xxhash.xxh3_128_hexdigest(json.dumps(tensors, sort_keys=True).encode())
    }


def describe_adapters(config: EngineConfig) -> dict[str, str]:
    """Entries for the model's part of a fingerprint. There are none without adapters."""
    paths = {f"adapter {name!r}": path for name, path in (config.lora_modules or {}).items()}
    found = {}
    if default := config.lora_path:
        paths["adapter"] = default
        if config.tokenizer == default:
            files = (Path(default, name) for name in _SIDE_FILES + _VOCABULARIES)
            found = {
                f"adapter's {path.name}": digest_file(path) for path in files if path.is_file()
            }
    for label, path in paths.items():
        with naming_adapter(path):
            found[label] = AdapterFiles.find(path, config.download_dir).digest()
    return found


def describe_settings(config: EngineConfig, sampling: Mapping[str, Any]) -> dict[str, Any]:
    """Newer settings are left out at their defaults, so that older jobs still match."""
    defaults = _settings(EngineConfig(), {})
    declared = settings_of(EngineConfig) | settings_of(SamplingParams)
    return {
        name: value
        for name, value in _settings(config, sampling).items()
        if declared[name].always_stored or value != defaults[name]
    }


def digest_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def differences(stored: Fingerprint, current: Fingerprint) -> dict[str, str]:
    """The name of each thing that has changed, with a message that describes the change."""
    found = {}
    for part in current:
        defaults = _settings(EngineConfig(), {}) if part == "settings" else {}
        before, now = defaults | stored[part], defaults | current[part]
        for name in sorted(before.keys() | now.keys()):
            if (old := before.get(name)) == (new := now.get(name)):
                continue
            if part == "model" or name == "content":
                found[name] = f"the {part}'s {name} changed"
            else:
                found[name] = f"{name} was {brief(old)}, and is now {brief(new)}"
    return found


def _settings(config: EngineConfig, sampling: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that can change results, as a later run will read them back from JSON."""
    kept: dict[str, Any] = {}
    for record in (config, SamplingParams(**sampling)):
        kept |= values_where(record, lambda each: each.changes_results)
    return json.loads(json.dumps(kept))


def _tensors(source: Source, digest: Callable[[IO[bytes], int, int], str]) -> dict[str, Any]:
    tensors = {}
    # The reader fetches the files, and checks their headers.
    for path in sorted(set(SafetensorsReader(source).files.values())):
        with path.open("rb", buffering=_WINDOW_BYTES) as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            base = file.tell()
            for name, tensor in header.items():
                start, end = (base + offset for offset in tensor["data_offsets"])
                tensors[name] = tensor["dtype"], tensor["shape"], digest(file, start, end)
    return tensors


def _digest_whole(file: IO[bytes], start: int, end: int) -> str:
    """Reads every byte, since fine-tuning may change only a few rows, as for new tokens."""
    digest = xxhash.xxh3_64()
    file.seek(start)
    for at in range(start, end, _CHUNK_BYTES):
        digest.update(file.read(min(_CHUNK_BYTES, end - at)))
    return digest.hexdigest()


def _digest_windows(file: IO[bytes], start: int, end: int) -> str:
    """Reads windows spread evenly from the first byte to the last. They cover a small tensor."""
    digest, size = xxhash.xxh3_64(), min(_WINDOW_BYTES, end - start)
    for window in range(_WINDOWS):
        file.seek(start + (end - start - size) * window // (_WINDOWS - 1))
        digest.update(file.read(size))
    return digest.hexdigest()
