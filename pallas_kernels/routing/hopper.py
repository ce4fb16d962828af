"""Routing for sm_90, in Pallas (Mosaic GPU).

A decode step needs three launches: to choose, to dispatch and to combine. The last two give each
token a thread block. Unlike a gather, dispatching reads a token once and writes no padding.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.backends import Backend
from pallas_kernels.grouped_matmul import plan_groups, tile_shape
from pallas_kernels.mosaic import Ref
from pallas_kernels.routing.routes import TINY, HeldExperts, Routes

_TAKEN = -(2**31)  # Below the key of any logit.
_FEW_TOKENS = 512  # Up to here, each thread block can afford to count everyone's choices.
_COUNTED_AT_ONCE = 64
_WARPS, _THREADS = 4, 128


def dispatch(
    x: Array,
    logits: Array,
    live: Array,
    scores: Array | None,
    top_k: int,
    normalised: bool,
    backend: Backend,
    held: HeldExperts | None,
) -> tuple[Array, Routes]:
    (tokens, hidden), experts = x.shape, logits.shape[1]
    tiles, size = tile_shape(tokens, top_k, experts, backend)
    chosen, weight, is_chosen = choose(logits, live, scores, top_k, normalised)
    own = chosen
    if held:
        own = held.renumber(chosen, experts)
        is_chosen = (own[..., None] == jnp.arange(experts)).any(axis=0).astype(is_chosen.dtype)

    copies = jax.ShapeDtypeStruct((tiles * size, hidden), x.dtype)
    if tokens == 1:  # XLA fuses this copy with the norm before it.
        expert, _, row = plan_groups(own.T, experts, backend, has_gaps=bool(held))
        y = jnp.broadcast_to(x, copies.shape)
    elif tokens <= _FEW_TOKENS and tokens % _WARPS == 0:
        tables = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((tiles,), (tokens, top_k))]
        kernel = _launch(_plan_and_dispatch, "plan_and_dispatch", tokens, copies, *tables)
        y, expert, row = kernel(x, own, is_chosen)
    else:
        expert, _, row = plan_groups(own.T, experts, backend)
        [y] = _launch(_dispatch, "dispatch", tokens, copies)(x, row)
    return y.reshape(tiles, size, hidden), Routes(expert, row, weight.T, chosen.T)


def choose(
    logits: Array, live: Array | None, scores: Array | None, top_k: int, normalised: bool
) -> tuple[Array, Array, Array]:
    """The experts and their weights, both [top_k, tokens], and a mark for each token and expert."""
    tokens, experts = logits.shape
    together = math.gcd(tokens, _WARPS)
    return _launch(
        partial(_choose_experts, together, normalised),
        "choose_experts",
        tokens // together,
        jax.ShapeDtypeStruct((top_k, tokens), jnp.int32),
        jax.ShapeDtypeStruct((top_k, tokens), jnp.float32),
        jax.ShapeDtypeStruct((tokens, experts), jnp.int16),
    )(logits, live.astype(jnp.int32) if live is not None and tokens > 1 else None, scores)


def combine(y: Array, routes: Routes, residual: Array | None) -> Array:
    tokens = len(routes.row)
    kernel = _launch(
        _combine, "combine", tokens, jax.ShapeDtypeStruct((tokens, y.shape[1]), y.dtype)
    )
    # Transposed back to how `_choose_experts` wrote them, the weights need no copy.
    return kernel(y, routes.row, routes.weight.T, residual)[0]


def _choose_experts(
    together: int,
    normalised: bool,
    logits_ref: Ref,
    live_ref: Ref | None,
    scores_ref: Ref | None,
    chosen_ref: Ref,
    weight_ref: Ref,
    is_chosen_ref: Ref,
) -> None:
    """A warp picks out one token's best logits in turn, where XLA would sort them all."""
    experts, tokens = logits_ref.shape[1], pl.ds(lax.axis_index("block") * together, together)
    layout = _warp_to_a_row(together, experts)
    logits = mosaic.load_wide(logits_ref.at[tokens], layout)
    index = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=layout)

    def spread(column: Array) -> Array:
        return mosaic.along_rows(column, logits, layout)

    def store(target: Ref, choice: int, column: Array) -> None:
        if together == 1:  # JAX 0.12 cannot store a vector of one element.
            target[choice, tokens.start] = column.max()
        else:
            mosaic.store(target.at[choice, tokens], column)

    if live_ref is not None:
        live = plgpu.load(live_ref.at[tokens], layout=layout.reduce(1), optimized=False)
        index = lax.select(spread(live) > 0, index, lax.full_like(index, experts))
    scores = None if scores_ref is None else mosaic.load_wide(scores_ref.at[tokens], layout)
    # Integers have a total order, so that NaN cannot make a token choose an expert twice.
    keys = lax.max(_flip_negatives(lax.bitcast_convert_type(logits, jnp.int32)), _TAKEN + 1)
    none, taken, best = lax.full_like(index, experts), lax.full_like(keys, _TAKEN), []
    for choice in range(chosen_ref.shape[0]):
        key = keys.max(axis=1)
        expert = lax.select(keys == spread(key), index, none).min(axis=1)
        # With the constant first, Mosaic GPU would take the result for unsigned.
        keys = lax.select(index != spread(expert), keys, taken)
        store(chosen_ref, choice, expert)
        if scores is None:
            best.append(lax.bitcast_convert_type(_flip_negatives(key), jnp.float32))
        else:
            own = lax.select(index == spread(expert), scores, lax.full_like(scores, 0))
            best.append(own.sum(axis=1))
    mosaic.store(is_chosen_ref.at[tokens], ((keys == taken) & (index < none)).astype(jnp.int32))

    if scores is None:
        shares = [lax.exp(logit - best[0]) for logit in best]
        total = sum(shares) if normalised else lax.exp(logits - spread(best[0])).sum(axis=1)
    else:
        shares = best
        total = sum(best[1:], best[0] + TINY) if normalised else lax.full_like(best[0], 1)
    for choice, share in enumerate(shares):
        store(weight_ref, choice, share / total)


def _flip_negatives(bits: Array) -> Array:
    """Makes the bits of floats sort as the floats do. It is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def _plan_and_dispatch(
    x_ref: Ref, chosen_ref: Ref, is_chosen_ref: Ref, out_ref: Ref, expert_ref: Ref, row_ref: Ref
) -> None:
    """Gives the plan that `plan_groups` does, which takes XLA six launches."""
    (tokens, experts), [tiles] = is_chosen_ref.shape, expert_ref.shape
    token, size = lax.axis_index("block"), out_ref.shape[0] // tiles
    x = _load_token(x_ref, token)
    choices = [chosen_ref[choice, token] for choice in range(chosen_ref.shape[0])]

    earlier, everyone = _count_choices(is_chosen_ref, token)
    own_tiles = lax.div(everyone + (size - 1), size)
    layout = _warp_to_a_row(_WARPS, experts).reduce(0)
    index = plgpu.broadcasted_iota(jnp.int32, (experts,), 0, layout=layout)
    zeros, own_rows = lax.full_like(earlier, 0), own_tiles * size
    for choice, expert in enumerate(choices):
        rank = lax.select(index == expert, earlier, zeros)
        row = lax.select(index < expert, own_rows, rank).sum()
        row_ref[token, choice] = lax.select(expert < experts, row, tiles * size)

        @pl.when(expert < experts)
        def copy(row: Array = row, expert: Array = expert) -> None:
            _store_token(out_ref, row, x)
            tile, place = mosaic.divide(row, size)

            @pl.when(place == 0)
            def label_tile() -> None:
                expert_ref[tile] = expert

    first_spare = own_tiles.sum() + token

    @pl.loop(0, lax.div(tiles - first_spare + (tokens - 1), tokens))
    def label_spare_tile(turn: Array) -> None:
        expert_ref[first_spare + turn * tokens] = jnp.int32(experts)


def _count_choices(is_chosen_ref: Ref, token: Array) -> tuple[Array, Array]:
    """How many tokens before this one chose each expert, and how many in all."""
    tokens, experts = is_chosen_ref.shape
    shape = math.gcd(tokens, _COUNTED_AT_ONCE), experts
    layout = _warp_to_a_row(*shape)

    def add(turn: Array, counts: Array) -> Array:
        first = turn * shape[0]
        marks = plgpu.load(is_chosen_ref.at[pl.ds(first, shape[0])], layout=layout, optimized=False)
        is_earlier = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout) < token - first
        # The two counts share an integer, so that the warps exchange their sums only once.
        return counts + marks.astype(jnp.int32) * jnp.where(is_earlier, 0x10001, 1)

    zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.int32), layout)
    counts = lax.fori_loop(0, tokens // shape[0], add, zeros).sum(axis=0)
    return counts >> 16, counts & 0xFFFF


def _dispatch(x_ref: Ref, row_ref: Ref, out_ref: Ref) -> None:
    token = lax.axis_index("block")
    x = _load_token(x_ref, token)

    @pl.loop(0, row_ref.shape[1])
    def copy(choice: Array) -> None:
        row = row_ref[token, choice]
        pl.when(row < out_ref.shape[0])(lambda: _store_token(out_ref, row, x))


def _combine(
    y_ref: Ref, row_ref: Ref, weight_ref: Ref, residual_ref: Ref | None, out_ref: Ref
) -> None:
    token = lax.axis_index("block")
    rows = [row_ref[token, choice] for choice in range(row_ref.shape[1])]
    if residual_ref is None:
        sizes = [span.size for span in _spans(out_ref)]
        start = [plgpu.layout_cast(jnp.zeros(size, jnp.float32), _strided(size)) for size in sizes]
    else:
        start = [x.astype(jnp.float32) for x in _load_token(residual_ref, token)]
    is_live = rows[0] < y_ref.shape[0]

    @pl.when(is_live)
    def add_choices() -> None:
        total = list(start)
        for choice, row in enumerate(rows):
            for i, y in enumerate(_load_token(y_ref, row)):
                total[i] += y.astype(jnp.float32) * weight_ref[choice, token]
        _store_token(out_ref, token, total)

    pl.when(~is_live)(lambda: _store_token(out_ref, token, start))


def _warp_to_a_row(rows: int, experts: int) -> Any:
    return mosaic.rows_in_warps(rows, lanes=32, run=math.gcd(4, experts // 32))


def _spans(tokens_ref: Ref) -> list[Any]:
    """The threads share each span evenly. So any rest of a token goes in one that overlaps."""
    hidden = tokens_ref.shape[1]
    rest = [pl.ds(hidden - _THREADS, _THREADS)] if hidden % _THREADS else []
    return [pl.ds(0, hidden - hidden % _THREADS), *rest]


def _strided(size: int) -> Any:
    return plgpu.Layout.WG_STRIDED((size,), vec_size=math.gcd(8, size // _THREADS))


def _load_token(tokens_ref: Ref, index: Array) -> list[Array]:
    return [
        plgpu.load(tokens_ref.at[index, span], layout=_strided(span.size), optimized=False)
        for span in _spans(tokens_ref)
    ]


def _store_token(tokens_ref: Ref, index: Array, token: list[Array]) -> None:
    for span, values in zip(_spans(tokens_ref), token, strict=True):
        mosaic.store(tokens_ref.at[index, span], values)


def _launch(kernel: Callable[..., None], name: str, blocks: int, *results: Any) -> Any:
    return plgpu.kernel(
        kernel,
        out_type=results,
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=mosaic.options(unsafe_no_auto_barriers=True),
        kernel_name=name,
    )
