"""How long a sequence may be: what was asked for, capped to the model and to the KV pool."""

import logging
from typing import NamedTuple

from jaxmind.config import EngineConfig
from jaxmind.models.spec import ModelSpec

logger = logging.getLogger(__name__)


class LengthLimit(NamedTuple):
    """The longest that a sequence may be, and what sets that."""

    tokens: int
    reason: str
    setting: str  # The name of the setting that asks for a length.
    remedy: str  # The name of the setting that would raise this limit.

    def capped(self, tokens: int, reason: str, remedy: str) -> "LengthLimit":
        if tokens >= self.tokens:
            return self
        logger.warning(
            "Capping %s from %d to %d tokens, %s", self.setting, self.tokens, tokens, reason
        )
        return LengthLimit(tokens, reason, self.setting, remedy)


def length_limit(spec: ModelSpec, config: EngineConfig) -> LengthLimit:
    setting = config.with_aliases("max_model_len")
    limit = LengthLimit(config.max_model_len or spec.max_len, setting, setting, setting)
    remedy = config.with_aliases("allow_long_max_model_len")
    return limit.capped(longest_context(spec, config), "the model's context", remedy)


def longest_context(spec: ModelSpec, config: EngineConfig) -> int:
    """The length limit before the KV pool caps it."""
    asked = config.max_model_len or spec.max_len
    return asked if config.allow_long_max_model_len else min(asked, spec.max_len)
