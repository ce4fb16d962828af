"""A made-up family in which no two neighbouring layers are alike, and the same model in NumPy."""

import json
from dataclasses import dataclass, replace

import numpy as np
from safetensors.numpy import save_file

from jaxmind.layers.attention import AttentionSpec
from jaxmind.layers.decoder_layer import LayerSpec
from jaxmind.layers.experts import ExpertsSpec
from jaxmind.layers.mlp import GatedMLPSpec
from jaxmind.layers.norm import NormSpec
from jaxmind.layers.rope import Rope
from jaxmind.models.spec import ModelSpec

VOCAB, HIDDEN, EPS, TOP_K = 331, 48, 1e-6, 2
CONFIG = {"model_type": "mixed_layers"}


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    theta: float
    width: int
    window: int | None = None
    qk_norm: bool = False
    experts: int = 0
    output_gate: bool = False


_FIRST = Layer(6, 2, 16, rotary_dim=16, theta=1e4, width=77)
LAYERS = (
    _FIRST,
    Layer(4, 1, 32, rotary_dim=8, theta=1e6, width=40, qk_norm=True, output_gate=True),
    replace(_FIRST, rotary_dim=12, theta=50.0, width=21, window=9, experts=4),
    Layer(3, 3, 24, rotary_dim=24, theta=300.0, width=30, window=9, qk_norm=True),
    Layer(3, 1, 72, rotary_dim=18, theta=1e4, width=77, window=9, output_gate=True),
    replace(_FIRST, window=9),
)


def family(_hf, layers=LAYERS):
    specs = tuple(
        LayerSpec(
            AttentionSpec(
                Rope(x.rotary_dim, x.theta),
                x.heads,
                x.kv_heads,
                x.head_dim,
                window=x.window,
                qk_norm=x.qk_norm,
                output_gate=x.output_gate,
            ),
            ExpertsSpec(x.experts, TOP_K, x.width, True) if x.experts else GatedMLPSpec(x.width),
        )
        for x in layers
    )
    return ModelSpec(VOCAB, HIDDEN, specs, trained_len=256, max_len=256, norm=NormSpec(EPS))


def random_weights(seed=0):
    shapes = {
        "model.embed_tokens": (VOCAB, HIDDEN),
        "lm_head": (VOCAB, HIDDEN),
        "model.norm": (HIDDEN,),
    }
    for i, x in enumerate(LAYERS):
        own = {
            "input_layernorm": (HIDDEN,),
            "post_attention_layernorm": (HIDDEN,),
            "self_attn.q_proj": ((1 + x.output_gate) * x.heads * x.head_dim, HIDDEN),
            "self_attn.k_proj": (x.kv_heads * x.head_dim, HIDDEN),
            "self_attn.v_proj": (x.kv_heads * x.head_dim, HIDDEN),
            "self_attn.o_proj": (HIDDEN, x.heads * x.head_dim),
        }
        if x.qk_norm:
            own |= {"self_attn.q_norm": (x.head_dim,), "self_attn.k_norm": (x.head_dim,)}
        if x.experts:
            own["mlp.gate"] = x.experts, HIDDEN
        for mlp in [f"mlp.experts.{e}" for e in range(x.experts)] or ["mlp"]:
            own[f"{mlp}.gate_proj"] = own[f"{mlp}.up_proj"] = x.width, HIDDEN
            own[f"{mlp}.down_proj"] = HIDDEN, x.width
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in own.items()}
    rng = np.random.default_rng(seed)
    return {
        f"{name}.weight": rng.normal(1 if "norm" in name else 0, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def save(folder, weights):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(weights, folder / "model.safetensors")
    return folder


def reference_logprobs(weights, tokens):
    """Of every token after each position, in float64 and without a cache."""

    def under(prefix):
        return lambda name: weights[f"{prefix}{name}.weight"].astype(np.float64)

    x = under("model.")("embed_tokens")[tokens]
    for i, layer in enumerate(LAYERS):
        own = f"model.layers.{i}."
        normed = _norm(x, under(own)("input_layernorm"))
        x = x + _attention(layer, under(f"{own}self_attn."), normed)
        normed = _norm(x, under(own)("post_attention_layernorm"))
        if not layer.experts:
            x = x + _mlp(under(f"{own}mlp."), normed)
            continue
        scores = normed @ under(own)("mlp.gate").T
        least = np.sort(scores)[:, -TOP_K, None]
        shares = np.exp(_log_softmax(np.where(scores >= least, scores, -np.inf)))
        for e in range(layer.experts):
            x = x + shares[:, e, None] * _mlp(under(f"{own}mlp.experts.{e}."), normed)
    return _log_softmax(_norm(x, under("model.")("norm")) @ under("")("lm_head").T)


def _attention(layer, weight, x):
    q, k, v = ((x @ weight(f"{n}_proj").T).reshape(len(x), -1, layer.head_dim) for n in "qkv")
    opening = 1
    if layer.output_gate:
        q, opening = q[:, ::2], 1 / (1 + np.exp(-q[:, 1::2]))
    if layer.qk_norm:
        q, k = _norm(q, weight("q_norm")), _norm(k, weight("k_norm"))
    q, k = _rotate(layer, q), _rotate(layer, k)
    k, v = (y.repeat(layer.heads // layer.kv_heads, axis=1) for y in (k, v))
    distance = np.arange(len(x))[:, None] - np.arange(len(x))
    visible = (distance >= 0) & (distance < (layer.window or len(x)))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(layer.head_dim)
    shares = np.exp(_log_softmax(np.where(visible, scores, -np.inf)))
    attended = np.einsum("hqk,khd->qhd", shares, v) * opening
    return attended.reshape(len(x), -1) @ weight("o_proj").T


def _rotate(layer, x):
    """As transformers does: the leading elements rotate, each with the one half a span later."""
    half = layer.rotary_dim // 2
    angles = np.arange(len(x))[:, None, None] * layer.theta ** -(np.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], axis=-1)


def _mlp(weight, x):
    gate = x @ weight("gate_proj").T
    return (gate / (1 + np.exp(-gate)) * (x @ weight("up_proj").T)) @ weight("down_proj").T


def _norm(x, scale):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + EPS) * scale


def _log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)
