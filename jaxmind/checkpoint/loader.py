"""Fills a decoder with weights. The host holds one parameter, or one converted layer, at a time,
and each device receives only its own shard."""

import jax
from tqdm import tqdm

from jaxmind.checkpoint.converted import MANIFEST, ConvertedCheckpoint, is_converted
from jaxmind.checkpoint.hugging_face import HuggingFaceCheckpoint
from jaxmind.checkpoint.rules import ShardLayouts, paths_to_quantize
from jaxmind.checkpoint.siblings import explain_unused, orbax_markers
from jaxmind.checkpoint.source import Source
from jaxmind.checkpoint.weight_files import WeightFiles
from jaxmind.layers.formats.base import DeviceWeight, OnlineFormat
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.sharding import Placement, fill_param
from jaxmind.models.decoder import Decoder
from jaxmind.models.spec import ModelSpec


def open_checkpoint(source: Source, spec: ModelSpec) -> ConvertedCheckpoint | HuggingFaceCheckpoint:
    return (ConvertedCheckpoint if is_converted(source) else HuggingFaceCheckpoint)(source, spec)


def explain_siblings(source: Source) -> None:
    """Says which adapters and weights `open_checkpoint` passes over."""
    if is_converted(source):
        explain_unused(source, [MANIFEST, *orbax_markers(source)])
    else:
        explain_unused(source, WeightFiles(source).names)


def load_decoder(source: Source, spec: ModelSpec, placement: Placement) -> Decoder:
    checkpoint = open_checkpoint(source, spec)
    model = Decoder(checkpoint.spec, placement)
    layouts = ShardLayouts(model)
    to_quantize = paths_to_quantize(spec) if spec.weight_format.quantizes_at_load else set()
    for path in tqdm(checkpoint.paths, "Loading weights", unit="tensor", leave=False, delay=0.3):
        weight, target = checkpoint.read(path).rearrange(layouts[path]), model.module(path)
        if isinstance(target, DeviceWeight):
            model.set_weight(path, weight.to_device(target.matrix))
        else:
            fill_param(target, weight.dequantize())
        if path in to_quantize:
            _quantize(model, path)
    return model


def _quantize(model: Decoder, path: str) -> None:
    weight, weight_format = model.module(path), model.spec.weight_format
    if isinstance(weight, DenseWeight) and isinstance(weight_format, OnlineFormat):
        quantized = weight_format.quantize_on_device(weight.matrix, weight.array.get_value())
        # The wait keeps dense matrices from piling up on the devices.
        model.set_weight(path, jax.block_until_ready(quantized))
