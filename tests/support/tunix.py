"""Tiny random models of Tunix's, and its own logprobs for them. Needs the extra `tunix`."""

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma4 import model as gemma4
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3p5 import model as qwen3p5
from tunix.rl import common

VOCAB = 264  # More than the tokenizer has, as in real models.
_SIZES = {"embed_dim": 32, "hidden_dim": 48, "num_heads": 4, "head_dim": 16, "num_kv_heads": 2}
_USUAL = _SIZES | {"num_layers": 1, "vocab_size": VOCAB, "rope_theta": 500, "norm_eps": 1e-3}
_GEMMA = _SIZES | {
    "num_embed": VOCAB,
    "sliding_window_size": 5,
    "local_base_frequency": 100,
    "global_base_frequency": 3000,
    "global_scale_factor": 8.0,
    "param_dtype": jnp.float32,
}
_GEMMA4 = _GEMMA | {
    "global_key_size": 32,
    "final_logit_softcap": 9.0,
    "attention_pattern": (gemma4.AttentionType.LOCAL_SLIDING, gemma4.AttentionType.GLOBAL),
}
_BY_WIDTH = gemma3.QueryPreAttentionNormalisation.BY_ONE_OVER_SQRT_EMBED_DIM_DIV_NUM_HEADS
FAMILIES = {
    "llama3": (llama3.Llama3, llama3.ModelConfig(**_USUAL, weight_tying=True)),
    "qwen2": (qwen2.Qwen2, qwen2.ModelConfig(**_USUAL)),
    "qwen3": (qwen3.Qwen3, qwen3.ModelConfig(**_USUAL)),
    "qwen3 with experts": (
        qwen3.Qwen3,
        qwen3.ModelConfig(**_USUAL, use_tied_embedding=True, num_experts=3, num_experts_per_tok=2),
    ),
    "qwen3.5": (
        qwen3p5.Qwen3p5,
        qwen3p5.ModelConfig(
            **_USUAL | {"num_layers": 2},
            full_attention_interval=2,
            partial_rotary_factor=0.5,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
            linear_key_head_dim=8,
            linear_value_head_dim=16,
            linear_conv_kernel_dim=3,
            dtype=jnp.float32,
            param_dtype=jnp.float32,
        ),
    ),
    "gemma3": (gemma3.Gemma3, gemma3.ModelConfig(**_GEMMA, num_layers=6)),
    "gemma3 with fused qkv": (
        gemma3.Gemma3,
        gemma3.ModelConfig(
            **_GEMMA | {"num_kv_heads": 4}, num_layers=1, query_pre_attn_norm=_BY_WIDTH
        ),
    ),
    "gemma4 with shared KV": (
        gemma4.Gemma4,
        gemma4.ModelConfig(
            **_GEMMA4,
            num_layers=4,
            per_layer_input_dim=8,
            frac_shared_layers=0.5,
            override_kv_shared_ffw_hidden=96,
            local_rope_proportion=0.5,
        ),
    ),
    "gemma4 with experts": (
        gemma4.Gemma4,
        gemma4.ModelConfig(
            **_GEMMA4,
            num_layers=2,
            num_global_kv_heads=1,
            k_eq_v_global=True,
            enable_moe=True,
            num_experts=3,
            num_experts_per_tok=2,
            expert_dim=12,
        ),
    ),
}
_RULES = (
    {"module_path": ".*mlp/(gate|up|down)_proj", "rank": 2, "alpha": 3.0},
    {"module_path": r".*attn/\w*(proj|einsum)\w*", "rank": 4, "alpha": 2.0},
)


def grid(fsdp, tp, first=0):
    devices = np.array(jax.devices()[first : first + fsdp * tp])
    return Mesh(devices.reshape(fsdp, tp), ("fsdp", "tp"))


def random_model(family, mesh, *, lora=False, **rule):
    kind, config = FAMILIES[family]

    def build():
        model = kind(config, rngs=nnx.Rngs(0))
        if not lora:
            return model
        provider = qwix.LoraProvider([qwix.LoraRule(**each, **rule) for each in _RULES])
        return qwix.apply_lora_to_model(
            model, provider, rngs=nnx.Rngs(1), **model.get_model_input()
        )

    model = nnx.eval_shape(build)
    nnx.update(model, random_state(nnx.state(model, nnx.Param), mesh, seed=0))
    return model


def random_state(like, mesh, seed):
    """Tunix starts norms, biases, MLPs and adapters from constants, which would hide mistakes."""
    rng = np.random.default_rng(seed)

    def draw(leaf):
        values = rng.normal(0.5 * (leaf.ndim == 1), 0.2, leaf.shape).astype(np.float32)
        axes = ("tp", "fsdp")[: leaf.ndim]
        spec = [
            x if n % mesh.shape[x] == 0 else None for x, n in zip(axes, leaf.shape, strict=False)
        ]
        return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*spec)))

    return jax.tree.map(draw, like)


def trainer_logprobs(model, output, temperature, width):
    """For each completion of a RolloutOutput. A mask, since a random model draws pad tokens too."""
    prompts, lengths = output.left_padded_prompt_tokens, [len(row) for row in output.tokens]
    completions = np.array([np.pad(row, (0, width - len(row))) for row in output.tokens])
    places = np.arange(-prompts.shape[1], width)
    mask = (places >= -output.prompt_lengths[:, None]) & (places < np.array(lengths)[:, None])
    logprobs = common.compute_per_token_logps(
        *nnx.split(model), prompts, completions, 0, 0, temperature=temperature, token_mask=mask
    )
    return [row[:length] for row, length in zip(np.asarray(logprobs), lengths, strict=True)]
