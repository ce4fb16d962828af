"""Derives what the scheduler has to work with from the settings, the model and the device."""

import sys
from dataclasses import replace

from jaxmind.config import EngineConfig
from jaxmind.models.decoder import Decoder
from jaxmind.runtime.platforms import platform_defaults
from jaxmind.runtime.speculation.setup import speculation_for
from jaxmind.scheduling.limits import LEAST_STATES, Limits, page_size_for

# A sequence that is preempted sooner than this gains less than its recomputation costs.
_LOOKAHEAD = 64


def engine_limits(
    model: Decoder, config: EngineConfig, num_blocks: int, num_states: int = LEAST_STATES
) -> Limits:
    defaults, windows = platform_defaults(model.placement.platform), model.spec.cache_groups.windows
    page_size = page_size_for(config.kvcache_block_size)
    pages_per_block = config.kvcache_block_size // page_size
    tile_tokens = min(filter(None, (layer.mixer.tile_tokens for layer in model.blocks)), default=0)
    sharing = defaults.sharing if tile_tokens else None
    limits = Limits(
        tokens=config.max_num_batched_tokens,
        slots=config.slots,
        pages=num_blocks * pages_per_block * len(windows),
        page_size=page_size,
        prefix_caching=config.enable_prefix_caching,
        bursts=((sys.maxsize, config.decode_burst),) if config.decode_burst else defaults.bursts,
        windows=windows,
        pages_per_block=pages_per_block,
        lookahead=_LOOKAHEAD,
        sharing=sharing and sharing._replace(tile_tokens=tile_tokens),
        ridge=defaults.ridge,
        states=num_states if model.spec.cache_groups.states else 0,
    )
    return replace(limits, speculation=speculation_for(model.spec, config, limits, defaults))
