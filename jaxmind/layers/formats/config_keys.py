"""Reads the keys of a quantization_config, with errors that name them."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from jaxmind.validation import check_choice, check_strings

OWN_METHOD = "jaxmind"  # The quant_method that `jaxmind convert --quantize` writes.

_compiled = cache(re.compile)  # A config may list more layers than `re` keeps patterns.


def read_choice(
    config: Mapping[str, Any], key: str, default: Any, supported: tuple[Any, ...]
) -> Any:
    """A null counts as absent, and text is read in lower case."""
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    try:
        check_choice(f"quantization_config's {key}", value, supported)
    except ValueError as error:
        raise ValueError(
            str(error).replace(" is invalid: use ", " is not supported: use ")
        ) from None
    return value


def read_layer_patterns(config: Mapping[str, Any], *keys: str) -> tuple[str, ...]:
    """The lists of layers under these keys, as patterns that match the start of a name."""
    return tuple(_pattern(entry) for key in keys for entry in check_strings(key, config.get(key)))


def matches_any(patterns: tuple[str, ...], layer: str) -> bool:
    return any(_compiled(pattern).match(layer) for pattern in patterns)


def _pattern(entry: str) -> str:
    """An entry is a regular expression after "re:", or else whole parts of a dotted name, in which
    a star stands for anything."""
    if not entry.startswith("re:"):
        return r"(.*\.)?" + re.escape(entry).replace(r"\*", ".*") + r"(\.|$)"
    try:
        return re.compile(entry.removeprefix("re:")).pattern
    except re.error as error:
        raise ValueError(f"quantization_config's pattern {entry!r} is invalid: {error}") from None
