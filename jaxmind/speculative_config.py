"""The value of `speculative_config`: which drafter to use, and when."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxmind.setting_kinds import BOOLEAN, MAPPING, Kind, integer, one_of, optional
from jaxmind.settings import check_settings, setting, settings_of
from jaxmind.validation import check_names
from jaxmind.vllm_keywords import speculative_settings

_MATCH_LENGTH = optional(integer(1, 64))


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str = setting("suffix", one_of("suffix", "ngram", "mtp"))
    num_speculative_tokens: int = setting(4, integer(1, 15), none_is_default=True)
    # The fewest and the most of a sequence's last tokens that are looked up.
    prompt_lookup_min: int | None = setting(None, _MATCH_LENGTH)
    prompt_lookup_max: int | None = setting(None, _MATCH_LENGTH)
    # A step of more sequences than this does not speculate.
    disable_by_batch_size: int = setting(16, integer(1, 256), none_is_default=True)
    adaptive: bool = setting(True, BOOLEAN)  # Whether to back off while drafts do not pay.

    def __post_init__(self) -> None:
        check_settings(self)
        if self.method == "mtp" and (self.prompt_lookup_min or self.prompt_lookup_max):
            raise ValueError("mtp looks nothing up: leave out prompt_lookup_min and _max")
        shortest, longest = self.match_lengths
        if shortest > longest:
            raise ValueError(f"prompt_lookup_min={shortest} exceeds prompt_lookup_max={longest}")

    @property
    def match_lengths(self) -> tuple[int, int]:
        """`prompt_lookup_min` and `prompt_lookup_max`, with the method's defaults."""
        shortest, longest = self.prompt_lookup_min, self.prompt_lookup_max
        if self.method == "ngram":  # As in vLLM.
            return shortest or longest or 5, longest or shortest or 5
        return shortest or 1, longest or max(shortest or 1, 16)


def _check(name: str, value: Any) -> SpeculativeConfig:
    if isinstance(value, SpeculativeConfig):
        return value
    keys: Mapping[str, Any] = MAPPING.check(name, value)
    try:
        keys = speculative_settings(keys)
        check_names(keys, settings_of(SpeculativeConfig), "key")
        if "method" not in keys:
            raise ValueError("give a method: 'suffix', 'ngram' or 'mtp'")
        return SpeculativeConfig(**keys)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


SPECULATIVE_CONFIG = Kind(_check, MAPPING.parse)
