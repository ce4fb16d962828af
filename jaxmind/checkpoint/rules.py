"""The one table from Hugging Face tensors to the decoder's parameters, as one device holds them.

A rule renames and fuses. `shard_layout.py` then lays the result out for several devices.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from jaxmind.layers.experts import ExpertSpec
from jaxmind.models.spec import ModelSpec

Shape = tuple[int, ...]
EMBEDDING, HEAD = "embedding.weight", "head.weight"

# Rules are written in Llama's names. These are the other checkpoints' for the same parts.
_RENAMES = {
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
    "mixtral": {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
}


@dataclass(frozen=True)
class Rule:
    sources: dict[str, Shape]
    # Takes the sources, in order, from NumPy or JAX. It only moves rows, and so serves packed
    # weights and row numbers too.
    combine: Callable[..., Any] = lambda tensor: tensor

    @property
    def shape(self) -> Shape:
        """Of the result. A column of each source is enough to tell."""
        first, *_ = shapes = list(self.sources.values())
        column = self.combine(*(np.empty(rows_of(shape), bool) for shape in shapes))
        return column.shape + first[len(rows_of(first)) :]


Rules = Iterator[tuple[str, Rule]]


def weight_rules(spec: ModelSpec, *, stacked: bool = False) -> dict[str, Rule]:
    """A rule for each of the model's parameters, by its path.

    Files mostly have tensors for each expert. In memory, transformers has them `stacked`.
    """
    rules = {
        EMBEDDING: Rule({"model.embed_tokens.weight": (spec.vocab, spec.hidden)}),
        "norm.scale": Rule({"model.norm.weight": (spec.hidden,)}),
    }
    if not spec.tied_head:
        rules[HEAD] = Rule({"lm_head.weight": (spec.vocab, spec.hidden)})
    for i in range(spec.layers):
        for path, rule in _block_rules(spec, i, stacked):
            sources = {f"model.layers.{i}.{name}": shape for name, shape in rule.sources.items()}
            rules[f"blocks.{i}.{path}"] = Rule(sources, rule.combine)
    if not (renames := _RENAMES.get(spec.naming)) or (stacked and spec.experts):
        return rules

    def renamed(name: str) -> str:
        return ".".join(renames.get(part, part) for part in name.split("."))

    return {
        path: Rule({renamed(name): shape for name, shape in rule.sources.items()}, rule.combine)
        for path, rule in rules.items()
    }


def has_stacked_experts(names: Collection[str]) -> bool:
    return any(name.endswith((".experts.gate_up_proj", ".experts.down_proj")) for name in names)


def is_matmul(path: str) -> bool:
    """Whether the parameter may be quantized."""
    return path.endswith(".weight") and path != EMBEDDING


def rows_of(shape: Shape) -> Shape:
    """The axes that count a tensor's rows. Each element of a vector is a row."""
    return shape[:-1] or shape


def _block_rules(spec: ModelSpec, layer: int, stacked: bool) -> Rules:
    yield from _attention_rules(spec)
    if experts := spec.experts_in(layer):
        yield from _expert_rules(experts, spec.hidden, stacked)
    else:
        fused = spec.naming == "phi3"
        yield from _mlp_rules("mlp", "mlp", spec.hidden, spec.mlp, bias=spec.mlp_bias, fused=fused)
    norms = {"attention_norm": "input", "mlp_norm": "post_attention"}
    if spec.post_norms:
        norms |= {
            "attention_post_norm": "post_attention",
            "mlp_norm": "pre_feedforward",
            "mlp_post_norm": "post_feedforward",
        }
    for path, name in norms.items():
        yield f"{path}.scale", Rule({f"{name}_layernorm.weight": (spec.hidden,)})


def _attention_rules(spec: ModelSpec) -> Rules:
    hidden, attention = spec.hidden, spec.attention
    kv_heads, dim = attention.kv_heads, attention.head_dim
    q_width, kv_width = attention.heads * dim, kv_heads * dim
    qkv = {"self_attn.q_proj": q_width, "self_attn.k_proj": kv_width, "self_attn.v_proj": kv_width}

    def by_kv_head(*parts: Any) -> Any:
        if spec.naming == "phi3":  # Q, K and V lie one below another.
            parts = parts[0][:q_width], parts[0][q_width:-kv_width], parts[0][-kv_width:]
        return _interleave(kv_heads, *parts)

    combine = _stack_rows if spec.naming == "internlm2" else by_kv_head  # It packs them as we do.
    if fused := {"internlm2": "wqkv", "phi3": "qkv_proj"}.get(spec.naming):
        qkv = {f"self_attn.{fused}": sum(qkv.values())}
    yield from _linear("attention.qkv", qkv, hidden, attention.qkv_bias, combine)
    yield from _linear("attention.out", {"self_attn.o_proj": hidden}, q_width, attention.out_bias)
    if attention.qk_norm:
        norms: dict[str, Shape] = {f"self_attn.{x}_norm.weight": (dim,) for x in "qk"}
        group = attention.heads // kv_heads
        yield (
            "attention.qk_norm.scale",
            Rule(norms, lambda q, k: _stack_rows(*[q[None]] * group, k[None])),
        )


def _mlp_rules(
    path: str, name: str, hidden: int, width: int, *, bias: bool = False, fused: bool = False
) -> Rules:
    parts = {"gate_up_proj": 2 * width} if fused else {"gate_proj": width, "up_proj": width}
    gate_up = {f"{name}.{part}": rows for part, rows in parts.items()}
    yield from _linear(f"{path}.gate_up", gate_up, hidden, bias)
    yield from _linear(f"{path}.down", {f"{name}.down_proj": hidden}, width, bias)


def _expert_rules(experts: ExpertSpec, hidden: int, stacked: bool) -> Rules:
    count, width = experts.count, experts.width
    yield from _linear("experts.router", {"mlp.gate": count}, hidden)
    for path, parts, rows, columns in (
        ("gate_up", ("gate", "up"), width, hidden),
        ("down", ("down",), hidden, width),
    ):
        if stacked:
            shape = count, len(parts) * rows, columns
            rule = Rule({f"mlp.experts.{path}_proj": shape}, lambda x: x.reshape(-1, *x.shape[2:]))
        else:
            names = (f"mlp.experts.{i}.{part}_proj.weight" for i in range(count) for part in parts)
            rule = Rule(dict.fromkeys(names, (rows, columns)), _stack_rows)
        yield f"experts.{path}", rule
    if experts.shared_width:
        yield from _mlp_rules("experts.shared", "mlp.shared_expert", hidden, experts.shared_width)
        yield from _linear("experts.shared_gate", {"mlp.shared_expert_gate": 1}, hidden)


def _interleave(runs: int, *tensors: Any) -> Any:
    """Cut each into `runs` runs of rows, and take one run from each in turn."""
    if len(tensors) == 1:
        return tensors[0]
    rest, library = tensors[0].shape[1:], tensors[0].__array_namespace__()
    return library.concat([x.reshape(runs, -1, *rest) for x in tensors], axis=1).reshape(-1, *rest)


_stack_rows = partial(_interleave, 1)


def _linear(
    path: str,
    outputs: dict[str, int],
    inputs: int,
    bias: bool = False,
    combine: Callable[..., Any] = _stack_rows,
) -> Rules:
    for kind, rest in [("weight", (inputs,))] + [("bias", ())] * bias:
        sources = {f"{name}.{kind}": (rows, *rest) for name, rows in outputs.items()}
        yield f"{path}.{kind}", Rule(sources, combine)
