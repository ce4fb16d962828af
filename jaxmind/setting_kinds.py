"""The kinds of value that a setting can take: how each is checked, and how a flag gives it."""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxmind.validation import (
    brief,
    check_choice,
    check_flag,
    check_float,
    check_ids,
    check_int,
    check_strings,
)


@dataclass(frozen=True)
class Kind:
    # Takes the setting's name and its value. Returns the value to keep, or raises ValueError.
    check: Callable[[str, Any], Any]
    parse: Callable[[str], Any] = str  # Reads a flag's text. `bool` makes --name and --no-name.
    is_list: bool = False  # The flag is then given once for each item.


def integer(low: float = -math.inf, high: float = math.inf, *, multiple_of: int = 1) -> Kind:
    def check(name: str, value: Any) -> int:
        if check_int(name, value, low, high) % multiple_of:
            raise ValueError(f"{name}={value} is invalid: use a multiple of {multiple_of}")
        return value

    return Kind(check, int)


def number(low: float, high: float, *, open_low: bool = False) -> Kind:
    def check(name: str, value: Any) -> float:
        check_float(name, value, low, high, open_low=open_low)
        return value  # An integer stays one, since fingerprints tell 2 from 2.0.

    return Kind(check, float)


def one_of(*choices: str | int | None) -> Kind:
    are_integers = isinstance(choices[-1], int)

    def check(name: str, value: Any) -> Any:
        if are_integers:
            check_int(name, value)  # Or False would pass for 0, and 4.0 for 4.
        check_choice(name, value, choices)
        return value

    return Kind(check, int if are_integers else str)


def strings(most: float = math.inf) -> Kind:
    return Kind(partial(check_strings, most=most), str, is_list=True)


def optional(kind: Kind) -> Kind:
    """`kind`, or None."""

    def check(name: str, value: Any) -> Any:
        return None if value is None else kind.check(name, value)

    return Kind(check, kind.parse, kind.is_list)


def _check_boolean(name: str, value: Any) -> bool:
    check_flag(name, value)
    return value


def _check_text(name: str, value: Any) -> str | os.PathLike[str]:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name}={brief(value)} is invalid: use a string")
    return value


def _check_mapping(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name}={brief(value)} is invalid: use a dict")
    return value


BOOLEAN = Kind(_check_boolean, bool)
TEXT = Kind(_check_text)
MAPPING = Kind(_check_mapping, json.loads)
TOKEN_IDS = Kind(check_ids, int, is_list=True)
