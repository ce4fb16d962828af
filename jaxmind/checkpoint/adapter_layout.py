"""Where an adapter's factors go, which follows from the rules and layouts of the base weights.

A row of B belongs to an output, so it moves as that row of the weight does. A column of A moves as
the weight's column. The functions here take NumPy arrays, JAX arrays and tracers alike.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmind.checkpoint.adapter_factors import Factors, adaptable_rules, module_name
from jaxmind.checkpoint.rules import ShardLayouts
from jaxmind.layers.formats.base import MatrixSpec
from jaxmind.layers.rules import Rule
from jaxmind.layers.shard_layout import ShardLayout, take
from jaxmind.models.decoder import Decoder


class FusedFactors(NamedTuple):
    """One adapter's factors for a group of linear layers. Zeros stand for those that it lacks."""

    a: Any  # [layers, parts, rank, inputs]
    b: Any  # [outputs, layers, rank], scaled. Each output belongs to one part.

    def widened(self, rank: int) -> "FusedFactors":
        return FusedFactors(pad_axis(self.a, 2, rank), pad_axis(self.b, 2, rank))


@dataclass(frozen=True, eq=False)
class LinearGroup:
    """The same linear layer in all decoder layers that are alike. Its *parts* are the checkpoint's
    projections that it fuses."""

    modules: dict[str, tuple[str, ...]]  # The names of the parts, by each linear layer's path.
    rule: Rule
    layout: ShardLayout
    matrix: MatrixSpec

    @property
    def parts(self) -> int:
        return len(self.rule.sources)

    @property
    def shards(self) -> int:
        return self.matrix.placement.shards(self.matrix.axes[0])

    @cached_property
    def part_of_output(self) -> np.ndarray:
        """-1 for padding."""
        shapes = self.rule.sources.values()
        numbers = [np.full(outputs, i, np.int32) for i, (outputs, _) in enumerate(shapes, 1)]
        return self._arrange_outputs(numbers) - 1

    @cached_property
    def bands(self) -> int:
        """`LoRA` explains them."""
        if self.matrix.local_shape[0] % self.parts:
            return 1
        runs = self.part_of_output.reshape(self.shards, self.parts, -1)
        is_in_place = (runs == np.arange(self.parts)[:, None]) | (runs < 0)
        return self.parts if is_in_place.all() else 1

    def rank_in(self, factors: Mapping[str, Factors]) -> int:
        """The highest among these layers, or 0 if the adapter leaves them alone."""
        names = (name for parts in self.modules.values() for name in parts)
        return max((len(factors[name].a) for name in names if name in factors), default=0)

    def fuse(
        self, factors: Mapping[str, Factors], rank: int, library: Any, paths: Iterable[str] = ()
    ) -> FusedFactors:
        """In the model's dtype. `library` is NumPy or `jax.numpy`. By default, for all paths."""
        dtype, inputs = self.matrix.placement.dtype, self.matrix.shape[1]

        def padded(name: str, shape: tuple[int, ...]) -> tuple[Any, Any]:
            if name not in factors:
                return library.zeros((rank, shape[1]), dtype), library.zeros(
                    (shape[0], rank), dtype
                )
            a, b, scale = factors[name]
            b = b.astype(np.float32) * scale
            return pad_axis(a.astype(dtype), 0, rank), pad_axis(b.astype(dtype), 1, rank)

        layers = [
            list(map(padded, self.modules[path], self.rule.sources.values()))
            for path in paths or self.modules
        ]
        a = library.concatenate([a for parts in layers for a, _ in parts])
        a = pad_axis(take(a, self.layout.columns, axis=1), 1, inputs)
        by_part = zip(*layers, strict=True)
        b = self._arrange_outputs([library.hstack([b for _, b in part]) for part in by_part])
        return FusedFactors(a.reshape(len(layers), -1, rank, inputs), b.reshape(len(b), -1, rank))

    def _arrange_outputs(self, parts: list[Any]) -> Any:
        arranged = take(self.rule.combine(*parts), self.layout.rows, axis=0)
        return pad_axis(arranged, 0, self.matrix.shape[0])


def linear_groups(model: Decoder) -> list[LinearGroup]:
    """Every linear layer that can take an adapter. The model may be abstract."""
    layouts, groups = ShardLayouts(model), dict[str, LinearGroup]()
    for path, rule in adaptable_rules(model.spec).items():
        if (first := layouts.first_alike(path)) not in groups:
            groups[first] = LinearGroup({}, rule, layouts[path], model.module(path).matrix)
        groups[first].modules[path.removesuffix(".weight")] = tuple(map(module_name, rule.sources))
    return list(groups.values())


def in_bands(
    fused: FusedFactors, layer: Any, part_of_output: Any, bands: int
) -> tuple[jnp.ndarray, jnp.ndarray]:
    """One layer's factors as `LoRA` multiplies them: [bands, width, inputs], [outputs, width]."""
    a, b = fused.a[layer], fused.b[:, layer]
    if bands < len(a):
        is_own = part_of_output[:, None, None] == jnp.arange(len(a))[:, None]
        b = jnp.where(is_own, b[:, None], 0).reshape(len(b), -1)
    return a.reshape(bands, -1, a.shape[-1]), b


def pad_axis(array: Any, axis: int, size: int) -> Any:
    if array.shape[axis] == size:
        return array
    widths = [(0, size - length if i == axis else 0) for i, length in enumerate(array.shape)]
    return (np if isinstance(array, np.ndarray) else jnp).pad(array, widths)
