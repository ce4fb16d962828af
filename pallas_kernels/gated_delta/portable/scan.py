"""Carries each long row's state through its chunks.

The elements of v do not affect each other, so a program takes one row, one value head, and a part
of `value_dim`. Its state stays in float32 registers. Products are in TF32: the state may exceed
the range of float16, and in bfloat16 a chunk of equal keys would be off by 3%.
"""

import jax
import triton
import triton.language as tl
from jaxtyping import Array, Float

from pallas_kernels.gated_delta.operands import DeltaShape, DeltaState
from pallas_kernels.gated_delta.plan import CHUNK, Runs
from pallas_kernels.gated_delta.portable import parts
from pallas_kernels.gated_delta.portable.prepare import Prepared
from pallas_kernels.jax_internals import triton_call

_PART = 32  # With 32 value heads, one row then makes 128 programs.


def scan_chunks(
    qkvz: Float[Array, "tokens key_heads qkvz"],
    prepared: Prepared,
    state: DeltaState,
    rows: Runs,
    shape: DeltaShape,
) -> tuple[Float[Array, "tokens value_heads dim"], DeltaState]:
    """The outputs before their norm. Those of other rows' tokens are undefined."""
    refs = [jax.new_ref(pool) for pool in state]
    out = triton_call(
        qkvz,
        *prepared,
        rows.table(),
        *refs,
        kernel=_scan_chunks,
        name="gated_delta_scan",
        out_type=jax.ShapeDtypeStruct(prepared.v.shape, qkvz.dtype),
        grid=(len(rows.start) * shape.value_heads * shape.value_dim // _PART,),
        num_warps=4,
        num_stages=2,
        CHUNK=CHUNK,
        PART=_PART,
        **parts.sizes(shape),
    )
    return out, DeltaState(*map(jax.freeze, refs))


@triton.jit
def _scan_chunks(
    qkvz_ptr: tl.tensor,
    qk_ptr: tl.tensor,
    v_ptr: tl.tensor,
    solver_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    recurrent_ptr: tl.tensor,
    history_ptr: tl.tensor,
    out_ptr: tl.tensor,
    CHUNK: tl.constexpr,
    PART: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HISTORY: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    PARTS: tl.constexpr = DIM // PART
    dtype: tl.constexpr = qkvz_ptr.dtype.element_ty
    start, length, entry, is_fresh = parts.load_run(rows_ptr, tl.program_id(0) // (HEADS * PARTS))
    if length == 0:
        return
    head, part = tl.program_id(0) // PARTS % HEADS, tl.program_id(0) % PARTS
    key_head = head // GROUP

    if tl.program_id(0) % (GROUP * PARTS) == 0:  # The previous launch was the last to read it.
        history_ptr += (entry * HISTORY * KEY_HEADS + key_head) * (2 + GROUP) * DIM
        qkvz_ptr += (start * KEY_HEADS + key_head) * 2 * (1 + GROUP) * DIM
        parts.push_history(history_ptr, qkvz_ptr, length, is_fresh, KEY_HEADS, GROUP, DIM, HISTORY)

    # The state is held transposed, so that tokens are the rows of each product with it.
    dim, value = tl.arange(0, DIM), part * PART + tl.arange(0, PART)[None, :]
    state_ptr = recurrent_ptr + (entry * HEADS + head) * DIM * DIM + (value * DIM + dim[:, None])
    state = tl.load(state_ptr, mask=~is_fresh, other=0.0)

    within = tl.arange(0, CHUNK)
    row = within[:, None]
    in_qk, in_v = row * KEY_HEADS * 2 * DIM + dim[None, :], row * HEADS * DIM + value
    in_square = row * HEADS * CHUNK + within[None, :]
    for done in range(0, length, CHUNK):
        count, vector = tl.minimum(length - done, CHUNK), (start + done) * HEADS + head
        q_ptr = qk_ptr + ((start + done) * KEY_HEADS + key_head) * 2 * DIM
        q = tl.load(q_ptr + in_qk, mask=row < count, other=0.0)
        k = tl.load(q_ptr + DIM + in_qk, mask=row < count, other=0.0)
        v = tl.load(v_ptr + vector * DIM + in_v, mask=row < count, other=0.0)
        solver = tl.load(solver_ptr + vector * CHUNK + in_square, mask=row < count, other=0.0)
        scores = tl.load(scores_ptr + vector * CHUNK + in_square, mask=row < count, other=0.0)
        log_decay = tl.load(log_decay_ptr + vector + within * HEADS, mask=within < count, other=0.0)
        whole_log_decay = tl.load(log_decay_ptr + vector + (count - 1) * HEADS)
        from_start = tl.exp(log_decay)[:, None]
        to_end = tl.exp(whole_log_decay - log_decay)[:, None]

        q, k, v = q.to(tl.float32), k.to(tl.float32), v.to(tl.float32)
        updates = tl.dot(solver.to(tl.float32), v - from_start * tl.dot(k, state))
        out = tl.dot(scores.to(tl.float32), updates, from_start * tl.dot(q, state)) * DIM**-0.5
        tl.store(out_ptr + vector * DIM + in_v, out.to(dtype), mask=row < count)
        state = tl.dot(tl.trans(k), updates * to_end, state * tl.exp(whole_log_decay))
    tl.store(state_ptr, state)
