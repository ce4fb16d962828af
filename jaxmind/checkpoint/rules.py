"""The one table from Hugging Face tensors to a model's parameters, gathered from its layers."""

from collections.abc import Collection

from jaxmind.layers.mtp import MTP, mtp_rules
from jaxmind.layers.rules import Rule, nested
from jaxmind.layers.shard_layout import ShardLayout
from jaxmind.models.decoder import Decoder
from jaxmind.models.spec import ModelSpec

EMBEDDING, HEAD = "embedding.weight", "head.weight"
_MTP_LAYER = f"{MTP}.layer."
PER_LAYER_TABLE = "per_layer_embeddings.table.weight"


def weight_rules(spec: ModelSpec, *, stacked: bool = False) -> dict[str, Rule]:
    """A rule for each of the model's parameters, by its path.

    Files mostly have tensors for each expert. In memory, transformers has them `stacked`.
    """
    rules = {
        EMBEDDING: Rule({"model.embed_tokens.weight": (spec.vocab, spec.hidden)}),
        "norm.scale": Rule({"model.norm.weight": (spec.hidden,)}),
    }
    if not spec.tied_head:
        rules[HEAD] = Rule({"lm_head.weight": (spec.vocab, spec.hidden)}, quantizable=True)
    if per_layer := spec.per_layer_embeddings:
        rules.update(nested(per_layer.rules(spec.hidden), "per_layer_embeddings", "model"))
    for i, layer in enumerate(spec.layers):
        own = layer.rules(spec.hidden, stacked=stacked)
        rules.update(nested(own, f"blocks.{i}", f"model.layers.{i}"))
    rules |= mtp_weight_rules(spec, stacked=stacked)
    # Where transformers stacks a model's experts, it also gives its tensors Llama's names.
    if not spec.renames or (stacked and spec.has_experts):
        return rules
    renames = dict(spec.renames)

    def rename(name: str) -> str:
        return ".".join(renames.get(part, part) for part in name.split("."))

    return {path: rule.renamed(rename) for path, rule in rules.items()}


def mtp_weight_rules(spec: ModelSpec, *, stacked: bool) -> dict[str, Rule]:
    if spec.mtp is None:
        return {}
    return dict(nested(mtp_rules(spec.mtp, spec.hidden, stacked=stacked), MTP, MTP))


def draft_prefixes(spec: ModelSpec) -> tuple[str, ...]:
    """How the tensors of the unused layers for multi-token prediction begin."""
    return tuple(f"model.layers.{len(spec.layers) + i}." for i in range(spec.draft_layers))


def is_router(path: str) -> bool:
    return path.endswith((".router.weight", ".shared_gate.weight"))


def stays_dense(path: str) -> bool:
    """Routers and DeltaNet's gates are small. Their rounding would change which experts run, or
    compound in the state. So we never quantize them ourselves. Latent attention can absorb its
    expansion only as floats. Qwen's own quantized checkpoints spare the MTP head's input."""
    spared = ".delta_net.ba.weight", ".latent_attention.kv.weight", f"{MTP}.fc.weight"
    return is_router(path) or path.endswith(spared)


def holds_experts(path: str) -> bool:
    """For the path of a matrix. That of a linear layer ends in the name of its `weight`."""
    return not path.endswith(".weight")


def has_stacked_experts(names: Collection[str]) -> bool:
    suffixes = ".experts.gate_up_proj", ".experts.down_proj"
    return any(name.removesuffix("_blocks").endswith(suffixes) for name in names)


class ShardLayouts:
    """Each parameter's ShardLayout, by its path. Most parameters stay as their rule leaves them."""

    def __init__(self, model: Decoder) -> None:
        self._layers = model.spec.layers
        distinct = {layer.spec: layer for layer in model.blocks}
        self._by_layer = {spec: layer.shard_layouts() for spec, layer in distinct.items()}
        self._of_mtp = model.mtp.layer.shard_layouts() if model.mtp else {}

    def __getitem__(self, path: str) -> ShardLayout:
        if path.startswith(_MTP_LAYER):
            return self._of_mtp.get(path.removeprefix(_MTP_LAYER), ShardLayout())
        if not path.startswith("blocks."):
            return ShardLayout()
        _, index, own_path = path.split(".", 2)
        return self._by_layer[self._layers[int(index)]].get(own_path, ShardLayout())

    def first_alike(self, path: str) -> str:
        """The same parameter in the first layer that has an equal spec, and so an equal layout."""
        if not path.startswith("blocks."):
            return path
        _, index, own_path = path.split(".", 2)
        return f"blocks.{self._layers.index(self._layers[int(index)])}.{own_path}"
