"""Flags that take a text or some JSON, either on the command line or from a file."""

import json
import os
import re
from pathlib import Path
from typing import Any

import click

from jaxmind.validation import brief

_MAX_BYTES = 1 << 22
_FILE_NAME = re.compile(r"[^\s{}]+\.(txt|md|json|ya?ml|j2|jinja2?|tmpl|prompt)|(\.\.?|~)/[^\s{}]+")
_SCHEMA_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_SCHEMA_KEYWORDS = {"properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


class Text(click.ParamType):
    name = "TEXT|FILE"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        name = os.path.expanduser(value.removeprefix("@"))
        if not os.path.exists(name) or os.path.isdir(name):
            if _FILE_NAME.fullmatch(value):
                self.fail(f"there is no file {name}", param, ctx)
            return value
        with Path(name).open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if ctx:
            files_read(ctx).append(Path(name))
        if len(content) > _MAX_BYTES:
            self.fail(f"{name} is larger than {_MAX_BYTES >> 20} MiB", param, ctx)
        try:
            text = content.decode(json.detect_encoding(content))
        except UnicodeDecodeError:
            self.fail(f"{name} is not UTF-8: save it as UTF-8", param, ctx)
        if not text.strip():
            self.fail(f"{name} is empty", param, ctx)
        # Editors end a file with a line break, which would change the prompt's last token.
        return re.sub("\r\n?", "\n", text).removesuffix("\n")


class Json(Text):
    name = "JSON|FILE"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        try:
            return json.loads(super().convert(value, param, ctx))
        except (ValueError, RecursionError) as error:
            self.fail(f"{brief(value)} is not JSON, or a file of it: {error}", param, ctx)


def files_read(context: click.Context) -> list[Path]:
    """The files from which this command's flags took their values."""
    return context.meta.setdefault(__name__, [])


def as_response_format(given: object) -> object:
    """Wrap a bare JSON Schema, or OpenAI's named one. Anything else is left for the usual check."""
    if not isinstance(given, dict):
        return given
    kind = given.get("type")
    has_schema_keyword = kind is None and bool(given.keys() & _SCHEMA_KEYWORDS)
    if isinstance(kind, list) or kind in _SCHEMA_TYPES or has_schema_keyword:
        return {"type": "json_schema", "json_schema": {"schema": given}}
    if kind is None and "schema" in given:
        return {"type": "json_schema", "json_schema": given}
    return given
