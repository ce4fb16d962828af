"""vLLM's way to ask for a grammar, and its translation into a `response_format`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from jaxmind.response_format import copy_response_format, read_response_format
from jaxmind.validation import brief, check_flag, check_names

# Each way to give a grammar, with its type in a `response_format`.
_TYPES = {
    "json": "json_schema",
    "regex": "regex_schema",
    "choice": "choice",
    "grammar": "grammar",
    "json_object": "json_object",
}


@dataclass(frozen=True)
class StructuredOutputsParams:
    """Give exactly one of the first five."""

    json: str | Mapping[str, Any] | type | None = None  # A schema, or a pydantic model.
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # GBNF or Lark.
    json_object: bool | None = None
    # What these two turn off is never on.
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: None = None
    structural_tag: None = None
    _response_format: Mapping[str, Any] = field(init=False, repr=False, compare=False)

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        names = [each.name for each in fields(cls) if each.init]
        check_names(keywords, names, "StructuredOutputsParams field")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in ("whitespace_pattern", "structural_tag"):
            if (value := getattr(self, name)) is not None:
                raise ValueError(
                    f"{name}={brief(value)} is not supported: write a Lark grammar with %json in "
                    "it, and give that as grammar"
                )
        for name in ("disable_any_whitespace", "disable_additional_properties"):
            check_flag(name, getattr(self, name))
        check_flag("json_object", self.json_object or False)
        given = [name for name in _TYPES if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            raise ValueError(f"StructuredOutputsParams takes exactly one of {', '.join(_TYPES)}")
        response_format = self._translate(given[0])
        read_response_format(response_format)
        object.__setattr__(self, "_response_format", copy_response_format(response_format))

    @property
    def response_format(self) -> Mapping[str, Any]:
        return self._response_format

    def _translate(self, name: str) -> dict[str, Any]:
        kind, value = _TYPES[name], getattr(self, name)
        if name == "json_object":
            return {"type": kind}
        if name == "json":
            is_model = hasattr(value, "model_json_schema")
            value = {"schema": value.model_json_schema() if is_model else value}
        return {"type": kind, kind: value}
