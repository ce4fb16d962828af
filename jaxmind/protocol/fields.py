"""Reads a JSON object field by field. A field that is never read is refused, not ignored."""

from collections.abc import Mapping
from typing import Any

from jaxmind.protocol.errors import ApiError
from jaxmind.validation import brief, check_names

_KINDS = {bool: "true or false", int: "an integer", str: "a string", list: "a list"}


class Fields:
    """As in OpenAI's API, a null is the same as leaving the field out."""

    def __init__(self, body: object, name: str, aliases: Mapping[str, str] = {}) -> None:
        if not isinstance(body, Mapping):
            raise ApiError(f"{name} must be a JSON object, not {brief(body)}")
        # A map in Parquet may have numbers as its keys.
        self._unread = {str(key): value for key, value in body.items() if value is not None}
        self._known: list[str] = []
        for alias in [key for key in self._unread if key in aliases]:
            value, usual = self._unread.pop(alias), aliases[alias]
            if self._unread.setdefault(usual, value) != value:
                raise ApiError(f"{usual} and {alias} differ: give one of them", param=alias)

    def has(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        self._known.append(name)
        if name not in self._unread:
            return default
        value = self._unread.pop(name)
        if kinds and type(value) not in kinds:
            wanted = " or ".join(_KINDS.get(kind, "an object") for kind in kinds)
            raise ApiError(f"{name}={brief(value)} is invalid: use {wanted}", param=name)
        return value

    def require(self, name: str, *kinds: type) -> Any:
        if (value := self.take(name, *kinds)) is None:
            raise ApiError(f"{name} is required", param=name)
        return value

    def finish(self, neutral: Mapping[str, tuple[Any, ...]]) -> None:
        """Refuse the unread fields, except where `neutral` lists the value as having no effect."""
        for name, value in self._unread.items():
            if name not in neutral:
                try:
                    check_names([name[:60]], self._known, "field")
                except ValueError as error:
                    raise ApiError(str(error), param=name, code="unknown_parameter") from None
            elif value not in neutral[name]:
                raise ApiError(
                    f"{name}={brief(value)} is not supported: leave it out",
                    param=name,
                    code="unsupported_parameter",
                )
