"""Which of a row's columns mean something to us, and how the others keep clear of our results."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from jaxmind.protocol.sampling import REQUEST_FIELDS

PROMPT_COLUMNS = ("prompt", "messages", "prompt_token_ids")
SETTING_COLUMNS = (*REQUEST_FIELDS, "chat_template_kwargs")


def find_columns(names: Iterable[str], wanted: tuple[str, ...]) -> dict[str, str]:
    """Each of `wanted` that is among `names`, with its spelling there: `Max Tokens` will do for
    `max_tokens`. The exact spelling wins, and otherwise the first."""
    return _find_columns(tuple(names), wanted)


def is_blank(value: object) -> bool:
    """Tables have no way to leave a cell out but these."""
    return value is None or value == "" or value != value


def unclashed(name: str, reserved: Collection[str], taken: Collection[str]) -> str:
    """An input column's name in the output, with `input_` before it if a result has that name."""
    if name in reserved:
        while name in reserved or name in taken:
            name = f"input_{name}"
    return name


@lru_cache(maxsize=16)  # The rows of a file mostly have the same columns.
def _find_columns(names: tuple[str, ...], wanted: tuple[str, ...]) -> dict[str, str]:
    spellings = {_folded(name): name for name in reversed(names)}
    found = {want: want if want in names else spellings.get(_folded(want)) for want in wanted}
    return {want: name for want, name in found.items() if name is not None}


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
