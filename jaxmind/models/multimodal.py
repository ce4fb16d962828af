"""The text model inside a multimodal checkpoint: its config, and the names of its tensors."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxmind.validation import brief, check_choice

# For each multimodal model_type, those of its text model. The first is the default.
TEXT_TYPES = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "gemma4_unified": ("gemma4_unified_text",),
    "mistral3": ("mistral", "ministral", "ministral3"),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
}
_LLAVA_TOWERS = "vision_tower", "multi_modal_projector"
_GEMMA4_TYPES = "gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"
_GEMMA4_TOWERS = "vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio"
_QWEN_TOWERS = "visual", "mtp"
# The modules that may lie beside the text model. A text-only fine-tune often still has them.
_TOWERS = {
    **dict.fromkeys(("gemma3", "gemma3_text", "mistral3"), _LLAVA_TOWERS),
    **dict.fromkeys(_GEMMA4_TYPES, _GEMMA4_TOWERS),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), _QWEN_TOWERS),
}
_OUTER_TYPE = "multimodal_model_type"  # Our own key, for the model_type around a text_config.
TIES_MISSING_HEAD = "ties_missing_head"  # Our own too.
# These describe the whole checkpoint, so the top level wins.
_OUTER_KEYS = (
    *("architectures", "tie_word_embeddings", "transformers_weights"),
    *("quantization_config", "compression_config"),
)
# The keys under which a quantization_config names the layers that it leaves dense.
_DENSE_LAYER_KEYS = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
# transformers has had the text model at `language_model.model`, and now has it at
# `model.language_model`. Some releases repeat `language_model` when they save.
_TEXT_PREFIX = re.compile(r"(model\.)?(language_model\.)+(model\.)?")
_HEAD = "lm_head"


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config as a text-only checkpoint would have it. Other configs are only copied."""
    outer_type = config.get("model_type")
    if not isinstance(outer_type, str) or outer_type not in TEXT_TYPES:
        return dict(config)
    choices = TEXT_TYPES[outer_type]
    if not isinstance(nested := config.get("text_config"), Mapping):
        raise ValueError(
            f"config.json's text_config={brief(nested)} is invalid: a {outer_type} model keeps its "
            f"settings there. If they are at the top level, set model_type to {choices[0]!r}"
        )
    text = {**nested, _OUTER_TYPE: outer_type}
    if text.get("model_type") in (None, outer_type):
        text["model_type"] = choices[0]
    check_choice("config.json's text_config.model_type", text["model_type"], choices)
    text |= {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}
    # Mistral3Config ties by default, and saves that, but most of its models have their own head.
    is_default = config.get("tie_word_embeddings") in (None, True)
    if outer_type == "mistral3" and is_default and not nested.get("tie_word_embeddings"):
        text |= {"tie_word_embeddings": False, TIES_MISSING_HEAD: True}
    if dtype := config.get("dtype") or config.get("torch_dtype"):
        text["dtype"] = dtype
    if eos_ids := [*_as_list(config.get("eos_token_id")), *_as_list(nested.get("eos_token_id"))]:
        text["eos_token_id"] = eos_ids
    if isinstance(quantization := text.get("quantization_config"), Mapping):
        text["quantization_config"] = _with_usual_names(quantization)
    return text


def is_multimodal(config: Mapping[str, Any]) -> bool:
    """Whether this is a multimodal checkpoint's config, or the `text_config` made from one."""
    return _OUTER_TYPE in text_config(config)


def towers(config: Mapping[str, Any]) -> tuple[str, ...]:
    """The modules that a checkpoint may have beside the text model, and that text does not use."""
    return _TOWERS.get(str(config.get(_OUTER_TYPE) or config.get("model_type")), ())


def is_in_tower(name: str, modules: Collection[str]) -> bool:
    return bool(modules) and usual_name(name).removeprefix("model.").partition(".")[0] in modules


def usual_name(name: str) -> str:
    """What a text-only checkpoint calls this tensor."""
    if not (prefix := _TEXT_PREFIX.match(name)):
        return name
    rest = name[prefix.end() :]
    return rest if rest.startswith(_HEAD) else f"model.{rest}"


def stored_namer(names: Collection[str]) -> Callable[[str], str]:
    """The inverse of `usual_name`, for a checkpoint that has these tensors."""
    body, head = "model.", ""
    for prefix in filter(None, map(_TEXT_PREFIX.match, names)):
        if prefix.string.startswith(_HEAD, prefix.end()):
            head = prefix[0]
        else:
            body = prefix[0]
    return lambda name: head + name if name.startswith(_HEAD) else body + name.partition(".")[2]


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _with_usual_names(quantization: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {
        key: [usual_name(layer) if isinstance(layer, str) else layer for layer in layers]
        for key in _DENSE_LAYER_KEYS
        if isinstance(layers := quantization.get(key), list)
    }
    return {**quantization, **renamed}
