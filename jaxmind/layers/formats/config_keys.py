"""Reads the keys of a quantization_config, with errors that name them."""

from collections.abc import Mapping
from typing import Any

from jaxmind.validation import check_choice

OWN_METHOD = "jaxmind"  # The quant_method that `jaxmind convert --quantize` writes.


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
