"""Checks on what users pass in. Each error names the value, the limit and the remedy."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping, Sized
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def check_names(given: Iterable[object], valid: Collection[str], what: str) -> None:
    for name in given:
        if name not in valid:
            nearest = difflib.get_close_matches(str(name), valid, n=1, cutoff=0.55)
            advice = f"did you mean {nearest[0]!r}?" if nearest else f"there are {some(valid, 8)}"
            raise ValueError(f"unknown {what} {name!r}; {advice}")


def check_int(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name}={brief(value)} is invalid: use an integer{_bounds(low, high)}")
    return int(value)


def check_float(name: str, value: Any, low: float, high: float, *, open_low: bool = False) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not low <= value <= high or (open_low and value == low):
        limits = f" above {low:g} and at most {high:g}" if open_low else _bounds(low, high)
        raise ValueError(f"{name}={brief(value)} is invalid: use a number{limits}")
    return float(value)


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name}={brief(value)} is invalid: use one of {listed}")


def check_flag(name: str, value: Any) -> None:
    check_choice(name, value, (True, False))


def check_instance(name: str, value: object, kind: type[T]) -> T:
    """`value` if it is a `kind`, or a default `kind()` in place of None."""
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise ValueError(f"{name}={brief(value)} is invalid: use jaxmind.{kind.__name__}")
    return value


def check_count(name: str, values: Sized, most: float) -> None:
    if len(values) > most:
        raise ValueError(f"{name} has {len(values)} entries, and the limit is {most}: use fewer")


def check_strings(name: str, values: object, most: float = math.inf) -> tuple[str, ...]:
    strings = _items(name, values)
    check_count(name, strings, most)
    for string in strings:
        if not isinstance(string, str) or not string:
            raise ValueError(f"{name} holds {brief(string)}: use non-empty strings")
    return strings


def check_ids(name: str, values: object, most: float = math.inf) -> tuple[int, ...]:
    ids = _items(name, values)
    check_count(name, ids, most)
    return tuple(check_int(name, token, 0) for token in ids)


def list_prompts(name: str, given: Any) -> tuple[list[Any], bool]:
    """The prompts as a list, and whether `given` was a single prompt: a text or a list of ids."""
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        raise ValueError(f"{name}={brief(given)} is invalid: use strings or lists of token ids")
    if isinstance(given, str):
        return [given], True
    items = list(given)
    if items and all(isinstance(item, Integral) for item in items):
        return [items], True
    return items, False


def as_array(value: Any) -> np.ndarray:
    """From lists, NumPy, JAX or PyTorch. Anything else becomes an array without axes."""
    try:
        if hasattr(value, "detach"):  # NumPy cannot take PyTorch's gradients, GPUs or bfloat16.
            value = value.detach().cpu()
            value = value.float() if value.is_floating_point() else value
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return np.empty((), object)


def plain_number(value: Any) -> Any:
    """Turn a NumPy scalar into Python's, which never overflows. Anything else stays as it is."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return value


def brief(value: object) -> str:
    """A repr that fits in a one-line message."""
    try:
        text = repr(value)
    except RecursionError:
        return f"<a deeply nested {type(value).__name__}>"
    return text if len(text) <= 60 else f"{text[:57]}..."


def some(names: Iterable[str], most: int = 3) -> str:
    """The first few names in sorted order, and a count of the rest, for a one-line message."""
    ordered = sorted(names)
    shown, hidden = ", ".join(ordered[:most]), len(ordered) - most
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def check_numbers(name: str, values: object, most: int) -> tuple[float, ...]:
    numbers = _items(name, values.tolist() if hasattr(values, "tolist") else values)
    if len(numbers) > most:
        raise ValueError(f"{name} has {len(numbers)} numbers: the limit is {most}")
    return tuple(check_float(name, number, -math.inf, math.inf) for number in numbers)


def _items(name: str, values: object) -> tuple[Any, ...]:
    if values is None:
        return ()
    if not isinstance(values, Iterable):
        raise ValueError(f"{name}={brief(values)} is invalid: use a list")
    return (values,) if isinstance(values, str) else tuple(values)


def _bounds(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low:.12g} to {high:.12g}"
    return f" of at least {low:.12g}" if low > -math.inf else ""
