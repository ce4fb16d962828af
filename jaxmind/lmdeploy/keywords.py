"""What LMDeploy's config records share: a keyword that they lack, or do not honour, is an error."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import fields
from typing import Any, ClassVar, Self

from jaxmind.validation import brief, check_names


class Keywords:
    """The base of a mutable dataclass that refuses unknown keywords and attributes."""

    __slots__ = ()
    __dataclass_fields__: ClassVar[dict[str, Any]]
    # From `LLM`'s name for a field to this record's, for "did you mean". The closest name by
    # its letters would often be the wrong one.
    _synonyms: ClassVar[Mapping[str, str]] = {}
    _remedies: ClassVar[Mapping[str, str]] = {}  # What to use in place of an unsupported field.

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        what = f"{cls.__name__} field"
        if name := next((name for name in keywords if name in cls._synonyms), None):
            raise ValueError(f"unknown {what} {name!r}; did you mean {cls._synonyms[name]!r}?")
        check_names(keywords, cls._field_names(), what)
        return super().__new__(cls)

    @classmethod
    def check_beside(
        cls, keywords: Iterable[str], valid: Collection[str], call: Callable[..., object]
    ) -> None:
        """Check the extra keywords of `call`. One that belongs in this record is pointed there."""
        for name in keywords:
            if name in valid:
                continue
            if (field := cls._synonyms.get(name, name)) in cls._field_names():
                raise ValueError(f"unknown keyword {name!r}: use {cls.__name__}({field}=...)")
            parameters = inspect.signature(call).parameters.values()
            named = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
            check_names([name], [*valid, *named], "keyword")

    @classmethod
    def _field_names(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    def _refuse_changes_to(self, names: Iterable[str]) -> None:
        for name in names:
            value, default = getattr(self, name), self.__dataclass_fields__[name].default
            if value != default:
                remedy = self._remedies.get(name, f"leave it at {default!r}")
                raise ValueError(f"{name}={brief(value)} is not supported: {remedy}")
