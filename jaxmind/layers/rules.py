"""Rules say which Hugging Face tensors make up a parameter, as one device holds it.

A rule renames and fuses. A `ShardLayout` then arranges the result for several devices.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Rule:
    sources: dict[str, Shape]
    # Takes the sources in order, as NumPy or JAX arrays. It may only move rows, because it is also
    # applied to packed weights and to row numbers.
    combine: Callable[..., Any] = lambda tensor: tensor
    quantizable: bool = False  # Whether the parameter is the weight of a matmul.
    experts: int = 0  # If the sources are the parts of one expert after another, how many experts.
    # Whether an unquantized source has its last two axes swapped, so that it is inputs by outputs.
    # `sources` and `combine` still see outputs by inputs.
    transposed: bool = False
    dequantized: bool = False  # Whether the layer needs floats, however the sources are stored.

    def tensor_shape(self, name: str) -> Shape:
        """The shape that an unquantized source has in a file, and in a caller's hands."""
        shape = self.sources[name]
        return swap_last_axes(shape) if self.transposed else shape

    @property
    def shape(self) -> Shape:
        """The shape of the result, found by combining one column of each source."""
        shapes = list(self.sources.values())
        column = self.combine(*(np.empty(rows_of(shape), bool) for shape in shapes))
        return column.shape + shapes[0][len(rows_of(shapes[0])) :]

    @property
    def first_layers(self) -> list[str]:
        """The checkpoint's layers that the sources belong to. One expert stands for all."""
        names = list(self.sources)[: len(self.sources) // (self.experts or 1)]
        return [name.removesuffix(".weight") for name in names]

    def number_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Numbers the rows of all sources in turn, from 1, so that 0 can stand for padding. Returns
        the result's rows as those numbers, and the first number of each source."""
        shapes = [rows_of(shape) for shape in self.sources.values()]
        bounds = np.cumsum([1, *map(math.prod, shapes)], dtype=np.int32)
        numbered = [
            np.arange(start, end, dtype=np.int32).reshape(shape)
            for (start, end), shape in zip(pairwise(bounds), shapes, strict=True)
        ]
        return self.combine(*numbered), bounds[:-1]

    def renamed(self, rename: Callable[[str], str]) -> "Rule":
        return replace(self, sources={rename(name): shape for name, shape in self.sources.items()})


Rules = Iterator[tuple[str, Rule]]  # Each rule comes with the path of its parameter.


def linear_rules(
    path: str,
    outputs: dict[str, int],
    inputs: int,
    bias: bool = False,
    combine: Callable[..., Any] | None = None,
) -> Rules:
    """Rules for a Linear that fuses the checkpoint's layers named in `outputs`."""
    combine = combine or stack_rows
    weights: dict[str, Shape] = {f"{name}.weight": (n, inputs) for name, n in outputs.items()}
    yield f"{path}.weight", Rule(weights, combine, quantizable=True)
    if bias:
        yield f"{path}.bias", Rule({f"{name}.bias": (n,) for name, n in outputs.items()}, combine)


def nested(rules: Rules, path: str, source: str) -> Rules:
    """The rules of a module that lies at `path` in the model, and at `source` in a checkpoint.
    An empty `source` is for tensors that have no module of their own there."""
    prefix = source and f"{source}."
    for own_path, rule in rules:
        yield f"{path}.{own_path}", rule.renamed(lambda name: prefix + name)


def rows_of(shape: Shape) -> Shape:
    """The axes that count a tensor's rows. Each element of a vector is a row."""
    return shape[:-1] or shape


def swap_last_axes(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def interleave(runs: int, *tensors: Any) -> Any:
    """Cut each tensor into `runs` runs of rows, and take one run from each tensor in turn."""
    if len(tensors) == 1:
        return tensors[0]
    rest, library = tensors[0].shape[1:], tensors[0].__array_namespace__()
    return library.concat([x.reshape(runs, -1, *rest) for x in tensors], axis=1).reshape(-1, *rest)


stack_rows = partial(interleave, 1)
