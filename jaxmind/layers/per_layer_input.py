"""Per-layer embeddings: besides the usual embedding, a token has a small input for every layer."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from jaxmind.layers.linear import Embedding, Linear
from jaxmind.layers.norm import RMSNorm
from jaxmind.layers.rules import Rule, Rules, linear_rules
from jaxmind.layers.sublayer import BuildContext
from pallas_kernels.gates import Gate, apply_gate


@dataclass(frozen=True)
class PerLayerEmbeddingsSpec:
    vocab: int
    layers: int
    width: int  # Of each layer's input.
    stand_in: int  # The token that is looked up where a request supplies the usual embedding.

    def rules(self, hidden: int) -> Rules:
        outputs = self.layers * self.width
        yield "table.weight", Rule({"embed_tokens_per_layer.weight": (self.vocab, outputs)})
        yield from linear_rules("projection", {"per_layer_model_projection": outputs}, hidden)
        yield "norm.scale", Rule({"per_layer_projection_norm.weight": (self.width,)})


class PerLayerEmbeddings(nnx.Module):
    """The sum of a row from a table of their own, and a projection of the usual embedding."""

    def __init__(self, spec: PerLayerEmbeddingsSpec, context: BuildContext) -> None:
        placement, outputs = context.placement, spec.layers * spec.width
        self.spec = spec
        self.table = Embedding(placement, vocab=spec.vocab, hidden=outputs)
        self.projection = Linear(placement, per_layer=outputs, hidden=context.hidden)
        self.norm = RMSNorm(context.norm, placement, per_layer=spec.width)

    def __call__(
        self, tokens: Int32[Array, " tokens"], embedded: Float[Array, "tokens hidden"]
    ) -> Float[Array, "tokens layers width"]:
        """Negative `tokens` are those whose embedding the request supplies."""
        spec, (count, hidden) = self.spec, embedded.shape
        rows = self.table.look_up(jnp.where(tokens < 0, spec.stand_in, tokens))
        projected = (self.projection(embedded) * hidden**-0.5).reshape(-1, spec.width)
        projected = self.norm(projected).value().reshape(count, -1)
        inputs = (projected + rows.astype(embedded.dtype) * spec.width**0.5) * 0.5**0.5
        return inputs.reshape(count, spec.layers, spec.width)


@dataclass(frozen=True)
class PerLayerInputSpec:
    width: int
    gate: Gate

    def rules(self, hidden: int) -> Rules:
        yield from linear_rules("gate", {"per_layer_input_gate": self.width}, hidden)
        yield from linear_rules("out", {"per_layer_projection": hidden}, self.width)
        yield "norm.scale", Rule({"post_per_layer_input_norm.weight": (hidden,)})

    def weights_read(self, hidden: int, tokens: int) -> float:
        """With this layer's share of the projection of the usual embedding."""
        return float(3 * self.width * hidden)


class PerLayerInput(nnx.Module):
    """A layer's third sublayer, in which the hidden state gates that layer's input. It is too small
    to be worth an all-reduce, so every device computes all of it."""

    def __init__(self, spec: PerLayerInputSpec, context: BuildContext) -> None:
        placement, hidden = context.placement, context.hidden
        self.spec = spec
        self.gate = Linear(placement, per_layer=spec.width, hidden=hidden)
        self.out = Linear(placement, hidden=hidden, per_layer=spec.width)
        self.norm = RMSNorm(context.norm, placement, hidden=hidden)

    def __call__(
        self, x: Float[Array, "tokens hidden"], layer_input: Float[Array, "tokens width"]
    ) -> Float[Array, "tokens hidden"]:
        gated = apply_gate(self.spec.gate, self.gate(x), layer_input)
        return x + self.norm(self.out(gated)).value()
