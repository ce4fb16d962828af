"""One layer of a decoder: a mixer and an MLP, each with its norms and a residual connection."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, cast

from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxmind.layers.cache_spec import CacheSpec
from jaxmind.layers.experts import ExpertChoices
from jaxmind.layers.norm import RMSNorm
from jaxmind.layers.per_layer_input import PerLayerInput, PerLayerInputSpec
from jaxmind.layers.rope import Rope
from jaxmind.layers.rules import Rule, Rules, nested
from jaxmind.layers.shard_layout import ShardLayout
from jaxmind.layers.sublayer import MLP, BuildContext, Mixer, MixerSpec, MLPSpec


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    mlp: MLPSpec
    post_norms: bool = False  # Whether the mixer's and the MLP's outputs are normalised too.
    pre_norms: bool = True  # Whether their inputs are. A layer without these has `post_norms`.
    per_layer_input: PerLayerInputSpec | None = None
    scaled: bool = False  # Whether a stored number multiplies the result, residual included.

    @property
    def rope(self) -> Rope | None:
        return self.mixer.rope

    @property
    def cache(self) -> CacheSpec:
        return self.mixer.cache

    def with_mixer(self, **changes: Any) -> Self:
        return replace(self, mixer=replace(self.mixer, **changes))

    def with_mlp(self, **changes: Any) -> Self:
        return replace(self, mlp=replace(self.mlp, **changes))

    def rules(self, hidden: int, *, stacked: bool) -> Rules:
        for part in (self.mixer, self.mlp):
            yield from nested(part.rules(hidden, stacked=stacked), part.path, part.source)
        norms = {"attention_norm": "input", "mlp_norm": "post_attention"}
        if self.post_norms:
            norms |= {
                "attention_post_norm": "post_attention",
                "mlp_norm": "pre_feedforward",
                "mlp_post_norm": "post_feedforward",
            }
        if not self.pre_norms:
            del norms["attention_norm"], norms["mlp_norm"]
        for path, name in norms.items():
            yield f"{path}.scale", Rule({f"{name}_layernorm.weight": (hidden,)})
        if self.per_layer_input:
            yield from nested(self.per_layer_input.rules(hidden), "per_layer_input", "")
        if self.scaled:
            yield "scale", Rule({"layer_scalar": (1,)})


class DecoderLayer(nnx.Module):
    """It does not know its place in the model, so layers that are alike are traced once."""

    def __init__(self, spec: LayerSpec, context: BuildContext) -> None:
        self.spec = spec
        for part in (spec.mixer, spec.mlp):
            setattr(self, part.path, part.build(context))
        norm = partial(RMSNorm, context.norm, context.placement, hidden=context.hidden)
        if spec.pre_norms:
            self.attention_norm, self.mlp_norm = norm(), norm()
        if spec.post_norms:
            self.attention_post_norm, self.mlp_post_norm = norm(), norm()
        if spec.per_layer_input:
            self.per_layer_input = PerLayerInput(spec.per_layer_input, context)
        if spec.scaled:
            self.scale = context.placement.param(one=1)

    @property
    def mixer(self) -> Mixer:
        return getattr(self, self.spec.mixer.path)

    @property
    def feed_forward(self) -> MLP:
        return getattr(self, self.spec.mlp.path)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        cache: Any,
        metadata: Any,
        live: Bool[Array, " tokens"] | None = None,
        choices: ExpertChoices | None = None,
        layer_input: Float[Array, "tokens width"] | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], Any]:
        """`choices` is only for a layer of experts, and `layer_input` for one that takes it."""
        x, cache = self._mixer_then_mlp(x, cache, metadata, live, choices)
        if layer_input is not None:
            x = self.per_layer_input(x, layer_input)
        return x * self.scale[...] if self.spec.scaled else x, cache

    def shard_layouts(self) -> dict[str, ShardLayout]:
        parts = {self.spec.mixer.path: self.mixer, self.spec.mlp.path: self.feed_forward}
        return {
            f"{name}.{path}": layout
            for name, part in parts.items()
            for path, layout in part.shard_layouts().items()
        }

    def _mixer_then_mlp(
        self, x: Array, cache: Any, metadata: Any, live: Array | None, choices: ExpertChoices | None
    ) -> tuple[Array, Any]:
        mixer, mlp = self.mixer, cast(Any, self.feed_forward)
        if choices:
            mlp = partial(mlp, choices=choices)
        if not self.spec.post_norms:  # A sublayer's last matmul can then add the residual.
            x, cache = mixer(self.attention_norm(x), cache, metadata, residual=x)
            return mlp(self.mlp_norm(x), residual=x, live=live), cache
        pre_norms = self.spec.pre_norms
        y, cache = mixer(self.attention_norm(x) if pre_norms else x, cache, metadata, residual=None)
        x += self.attention_post_norm(y).value()
        y = mlp(self.mlp_norm(x) if pre_norms else x, residual=None, live=live)
        return x + self.mlp_post_norm(y).value(), cache
