"""The sizes that batches are padded to. Each size is one compiled program."""

from bisect import bisect_left
from dataclasses import dataclass

from jaxmind.config import EngineConfig


@dataclass(frozen=True)
class Ladder:
    sizes: tuple[int, ...]

    @classmethod
    def up_to(cls, limit: int, first: tuple[int, ...]) -> "Ladder":
        """`first`, then each doubling and its midpoint, and `limit` itself, so there is no gap."""
        sizes = list(first)
        while (size := sizes[-1]) < limit:
            sizes += [size * 3 // 2, size * 2]
        return cls((*(size for size in sizes if size < limit), limit))

    def fit(self, needed: int) -> int:
        return self.sizes[bisect_left(self.sizes, needed)]


REPORT_ROWS = Ladder((1, 16, 128))  # Positions whose logits or hidden states are taken at once.


@dataclass(frozen=True)
class Buckets:
    tokens: Ladder  # Of a ragged forward pass.
    sample_rows: Ladder  # Of the sampler, and of a forward pass with one token for each row.
    decode_rows: Ladder  # Of a burst.
    score_rows: Ladder  # Positions that are scored at once.

    @classmethod
    def covering(
        cls, config: EngineConfig, *, has_bursts: bool = True, most_scored: int = 128
    ) -> "Buckets":
        # Small batches are bound by reading the weights, so their padding is nearly free.
        slots, budget = config.slots, config.max_num_batched_tokens
        decode_rows = Ladder.up_to(slots, (1, 4, 8, 16, 32, 64))
        # Without bursts, all decoding goes through the sampler's sizes, so they need to be as fine.
        sample_rows = Ladder.up_to(slots, (1, 32, 128, 256, 512)) if has_bursts else decode_rows
        return cls(
            tokens=Ladder.up_to(budget, (16, 64, 128, 256, 512, 1024, 2048, 4096)),
            sample_rows=sample_rows,
            decode_rows=decode_rows,
            score_rows=Ladder.up_to(min(budget, most_scored), (1, 16, 128, 512, 1024)),
        )
