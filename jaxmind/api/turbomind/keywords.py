"""What LMDeploy's config records share."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any, Self

from jaxmind.validation import brief, check_names


class Keywords:
    """The base of a dataclass that a script may change, but not misspell."""

    __slots__ = ()

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        record: Any = cls
        check_names(keywords, [field.name for field in fields(record)], f"{cls.__name__} field")
        return super().__new__(cls)

    def _refuse_changes_to(self, names: Iterable[str]) -> None:
        record: Any = self
        for name in names:
            value, default = getattr(self, name), record.__dataclass_fields__[name].default
            if value != default:
                raise ValueError(f"{name}={brief(value)} is not supported: leave it at {default!r}")
