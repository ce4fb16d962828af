"""What the kernels share: their sizes, the gates, and the convolution's history."""

import triton
import triton.language as tl

from pallas_kernels.gated_delta.operands import L2_EPS, DeltaShape

_L2_EPS = tl.constexpr(L2_EPS)


def sizes(shape: DeltaShape) -> dict[str, int]:
    """The constants that every kernel takes. Keys and values have one size, DIM."""
    assert shape.key_dim == shape.value_dim
    return {
        "KEY_HEADS": shape.key_heads,
        "GROUP": shape.group,
        "DIM": shape.key_dim,
        "HISTORY": shape.conv_width - 1,
    }


@triton.jit
def load_run(table_ptr: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """A row of `Runs.table`. Indexes are of 64 bits, since a pool may exceed 2**31 elements."""
    run = table_ptr + 4 * index
    start, entry = tl.load(run).to(tl.int64), tl.load(run + 2).to(tl.int64)
    return start, tl.load(run + 1), entry, tl.load(run + 3) != 0


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def l2_norm(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) + _L2_EPS)


@triton.jit
def log_decay(a: tl.tensor, a_log_ptr: tl.tensor, dt_bias_ptr: tl.tensor) -> tl.tensor:
    x = a.to(tl.float32) + tl.load(dt_bias_ptr).to(tl.float32)
    small = tl.exp(-tl.abs(x))
    # Adding 1 would round a weak decay away, and that error would grow with each token.
    log1p = tl.where(small < 2**-7, small - small * small / 2, tl.log(1 + small))
    return -tl.exp(tl.load(a_log_ptr).to(tl.float32)) * (tl.maximum(x, 0) + log1p)


@triton.jit
def push_history(
    history_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    length: tl.tensor,
    is_fresh: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HISTORY: tl.constexpr,
) -> None:
    """Append a row's `length` tokens to the history of one key head's channels.

    No other program of the launch may read these channels.
    """
    HEAD_CHANNELS: tl.constexpr = (2 + GROUP) * DIM
    channel = tl.arange(0, triton.next_power_of_2(HEAD_CHANNELS))
    is_own = channel < HEAD_CHANNELS
    for place in tl.static_range(HISTORY):
        token = length - HISTORY + place  # Negative for one that the history holds already.
        old_ptr = history_ptr + (HISTORY + token) * KEY_HEADS * HEAD_CHANNELS + channel
        old = tl.load(old_ptr, mask=is_own & (token < 0) & ~is_fresh, other=0.0)
        new_ptr = inputs_ptr + token.to(tl.int64) * (KEY_HEADS * 2 * (1 + GROUP) * DIM) + channel
        new = tl.load(new_ptr, mask=is_own & (token >= 0), other=0.0)
        tl.debug_barrier()  # Other threads may not have read this place yet.
        place_ptr = history_ptr + place * KEY_HEADS * HEAD_CHANNELS + channel
        tl.store(place_ptr, tl.where(token < 0, old, new), mask=is_own)
