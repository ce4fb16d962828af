"""How the matmul is cut into tiles. A thread block takes one tile at a time, with all its inputs.

There are no clusters: on an H200, neither splitting the inputs among a cluster's blocks nor
multicasting an operand to them gave a clear gain.
"""

import math
from dataclasses import dataclass

NARROWEST = 16  # Outputs in a panel.
WARPGROUP_ROWS = 64

_COLUMNS = (16, 32, 48, 64, 96, 128, 192, 256)
_SHARED_BYTES = 225 * 1024  # Of 227 KiB. Barriers and alignment take the rest.
_MAX_STAGES = 16
_MOST_STEP_BYTES = 128  # In FP8 this is one block of scales.
# What a multiprocessor does in a cycle: products of one byte of each operand, and loads from L2.
_PRODUCT_BYTES, _LOAD_BYTES = 4096, 60
_PAD_CYCLES = 6000  # A launch that pads the activations.


@dataclass(frozen=True)
class Matmul:
    rows: int
    outputs: int
    row_bytes: int  # Of the weights, and of the activations.
    groups: int  # Of FP8 scales. 0 for 16-bit weights.
    panels: int  # 2 for a gate and what it gates.
    more_outputs: int = 0  # Of a second matrix, which has tiles of its own.

    @property
    def step_bytes(self) -> int:
        """Of each row, in one step along the inputs."""
        return math.gcd(self.row_bytes, _MOST_STEP_BYTES)


@dataclass(frozen=True)
class Tiling:
    matmul: Matmul
    consumers: int  # The warpgroups that multiply, each for its own rows.
    columns: int  # The outputs in a tile, over all its panels.

    @property
    def rows(self) -> int:
        return self.consumers * WARPGROUP_ROWS

    @property
    def width(self) -> int:
        """The outputs in a panel, and so the results in a tile."""
        return self.columns // self.matmul.panels

    @property
    def chunk(self) -> int:
        """The results that pass through shared memory at once. Smaller chunks take more waits, but
        a ring of only three stages costs up to a tenth of a layer's speed."""
        large, small = (self.width // math.ceil(self.width / most) for most in (128, 64))
        return large if self._stages_beside(large) >= 4 else small

    @property
    def scales_width(self) -> int:
        """The scales fetched for a panel. Mosaic GPU copies multiples of 128 bytes."""
        return math.ceil(self.width / 32) * 32

    @property
    def grid(self) -> tuple[int, int]:
        outputs = self.matmul.outputs + self.matmul.more_outputs
        return math.ceil(self.matmul.rows / self.rows), math.ceil(outputs / self.columns)

    @property
    def padded_rows(self) -> int:
        """Of the activations. A copy that ends past them would be slow."""
        multiple = self.rows if self.matmul.rows > self.rows else 8
        return math.ceil(self.matmul.rows / multiple) * multiple

    @property
    def tiles(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def steps(self) -> int:
        return self.matmul.row_bytes // self.matmul.step_bytes

    @property
    def stages(self) -> int:
        """The steps that shared memory holds."""
        return min(self.steps, _MAX_STAGES, self._stages_beside(self.chunk))

    @property
    def sum_registers(self) -> int:
        """Of each consumer's threads. Block scales need a second accumulator."""
        return self.columns if self.matmul.groups > 1 else self.columns // 2

    def turns(self, multiprocessors: int) -> int:
        """The most tiles that one thread block takes."""
        return math.ceil(self.tiles / multiprocessors)

    def _stages_beside(self, chunk: int) -> int:
        stage, fixed = (self.rows + self.columns) * self.matmul.step_bytes, 2 * self.rows * chunk
        weight_scales = self.matmul.panels * self.scales_width
        if self.matmul.groups > 1:
            stage += 4 * (self.rows + weight_scales)
        elif self.matmul.groups:
            fixed += 4 * (self.rows + self.consumers * weight_scales)
        return (_SHARED_BYTES - fixed) // stage


def choose_tiling(matmul: Matmul, multiprocessors: int) -> Tiling:
    def cycles(tiling: Tiling) -> float:
        multiplying = tiling.rows * tiling.columns * matmul.step_bytes / _PRODUCT_BYTES
        loading = (min(tiling.rows, matmul.rows) + tiling.columns) * matmul.step_bytes / _LOAD_BYTES
        # The two overlap, but not perfectly.
        step = max(multiplying, loading) + min(multiplying, loading) / 4
        # Only FP8 has a kernel before this one in every case, and that pads for free.
        is_padded = not matmul.groups and tiling.padded_rows > matmul.rows
        return tiling.turns(multiprocessors) * step + is_padded * _PAD_CYCLES / tiling.steps

    # In a tie two consumers win, since one can multiply while the other scales or stores.
    tilings = (Tiling(matmul, n, columns) for n in (2, 1, 3) for columns in _COLUMNS)
    return min(filter(_is_possible, tilings), key=cycles)


def _is_possible(tiling: Tiling) -> bool:
    matmul = tiling.matmul
    divides = matmul.outputs % tiling.columns == 0 and tiling.width % NARROWEST == 0
    divides &= matmul.more_outputs < tiling.columns or matmul.more_outputs % tiling.columns == 0
    fits = tiling.sum_registers <= (192 if tiling.consumers < 3 else 128)
    # A tile of 192 x 192 serves only to cut 192 or 384 rows evenly.
    largest = 192 * 192 if matmul.rows <= 384 else 128 * 256
    return divides and fits and tiling.rows * tiling.columns <= largest
