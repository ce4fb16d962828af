"""Weights that a caller hands over under Hugging Face's names, and what each one is for."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxmind.checkpoint.rules import EMBEDDING, HEAD, draft_prefixes, weight_rules
from jaxmind.checkpoint.saved_weights import open_saved
from jaxmind.checkpoint.train_state import find_weights
from jaxmind.checkpoint.tunix_state import Deferred, translated
from jaxmind.config import EngineConfig
from jaxmind.layers.mtp import is_in_mtp
from jaxmind.layers.rules import Rule
from jaxmind.models.mtp import is_mtp_tensor, usual_mtp_name
from jaxmind.models.multimodal import is_in_tower, usual_name
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import brief, check_names, some

logger = logging.getLogger(__name__)

Params = Mapping[Any, Any] | Iterable[tuple[str, Any]] | str | os.PathLike[str]


class TensorTarget(NamedTuple):
    """The parameter that a tensor belongs to, its rule, and its index among the rule's sources."""

    path: str
    rule: Rule
    source: int


class TensorIndex:
    """Every name that a model's tensors may have."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self._has_warned = spec, False
        untied = replace(spec, tied_head=False)
        layouts = [weight_rules(untied, stacked=stacked) for stacked in (False, True)]
        [self.embedding], [head] = layouts[0][EMBEDDING].sources, layouts[0][HEAD].sources
        self.tied_head = head if spec.tied_head else None
        self.targets = {
            name: TensorTarget(path, rule, source)
            for rules in layouts
            for path, rule in rules.items()
            for source, name in enumerate(rule.sources)
        }

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.usual_name(name) in self.targets

    def usual_name(self, name: str) -> str:
        """The name in `targets`, which lacks a multimodal checkpoint's prefix."""
        if self.spec.mtp and is_mtp_tensor(name):
            return usual_mtp_name(name)
        return usual_name(name) if self.spec.towers else name

    def is_unused(self, name: str) -> bool:
        if self.spec.is_in_unused_module(name) or name.startswith(draft_prefixes(self.spec)):
            return True
        return name.endswith("inv_freq") or is_in_tower(name, self.spec.unused_towers)

    def note_unused(self, name: str) -> None:
        """Layers for multi-token prediction are named like any other, so one may be a mistake."""
        if name.startswith(draft_prefixes(self.spec)) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Not using %s, or any other tensor of the layers for multi-token prediction", name
            )

    def check(self, name: str, header: Any) -> None:
        """`header` is an array, or has the shape and dtype of one."""
        check_names([name], self.targets, "tensor")
        if not (hasattr(header, "shape") and isinstance(getattr(header, "dtype", None), np.dtype)):
            raise ValueError(f"{name} is a {type(header).__name__}: use a JAX or NumPy array")
        is_concrete = isinstance(header, jax.Array) and not isinstance(header, jax.core.Tracer)
        if is_concrete and header.is_deleted():
            raise ValueError(f"{name} has been deleted, as by a donation: pass the new array")
        shape, expected = tuple(header.shape), self.targets[name].rule.tensor_shape(name)
        if shape != expected:
            raise ValueError(f"{name} has shape {shape}, but the config implies {expected}")
        if not jnp.issubdtype(header.dtype, jnp.floating):
            raise ValueError(f"{name} is {header.dtype}: use floats")
        if header.dtype.itemsize == 1:
            raise ValueError(f"{name} is {header.dtype}, without its scales: dequantize it first")

    def choose_rules(self, names: Collection[str]) -> dict[str, Rule]:
        """The parameters that `names` supply in full, each with the rule that reads them."""
        given = set(names) - {self.tied_head}
        # Not in a set's order, which would give each run's program another key in JAX's cache.
        firsts = (x for name, x in self.targets.items() if name in given and x.source == 0)
        return {path: rule for path, rule, _ in firsts if given.issuperset(rule.sources)}

    def missing(self, names: Collection[str]) -> set[str]:
        """The tensors that a whole model needs besides these."""
        rules = self.choose_rules(names)
        wanted = {name for name, target in self.targets.items() if target.path not in rules}
        return wanted - {*names, self.tied_head}

    def check_complete(self, names: Collection[str]) -> None:
        missing = self.missing(names)
        if of_model := {name for name in missing if not is_in_mtp(name)}:
            raise ValueError(f"params lacks {some(of_model)}, which the config calls for")
        if missing:
            raise ValueError(
                f"params lacks {some(missing)}, of the MTP head: add those from the original "
                "checkpoint, or speculate with the method 'suffix'"
            )


class CallerTensors:
    """The caller's tensors, with their names and shapes checked up front. An iterator's have no
    `headers`: they are checked as they arrive, and can be iterated only once."""

    def __init__(
        self,
        params: Params,
        index: TensorIndex,
        config: EngineConfig | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        """With an engine's `config`, a folder's config.json is compared with the model. With a
        `mesh`, a folder's tensors are spread over it."""
        self._index, self.is_from_files = index, isinstance(params, str | os.PathLike)
        self.headers: dict[str, Any] | None = None
        self._pairs: Callable[[], Iterable[tuple[str, Any]]]
        if isinstance(params, str | os.PathLike):
            reader = open_saved(params, index.spec, config)
            stored, self.headers = self._checked_subtree(reader.headers.items())
            names = {stored[name]: name for name in self.headers}
            self._pairs = lambda: ((names[whole], x) for whole, x in reader.read(names, mesh))
        elif isinstance(params, Collection):
            _, self.headers = self._checked_subtree(translated(named_leaves(params)))
            self._pairs = self.headers.items
        else:
            self._pairs = lambda: self._checked(translated(named_leaves(params)))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, x.read() if isinstance(x, Deferred) else x) for name, x in self._pairs())

    def _checked_subtree(
        self, pairs: Iterable[tuple[str, Any]]
    ) -> tuple[dict[str, str], dict[str, Any]]:
        leaves = dict(_once_each(pairs))
        names = find_weights(leaves, self._index)
        headers = dict(self._checked((name, leaves[whole]) for name, whole in names.items()))
        return {self._index.usual_name(name): whole for name, whole in names.items()}, headers

    def _checked(self, pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        index = self._index
        for name, header in _once_each((index.usual_name(name), x) for name, x in pairs):
            if index.is_unused(name):
                index.note_unused(name)
            else:
                index.check(name, header)
                yield name, header


def _once_each(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, leaf in pairs:
        if name in seen:
            raise ValueError(f"params has {name} twice")
        seen.add(name)
        yield name, leaf


def named_leaves(params: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(params, Iterable):
        raise ValueError(
            f"params={brief(params)} is invalid: use a mapping of arrays, pairs of a name and an "
            "array, a checkpoint's folder, or a hub id"
        )
    for pair in params.items() if isinstance(params, Mapping) else params:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"params yields {brief(pair)}: use pairs of a name and an array")
        yield from _leaves(_dotted_name(pair[0]), pair[1])


def _leaves(name: str, node: Any) -> Iterator[tuple[str, Any]]:
    node = node.get_value() if isinstance(node, nnx.Variable) else node
    # The names of the fields tell optax's states apart.
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        node = node._asdict()
    if isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _leaves(f"{name}.{_dotted_name(key)}", child)
    else:
        yield name, node


def _dotted_name(key: Any) -> str:
    return ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
