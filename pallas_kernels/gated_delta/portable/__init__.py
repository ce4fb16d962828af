"""Gated DeltaNet for any NVIDIA GPU from Ampere on, in Triton.

Decoding is one launch, and so is verifying drafts. A ragged batch first takes its long rows through
two more. No kernel depends on the number of tokens or rows, so buckets share them.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.gated_delta import rule
from pallas_kernels.gated_delta.operands import DeltaShape, DeltaState, DeltaWeights
from pallas_kernels.gated_delta.plan import DeltaPlan
from pallas_kernels.gated_delta.portable.prepare import prepare_chunks
from pallas_kernels.gated_delta.portable.scan import scan_chunks
from pallas_kernels.gated_delta.portable.singles import advance_singles
from pallas_kernels.gated_delta.portable.verify import verify_delta

__all__ = ["gated_delta", "verify_delta"]


def gated_delta(
    qkvz: Float[Array, "tokens key_heads qkvz"],
    ba: Float[Array, "tokens key_heads group_x2"],
    weights: DeltaWeights,
    state: DeltaState,
    plan: DeltaPlan,
) -> tuple[Float[Array, "tokens values"], DeltaState]:
    shape, out = DeltaShape.of(qkvz, ba, weights), None
    if plan.long_rows is not None:
        prepared = prepare_chunks(qkvz, ba, weights, state.conv, plan)
        out, state = scan_chunks(qkvz, prepared, state, plan.long_rows, shape)
        # The norm needs a whole head, which the scan splits among programs.
        _, z = rule.split_qkvz(qkvz, shape)
        out = rule.gated_norm(out, z, weights).reshape(len(qkvz), -1)
        out = jnp.where(plan.is_live[:, None], out, 0)
    return advance_singles(qkvz, ba, weights, state, plan.singles, out)
