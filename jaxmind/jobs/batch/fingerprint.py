"""What decides a job's results: its model, input and settings, by content alone.

Stored jobs are compared with these values, so computing one differently needs a new format version.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import xxhash

from jaxmind.checkpoint.converted import MANIFEST, is_converted
from jaxmind.checkpoint.safetensors_reader import SafetensorsReader
from jaxmind.checkpoint.source import INDEX, Source
from jaxmind.config import EngineConfig
from jaxmind.sampling_params import SamplingParams
from jaxmind.validation import brief

Fingerprint = dict[str, dict[str, Any]]

# These change at most the rounding, or show in the model's own fingerprint. A setting that is
# added later counts as changing results until it is listed here.
FREE_SETTINGS = frozenset(
    {"gpu_memory_utilization", "num_kvcache_blocks", "kvcache_memory_fraction"}
    | {"kvcache_block_size", "enable_prefix_caching", "max_num_batched_tokens", "max_num_seqs"}
    | {"num_tokens_per_iter", "max_prefill_iters", "decode_burst", "async_scheduling"}
    | {"tensor_parallel_size", "data_parallel_size", "devices", "kernel_backend", "enforce_eager"}
    | {"revision", "download_dir", "load_format"}
)
_SIDE_FILES = (
    *("config.json", "generation_config.json", "quantize_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt"),
)
_WINDOWS, _WINDOW_BYTES = 16, 4096  # Of each tensor: 19 MB in all for an 8B Llama.


def describe_model(source: Source, config: EngineConfig) -> dict[str, str]:
    paths = [source.folder / name for name in _SIDE_FILES]
    files = {path.name: digest_file(path) for path in paths if path.is_file()}
    if config.load_format == "dummy":
        return files | {"weights": "dummy"}
    tensors = source.read_json(MANIFEST).get("digests") if is_converted(source) else _sample(source)
    return files | {
        "weights": xxhash.xxh3_128_hexdigest(json.dumps(tensors, sort_keys=True).encode())
    }


def describe_settings(config: EngineConfig, sampling: Mapping[str, Any]) -> dict[str, Any]:
    settings = asdict(config) | asdict(SamplingParams(**sampling))
    kept = {name: value for name, value in settings.items() if name not in FREE_SETTINGS}
    return json.loads(json.dumps(kept))  # As a later run will read them.


def digest_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def differences(stored: Fingerprint, current: Fingerprint) -> Iterator[str]:
    # A setting that did not exist when the job began was, in effect, at its default.
    defaults = {"settings": describe_settings(EngineConfig(), {})}
    for part, now in current.items():
        before = defaults.get(part, {}) | stored.get(part, {})
        for name in sorted(before.keys() | now.keys()):
            if (old := before.get(name)) == (new := now.get(name)):
                continue
            if part == "model" or name == "content":
                yield f"the {part}'s {name} changed"
            else:
                yield f"{name} was {brief(old)}, and is now {brief(new)}"


def _sample(source: Source) -> dict[str, Any]:
    """Some of every tensor, since fine-tuning may change only a few of them."""
    SafetensorsReader(source)  # Fetches the files, and checks their headers.
    if index := source.read_json(INDEX, optional=True):
        paths = [source.folder / name for name in sorted(set(index["weight_map"].values()))]
    else:
        paths = [*source.folder.glob("model.safetensors")]
    tensors = {}
    for path in paths or sorted(source.folder.glob("[!.]*.safetensors")):
        with path.open("rb", buffering=_WINDOW_BYTES) as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            base = file.tell()
            for name, tensor in header.items():
                start, end = (base + offset for offset in tensor["data_offsets"])
                tensors[name] = tensor["dtype"], tensor["shape"], _digest_windows(file, start, end)
    return tensors


def _digest_windows(file: IO[bytes], start: int, end: int) -> str:
    """Evenly spread from the first byte to the last, and so all of a small tensor."""
    digest, size = xxhash.xxh3_64(), min(_WINDOW_BYTES, end - start)
    for window in range(_WINDOWS):
        file.seek(start + (end - start - size) * window // (_WINDOWS - 1))
        digest.update(file.read(size))
    return digest.hexdigest()
