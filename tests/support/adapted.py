"""A dense linear layer with adapters in Hopper's kernels, and the same in NumPy, row by row."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.fused_matmul import fused_matmul
from tests.support.attention import assert_close
from tests.support.fused import EPS
from tests.support.gates import gated


@dataclass(frozen=True)
class Case:
    rows: int
    outputs: int
    inputs: int
    rank: int  # Of one adapter, in one band.
    places: int = 1
    bands: int = 1
    normed: bool = False
    biased: bool = False
    gate: str | None = None
    added: bool = False
    dtype: str = "bfloat16"

    def multiply(self):
        from pallas_kernels.lora_expand import lora_expand
        from pallas_kernels.skinny_matmul import skinny_matmul

        def call(x, weights, a, b, places, scale, bias, residual):
            around = {"norm_scale": scale, "norm_eps": EPS, "bias": bias, "more_weights": a}
            if self.rows <= 16:
                products = skinny_matmul(x, weights, x.dtype, **around)
            else:
                products = fused_matmul(x, weights, **around)
            layout = {"num_places": self.places, "bands": self.bands}
            return lora_expand(products, b, places, gate=self.gate, residual=residual, **layout)

        return jax.jit(call)

    def build(self):
        """With several places, no row takes the last, whose A holds NaN."""
        rng, dtype = np.random.default_rng(0), jnp.dtype(self.dtype)

        def draw(*shape, spread=1.0):
            return (spread * rng.standard_normal(shape, np.float32)).astype(dtype).astype(float)

        x, weights = (
            draw(self.rows, self.inputs),
            draw(self.outputs, self.inputs, spread=self.inputs**-0.5),
        )
        a = draw(self.bands, self.places, self.rank, self.inputs, spread=self.inputs**-0.5)
        b = draw(
            self.bands, self.outputs // self.bands, self.places, self.rank, spread=self.rank**-0.5
        )
        usable = max(1, self.places - 1)
        a[:, usable:] = np.nan
        places = (np.arange(self.rows, dtype=np.int32) + 1) % (usable + 1) - 1
        scale, bias = rng.choice([-1, 0.5, 1, 2], self.inputs), draw(self.outputs)

        wide = x * scale / np.sqrt((x**2).mean(axis=1, keepdims=True) + EPS) if self.normed else x
        y = wide @ weights.T + self.biased * bias
        for row in np.flatnonzero(places >= 0):
            low = a[:, places[row]] @ wide[row]
            y[row] += np.einsum("bor,br->bo", b[:, :, places[row]], low).ravel()
        if self.gate:
            gate, up = np.split(y, 2, axis=1)
            y = gated(self.gate, gate, up)
        residual = draw(*y.shape)

        floats = x, weights, a.reshape(-1, self.inputs), b.reshape(self.outputs, -1)
        optional = (scale, self.normed), (bias, self.biased), (residual, self.added)
        arguments = (
            *(array.astype(dtype) for array in floats),
            places,
            *(array.astype(dtype) if is_given else None for array, is_given in optional),
        )
        return arguments, y + self.added * residual

    def check(self):
        arguments, expected = self.build()
        assert_close(self.multiply()(*arguments), expected, self.dtype)


CASES = {
    "one row": Case(1, 64, 256, 48, normed=True, biased=True),
    "four rows, gated": Case(4, 128, 256, 8, places=4, bands=2, normed=True, gate="silu"),
    "a gate in one band": Case(16, 128, 512, 16, places=3, gate="gelu"),
    "fewer ranks than a tile's outputs": Case(24, 192, 128, 16, added=True, dtype="float16"),
    "two short tiles": Case(96, 128, 192, 32, places=4, normed=True, biased=True, added=True),
    "a last tile past the end": Case(136, 256, 128, 32, places=2, bands=2, gate="silu"),
    "odd rows": Case(11, 64, 256, 16, places=3, added=True),
}
