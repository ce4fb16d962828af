"""A dense MLP and a mixture of experts side by side. Unlike a shared expert, each branch has norms
of its own before and after it, and so has the router."""

from dataclasses import dataclass
from functools import partial

from jaxtyping import Array, Bool, Float

from jaxmind.layers.experts import ExpertChoices, Experts, ExpertsSpec
from jaxmind.layers.mlp import GatedMLPSpec
from jaxmind.layers.norm import RMSNorm, split_norm
from jaxmind.layers.rules import Rule, Rules, nested
from jaxmind.layers.shard_layout import ShardLayout
from jaxmind.layers.sublayer import BuildContext, Input

_NORM_NAMES = {
    "router_norm": "router.scale",
    "routed_norm": "pre_feedforward_layernorm_2.weight",
    "dense_post_norm": "post_feedforward_layernorm_1.weight",
    "routed_post_norm": "post_feedforward_layernorm_2.weight",
}


@dataclass(frozen=True, kw_only=True)
class BranchedExpertsSpec(ExpertsSpec):
    source = ""  # A checkpoint has all the parts in the decoder layer itself.

    dense: GatedMLPSpec
    router_source: str = "router"

    def build(self, context: BuildContext) -> "BranchedExperts":
        return BranchedExperts(self, context)

    def rules(self, hidden: int, *, stacked: bool) -> Rules:
        matrix = {f"{self.router_source}.weight": f"{self.router_source}.proj.weight"}
        for path, rule in super().rules(hidden, stacked=stacked):
            yield path, rule.renamed(lambda name: matrix.get(name, name))
        yield from nested(self.dense.rules(hidden, stacked=stacked), "dense", self.dense.source)
        for path, name in _NORM_NAMES.items():
            yield f"{path}.scale", Rule({name: (hidden,)})

    def weights_read(self, hidden: int, tokens: int) -> float:
        return super().weights_read(hidden, tokens) + self.dense.weights_read(hidden, tokens)


class BranchedExperts(Experts):
    def __init__(self, spec: BranchedExpertsSpec, context: BuildContext) -> None:
        super().__init__(spec, context)
        self.dense = spec.dense.build(context)
        norm = partial(RMSNorm, context.norm, context.placement, hidden=context.hidden)
        self.router_norm, self.routed_norm = norm(), norm()
        self.dense_post_norm, self.routed_post_norm = norm(), norm()

    def __call__(
        self,
        x: Input,
        residual: Array | None,
        live: Bool[Array, " tokens"] | None = None,
        choices: ExpertChoices | None = None,
        router_input: Input | None = None,
    ) -> Float[Array, "tokens hidden"]:
        """The norm that `x` comes with is the dense branch's. The others take its place."""
        plain = split_norm(x)[0]
        if router_input is None:
            normed = self.router_norm(plain)
            router_input = normed._replace(scale=normed.scale * plain.shape[1] ** -0.5)
        routed = super().__call__(self.routed_norm(plain), None, live, choices, router_input)
        dense = self.dense(x, None)
        y = self.dense_post_norm(dense).value() + self.routed_post_norm(routed).value()
        return y if residual is None else residual + y

    def shard_layouts(self) -> dict[str, ShardLayout]:
        dense = {f"dense.{path}": layout for path, layout in self.dense.shard_layouts().items()}
        return super().shard_layouts() | dense
