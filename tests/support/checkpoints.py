"""Tiny random checkpoints, written by transformers, which is also the reference for them."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from jaxmind._package import CONFIGS
from jaxmind.models.families import read_spec
from jaxmind.models.hf_config import as_dict

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 331
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 77,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
# Changes to SHAPE that let the Hopper kernels run.
GPU_SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 1024,
    "use_sliding_window": True,
    "sliding_window": 100,
    "max_window_layers": 1,
    "spread": 0.05,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 21}
# Families that have more than Llama's parts: their names, and changes to SHAPE.
QWEN3_MOE = "qwen3_moe", EXPERTS | {"norm_topk_prob": True}
QWEN2_MOE = (
    "qwen2_moe",
    EXPERTS
    | {
        "shared_expert_intermediate_size": 35,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "use_sliding_window": True,
        "sliding_window": 20,
    },
)
MIXTRAL = "mixtral", {"num_local_experts": 4, "sliding_window": 30}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
QWEN3_5 = "qwen3_5_text", HYBRID
QWEN3_5_MOE = "qwen3_5_moe_text", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 35}
GEMMA3 = (
    "gemma3_text",
    {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"],
        "sliding_window": 11,
        "query_pre_attn_scalar": 24,
        "final_logit_softcapping": 9.0,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
)
_GEMMA4 = {
    "num_attention_heads": 4,
    "global_head_dim": 32,
    "sliding_window": 11,
    "final_logit_softcapping": 9.0,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 500.0,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
# As in the E sizes, the sliding layers' KV is the narrower.
GEMMA4_E = (
    "gemma4_text",
    _GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 12,
        "vocab_size_per_layer_input": VOCAB + 2,
    },
)
# As in the larger sizes, the global layers' KV is the narrower, unless tp repeats its one head.
_GEMMA4_LARGE = _GEMMA4 | {
    "num_hidden_layers": 3,
    "layer_types": [_FULL, _SLIDING, _FULL],
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
}
GEMMA4_UNIFIED = "gemma4_unified_text", _GEMMA4_LARGE | {"attention_bias": True}
GEMMA4_DENSE = "gemma4_text", _GEMMA4_LARGE | {"hidden_size_per_layer_input": 0}
GEMMA4_MOE = (
    "gemma4_text",
    GEMMA4_DENSE[1]
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 21},
)
# No published size has all of these at once.
GEMMA4_ALL = "gemma4_text", GEMMA4_MOE[1] | GEMMA4_E[1]
PHI3 = (
    "phi3",
    {
        "hidden_size": 192,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 96,
        "original_max_position_embeddings": 44,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.75,
            "short_factor": [1 + i / 30 for i in range(36)],
            "long_factor": [2 + i / 3 for i in range(36)],
        },
        "spread": 0.1,
    },
)
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16}
SMOLLM3 = "smollm3", {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 21}
OLMO3 = (
    "olmo3",
    {
        "attention_bias": True,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 11,
        "rope_parameters": {
            "full_attention": YARN | {"rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
)
MINISTRAL3 = (
    "ministral3",
    {"rope_parameters": YARN | {"rope_theta": 500.0, "llama_4_scaling_beta": 0.4}},
)
GLM4_MOE = (
    "glm4_moe",
    {
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 9,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 21,
        "n_shared_experts": 2,
    },
)
GPT_OSS = (
    "gpt_oss",
    {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 21,
        "sliding_window": 11,
        "rope_parameters": YARN | {"rope_theta": 500.0, "truncate": False},
    },
)
# Factors on gpt-oss's random tensors, so that its sinks matter and its activations reach the clamp.
_GPT_OSS_GAINS = {"sinks": 10, "gate_up_proj_bias": 25, "experts.down_proj": 0.1}
LATENT = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "first_k_dense_replace": 1,
    **{key: value for key, value in GLM4_MOE[1].items() if key != "use_qk_norm"},
}
DEEPSEEK_V3 = (
    "deepseek_v3",
    LATENT
    | {
        "q_lora_rank": 20,
        "v_head_dim": 12,
        "rope_parameters": YARN | {"rope_theta": 500.0, "mscale": 0.7, "mscale_all_dim": 1.3},
    },
)
MOONLIGHT = "deepseek_v3", LATENT | {"q_lora_rank": None, "v_head_dim": 10, "attention_bias": False}
GLM4_MOE_LITE = (
    "glm4_moe_lite",
    LATENT
    | {
        "q_lora_rank": 20,
        "v_head_dim": 22,
        "rope_interleave": False,
        "mlp_layer_types": ["sparse", "dense"],
        "rms_norm_eps": 1e-2,  # The latents' norms must not use it.
    },
)
# One bucket of each kind, so that an engine compiles three small programs.
SMALL = {
    "max_num_batched_tokens": 16,
    "max_num_seqs": 4,
    "max_model_len": 128,
    "kvcache_block_size": 16,
    "num_kvcache_blocks": 32,
}
_GREEDY = WeakKeyDictionary()


@dataclass
class Checkpoint:
    folder: Path
    model: object

    def logits(self, tokens):
        import torch

        with torch.no_grad():
            return self.model(torch.tensor([tokens])).logits[0].double().numpy()

    def hidden(self, tokens):
        import torch

        with torch.no_grad():
            return self.model.model(torch.tensor([tokens])).last_hidden_state[0].numpy()

    def patched_logits(self, tokens, input_embeds):
        """`patches` maps a position to the rows that replace the embeddings from there on."""
        import torch

        with torch.no_grad():
            embedded = self.model.get_input_embeddings()(torch.tensor([tokens]))
            for start, rows in input_embeds.items():
                embedded[0, start : start + len(rows)] = torch.tensor(rows)
            return self.model(inputs_embeds=embedded).logits[0].numpy()

    def logprobs(self, tokens):
        logits = self.logits(tokens)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def greedy(self, prompt, count, **options):
        """Many tests ask one model for the same tokens."""
        known, key = _GREEDY.setdefault(self.model, {}), repr((list(prompt), count, options))
        if key not in known or any(map(callable, options.values())):
            known[key] = self._generate(prompt, count, **options)
        return list(known[key])

    def _generate(self, prompt, count, **options):
        import torch

        ids = torch.tensor([prompt])
        out = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            **options,
        )
        return out[0, len(prompt) :].tolist()

    @property
    def config(self):
        return json.loads((self.folder / "config.json").read_text())

    def params(self):
        """As transformers holds them in memory, with a tied head once."""
        import jax.numpy as jnp

        tensors = dict(self.model.named_parameters()) | router_biases(self.model)
        tensors |= layer_scalars(self.model)
        return {name: jnp.array(x.detach().numpy()) for name, x in tensors.items()}

    def copy(self, folder, *, drop=(), **changes):
        """The same weights in another folder, under an edited config.json."""
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text()) | changes
        kept = {key: value for key, value in config.items() if key not in drop}
        (folder / "config.json").write_text(json.dumps(kept))
        return folder


def save_random(folder, family, spread=0.2, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(SHAPE | changes)))
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    # The default initialisation leaves biases at 0 and norms at 1, which would hide mistakes.
    for name, weight in model.named_parameters():
        norm = "norm" in name or name.endswith("scale")
        is_offset = family.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name
        weight.data.normal_(norm and not is_offset, 0.2 if norm else spread)
        if name.endswith(
            "A_log"
        ):  # Some heads remember for hundreds of tokens, as trained ones do.
            weight.data += torch.linspace(-6, 0, len(weight))
        if family == "gpt_oss":
            weight.data *= next((x for end, x in _GPT_OSS_GAINS.items() if name.endswith(end)), 1)
        # Gemma 4 does not scale its scores, so K's norm has to, or every softmax is one-hot.
        if family.startswith("gemma4") and "k_norm" in name:
            weight.data *= len(weight) ** -0.5
    for bias in router_biases(model).values():
        bias.normal_(3, 0.2)
    for scalar in layer_scalars(model).values():
        scalar.uniform_(0.4, 0.9)
    model.save_pretrained(folder)
    return Checkpoint(folder, model)


def router_biases(model):
    """transformers holds them as buffers, since no gradient reaches them."""
    return {name: x for name, x in model.named_buffers() if name.endswith("correction_bias")}


def layer_scalars(model):
    """Buffers too."""
    return {name: x for name, x in model.named_buffers() if name.endswith("layer_scalar")}


def shipped_config(shape):
    return json.loads((CONFIGS / "models" / shape / "config.json").read_text())


def shipped_spec(shape, **changes):
    return read_spec(as_dict(shipped_config(shape)) | changes)


def random_prompts(*lengths, seed=0, vocab=VOCAB):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, vocab, length).tolist() for length in lengths]
