"""Where an adapter's factors go, which follows from the rules and layouts of the base weights.

A row of B belongs to an output, so it moves as that row of the weight does. A column of A moves as
the weight's column. The functions here take NumPy arrays, JAX arrays and tracers alike.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmind.checkpoint.adapter_factors import Factors, adaptable_rules, module_name
from jaxmind.checkpoint.rules import ShardLayouts
from jaxmind.layers.formats.base import MatrixSpec
from jaxmind.layers.rules import Rule, Shape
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

    def fuse(
        self, factors: Mapping[str, Factors], library: Any, paths: Iterable[str] = ()
    ) -> FusedFactors:
        """In the model's dtype, and at the highest rank among these `paths`, by default all.
        `library` is NumPy or `jax.numpy`. Layers are joined first, so that few operations remain
        to compile."""
        dtype, inputs = self.matrix.placement.dtype, self.matrix.shape[1]
        names = [self.modules[path] for path in paths or self.modules]
        rank = max((len(factors[x].a) for parts in names for x in parts if x in factors), default=1)

        def padded(name: str, shape: Shape) -> Factors:
            if name not in factors:
                zeros = partial(library.zeros, dtype=dtype)
                return Factors(zeros((rank, shape[1])), zeros((shape[0], rank)), 0.0)
            a, b, scale = factors[name]
            return Factors(pad_axis(a, 0, rank), pad_axis(b, 1, rank), scale)

        def joined(arrays: list[Any], axis: int) -> Any:
            if len({array.dtype for array in arrays}) > 1:
                arrays = [array.astype(np.float32) for array in arrays]
            return library.concatenate(arrays, axis)

        def scaled_b(part: tuple[Factors, ...]) -> Any:
            scales = library.asarray([each.scale for each in part], np.float32).repeat(rank)
            return (joined([each.b for each in part], 1).astype(np.float32) * scales).astype(dtype)

        layers = [list(map(padded, parts, self.rule.sources.values())) for parts in names]
        a = joined([each.a for parts in layers for each in parts], 0).astype(dtype)
        a = pad_axis(take(a, self.layout.columns, axis=1), 1, inputs)
        b = self._arrange_outputs([scaled_b(part) for part in zip(*layers, strict=True)])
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
