"""How the engine runs on each kind of device, unless a setting says otherwise."""

import sys
from typing import NamedTuple

from jaxmind.scheduling.limits import Sharing


class VerifyCost(NamedTuple):
    """Estimates what a pass that verifies drafts costs, in plain passes of the same rows."""

    overhead: float  # A factor for the launches and kernels that a plain pass does without.
    fixed_tokens: int  # Reading the weights takes as long as multiplying so many tokens.

    def cost(self, rows: int, width: int) -> float:
        return self.overhead * (self.fixed_tokens + rows * width) / (self.fixed_tokens + rows)


class PlatformDefaults(NamedTuple):
    # Pairs of (most rows, tokens that each row decodes in one dispatch), by rising rows. With none,
    # the forward pass and the sampler are always separate programs, which compile sooner.
    bursts: tuple[tuple[int, int], ...]
    warms_up: bool  # Whether the ordinary programs compile at the start, or on first use.
    most_scored: int  # Positions whose logits are taken at once, to score them.
    sharing: Sharing | None  # Shared-prefix attention takes more programs.
    ridge: int  # The tokens that a step can multiply in the time that it takes to read the weights.
    verify: VerifyCost


# A CPU's steps are slow enough to hide the host, and compiling on first use answers sooner.
# XLA multiplies a few rows there in about twice the time of one.
CPU = PlatformDefaults(
    bursts=(), warms_up=False, most_scored=128, sharing=None, ridge=0, verify=VerifyCost(1.85, 160)
)
# Bursts are long enough to hide the host, and short enough to waste little after a stop.
# A GPU needs about a thousand rows for the head's matmul to hide the reading of its weights.
ACCELERATOR = PlatformDefaults(
    bursts=((16, 8), (sys.maxsize, 4)),
    warms_up=True,
    most_scored=1024,
    sharing=Sharing(),
    ridge=256,
    verify=VerifyCost(1.08, 512),  # Fitted to scripts/bench_speculation.py, at the 8b shape.
)


def platform_defaults(platform: str) -> PlatformDefaults:
    return CPU if platform == "cpu" else ACCELERATOR
