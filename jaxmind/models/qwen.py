"""Qwen2 and Qwen3, with experts and without."""

import operator
from collections.abc import Callable
from dataclasses import replace

from jaxmind.layers.experts import ExpertsSpec
from jaxmind.layers.mlp import GatedMLPSpec
from jaxmind.models.hf_config import HFConfig
from jaxmind.models.llama import NO_LAYER_TYPES, llama, read_expert_counts, with_windows
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import check_ids, check_int

_QWEN2_MOE_DEFAULTS = {
    "num_key_value_heads": 16,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
}
_QWEN3_MOE_DEFAULTS = {
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def qwen2(hf: HFConfig) -> ModelSpec:
    """Llama with biases on Q, K and V."""
    return _qwen(hf).with_mixers(qkv_bias=True, out_bias=False)


def qwen3(hf: HFConfig) -> ModelSpec:
    """Llama with normalised queries and keys."""
    return _qwen(HFConfig({"head_dim": 128, **hf})).with_mixers(qk_norm=True)


def qwen2_moe(hf: HFConfig) -> ModelSpec:
    """Qwen2 with experts, and one more that every token uses."""
    hf = HFConfig(_QWEN2_MOE_DEFAULTS | hf)
    spec = _qwen(hf, lambda layer, limit: layer < limit and layer % 2 == 0)
    spec = spec.with_mixers(qkv_bias=hf.flag("qkv_bias", True), out_bias=False)
    shared = GatedMLPSpec(hf.size("shared_expert_intermediate_size", 5632))
    return _with_experts(spec, hf, shared)


def qwen3_moe(hf: HFConfig) -> ModelSpec:
    """Qwen3 with experts."""
    hf = HFConfig(_QWEN3_MOE_DEFAULTS | hf | NO_LAYER_TYPES)
    spec = _qwen(hf, lambda *_: True)
    return _with_experts(spec.with_mixers(qk_norm=True), hf)


def _qwen(hf: HFConfig, slides: Callable[[int, int], bool] = operator.ge) -> ModelSpec:
    """A Qwen's window applies only if it is switched on. `slides` takes a layer and
    max_window_layers."""
    spec = llama(HFConfig({"max_position_embeddings": 32768, **hf}))
    if not hf.flag("use_sliding_window"):
        return spec
    first = check_int("max_window_layers", hf.get("max_window_layers", 28))
    return with_windows(spec, hf, lambda layer: slides(layer, first))


def _with_experts(spec: ModelSpec, hf: HFConfig, shared: GatedMLPSpec | None = None) -> ModelSpec:
    width, normalised = hf.size("moe_intermediate_size"), hf.flag("norm_topk_prob")
    experts = ExpertsSpec(*read_expert_counts(hf), width, normalised, shared)
    dense_layers = check_ids("config.json's mlp_only_layers", hf.get("mlp_only_layers"))
    step = hf.size("decoder_sparse_step", 1)
    return spec.with_layers(
        layer if i in dense_layers or (i + 1) % step else replace(layer, mlp=experts)
        for i, layer in enumerate(spec.layers)
    )
