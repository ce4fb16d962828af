"""A Llama as a trainer would write it, with each layer rematerialised. It shares no code with
jaxmind, and is the yardstick for the memory that a gradient takes."""

import jax
import jax.numpy as jnp


def llama_shapes(config, dtype):
    hidden, width, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (q, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, q),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    table = config["vocab_size"], hidden
    shapes = {"model.embed_tokens": table, "model.norm": (hidden,), "lm_head": table}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}


def plain_logprobs(config, params, tokens):
    (seqs, length), dim = tokens[:, 1:].shape, config["head_dim"]
    theta = config["rope_parameters"]["rope_theta"]
    angles = (jnp.arange(length)[:, None] * theta ** -(jnp.arange(0, dim, 2) / dim))[:, None]

    def norm(x, scale):
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return wide.astype(x.dtype) * scale

    def rotate(x):
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    @jax.checkpoint
    def layer(x, own):
        def linear(x, name):
            return x @ own[f"{name}_proj.weight"].T

        y = norm(x, own["input_layernorm.weight"])
        q, k, v = (linear(y, f"self_attn.{n}").reshape(seqs, length, -1, dim) for n in "qkv")
        y = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += linear(y.reshape(seqs, length, -1), "self_attn.o")
        y = norm(x, own["post_attention_layernorm.weight"])
        return x + linear(jax.nn.silu(linear(y, "mlp.gate")) * linear(y, "mlp.up"), "mlp.down")

    x = params["model.embed_tokens.weight"][tokens[:, :-1]]
    for index in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{index}."
        x = layer(x, {n.removeprefix(prefix): w for n, w in params.items() if n.startswith(prefix)})
    logits = norm(x, params["model.norm.weight"]) @ params["lm_head.weight"].T
    logprobs = jax.nn.log_softmax(logits.astype(jnp.float32))
    return jnp.take_along_axis(logprobs, tokens[:, 1:, None], axis=2)[..., 0]
