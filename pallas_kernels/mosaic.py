"""What the Mosaic GPU kernels share."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, UInt16

from pallas_kernels.jax_internals import canonical_layout, map_registers
from pallas_kernels.target import current_target

Ref = Any  # Pallas has no public type for the views that `.at` returns.

MATRIX = plgpu.Layout.WGMMA
COLUMN = MATRIX.reduce(1)  # One value for each row of a MATRIX.
ROW = MATRIX.reduce(0)


def options(**others: int) -> Any:
    # The default, warpgroup semantics lower slowly, and find no layout for copies of single rows.
    lanes = plgpu.LoweringSemantics.Lane
    return plgpu.CompilerParams(approx_math=True, lowering_semantics=lanes, **others)


def multiprocessors() -> int:
    """How many this machine's GPU has. Without one, a kernel is lowered for an H100 SXM."""
    return current_target().multiprocessors


def swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory for matrices, laid out as tensor cores read them."""
    itemsize = jnp.dtype(dtype).itemsize
    span = math.gcd(128, shape[-1] * itemsize)
    transforms = plgpu.TilingTransform((8, span // itemsize)), plgpu.SwizzleTransform(span)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def divide(x: Array, divisor: Array | int) -> tuple[Array, Array]:
    """`divmod`, without the work that negative numbers need."""
    return lax.div(x, divisor), lax.rem(x, divisor)


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def per_row(column: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(column, like.shape, [0])


def per_column(row: Array, like: Array) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(row, like.shape, [1]), MATRIX)


def product(left: Array | Ref, right: Ref) -> Array:
    def multiply(acc: Ref) -> Array:
        plgpu.wgmma(acc, left, right)
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def add_product(acc: Array, left: Array | Ref, right: Ref) -> Array:
    return pl.run_state(lambda ref: plgpu.wgmma(ref, left, right))(plgpu.ACC.init(acc))


def unhoisted(smem: Ref) -> Ref:
    """The same matrix, at an address that the compiler cannot see to be constant. It would compute
    the hundred wgmma descriptors of a wide head before the loop, and run out of registers."""
    zero = lax.optimization_barrier(jnp.int32(0))
    return smem.at[pl.ds(pl.multiple_of(zero, 8), smem.shape[0])]


def tiled_layout(tiles: tuple[tuple[int, ...], ...], **dims: Any) -> Any:
    """A thread holds the last tile in one vector."""
    tiled = canonical_layout(plgpu.Tiling(tiles), **dims, vector_dim=-1)
    return plgpu.Layout.TILED(tiled.tiling, tiled.warp_dims, tiled.lane_dims, tiled.vector_dim)


def rows_in_warps(rows: int, *, lanes: int, run: int) -> Any:
    """A layout in which `lanes` threads share a row, and hold runs of neighbours. A row's sum then
    needs no shared memory. Where rows run out, threads repeat each other's work."""
    per_warp = math.gcd(rows, 32 // lanes)
    warps = math.gcd(rows // per_warp, 4)

    def repeated(times: int) -> list[Any]:
        # Given a Replicated(1), Mosaic GPU would sum a column over only two of the four warps.
        return [plgpu.Replicated(times)] if times > 1 else []

    return tiled_layout(
        ((warps * per_warp, lanes * run), (per_warp, lanes * run), (run,)),
        warp_dims=(-5, *repeated(4 // warps)),
        lane_dims=(*repeated(32 // lanes // per_warp), -3, -2),
    )


def load_wide(source: Ref, layout: Any) -> Array:
    """Load straight from global memory, as float32."""
    return plgpu.load(source, layout=layout, optimized=False).astype(jnp.float32)


def load_row(source: Ref, shape: tuple[int, ...], layout: Any) -> Array:
    """Load a vector as float32, and repeat it in every row of `shape`."""
    row = load_wide(source, layout.reduce(0))
    return plgpu.layout_cast(lax.broadcast_in_dim(row, shape, [1]), layout)


def store(target: Ref, value: Array) -> None:
    """Store a value of any layout. From JAX 0.12, a plain assignment rejects layouts that would
    leave cache lines partly written or cause bank conflicts."""
    if hasattr(plgpu, "store"):
        plgpu.store(target, value.astype(target.dtype), optimized=False)
    else:
        target[...] = value.astype(target.dtype)


def store_transposed(target: Ref, value: Array) -> None:
    turned = plgpu.layout_cast(value.astype(target.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
    store(target.transpose((1, 0)), turned)


def load_transposed(source: Ref) -> Array:
    """As a float32 MATRIX."""
    layout = plgpu.Layout.WGMMA_TRANSPOSED
    turned = plgpu.load(source.transpose((1, 0)), layout=layout, optimized=False)
    return plgpu.layout_cast(turned, MATRIX).astype(jnp.float32)


def load_column(table: Ref, rows: int, index: Array) -> Array:
    """Column `index` of `table`, once that is reshaped to so many rows."""
    column = table.reshape(rows, table.size // rows).at[:, index]
    return plgpu.load(column, layout=COLUMN, optimized=False)


def along_rows(values: Array, like: Array, layout: Any) -> Array:
    """Repeat each value along the last axis of `like`, which has this layout."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, like.shape, range(values.ndim)), layout)


def decode_plane(
    words: UInt16[Array, "*rows words"],
    plane: int,
    bits: int,
    zero: Float[Array, " *rows"],
    layout: Any = MATRIX,
) -> Float[Array, "*rows words"]:
    """code - zero, which is exact if `zero` is a whole number. Converting integers to floats is
    slow, so the codes' bits are placed in floats directly."""
    limits, shift, mask = jnp.finfo(zero.dtype), plane * bits, 2**bits - 1
    if bits <= limits.nmant:
        # In the mantissa of 2 ** nmant, each bit counts what it does in an integer.
        base = np.array(2**limits.nmant, zero.dtype)
        codes = _map_words(words, _selecting_ptx(shift, mask, int(base.view(np.uint16))), layout)
        offset = along_rows(zero + base.item(), words, layout)
        return lax.bitcast_convert_type(codes, zero.dtype) - offset
    # Read as a bfloat16, a byte b is b x 2 ** -133. Since 2 ** 133 overflows, it takes two factors.
    codes = _map_words(words, _selecting_ptx(shift, mask, 0), layout)
    codes = lax.bitcast_convert_type(codes, zero.dtype)
    return codes * 2.0**125 * 256 - along_rows(zero, words, layout)


def scale_plane(
    words: UInt16[Array, "*rows words"], ptx: str, factor: Float[Array, " *rows"], layout: Any
) -> Float[Array, "*rows words"]:
    """The floats that `ptx` makes of the words, times a factor for each row."""
    floats = lax.bitcast_convert_type(_map_words(words, ptx, layout), factor.dtype)
    return floats * along_rows(factor, words, layout)


def _selecting_ptx(shift: int, mask: int, background: int) -> str:
    """words >> shift & mask | background, for two words at once. LLVM would take them apart and
    put them together again, which slows an int4 matmul by a quarter."""
    operands = f"{mask * 0x10001}, {background * 0x10001}"
    return f"shr.u32 $0, $1, {shift}; lop3.b32 $0, $0, {operands}, (0xf0 & 0xcc) | 0xaa;"


def _map_words(words: Array, ptx: str, layout: Any) -> Array:
    result = plgpu.ShapeDtypeStruct(words.shape, words.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def run(_: Any, array: Any) -> Any:
        return map_registers(array, ptx)

    return run(words)
