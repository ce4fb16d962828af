"""`token_logprobs`: the engine's own layers as a pure function of a trainer's parameters."""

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

from jaxmind.checkpoint.params import Catalogue, Params, Tensors
from jaxmind.checkpoint.rules import EMBEDDING, HEAD
from jaxmind.checkpoint.spreading import Spreads
from jaxmind.layers.attention import Whole
from jaxmind.layers.causal import in_chunks
from jaxmind.layers.sharding import Unplaced
from jaxmind.models.decoder import Decoder
from jaxmind.models.families import read_spec
from jaxmind.models.hf_config import as_dict
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import brief, check_choice, check_float, check_int


def token_logprobs(
    hf_config: Any,
    params: Params,
    tokens: ArrayLike,
    *,
    attention_mask: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    vocab_size: int | None = None,
    dtype: DTypeLike | None = None,
) -> Float[Array, "*seqs length-1"]:
    """The log-probability, in float32, of each token after the first, given those before it.

    Tokens whose `attention_mask` is 0 are padding, wherever they are: they take no position, and
    their result is 0. Ids from `vocab_size` on get no probability, as when the sampler has a
    tokenizer of that size. The model runs in `dtype`, by default that of the embedding.
    """
    spec = read_spec(as_dict(hf_config))
    if spec.quantization:
        raise ValueError("token_logprobs takes dense weights: drop the quantization_config")
    catalogue = Catalogue(spec)
    arrays = dict(Tensors(params, catalogue))
    catalogue.check_complete(arrays)
    dtype = jnp.dtype(dtype or jax.dtypes.canonicalize_dtype(arrays[catalogue.embedding].dtype))
    check_choice("dtype", dtype.name, ("float32", "bfloat16", "float16"))
    if isinstance(temperature, Real):
        check_float("temperature", temperature, 0, 1e6, open_low=True)
    elif jnp.ndim(temperature):
        raise ValueError(f"temperature has shape {jnp.shape(temperature)}: use one number")
    vocab = (
        spec.vocab
        if vocab_size is None
        else min(check_int("vocab_size", vocab_size, 1), spec.vocab)
    )
    ids, live = _checked(tokens, attention_mask, vocab)

    by_seq = None
    meshes = (jax.typeof(x).sharding.mesh for x in (ids, *arrays.values()))
    if mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None):
        layout = jax.typeof(ids).sharding.spec
        by_seq = NamedSharding(mesh, layout.update(partitions=layout[:-1]))
    with jax.sharding.use_abstract_mesh(mesh) if mesh else nullcontext():
        return _program(spec, dtype, vocab, by_seq)(arrays, ids, live, temperature)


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
    mask = np.ones(ids.shape, bool) if mask is None else mask
    live = (mask if isinstance(mask, jax.Array) else np.asarray(mask)).astype(bool)
    if live.shape != ids.shape:
        raise ValueError(f"attention_mask has shape {live.shape}, and tokens {ids.shape}")
    if isinstance(ids, np.ndarray) and isinstance(live, np.ndarray):
        wrong = ids[live & ((ids < 0) | (ids >= vocab))]
        if wrong.size:
            raise ValueError(f"tokens has token id {wrong[0]}: use 0 to {vocab - 1}")
    return ids.astype(np.int32), live


def _logprobs(
    spec: ModelSpec,
    dtype: jnp.dtype,
    vocab: int,
    arrays: dict[str, Array],
    ids: Array,
    live: Array,
    temperature: Array,
) -> Array:
    shape = *ids.shape[:-1], ids.shape[-1] - 1
    if not shape[-1]:
        return jnp.zeros(shape, jnp.float32)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        ids, live = jnp.atleast_2d(jnp.where(live, ids, 0), live)
        # With the padding moved to the end, causality alone hides it.
        packed = jnp.take_along_axis(ids, jnp.argsort(~live, axis=1, stable=True), axis=1)
        model = _decoder(spec, dtype, arrays)
        scores = _score(model, packed, live.sum(axis=1), temperature, vocab)
        place = jnp.cumsum(live, axis=1)[:, 1:] - 2
        scores = jnp.where(
            live[:, 1:] & (place >= 0), jnp.take_along_axis(scores, place.clip(0), 1), 0
        )
        # JAX would clamp a bad id, and nothing can be raised from a compiled program.
        sound: Bool[Array, "seqs 1"] = ((ids >= 0) & (ids < vocab)).all(axis=1, keepdims=True)
        return jnp.where(sound, scores, jnp.nan).reshape(shape)


def _decoder(spec: ModelSpec, dtype: jnp.dtype, arrays: dict[str, Array]) -> Decoder:
    model = Decoder(spec, Unplaced(dtype))
    spreads = Spreads(spec, model.on)
    for path, rule in Catalogue(spec).choose_rules(arrays).items():
        fused = spreads[path].apply(rule.combine(*(arrays[x].astype(dtype) for x in rule.sources)))
        if path in (EMBEDDING, HEAD):  # Their gradients are long sums, which 16 bits would lose.
            fused = fused.astype(jnp.float32)
        param = model.module(path)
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
    stretch = jnp.broadcast_to(model.spec.rope.stretch(lengths), seqs).astype(jnp.float32)
    positions = jnp.tile(jnp.arange(length, dtype=jnp.int32), seqs)
    batches = [Whole(length)] * len(groups.windows)
    contexts = model.contexts(positions, stretch.repeat(length), batches)
    hidden, _ = model(ids[:, :-1].ravel(), [None] * groups.arrays, contexts)

    def chosen(hidden: Array, targets: Array) -> Array:
        logits = model.logits(hidden.reshape(targets.size, -1))[:, :vocab] / jnp.float32(
            temperature
        )
        picked = jnp.take_along_axis(logits, targets.reshape(-1, 1), axis=1, mode="clip")[:, 0]
        return (picked - jax.nn.logsumexp(logits, axis=1)).reshape(targets.shape)

    return in_chunks(chosen, hidden[-1].reshape(seqs, length, -1), ids[:, 1:])
