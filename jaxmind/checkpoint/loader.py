"""Fills a decoder with weights. The host holds one parameter, or one converted block, at a time,
and each device receives only its own shard."""

import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

from jaxmind.checkpoint.converted import MANIFEST, ConvertedCheckpoint, is_converted
from jaxmind.checkpoint.hugging_face import HuggingFaceCheckpoint
from jaxmind.checkpoint.int4 import Int4Matrix
from jaxmind.checkpoint.rules import Shape
from jaxmind.checkpoint.shard_layout import ShardLayouts
from jaxmind.checkpoint.siblings import explain_unused, orbax_markers
from jaxmind.checkpoint.source import Source
from jaxmind.checkpoint.weight_files import WeightFiles
from jaxmind.layers.int4_linear import Int4Linear
from jaxmind.layers.sharding import Placement
from jaxmind.models.decoder import Decoder
from jaxmind.models.spec import ModelSpec
from pallas_kernels.int4_matmul import store_codes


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
    model, layouts = Decoder(checkpoint.spec, placement), ShardLayouts(spec, placement)
    for path in tqdm(checkpoint.paths, "Loading weights", unit="tensor", leave=False, delay=0.3):
        module, _, name = path.rpartition(".")
        weight = layouts[path].apply(checkpoint.read(path))
        if isinstance(weight, Int4Matrix):
            layer = model.pack(module, weight.group_size, reordered=weight.order is not None)
            _fill_packed(layer, weight)
        else:
            _fill(getattr(model.module(module), name), weight)
    return model


def _fill_packed(layer: Int4Linear, weight: Int4Matrix) -> None:
    weight = weight.with_group_size(layer.group_size)
    _fill(layer.codes, store_codes(weight.codes, layer.codes.dtype))
    _fill(layer.scales, weight.scales.T)
    _fill(layer.zeros, weight.zeros.T)
    if layer.order is not None and weight.order is not None:
        _fill(layer.order, weight.order)


def _fill(param: nnx.Param, tensor: np.ndarray) -> None:
    abstract = param.get_value()
    whole = _pad_to(tensor.astype(abstract.dtype, copy=False), abstract.shape)
    param.set_value(jax.device_put(whole, abstract.sharding))


def _pad_to(tensor: np.ndarray, shape: Shape) -> np.ndarray:
    if tensor.shape == shape:
        return tensor
    padded = np.zeros(shape, tensor.dtype)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded
