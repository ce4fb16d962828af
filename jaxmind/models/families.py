"""Reads a config.json into a ModelSpec, by the function of its family.

Each family gives transformers' defaults to the keys that are absent.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from jaxmind.layers.formats import read_format
from jaxmind.models.deepseek import deepseek_v3, glm4_moe, glm4_moe_lite
from jaxmind.models.gemma3 import gemma3_text
from jaxmind.models.gemma4 import gemma4_text, gemma4_unified_text
from jaxmind.models.gpt_oss import gpt_oss
from jaxmind.models.hf_config import HFConfig
from jaxmind.models.llama import llama
from jaxmind.models.llama_variants import internlm2, olmo3, phi3, smollm3
from jaxmind.models.mistral import ministral3, mistral, mixtral
from jaxmind.models.multimodal import TEXT_TYPES, text_config, towers
from jaxmind.models.qwen import qwen2, qwen2_moe, qwen3, qwen3_moe
from jaxmind.models.qwen3_5 import qwen3_5_moe_text, qwen3_5_text
from jaxmind.models.spec import ModelSpec

_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "model_max_length"),
    *("seq_length", "seq_len", "max_seq_len", "max_seq_length", "max_sequence_length"),
)
_GEMMA4 = "gemma4_text", "gemma4_unified_text"

# By model_type.
FAMILIES: dict[str, Callable[[HFConfig], ModelSpec]] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "internlm2": internlm2,
    "ministral": mistral,
    "mixtral": mixtral,
    "qwen2_moe": qwen2_moe,
    "qwen3_moe": qwen3_moe,
    "qwen3_5_text": qwen3_5_text,
    "qwen3_5_moe_text": qwen3_5_moe_text,
    "gemma3_text": gemma3_text,
    "gemma4_text": gemma4_text,
    "gemma4_unified_text": gemma4_unified_text,
    "phi3": phi3,
    "smollm3": smollm3,
    "olmo3": olmo3,
    "ministral3": ministral3,
    "glm4_moe": glm4_moe,
    "gpt_oss": gpt_oss,
    "glm4_moe_lite": glm4_moe_lite,
    "deepseek_v3": deepseek_v3,
}


def read_spec(config: Mapping[str, Any]) -> ModelSpec:
    config = text_config(config)
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        why = " (it is multimodal)" if "text_config" in config else ""
        raise ValueError(
            f"model_type {family!r} is not supported{why}; jaxmind has {', '.join(FAMILIES)}, "
            f"and the text models of {', '.join(TEXT_TYPES)}"
        )
    _refuse_other_networks(HFConfig(config))
    weight_format = read_format(config.get("quantization_config"))
    spec = FAMILIES[family](HFConfig(config))
    if weight_format.experts_only and not spec.has_experts:
        raise ValueError(f"{weight_format} quantizes only experts, and this {family} has none")
    return replace(spec, weight_format=weight_format, towers=towers(config))


def overflows_float16(config: Mapping[str, Any]) -> bool:
    """Whether the family's activations outgrow float16, whatever type its weights are saved in."""
    return config.get("model_type") in ("gemma3_text", *_GEMMA4)


def default_context(config: Mapping[str, Any]) -> int:
    """The scaled length if RoPE is scaled, and otherwise the shortest that the config names."""
    spec, hf = read_spec(config), HFConfig(config)
    if spec.max_len > spec.trained_len:
        return spec.max_len
    return min((hf.size(key) for key in _LENGTH_KEYS if hf.get(key)), default=2048)


def _refuse_other_networks(hf: HFConfig) -> None:
    """transformers obeys these keys in every family."""
    if not hf.flag("is_causal", True):
        raise ValueError(
            "config.json's is_causal=False asks for bidirectional attention, which is not "
            "supported: use a causal model"
        )
    if hf.get("per_layer_config") and hf["model_type"] not in _GEMMA4:
        raise ValueError(
            "config.json's per_layer_config gives layers settings of their own, which is not "
            "supported: use a model whose layers share theirs"
        )
