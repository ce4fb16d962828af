"""Pairs an adapter's tensors, which have PEFT's names, with the projections of a model."""

import logging
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmind.checkpoint.adapter_config import MERGE, AdapterConfig
from jaxmind.checkpoint.rules import is_router, weight_rules
from jaxmind.layers.rules import Rule, Shape
from jaxmind.models.multimodal import is_in_tower
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import some

logger = logging.getLogger(__name__)

# In memory, PEFT puts the adapter's own name before `weight`.
_FACTOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])(\.\w+)??(\.weight)?"
)
# What lies in front of the layers depends on the class that the trainer has loaded.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|_orig_mod)\.)+")
_UNSUPPORTED = {
    "embeddings and the head": r"embed|lm_head|^output\.",
    "experts and their routers": r"\bexperts\b|\.(gate|router|shared_expert_gate)\.",
    "biases": r"\.bias$",
    "DoRA's magnitudes": r"lora_magnitude",
}


class Factors(NamedTuple):
    """One projection's delta is `scale * b @ a`."""

    a: Any  # [rank, inputs]
    b: Any  # [outputs, rank]
    scale: Any


def adaptable_rules(spec: ModelSpec) -> dict[str, Rule]:
    """The rule of each linear layer that can take an adapter, by the path of its weight."""
    return {
        path: rule
        for path, rule in weight_rules(spec).items()
        if rule.quantizable and path.startswith(("blocks.", "per_layer_embeddings."))
        if path.endswith(".weight") and not is_router(path)
    }


def module_name(name: str) -> str:
    """One spelling for a projection, from that of its module or its weight."""
    return _WRAPPERS.sub("", name).removesuffix(".weight")


@lru_cache(maxsize=8)  # A model with experts has tens of thousands of tensors to list.
def projection_shapes(spec: ModelSpec) -> dict[str, Shape]:
    rules = adaptable_rules(spec).values()
    return {module_name(name): shape for rule in rules for name, shape in rule.sources.items()}


def pair_factors(
    tensors: Iterable[tuple[str, Any]], config: AdapterConfig, spec: ModelSpec
) -> dict[str, Factors]:
    """By `module_name`. Every tensor must belong to one of the model's projections."""
    shapes = projection_shapes(spec)
    found: dict[str, dict[str, Any]] = {}
    spellings, unexplained, unused = {}, [], []
    for name, tensor in tensors:
        match = _FACTOR.fullmatch(name)
        plain = module_name(name)
        if is_in_tower(plain, spec.towers) or spec.is_in_unused_module(plain):
            unused.append(name)
        elif not match or name.endswith(".bias") or module_name(match["module"]) not in shapes:
            unexplained.append(name)
        else:
            _check_matrix(name, tensor)
            sides = found.setdefault(module := module_name(match["module"]), {})
            if match["side"] in sides:
                raise ValueError(f"there are two of {module}.lora_{match['side']}: give one")
            sides[match["side"]], spellings[module] = tensor, match["module"]
    if unexplained:
        raise _refusal(unexplained, shapes)
    if not found:
        raise ValueError("there is no lora_A or lora_B for any of the model's projections")
    if unused:
        logger.info("Not using %s, since text does not pass through them", some(unused))
    return {
        module: _paired(spellings[module], sides, shapes[module], config)
        for module, sides in found.items()
    }


def highest_rank(factors: Mapping[str, Factors]) -> int:
    return max(len(each.a) for each in factors.values())


def _check_matrix(name: str, tensor: Any) -> None:
    if not isinstance(tensor, np.ndarray | jax.Array):
        raise ValueError(f"{name} is a {type(tensor).__name__}: use a JAX or NumPy array")
    if (
        isinstance(tensor, jax.Array)
        and not isinstance(tensor, jax.core.Tracer)
        and tensor.is_deleted()
    ):
        raise ValueError(f"{name} has been deleted, as by a donation: pass the new array")
    if not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.dtype.itemsize == 1:
        raise ValueError(f"{name} is {tensor.dtype}: use floats of 16 bits or more")
    if tensor.ndim != 2 or not tensor.size:
        raise ValueError(f"{name} has shape {tensor.shape}: use a matrix that is not empty")


def _paired(module: str, sides: dict[str, Any], shape: Shape, config: AdapterConfig) -> Factors:
    if missing := {"A", "B"} - sides.keys():
        raise ValueError(f"{module}.lora_{missing.pop()} is missing: give both factors")
    (outputs, inputs), a, b = shape, sides["A"], sides["B"]
    if (a.shape[1], b.shape) != (inputs, (outputs, len(a))):
        raise ValueError(
            f"{module} has lora_A {a.shape} and lora_B {b.shape}, but the model needs "
            f"(rank, {inputs}) and ({outputs}, rank): check that it was trained on this model"
        )
    return Factors(a, b, config.scale(module, len(a)))


def _refusal(names: list[str], shapes: Mapping[str, Shape]) -> ValueError:
    for what, pattern in _UNSUPPORTED.items():
        if alike := [name for name in names if re.search(pattern, module_name(name))]:
            return ValueError(f"adapters for {what} are not supported ({some(alike)}): {MERGE}")
    kinds = {module.rpartition(".")[2] for module in shapes}
    return ValueError(
        f"the model has no place for {some(names)}: it takes lora_A and lora_B for its layers' "
        f"{some(kinds, 12)}. Check that the adapter is plain LoRA, and was trained on this model"
    )
