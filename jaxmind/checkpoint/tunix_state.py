"""The state of one of Tunix's models, under Hugging Face's names and in its layouts.

Nothing here imports Tunix. A tensor is rearranged only when it is read, on the devices that hold
it, so an update never needs a second copy of the model.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import jax
import numpy as np

from jaxmind.layers.sharding import automatic, check_reachable, put


class Layout(NamedTuple):
    """How Tunix holds the tensors of these `names`, which lie one after another in its array."""

    names: tuple[str, ...]
    axes: str = ""  # A letter for each: i for the inputs, o for the outputs, and e for experts.


def _same(name: str) -> Layout:
    return Layout((name,))


def _matrices(axes: str, *modules: str) -> Layout:
    return Layout(tuple(f"{module}.weight" for module in modules), axes)


_Q, _K, _V, _O = (f"self_attn.{part}_proj" for part in "qkvo")
_LINEAR_MODULES = (
    *(f"mlp.{part}_proj" for part in ("gate", "up", "down")),
    *(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a")),
    "linear_attn.out_proj",
)
_OUTSIDE_LAYERS = {
    "embedder.input_embedding": _same("model.embed_tokens.weight"),
    "final_norm.w": _same("model.norm.weight"),
    "final_norm.scale": _same("model.norm.weight"),
    "lm_head.w": _matrices("io", "lm_head"),
    "embedder.per_layer_input_embedding": _same("model.embed_tokens_per_layer.weight"),
    "embedder.per_layer_model_projection.w": _matrices("io", "model.per_layer_model_projection"),
    "embedder.per_layer_projection_norm.scale": _same("model.per_layer_projection_norm.weight"),
}
_IN_A_LAYER = {
    **{f"{module}.kernel": _matrices("io", module) for module in _LINEAR_MODULES},
    # Llama and the Qwens.
    **{f"attn.{part}_proj.w": _matrices("ioo", f"self_attn.{part}_proj") for part in "qkv"},
    **{f"attn.{part}_bias": _same(f"self_attn.{part}_proj.bias") for part in "qkv"},
    **{f"attn.{part}_norm.w": _same(f"self_attn.{part}_norm.weight") for part in "qk"},
    "attn.o_proj.w": _matrices("iio", _O),
    "input_layernorm.w": _same("input_layernorm.weight"),
    "post_attention_layernorm.w": _same("post_attention_layernorm.weight"),
    # Experts. Two arrays make one tensor, and come in the order of their names.
    "mlp.router.kernel": _matrices("io", "mlp.gate"),
    "mlp.gate_proj": Layout(("mlp.experts.gate_up_proj",), "eio"),
    "mlp.up_proj": Layout(("mlp.experts.gate_up_proj",), "eio"),
    "mlp.down_proj": Layout(("mlp.experts.down_proj",), "eio"),
    # Gated DeltaNet. The convolution has a filter for each channel, as if that were an expert.
    "linear_attn.conv1d.kernel": Layout(("linear_attn.conv1d.weight",), "ioe"),
    "linear_attn.norm.w": _same("linear_attn.norm.weight"),
    "linear_attn.dt_bias": _same("linear_attn.dt_bias"),
    "linear_attn.A_log": _same("linear_attn.A_log"),
    # Gemma 3 and 4.
    "attn.q_einsum.w": _matrices("oio", _Q),
    "attn.kv_einsum.w": _matrices("ooio", _K, _V),
    "attn.qkv_einsum.w": _matrices("ooio", _Q, _K, _V),
    "attn.attn_vec_einsum.w": _matrices("iio", _O),
    "attn._query_norm.scale": _same("self_attn.q_norm.weight"),
    "attn._key_norm.scale": _same("self_attn.k_norm.weight"),
    "pre_attention_norm.scale": _same("input_layernorm.weight"),
    "post_attention_norm.scale": _same("post_attention_layernorm.weight"),
    "pre_ffw_norm.scale": _same("pre_feedforward_layernorm.weight"),
    "post_ffw_norm.scale": _same("post_feedforward_layernorm.weight"),
    # Gemma 4.
    "attn.k_einsum.w": _matrices("oio", _K),
    "skip_scale": _same("layer_scalar"),
    "per_layer_input_gate.w": _matrices("io", "per_layer_input_gate"),
    "per_layer_projection.w": _matrices("io", "per_layer_projection"),
    "post_per_layer_input_norm.scale": _same("post_per_layer_input_norm.weight"),
    "dense_post_ffw_norm.scale": _same("post_feedforward_layernorm_1.weight"),
    "moe_pre_ffw_norm.scale": _same("pre_feedforward_layernorm_2.weight"),
    "moe_post_ffw_norm.scale": _same("post_feedforward_layernorm_2.weight"),
    "moe.router_logits": _matrices("io", "router.proj"),
    "moe.router_scale": _same("router.scale"),
    "moe.per_expert_scale": _same("router.per_expert_scale"),
    "moe.gating_einsum": Layout(("experts.gate_up_proj",), "eooi"),
    "moe.linear": Layout(("experts.down_proj",), "eio"),
}
_LAYER = re.compile(r"(layers\.\d+\.)(.+)")
# The Gemmas', which no text passes through.
TOWERS = ("vision_encoder.", "embedder.mm_", "audio_encoder.", "embedder.audio_")


class Deferred:
    """A tensor that has its shape and dtype, and is made by `read`."""

    def __init__(self, make: Callable[[list[Any]], Any], sources: list[Any]) -> None:
        self._make, self.sources = make, sources
        self.shape, self.dtype = _shape_of(make, sources), sources[0].dtype

    def read(self) -> Any:
        # Without the wait, the copies of many tensors could pile up in the devices' queues.
        return jax.block_until_ready(run_on_own_mesh(self._make, self.sources))


def find_layout(name: str) -> Layout | None:
    """None if this is not the name of a parameter in Tunix."""
    if not (match := _LAYER.fullmatch(name)):
        return _OUTSIDE_LAYERS.get(name)
    layout = _IN_A_LAYER.get(match[2])
    return layout and layout._replace(names=tuple(f"model.{match[1]}{x}" for x in layout.names))


def translated(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Tunix's parameters become Hugging Face's, and all else passes as it is."""
    halves: dict[str, dict[str, Any]] = {}  # Of the experts' gate and up projections.
    for name, array in pairs:
        if name.endswith(("_lora_a", "_lora_b")) and find_layout(name[: -len("_lora_a")]):
            raise ValueError(
                f"{name} is part of a qwix adapter: leave out the nnx.LoRAParams, and give "
                "update_adapter what jaxmind.integrations.tunix.read_adapter returns"
            )
        if (layout := find_layout(name)) is None:
            if not name.startswith(TOWERS):
                yield name, array
        elif not layout.names[0].endswith("mlp.experts.gate_up_proj"):
            yield from _tensors(layout, {name: array})
        elif len(both := halves.pop(layout.names[0], {}) | {name: array}) == 2:
            yield from _tensors(layout, both)
        else:
            halves[layout.names[0]] = both
    for name in (name for half in halves.values() for name in half):
        raise ValueError(f"{name} is alone: give the experts' gate_proj and up_proj together")


def run_on_own_mesh(function: Callable[[Any], Any], arrays: Any) -> Any:
    """Run on the mesh of a pytree's arrays, whatever mesh or transfer guard the caller has set.
    Arrays in pinned host memory go to the devices first."""
    leaves = jax.tree.leaves(arrays)
    if not all(map(_is_on_devices, leaves)):
        return function(arrays)
    shardings = jax.tree.map(lambda array: automatic(array.sharding), arrays)
    with jax.set_mesh(jax.tree.leaves(shardings)[0].mesh), jax.transfer_guard("allow"):
        return function(jax.tree.map(put, arrays, shardings))


def _tensors(layout: Layout, arrays: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, array in arrays.items():
        _check(name, array, layout)
    sources = [arrays[name] for name in sorted(arrays)]
    for part, name in enumerate(layout.names):
        rearrange = _rearrange_jitted if _is_on_devices(sources[0]) else _rearrange
        make = partial(rearrange, axes=layout.axes, part=part, parts=len(layout.names))
        is_traced = any(isinstance(source, jax.core.Tracer) for source in sources)
        yield name, make(sources) if is_traced else Deferred(make, sources)


def _check(name: str, array: Any, layout: Layout) -> None:
    if not isinstance(array, jax.Array | np.ndarray):
        raise ValueError(f"{name} is a {type(array).__name__}: use a JAX or NumPy array")
    if _is_on_devices(array) and array.is_deleted():
        raise ValueError(f"{name} has been deleted, as by a donation: pass the new array")
    if _is_on_devices(array):
        check_reachable(name, array)
    if layout.axes and array.ndim != len(layout.axes):
        raise ValueError(f"{name} has shape {array.shape}, but Tunix's has {len(layout.axes)} axes")


def _rearrange(sources: list[Any], axes: str, part: int, parts: int) -> Any:
    """One of `parts` runs of rows, as `[outputs, inputs]` or `[experts, outputs, inputs]`."""
    if not axes:
        return sources[0]
    groups = [[i for i, kind in enumerate(axes) if kind == wanted] for wanted in "eoi"]
    order = [axis for group in groups for axis in group]
    matrices = [
        x.transpose(order).reshape([math.prod(x.shape[i] for i in each) for each in groups if each])
        for x in sources
    ]
    whole = matrices[0].__array_namespace__().concat(matrices, axis=-2)
    rows = whole.shape[-2] // parts
    return whole[..., part * rows : (part + 1) * rows, :]


_rearrange_jitted = jax.jit(_rearrange, static_argnames=("axes", "part", "parts"))


def _shape_of(make: Callable[[list[Any]], Any], sources: list[Any]) -> tuple[int, ...]:
    return jax.eval_shape(make, [jax.ShapeDtypeStruct(x.shape, bool) for x in sources]).shape


def _is_on_devices(array: Any) -> TypeGuard[jax.Array]:
    return isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
