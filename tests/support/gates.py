"""The activations of gated MLPs, in NumPy."""

import numpy as np

from pallas_kernels.gates import ClampedGate

CLAMPED = ClampedGate(limit=1.25, slope=1.702)  # Low enough to clamp values of unit variance.


def gated(kind, gate, up):
    if kind == "silu":
        return gate / (1 + np.exp(-gate)) * up
    if kind == "gelu":
        return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up
    gate = gate.clip(max=kind.limit)
    return gate / (1 + np.exp(-kind.slope * gate)) * (up.clip(-kind.limit, kind.limit) + 1)
