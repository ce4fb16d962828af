"""The one table from Hugging Face tensors to the decoder's parameters, as one device holds them.

A rule renames and fuses. `spreading.py` then lays the result out for several devices.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from jaxmind.models.spec import ModelSpec

Shape = tuple[int, ...]
EMBEDDING, HEAD = "embedding.weight", "head.weight"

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
    # Takes the sources, in order. It only moves rows, and so serves packed weights too.
    combine: Callable[..., np.ndarray] = lambda tensor: tensor

    @property
    def shape(self) -> Shape:
        """Of the result. A column of each source is enough to tell."""
        shapes = list(self.sources.values())
        return self.combine(*(np.empty(shape[0], bool) for shape in shapes)).shape + shapes[0][1:]


def weight_rules(spec: ModelSpec) -> dict[str, Rule]:
    """A rule for each of the model's parameters, by its path."""
    rules = {
        EMBEDDING: Rule({"model.embed_tokens.weight": (spec.vocab, spec.hidden)}),
        "norm.scale": Rule({"model.norm.weight": (spec.hidden,)}),
    }
    if not spec.tied_head:
        rules[HEAD] = Rule({"lm_head.weight": (spec.vocab, spec.hidden)})
    for i in range(len(spec.windows)):
        for path, rule in _block_rules(spec):
            sources = {f"model.layers.{i}.{name}": shape for name, shape in rule.sources.items()}
            rules[f"blocks.{i}.{path}"] = Rule(sources, rule.combine)
    renames = _RENAMES[spec.naming]

    def renamed(name: str) -> str:
        return ".".join(renames.get(part, part) for part in name.split("."))

    return {
        path: Rule({renamed(name): shape for name, shape in rule.sources.items()}, rule.combine)
        for path, rule in rules.items()
    }


def is_matmul(path: str) -> bool:
    """Whether the parameter may be quantized."""
    return path.endswith(".weight") and path != EMBEDDING


def _block_rules(spec: ModelSpec) -> Iterator[tuple[str, Rule]]:
    hidden, mlp, attention = spec.hidden, spec.mlp, spec.attention
    kv_heads, dim = attention.kv_heads, attention.head_dim
    q_width, kv_width = attention.heads * dim, kv_heads * dim

    def linear(
        path: str, outputs: dict[str, int], inputs: int, bias: bool, runs: int = 1
    ) -> Iterator[tuple[str, Rule]]:
        for kind, rest in [("weight", (inputs,))] + [("bias", ())] * bias:
            sources = {f"{name}.{kind}": (rows, *rest) for name, rows in outputs.items()}
            yield f"{path}.{kind}", Rule(sources, partial(_interleave, runs))

    qkv = {"self_attn.q_proj": q_width, "self_attn.k_proj": kv_width, "self_attn.v_proj": kv_width}
    if spec.naming == "internlm2":  # It packs them as we do.
        qkv = {"self_attn.wqkv": sum(qkv.values())}
    yield from linear("attention.qkv", qkv, hidden, attention.qkv_bias, runs=kv_heads)
    yield from linear("attention.out", {"self_attn.o_proj": hidden}, q_width, attention.out_bias)
    yield from linear(
        "mlp.gate_up", {"mlp.gate_proj": mlp, "mlp.up_proj": mlp}, hidden, spec.mlp_bias
    )
    yield from linear("mlp.down", {"mlp.down_proj": hidden}, mlp, spec.mlp_bias)
    if attention.qk_norm:
        norms: dict[str, Shape] = {f"self_attn.{x}_norm.weight": (dim,) for x in "qk"}
        group = attention.heads // kv_heads
        yield "attention.qk_norm.scale", Rule(norms, lambda q, k: np.stack([q] * group + [k]))
    yield "attention_norm.scale", Rule({"input_layernorm.weight": (hidden,)})
    yield "mlp_norm.scale", Rule({"post_attention_layernorm.weight": (hidden,)})


def _interleave(runs: int, *tensors: np.ndarray) -> np.ndarray:
    """Cut each into `runs` runs of rows, and take one run from each in turn."""
    if len(tensors) == 1:
        return tensors[0]
    rest = tensors[0].shape[1:]
    return np.concatenate([x.reshape(runs, -1, *rest) for x in tensors], axis=1).reshape(-1, *rest)
