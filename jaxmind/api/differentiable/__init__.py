"""`token_logprobs`: the engine's own layers as a pure function of a trainer's parameters."""

from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jaxmind.api.differentiable.adapter import checked_adapter
from jaxmind.api.differentiable.arguments import (
    check_temperature,
    checked_experts,
    checked_filters,
    checked_tokens,
)
from jaxmind.api.differentiable.program import Inputs, Options, TokenScores, jitted
from jaxmind.checkpoint.params import CallerTensors, Params, TensorIndex
from jaxmind.models.families import overflows_float16, read_spec
from jaxmind.models.hf_config import as_dict
from jaxmind.validation import check_choice, check_flag, check_int

__all__ = ["TokenScores", "token_logprobs"]


def token_logprobs(
    hf_config: Any,
    params: Params,
    tokens: ArrayLike,
    *,
    attention_mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    routed_experts: ArrayLike | None = None,
    adapter: Params | None = None,
    lora_config: Any = None,
    vocab_size: int | None = None,
    dtype: DTypeLike | None = None,
    return_entropies: bool = False,
    return_hidden_states: bool = False,
) -> Any:
    """The log-probability, in float32, of each token after the first, given those before it. With
    `return_entropies` or `return_hidden_states`, a `TokenScores` in place of that array.

    `attention_mask` is 1 for a token and 0 for padding, wherever that is: it takes no position, and
    its result is 0. A new sequence starts wherever `segment_ids` change, and there 0 is padding.
    `temperature`, `top_k`, `top_p` and `min_p` are the sampler's, and a token that they drop is
    scored as if it had been kept too. Ids from `vocab_size` on get no probability, as when the
    sampler has a tokenizer of that size. The model runs in `dtype`, by default the embedding's.
    Tokens go to their `routed_experts`, as the engine reports them, with the router's own weights.
    `adapter` and `lora_config` are as for `LLM.update_adapter`.
    """
    spec = read_spec(config := as_dict(hf_config))
    if spec.is_quantized:
        raise ValueError("token_logprobs takes dense weights: drop the quantization_config")
    index = TensorIndex(spec)
    arrays = dict(CallerTensors(params, index))
    index.check_complete(arrays)
    dtype = jnp.dtype(dtype or _default_dtype(config, arrays[index.embedding].dtype))
    check_choice("dtype", dtype.name, ("float32", "bfloat16", "float16"))
    check_temperature(temperature)
    vocab = spec.vocab
    if vocab_size is not None:
        vocab = min(check_int("vocab_size", vocab_size, 1), vocab)
    check_flag("return_entropies", return_entropies)
    check_flag("return_hidden_states", return_hidden_states)
    ids, mask, segments = checked_tokens(tokens, attention_mask, segment_ids, vocab)
    experts = checked_experts(routed_experts, spec, mask, segments)
    factors = checked_adapter(adapter, lora_config, spec)

    by_seq = None
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves([ids, arrays, factors]))
    if mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None):
        layout = jax.typeof(ids).sharding.spec
        by_seq = NamedSharding(mesh, layout.update(partitions=layout[:-1]))
    run = jitted(Options(spec, dtype, vocab, return_entropies, return_hidden_states), by_seq)
    with jax.transfer_guard("allow"):
        filters = checked_filters(top_k, top_p, min_p, vocab)
        # Uploaded here, since the backward pass needs them too, and runs under the caller's guard.
        inputs = Inputs(ids, mask, segments, temperature, filters, experts, factors)
        inputs = jax.tree.map(jnp.asarray, inputs)
        with jax.sharding.use_abstract_mesh(mesh) if mesh else nullcontext():
            scores = run(arrays, inputs)
    return scores if return_entropies or return_hidden_states else scores.logprobs


def _default_dtype(config: dict[str, Any], stored: np.dtype) -> DTypeLike:
    if stored == jnp.float16 and overflows_float16(config):
        return jnp.bfloat16
    return jax.dtypes.canonicalize_dtype(stored)
