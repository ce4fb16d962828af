"""The sampling settings that a model's makers give in its generation_config.json."""

import logging
from collections.abc import Mapping
from typing import Any

from jaxmind.sampling_params import MAX_BIASES, SamplingParams
from jaxmind.settings import names_where
from jaxmind.validation import brief

logger = logging.getLogger(__name__)

_FIELDS = names_where(SamplingParams, lambda each: each.model_default)
_MOST_SUPPRESSED = MAX_BIASES // 4  # They share a table with a request's own biases and bans.
# Keys that change what transformers draws, each with the value that changes nothing.
_UNSUPPORTED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
}


def read_sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for SamplingParams. The file's length limit is left out, as it would cut answers."""
    given = {name: generation_config.get(name) for name in _FIELDS}
    if isinstance(top_k := given["top_k"], float) and top_k.is_integer():
        given["top_k"] = int(top_k)
    defaults = {name: value for name, value in given.items() if _is_valid(name, value)}
    if generation_config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def read_suppressed_tokens(generation_config: Mapping[str, Any]) -> list[int]:
    """The tokens that the model must never write. Gemma 4 12B puts them in the middle of words."""
    ids = generation_config.get("suppress_tokens")
    if not isinstance(ids, list) or len(ids) > _MOST_SUPPRESSED:
        return []
    return ids if all(type(token) is int for token in ids) else []


def log_sampling_defaults(generation_config: Mapping[str, Any]) -> None:
    defaults = read_sampling_defaults(generation_config)
    if defaults:
        logger.warning(
            "Sampling defaults from generation_config.json: %s. A flag or a field overrides one, "
            "a SamplingParams replaces them all, and generation_config='none' turns them off",
            _listed(defaults),
        )
    applied = {
        *defaults,
        *(["suppress_tokens"] if read_suppressed_tokens(generation_config) else []),
    }
    unapplied = {
        name: value
        for name, value in generation_config.items()
        if name in (*_FIELDS, *_UNSUPPORTED)
        and name not in applied
        and value not in (None, _UNSUPPORTED.get(name))
    }
    if unapplied:
        logger.warning("generation_config.json has %s, which cannot be applied", _listed(unapplied))


def _is_valid(name: str, value: Any) -> bool:
    try:
        SamplingParams(**{name: value})
    except ValueError:
        return False
    return value is not None


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={brief(value)}" for name, value in settings.items())
