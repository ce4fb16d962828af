"""`token_logprobs`: the engine's own layers as a pure function of a trainer's parameters."""

import logging
from contextlib import nullcontext
from functools import lru_cache, partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int32

from jaxmind.checkpoint.params import CallerTensors, Params, TensorIndex
from jaxmind.checkpoint.rules import EMBEDDING, HEAD, ShardLayouts
from jaxmind.layers.batch import DenseBatch
from jaxmind.layers.causal import in_chunks
from jaxmind.layers.sharding import Unplaced
from jaxmind.models.decoder import Decoder
from jaxmind.models.families import overflows_float16, read_spec
from jaxmind.models.hf_config import as_dict
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import brief, check_choice, check_float, check_int

logger = logging.getLogger(__name__)


def token_logprobs(
    hf_config: Any,
    params: Params,
    tokens: ArrayLike,
    *,
    attention_mask: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    vocab_size: int | None = None,
    dtype: DTypeLike | None = None,
) -> Float[Array, "*seqs targets"]:
    """The log-probability, in float32, of each token after the first, given those before it.

    `attention_mask` is 1 for a token and 0 for padding, wherever that is: it takes no position, and
    its result is 0. Ids from `vocab_size` on get no probability, as when the sampler has a
    tokenizer of that size. The model runs in `dtype`, by default that of the embedding.
    """
    spec = read_spec(config := as_dict(hf_config))
    if spec.is_quantized:
        raise ValueError("token_logprobs takes dense weights: drop the quantization_config")
    index = TensorIndex(spec)
    arrays = dict(CallerTensors(params, index))
    index.check_complete(arrays)
    dtype = jnp.dtype(dtype or _default_dtype(config, arrays[index.embedding].dtype))
    check_choice("dtype", dtype.name, ("float32", "bfloat16", "float16"))
    if isinstance(temperature, Real):
        check_float("temperature", temperature, 0, 1e6, open_low=True)
    elif jnp.ndim(temperature):
        raise ValueError(f"temperature has shape {jnp.shape(temperature)}: use one number")
    vocab = spec.vocab
    if vocab_size is not None:
        vocab = min(check_int("vocab_size", vocab_size, 1), vocab)
    ids, mask = _checked(tokens, attention_mask, vocab)

    by_seq = None  # Under a mesh with explicit axes, the sharding of the result.
    meshes = (jax.typeof(x).sharding.mesh for x in (ids, *arrays.values()))
    if mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None):
        layout = jax.typeof(ids).sharding.spec
        by_seq = NamedSharding(mesh, layout.update(partitions=layout[:-1]))
    with jax.transfer_guard("allow"):
        # Uploaded here, since the backward pass needs them too, and runs under the caller's guard.
        inputs = [jnp.asarray(x) for x in (ids, mask, temperature)]
        with jax.sharding.use_abstract_mesh(mesh) if mesh else nullcontext():
            return _program(spec, dtype, vocab, by_seq)(arrays, *inputs)


def _default_dtype(config: dict[str, Any], stored: np.dtype) -> DTypeLike:
    if stored == jnp.float16 and overflows_float16(config):
        return jnp.bfloat16
    return jax.dtypes.canonicalize_dtype(stored)


@lru_cache(maxsize=32)
def _program(spec: ModelSpec, dtype: jnp.dtype, vocab: int, by_seq: NamedSharding | None) -> Any:
    run: Any = partial(_logprobs, spec, dtype, vocab)
    if by_seq:  # The layers do not name the caller's explicit axes, so XLA is left to follow them.
        run = jax.sharding.auto_axes(run, axes=by_seq.mesh.explicit_axes, out_sharding=by_seq)
    return jax.jit(run)


def _checked(tokens: Any, mask: Any, vocab: int) -> tuple[Any, Any]:
    ids = tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
    if ids.ndim not in (1, 2) or ids.dtype.kind not in "iu" or not ids.size:
        raise ValueError(
            f"tokens={brief(tokens)} is invalid: use integers, [length] or [seqs, length]"
        )
    live = np.ones(ids.shape, bool) if mask is None else _checked_mask(mask)
    if live.shape != ids.shape:
        raise ValueError(f"attention_mask has shape {live.shape}, and tokens {ids.shape}")
    if isinstance(ids, np.ndarray) and isinstance(live, np.ndarray):
        wrong = ids[live & ((ids < 0) | (ids >= vocab))]
        if wrong.size:
            raise ValueError(f"tokens has token id {wrong[0]}: use 0 to {vocab - 1}")
    return ids.astype(np.int32), live


def _checked_mask(mask: Any) -> Any:
    """A mask whose values cannot be read here is left for the program to check."""
    on_device = isinstance(mask, jax.Array)
    if on_device and (
        mask.dtype == bool or isinstance(mask, jax.core.Tracer) or not mask.is_fully_addressable
    ):
        return mask
    values = np.asarray(jax.device_get(mask))
    remedy = (
        "use 1 for a token and 0 for padding. Segment ids and additive masks are not supported, "
        "so give each sequence a row of its own"
    )
    if (wrong := values[(values != 0) & (values != 1)]).size:
        raise ValueError(f"attention_mask holds {wrong[0]}: {remedy}")
    if jnp.issubdtype(values.dtype, jnp.floating) and not values.any():
        raise ValueError(f"attention_mask is 0.0 throughout, like an additive mask: {remedy}")
    return mask if on_device else values.astype(bool)


def _logprobs(
    spec: ModelSpec,
    dtype: jnp.dtype,
    vocab: int,
    arrays: dict[str, Array],
    ids: Array,
    mask: Array,
    temperature: Array,
) -> Array:
    shape = *ids.shape[:-1], ids.shape[-1] - 1
    if not shape[-1]:
        return jnp.zeros(shape, jnp.float32)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        live = mask.astype(bool)
        is_binary = (mask == live).all()
        ids, live = jnp.atleast_2d(jnp.where(live, ids, 0), live)
        # With the padding moved to the end, causality alone hides it.
        packed = jnp.take_along_axis(ids, jnp.argsort(~live, axis=1, stable=True), axis=1)
        model = _decoder(spec, dtype, arrays)
        scores = _score(model, packed, live.sum(axis=1), temperature, vocab)
        # Move the scores back. The nth real token, counted from 1, has score n - 2.
        place = jnp.cumsum(live, axis=1)[:, 1:] - 2
        scores = jnp.where(
            live[:, 1:] & (place >= 0), jnp.take_along_axis(scores, place.clip(0), 1), 0
        )
        # JAX would clamp a bad id, and nothing can be raised from a compiled program.
        in_vocab: Bool[Array, "seqs 1"] = ((ids >= 0) & (ids < vocab)).all(axis=1, keepdims=True)
        # As a factor, the NaN reaches the gradient too, which would otherwise be a silent 0.
        return (scores * jnp.where(in_vocab & is_binary, 1, jnp.nan)).reshape(shape)


def _decoder(spec: ModelSpec, dtype: jnp.dtype, arrays: dict[str, Array]) -> Decoder:
    model = Decoder(spec, Unplaced(dtype))
    layouts, index = ShardLayouts(model), TensorIndex(spec)
    if index.tied_head in arrays:
        logger.warning(
            "Ignoring %s, so its gradient is 0: the config ties it to %s. Leave it out, or to "
            "train it on its own, set tie_word_embeddings to false",
            index.tied_head,
            index.embedding,
        )
    for path, rule in index.choose_rules(arrays).items():
        fused = layouts[path].apply(rule.combine(*(arrays[x].astype(dtype) for x in rule.sources)))
        if path in (EMBEDDING, HEAD):  # Their gradients are long sums, which 16 bits would lose.
            fused = fused.astype(jnp.float32)
        param = model.dense_param(path)
        padding = [(0, want - have) for want, have in zip(param.shape, fused.shape, strict=True)]
        param.set_value(jnp.pad(fused, padding))
    return model


def _score(
    model: Decoder,
    ids: Int32[Array, "seqs length"],
    lengths: Int32[Array, " seqs"],
    temperature: Array,
    vocab: int,
) -> Float[Array, "seqs length-1"]:
    (seqs, length), groups = ids[:, 1:].shape, model.spec.cache_groups
    rope_scale = jnp.broadcast_to(model.spec.rope_scale(lengths), seqs).astype(jnp.float32)
    positions = jnp.tile(jnp.arange(length, dtype=jnp.int32), seqs)
    batch = DenseBatch(positions, rope_scale.repeat(length), length)
    hidden, _ = model(ids[:, :-1].ravel(), [None] * groups.num_pools, batch)

    def chosen(hidden: Array, targets: Array) -> Array:
        logits = model.logits(hidden.reshape(targets.size, -1))[:, :vocab]
        logits /= jnp.float32(temperature)
        picked = jnp.take_along_axis(logits, targets.reshape(-1, 1), axis=1, mode="clip")[:, 0]
        return (picked - jax.nn.logsumexp(logits, axis=1)).reshape(targets.shape)

    return in_chunks(chosen, hidden[-1].reshape(seqs, length, -1), ids[:, 1:])
