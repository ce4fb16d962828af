"""Tiny multimodal checkpoints. transformers' whole model, given text alone, is the reference."""

import json

from tests.support.checkpoints import GEMMA3, MINISTRAL3, QWEN3_5, QWEN3_5_MOE, SHAPE, Checkpoint

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_LLAVA_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "num_position_embeddings": 4}
# For each model_type: the text model, the vision tower, and the top level's settings.
MULTIMODAL = {
    "gemma3": (
        (GEMMA3[0], GEMMA3[1] | {"final_logit_softcapping": None}),
        _LLAVA_TOWER,
        {"mm_tokens_per_image": 4},
    ),
    "mistral3": (MINISTRAL3, _LLAVA_TOWER, {"tie_word_embeddings": False}),
    "qwen3_5": (QWEN3_5, _QWEN_TOWER, {"tie_word_embeddings": True}),
    "qwen3_5_moe": (QWEN3_5_MOE, _QWEN_TOWER, {}),
}


def save_multimodal(folder, model_type, tiny):
    """Around the weights of a text-only checkpoint."""
    import transformers

    (family, changes), tower, outer = MULTIMODAL[model_type]
    text = json.loads(json.dumps(SHAPE | changes | {"model_type": family}))
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(tower), **outer
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    source = tiny(family, **changes).model
    model.lm_head.load_state_dict(source.lm_head.state_dict())
    model.model.language_model.load_state_dict(source.model.state_dict())
    model.save_pretrained(folder)
    return Checkpoint(folder, model)
