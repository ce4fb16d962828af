"""One kernel for sm_90, in Pallas (Mosaic GPU), where XLA needs three passes over the batch.

A warpgroup takes one member of one token, in all KV heads. Nothing goes through shared memory.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.jax_internals import writing_refs
from pallas_kernels.mosaic import Ref
from pallas_kernels.prepare_qkv.operands import HeadNorm, Rotation


def prepare_qkv(
    qkv: Array,
    norm: HeadNorm | None,
    rotation: Rotation,
    cache: Array,
    cells: Array,
    k_equals_v: bool,
) -> tuple[Array, Array]:
    _, kv_heads, qkv_heads, head_dim = qkv.shape
    pool = jax.new_ref(cache.reshape(-1, kv_heads, 2, head_dim))
    kernel = _declare(qkv, qkv_heads - (1 if k_equals_v else 2), pool)
    q = writing_refs(kernel)(qkv, norm, rotation, cells)
    return q, jax.freeze(pool).reshape(cache.shape)


def prepare_queries(q: Array, norm: HeadNorm | None, rotation: Rotation) -> Array:
    return _declare(q, q.shape[2], pool=None)(q, norm, rotation, None)


def _declare(qkv: Array, group: int, pool: Ref | None) -> Any:
    tokens, kv_heads, qkv_heads, head_dim = qkv.shape
    return plgpu.kernel(
        partial(_kernel, pool),
        out_type=jax.ShapeDtypeStruct((tokens, kv_heads, group, head_dim), qkv.dtype),
        grid=(tokens * qkv_heads,),
        grid_names=("block",),
        compiler_params=mosaic.options(unsafe_no_auto_barriers=True),
        kernel_name="prepare_qkv",
    )


def _kernel(
    pool_ref: Ref | None, qkv_ref: Ref, norm: Any, rotation: Any, cells_ref: Ref, q_ref: Ref
) -> None:
    _, kv_heads, qkv_heads, head_dim = qkv_ref.shape
    token, member = mosaic.divide(lax.axis_index("block"), qkv_heads)
    shape = kv_heads, head_dim // 2
    halves = [pl.ds(0, head_dim // 2), pl.ds(head_dim // 2, head_dim // 2)]
    layout = mosaic.rows_in_warps(kv_heads, lanes=min(head_dim // 8, 32), run=4)

    cell = None if pool_ref is None else cells_ref[token]
    low, high = plain = [mosaic.load_wide(qkv_ref.at[token, :, member, h], layout) for h in halves]
    rotation = Rotation(*(mosaic.load_row(table.at[token], shape, layout) for table in rotation))
    if norm is not None:
        scales = [mosaic.load_row(norm.scales.at[member, half], shape, layout) for half in halves]
        factor = lax.rsqrt((low * low + high * high).sum(axis=1) / head_dim + norm.eps)
        factor = mosaic.along_rows(factor, low, layout)
        if norm.values:
            plain = [low * factor, high * factor]
        low, high = low * factor * scales[0], high * factor * scales[1]
    turned = rotation.turn(low, high)

    def store(target: Ref, parts: Sequence[Array]) -> None:
        for half, part in zip(halves, parts, strict=True):
            mosaic.store(target.at[:, half], part)

    group = q_ref.shape[2]
    pl.when(member < group)(lambda: store(q_ref.at[token, :, member], turned))
    if pool_ref is not None:  # The last member gives V, even if it also gives K.
        pl.when(member == group)(lambda: store(pool_ref.at[cell, :, 0], turned))
        pl.when(member == qkv_heads - 1)(lambda: store(pool_ref.at[cell, :, 1], plain))
