"""Weights that a caller hands over under Hugging Face's names, and what each one is for."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmind.checkpoint.orbax_reader import OrbaxReader
from jaxmind.checkpoint.rules import EMBEDDING, HEAD, Rule, weight_rules
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import brief, check_names, some

Params = Mapping[Any, Any] | Iterable[tuple[str, Any]] | str | os.PathLike[str]


class Use(NamedTuple):
    """A tensor is one of a rule's sources."""

    path: str
    rule: Rule
    source: int


class Catalogue:
    """Every name that a model's tensors may have."""

    def __init__(self, spec: ModelSpec) -> None:
        untied = replace(spec, tied_head=False)
        layouts = [weight_rules(untied, stacked=stacked) for stacked in (False, True)]
        [self.embedding], [head] = layouts[0][EMBEDDING].sources, layouts[0][HEAD].sources
        self.tied_head = head if spec.tied_head else None
        self.uses = {
            name: Use(EMBEDDING if name == self.tied_head else path, rule, source)
            for rules in layouts
            for path, rule in rules.items()
            for source, name in enumerate(rule.sources)
        }

    def check(self, name: str, header: Any) -> None:
        """`header` is an array, or has the shape and dtype of one."""
        check_names([name], self.uses, "tensor")
        if (shape := tuple(header.shape)) != (expected := self.uses[name].rule.sources[name]):
            raise ValueError(f"{name} has shape {shape}, but the config implies {expected}")
        if not jnp.issubdtype(header.dtype, jnp.floating):
            raise ValueError(f"{name} is {header.dtype}: use floats")

    def choose_rules(self, names: Iterable[str]) -> dict[str, Rule]:
        """For each parameter, a rule whose sources are all among `names`."""
        given, rules = set(names), dict[str, Rule]()
        for name, (path, rule, source) in self.uses.items():
            if source == 0 and name in given and given.issuperset(rule.sources):
                rules.setdefault(path, rule)
        lacking = (name for name, use in self.uses.items() if use.path not in rules)
        if missing := [name for name in lacking if name not in given and name != self.tied_head]:
            raise ValueError(f"params lacks {some(missing)}, which the config calls for")
        return rules


class Tensors:
    """The caller's tensors, to be gone through once. Where their names and shapes can be known
    beforehand, they are checked at once; an iterator's are checked as they come."""

    def __init__(self, params: Params, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self.headers: dict[str, Any] | None = None
        self._pairs: Iterable[tuple[str, Any]]
        if isinstance(params, str | os.PathLike):
            reader = OrbaxReader(Path(params).expanduser())
            self.headers = dict(self._checked(reader.headers.items()))
            self._pairs = reader.read(self.headers)
        elif isinstance(params, Mapping | list | tuple):
            self.headers = dict(self._checked(_named_arrays(params)))
            self._pairs = self.headers.items()
        else:
            self._pairs = self._checked(_named_arrays(params))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self._pairs)

    def _checked(self, pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        seen = set()
        for name, header in pairs:
            if name.endswith("inv_freq"):
                continue
            if name in seen:
                raise ValueError(f"params has {name} twice")
            seen.add(name)
            self._catalogue.check(name, header)
            yield name, header


def _named_arrays(params: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(params, Iterable):
        raise ValueError(
            f"params={brief(params)} is invalid: use a mapping of arrays, pairs of a name and an "
            "array, or the folder of an Orbax checkpoint"
        )
    for pair in params.items() if isinstance(params, Mapping) else params:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"params yields {brief(pair)}: use pairs of a name and an array")
        yield from _leaves(_spell(pair[0]), pair[1])


def _leaves(name: str, node: Any) -> Iterator[tuple[str, Any]]:
    node = node.get_value() if isinstance(node, nnx.Variable) else node
    if isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _leaves(f"{name}.{_spell(key)}", child)
    elif not isinstance(node, jax.Array | np.ndarray):
        raise ValueError(f"{name} is a {type(node).__name__}: use a JAX or NumPy array")
    elif isinstance(node, np.ndarray | jax.core.Tracer) or not node.is_deleted():
        yield name, node
    else:
        raise ValueError(f"{name} has been deleted, as by a donation: pass the new array")


def _spell(key: Any) -> str:
    return ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
