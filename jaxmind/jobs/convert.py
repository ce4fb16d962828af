"""Converts a checkpoint to jaxmind's own format. The result appears whole, or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jaxmind.checkpoint.converted import MANIFEST, is_converted, write_weights
from jaxmind.checkpoint.finding import find_model
from jaxmind.checkpoint.loader import explain_siblings, open_checkpoint
from jaxmind.checkpoint.rules import HEAD, holds_experts, stays_dense, weight_rules
from jaxmind.checkpoint.siblings import ADAPTER_CONFIG, is_weights
from jaxmind.checkpoint.source import SMALL_FILES, Source
from jaxmind.config import EngineConfig
from jaxmind.interrupts import uninterrupted
from jaxmind.layers.formats import own_config, read_format
from jaxmind.layers.formats.base import HostWeight
from jaxmind.models.families import read_spec
from jaxmind.models.mtp import with_mtp_head
from jaxmind.models.spec import ModelSpec
from jaxmind.runtime.devices import MAX_FRACTION, start_backend

# They describe the source's weights, and would be wrong about the converted ones.
_NOT_COPIED = (MANIFEST, ADAPTER_CONFIG, "quantize_config.json", "hf_quant_config.json")


def convert(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    config: EngineConfig,
    *,
    quantize: str | None = None,
    group_size: int | None = None,
    keep_mtp: bool = False,
    force: bool = False,
) -> None:
    """`quantize` names a weight format for the matmuls of the decoder layers."""
    if config.quantization:
        raise ValueError("quantization applies when a model loads: give convert quantize instead")
    quantization_config = own_config(quantize, group_size) if quantize else None
    new_format = read_format(quantization_config)
    target = Path(os.path.realpath(Path(out).expanduser()))
    _check_vacant(target, force)
    source, hf_config = find_model(model, config)
    spec = _read_spec(hf_config, keep_mtp)
    if quantize and spec.is_quantized:
        raise ValueError(f"{model} is quantized already: convert it without --quantize")
    if config.trust_remote_code:
        source.fetch(["*.py"])
    explain_siblings(source)
    checkpoint = open_checkpoint(source, spec)
    files = [path for path in source.folder.iterdir() if path.is_file()]  # Links may lead out.
    _refuse_to_overwrite(target, "the model", [source.folder, *files])
    _refuse_to_overwrite(target, "the working folder", [Path.cwd()])
    hf_config["tie_word_embeddings"] = checkpoint.spec.tied_head
    if quantize:
        hf_config["quantization_config"] = quantization_config
        read_spec(hf_config)  # Refuses a format that does not suit the model.
    start_backend(MAX_FRACTION, preallocate=False)

    def is_rounded(path: str) -> bool:
        if new_format.experts_only:
            return holds_experts(path)
        return path != HEAD and not stays_dense(path)

    def weights() -> Iterator[tuple[str, HostWeight]]:
        rules = weight_rules(checkpoint.spec)
        for path in tqdm(checkpoint.paths, "Converting", unit="tensor", leave=False):
            weight = checkpoint.read(path)
            if quantize and rules[path].quantizable and is_rounded(path):
                weight = new_format.quantize(path, weight.dequantize())
            yield path, weight

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        draft = Path(scratch, "new")
        draft.mkdir()
        _copy_small_files(source.folder, draft, code=config.trust_remote_code)
        (draft / "config.json").write_text(json.dumps(hf_config, indent=2) + "\n")
        write_weights(draft, weights())
        written = open_checkpoint(Source(draft), _read_spec(hf_config, keep_mtp))
        for path in tqdm(written.paths, "Checking", unit="tensor", leave=False):
            written.read(path)
        _check_vacant(target, force)
        _swap_in(draft, target, Path(scratch, "old"))


def _read_spec(hf_config: dict[str, Any], keep_mtp: bool) -> ModelSpec:
    spec = read_spec(hf_config)
    return with_mtp_head(spec, hf_config) if keep_mtp else spec


def _check_vacant(target: Path, force: bool) -> None:
    if target.is_symlink():
        raise ValueError(f"{target} is a loop of links: choose another place")
    if not target.exists():
        return
    entries = list(target.iterdir()) if target.is_dir() else [target]
    if entries and not force:
        raise ValueError(f"{target} exists: choose another place, or replace it with --force")
    if any(entry.is_dir() for entry in entries) and not is_converted(Source(target)):
        raise ValueError(f"{target} holds other folders, which even --force does not delete")


def _refuse_to_overwrite(target: Path, name: str, paths: list[Path]) -> None:
    if any(Path(os.path.realpath(path)).is_relative_to(target) for path in paths):
        raise ValueError(f"{target} holds {name}: choose another place")


def _copy_small_files(source: Path, draft: Path, *, code: bool) -> None:
    extra = ["LICENSE*", "NOTICE*", "additional_chat_templates/*.jinja"]
    if code:
        extra.append("*.py")
    for path in (path for pattern in SMALL_FILES + extra for path in source.glob(pattern)):
        if path.is_file() and path.name not in _NOT_COPIED and not is_weights(path.name):
            copy = draft / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _swap_in(draft: Path, target: Path, aside: Path) -> None:
    with uninterrupted():
        if target.exists():
            target.rename(aside)
        try:
            draft.rename(target)
        except OSError:
            if aside.exists():
                aside.rename(target)
            raise
