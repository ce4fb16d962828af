"""The one table from Hugging Face tensors to the decoder's parameters.

A rule fuses and reorders. Padding to a parameter's full shape is left to the loader.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxmind.layers.sharding import round_up
from jaxmind.models.spec import ModelSpec

Shape = tuple[int, ...]

# Rules are written in Llama's names. These are the other checkpoints' for the same parts.
_RENAMES = {
    "llama": {},
    "internlm2": {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "self_attn": "attention",
        "o_proj": "wo",
        "mlp": "feed_forward",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
    },
}


@dataclass(frozen=True)
class Rule:
    sources: dict[str, Shape]
    combine: Callable[..., np.ndarray] = lambda tensor: tensor  # Takes the sources, in order.


def weight_rules(spec: ModelSpec, tp: int) -> dict[str, Rule]:
    """Rules by parameter path, including some for parameters that this model does not have."""
    rules = {
        "embedding.weight": Rule({"model.embed_tokens.weight": (spec.vocab, spec.hidden)}),
        "head.weight": Rule({"lm_head.weight": (spec.vocab, spec.hidden)}),
        "norm.scale": Rule({"model.norm.weight": (spec.hidden,)}),
    }
    for i in range(len(spec.windows)):
        for path, rule in _block_rules(spec, tp):
            sources = {f"model.layers.{i}.{name}": shape for name, shape in rule.sources.items()}
            rules[f"blocks.{i}.{path}"] = Rule(sources, rule.combine)
    renames = _RENAMES[spec.naming]

    def renamed(name: str) -> str:
        return ".".join(renames.get(part, part) for part in name.split("."))

    return {
        path: Rule({renamed(name): shape for name, shape in rule.sources.items()}, rule.combine)
        for path, rule in rules.items()
    }


def _block_rules(spec: ModelSpec, tp: int) -> Iterator[tuple[str, Rule]]:
    hidden, mlp, attention = spec.hidden, spec.mlp, spec.attention
    kv_heads, dim, layout = attention.kv_heads, attention.head_dim, attention.layout(tp)
    q_width, kv_width = attention.heads * dim, kv_heads * dim

    # Zero heads round each KV head's queries up to what its repeats can share out evenly.
    dealt_width = layout.repeats * layout.group * dim

    def fuse_qkv(q: np.ndarray, *kv: np.ndarray) -> np.ndarray:
        rest = q.shape[1:]
        q = pad_to(q.reshape(kv_heads, -1, *rest), (kv_heads, dealt_width))
        q = q.reshape(kv_heads * layout.repeats, -1, *rest)
        repeated = [x.reshape(kv_heads, dim, *rest).repeat(layout.repeats, axis=0) for x in kv]
        return np.concatenate([q, *repeated], axis=1).reshape(-1, *rest)

    def regroup_qkv(packed: np.ndarray) -> np.ndarray:
        """From each KV head's query heads, then K, then V."""
        rest = packed.shape[1:]
        parts = np.split(packed.reshape(kv_heads, -1, *rest), [-2 * dim, -dim], axis=1)
        return fuse_qkv(*(part.reshape(-1, *rest) for part in parts))

    def fuse_gate_up(*pair: np.ndarray) -> np.ndarray:
        rest = pair[0].shape[1:]
        shards = [pad_to(x, (round_up(mlp, tp),)).reshape(tp, -1, *rest) for x in pair]
        return np.concatenate(shards, axis=1).reshape(-1, *rest)

    def deal_outputs(o: np.ndarray) -> np.ndarray:
        o = pad_to(o.reshape(hidden, kv_heads, -1), (hidden, kv_heads, dealt_width))
        return o.reshape(hidden, -1)

    for kind, inputs in (("weight", (hidden,)), ("bias", ())):
        widths = {"q": q_width, "k": kv_width, "v": kv_width}
        qkv = {f"self_attn.{x}_proj.{kind}": (width, *inputs) for x, width in widths.items()}
        packed = {f"self_attn.wqkv.{kind}": (q_width + 2 * kv_width, *inputs)}
        rule = Rule(packed, regroup_qkv) if spec.naming == "internlm2" else Rule(qkv, fuse_qkv)
        yield f"attention.qkv.{kind}", rule
        gate_up = {f"mlp.{x}_proj.{kind}": (mlp, *inputs) for x in ("gate", "up")}
        yield f"mlp.gate_up.{kind}", Rule(gate_up, fuse_gate_up)

    out: dict[str, Shape] = {"self_attn.o_proj.weight": (hidden, q_width)}
    yield "attention.out.weight", Rule(out, deal_outputs)
    yield "attention.out.bias", Rule({"self_attn.o_proj.bias": (hidden,)})
    norms: dict[str, Shape] = {f"self_attn.{x}_norm.weight": (dim,) for x in "qk"}
    yield "attention.qk_norm.scale", Rule(norms, lambda q, k: np.stack([q] * layout.group + [k]))
    yield "mlp.down.weight", Rule({"mlp.down_proj.weight": (hidden, mlp)})
    yield "mlp.down.bias", Rule({"mlp.down_proj.bias": (hidden,)})
    yield "attention_norm.scale", Rule({"input_layernorm.weight": (hidden,)})
    yield "mlp_norm.scale", Rule({"post_attention_layernorm.weight": (hidden,)})


def pad_to(tensor: np.ndarray, leading: Shape) -> np.ndarray:
    """Append zeros until the leading axes have these sizes."""
    if tensor.shape[: len(leading)] == leading:
        return tensor
    padded = np.zeros(leading + tensor.shape[len(leading) :], tensor.dtype)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded
