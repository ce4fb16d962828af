"""A qwix adapter, as PEFT would name and lay it out.

qwix keeps `w_lora_a`, `[*inputs, rank]`, and `w_lora_b`, `[rank, *outputs]`, beside a weight `w`.
Their scale is not in the state, but in the rules of the provider that was applied to the model.
"""

import re
from typing import Any

import jax
from flax import nnx

from jaxmind.checkpoint.params import named_leaves
from jaxmind.checkpoint.tunix_state import TOWERS, find_layout, run_on_own_mesh

_SUFFIX_A, _SUFFIX_B = "_lora_a", "_lora_b"


def read_adapter(model: Any, state: Any = None) -> tuple[dict[str, jax.Array], dict[str, Any]]:
    """The `factors` and the `lora_config` for `LLM.update_adapter`, from a Tunix model with qwix's
    LoRA. `state` holds newer values of its `nnx.LoRAParam`s."""
    leaves = dict(named_leaves(nnx.state(model, nnx.LoRAParam) if state is None else state))
    arrays = {name: x for name, x in leaves.items() if not name.startswith(TOWERS)}
    weights = [name.removesuffix(_SUFFIX_A) for name in arrays if name.endswith(_SUFFIX_A)]
    if not weights or set(arrays) != {w + x for w in weights for x in (_SUFFIX_A, _SUFFIX_B)}:
        raise ValueError(
            f"an adapter must be qwix's, with only pairs of *{_SUFFIX_A} and *{_SUFFIX_B}: "
            "make the model with qwix.apply_lora_to_model"
        )
    alphas = {module: _alpha(model, weight) for weight in weights for module in _modules(weight)}
    usual = next(iter(alphas.values()))
    others = {re.escape(module): alpha for module, alpha in alphas.items() if alpha != usual}
    return run_on_own_mesh(_factors, arrays), {"lora_alpha": usual, "alpha_pattern": others}


def refuse_quantization(model: Any) -> None:
    for rule in _rules(model):
        for name in ("weight_qtype", "act_qtype"):
            if getattr(rule, name) is not None:
                raise ValueError(
                    f"qwix's {name} is not supported: train on dense weights. "
                    "The engine's own quantization='fp8' can be used beside them"
                )


@jax.jit
def _factors(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    factors = {}
    for weight in (name.removesuffix(_SUFFIX_A) for name in arrays if name.endswith(_SUFFIX_A)):
        down, up, modules = arrays[weight + _SUFFIX_A], arrays[weight + _SUFFIX_B], _modules(weight)
        rank = down.shape[-1]
        # Projections that Tunix fuses share the first factor.
        for module, rows in zip(
            modules, up.reshape(rank, len(modules), -1).swapaxes(0, 1), strict=True
        ):
            factors[f"{module}.lora_A.weight"] = down.reshape(-1, rank).T
            factors[f"{module}.lora_B.weight"] = rows.T
    return factors


def _modules(weight: str) -> list[str]:
    layout = find_layout(weight)
    if layout is None or set(layout.axes) != {"i", "o"}:
        raise ValueError(f"an adapter on {weight} is not supported: leave it out of module_path")
    return [name.removesuffix(".weight") for name in layout.names]


def _alpha(model: Any, weight: str) -> float:
    """As in qwix, the first rule that matches applies."""
    *path, parameter = weight.split(".")
    operation = "dot_general" if parameter == "kernel" else "einsum"
    for rule in _rules(model):
        takes_operation = not rule.op_names or operation in rule.op_names
        if takes_operation and re.fullmatch(rule.module_path, "/".join(path)):
            return rule.alpha
    raise ValueError(f"no qwix rule of the model has an alpha for {weight}")


def _rules(model: Any) -> list[Any]:
    """qwix has no public way to read a model's rules."""
    provider = getattr(model, "_qwix_provider", None)
    return provider._rules if provider else []
