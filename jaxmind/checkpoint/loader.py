"""Fills a decoder with weights. The host holds one parameter, or one converted layer, at a time,
and each device receives only its own shard, unless it quantizes the weights. A model that spans
processes reads its matrices through `own_shards.py`."""

import math

import jax
import numpy as np
from tqdm import tqdm

from jaxmind.checkpoint.converted import MANIFEST, ConvertedCheckpoint, is_converted
from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.checkpoint.hugging_face import HuggingFaceCheckpoint
from jaxmind.checkpoint.own_shards import load_own_shards
from jaxmind.checkpoint.rules import ShardLayouts
from jaxmind.checkpoint.siblings import explain_unused, orbax_markers
from jaxmind.checkpoint.source import Source
from jaxmind.checkpoint.weight_files import WeightFiles
from jaxmind.layers.formats.base import DeviceWeight, OnlineFormat, WeightFormat
from jaxmind.layers.formats.dense import DenseArray, DenseWeight
from jaxmind.layers.sharding import Placement, fill_param, upload, zeros_like
from jaxmind.models.decoder import Decoder
from jaxmind.models.mtp import WITHOUT_MTP
from jaxmind.models.spec import ModelSpec

_PIECE_SIZE = 2**26  # How many weights the devices quantize at once.


def open_checkpoint(source: Source, spec: ModelSpec) -> ConvertedCheckpoint | HuggingFaceCheckpoint:
    if is_converted(source):
        return ConvertedCheckpoint(source, spec)
    checkpoint = HuggingFaceCheckpoint(source, spec)
    if spec.mtp and not checkpoint.spec.mtp:
        raise ValueError(
            f"{source.name} has no MTP head (mtp.* tensors, which transformers drops when it "
            f"saves): {WITHOUT_MTP}"
        )
    return checkpoint


def explain_siblings(source: Source) -> None:
    """Says which adapters and weights `open_checkpoint` passes over."""
    if is_converted(source):
        explain_unused(source, [MANIFEST, *orbax_markers(source)])
    else:
        explain_unused(source, WeightFiles(source).names)


def load_decoder(source: Source, spec: ModelSpec, placement: Placement) -> Decoder:
    checkpoint = open_checkpoint(source, spec)
    quantizes = spec.weight_format.quantizes_at_load
    model = (declared_decoder if quantizes else Decoder)(checkpoint.spec, placement)
    layouts = ShardLayouts(model)
    for path in tqdm(checkpoint.paths, "Loading weights", unit="tensor", leave=False, delay=0.3):
        if len(placement.processes) > 1 and load_own_shards(checkpoint, model, path, layouts[path]):
            continue
        weight, target = checkpoint.read(path).rearrange(layouts[path]), model.module(path)
        if not isinstance(target, DeviceWeight):
            fill_param(target, weight.dequantize())
        elif isinstance(weight, DenseArray) and not isinstance(target, DenseWeight):
            model.set_weight(path, _quantized(weight.array, target, spec.weight_format))
        else:
            model.set_weight(path, weight.to_device(target.matrix))
    return model


def _quantized(
    dense: np.ndarray, abstract: DeviceWeight, weight_format: WeightFormat
) -> DeviceWeight:
    """In pieces, since a whole dense matrix would leave a large hole among the weights."""
    assert isinstance(weight_format, OnlineFormat)
    weight, placement = zeros_like(abstract), abstract.matrix.placement
    missing_columns = abstract.matrix.shape[1] - dense.shape[1]
    # Pieces are of one size, so that they share a compiled program. The last may overlap.
    rows = math.ceil(len(dense) / math.ceil(dense.size / _PIECE_SIZE))
    for start in (*range(0, len(dense) - rows, rows), len(dense) - rows):
        piece = dense[start : start + rows].astype(placement.dtype, copy=False)
        if missing_columns:
            piece = np.pad(piece, ((0, 0), (0, missing_columns)))
        indexes = np.arange(start, start + rows, dtype=np.int32)
        weight_format.write_rows(weight, indexes, upload(piece, placement.sharding()))
        jax.block_until_ready(weight)  # Or pieces would pile up in the queue.
    return weight
