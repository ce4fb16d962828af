"""The sizes that batches are padded to. Each size is one compiled program."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import count, takewhile

from jaxmind.config import EngineConfig


@dataclass(frozen=True)
class Ladder:
    sizes: tuple[int, ...]

    @classmethod
    def up_to(cls, limit: int, first: tuple[int, ...]) -> "Ladder":
        """`first`, then each doubling and its midpoint, and `limit` itself, so there is no gap."""
        later = (first[-1] * halves << shift >> 1 for shift in count() for halves in (3, 4))
        below = [size for size in first if size < limit] + list(takewhile(limit.__gt__, later))
        return cls((*below, limit))

    def fit(self, needed: int) -> int:
        return self.sizes[bisect_left(self.sizes, needed)]


REPORT_ROWS = Ladder((1, 16, 128))  # Positions whose logits are taken at once.


@dataclass(frozen=True)
class Buckets:
    tokens: Ladder  # Of a ragged forward pass.
    sample_rows: Ladder  # Of the sampler that follows it.
    decode_rows: Ladder  # Of a decode-only step.

    @classmethod
    def covering(cls, config: EngineConfig) -> "Buckets":
        # Small batches are bound by reading the weights, so their padding is nearly free.
        slots, budget = config.slots, config.max_num_batched_tokens
        return cls(
            tokens=Ladder.up_to(budget, (16, 64, 128, 256, 512, 1024, 2048, 4096)),
            sample_rows=Ladder.up_to(slots, (1, 32, 128, 256, 512)),
            decode_rows=Ladder.up_to(slots, (1, 4, 8, 16, 32, 64)),
        )
