"""Turns `speculative_config` into a drafter for the programs, and limits for the scheduler."""

from jaxmind.config import EngineConfig
from jaxmind.models.spec import ModelSpec
from jaxmind.runtime.platforms import PlatformDefaults
from jaxmind.runtime.speculation.drafter import Drafter, weights_read
from jaxmind.runtime.speculation.lookup import LookupDrafter
from jaxmind.runtime.speculation.mtp import MTPDrafter
from jaxmind.scheduling.limits import Limits, Speculation

# A small step of a model with experts spends about this share of its time on reading weights.
_READING_SHARE = 0.5


def drafter_for(config: EngineConfig) -> Drafter | None:
    if not (asked := config.speculative_config):
        return None
    if asked.method == "mtp":
        return MTPDrafter(asked.num_speculative_tokens)
    return LookupDrafter(
        asked.num_speculative_tokens, *asked.match_lengths, uses_siblings=asked.method == "suffix"
    )


def speculation_for(
    spec: ModelSpec, config: EngineConfig, limits: Limits, defaults: PlatformDefaults
) -> Speculation | None:
    if not (drafter := drafter_for(config)):
        return None
    asked, width = config.speculative_config, drafter.num_drafts + 1
    assert asked

    def cost(rows: int) -> float:
        """More tokens take more arithmetic, and reach more experts."""
        reading = weights_read(spec, rows * width) / weights_read(spec, rows) - 1
        return defaults.verify.cost(rows, width) + _READING_SHARE * reading + drafter.cost(spec)

    max_rows = min(asked.disable_by_batch_size, limits.slots)
    return Speculation(
        num_drafts=drafter.num_drafts,
        # Rounds after a stop are wasted, and reach it sooner than plain passes do.
        rounds=-(-limits.burst(1) // 2) if limits.bursts else 1,
        costs=tuple(cost(rows) for rows in range(1, max_rows + 1)),
        adaptive=asked.adaptive,
        has_hindsight=drafter.has_hindsight,
    )
