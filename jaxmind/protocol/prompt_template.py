"""Builds a prompt from a row's columns. Only the template is evaluated: a cell is a value, and its
braces stay text."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
import jinja2.meta
import jinja2.nodes
import jinja2.sandbox

from jaxmind.protocol.cells import from_text, is_blank
from jaxmind.protocol.columns import find_columns
from jaxmind.validation import brief

_JINJA = re.compile(r"\{%|\{\{-?\s*[\w(]")
_PLACEHOLDER = re.compile(r"\{([^\W\d](?:[\w -]*\w)?)\}")
# Fields of Python's str.format that are more than a name, such as {choices[0]} or {price:.2f}.
_EXPRESSION = re.compile(r"\{[^\W\d]\w*(\[\w+\]|\.\w+|![rs]|:[.,<>][\w.,%]+)+\}")
_LIST_FILTERS = ("join", "first", "last", "map", "list", "sort", "items", "dictsort")


class PromptTemplate:
    """Text with `{column}` placeholders, in which other braces are plain text, or Jinja."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._jinja: jinja2.Template | None = None
        self._containers: set[str] = set()
        names = _PLACEHOLDER.findall(source)
        if _JINJA.search(source):
            environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
                undefined=jinja2.StrictUndefined, finalize=_as_text, keep_trailing_newline=True
            )
            # Keep the row's order of keys, and write "é" as it is.
            environment.filters["tojson"] = _as_json
            try:
                self._jinja = environment.from_string(source)
            except jinja2.TemplateSyntaxError as error:
                raise ValueError(f"line {error.lineno} of the prompt template: {error}") from None
            tree = environment.parse(source)
            self._containers = {*_containers(tree)}
            # Jinja's functions, such as range and namespace, are columns unless they are called.
            called = {getattr(call.node, "name", None) for call in tree.find_all(jinja2.nodes.Call)}
            for function in environment.globals.keys() - called:
                del environment.globals[function]
            names = sorted(jinja2.meta.find_undeclared_variables(tree))
        elif found := _EXPRESSION.search(source):
            raise ValueError(
                f"{found[0]} in the prompt template is not a column's name: write the template in "
                "Jinja, as in {{ choices[0] }}"
            )
        if not names:
            raise ValueError(
                f"the prompt template {brief(source)} names no column: write one as {{question}}"
            )
        self.columns: tuple[str, ...] = tuple(dict.fromkeys(names))

    def render(self, cells: Mapping[str, Any]) -> str:
        """Raises ValueError if the row does not fit the template."""
        values = {name: cells[found] for name, found in find_columns(cells, self.columns).items()}
        if self._jinja is None and (missing := [c for c in self.columns if c not in values]):
            raise ValueError(
                f"the prompt template needs the column {missing[0]!r}, and the row has "
                f"{brief([*cells])}"
            )
        if all(map(is_blank, values.values())):
            raise ValueError(f"the row has no {' or '.join(self.columns)} for the prompt template")
        if self._jinja is None:
            return _PLACEHOLDER.sub(lambda found: _as_text(values[found[1]]), self._source)
        for name in self._containers & values.keys():
            # A table holds a list as JSON text, and a loop over that would take its characters.
            if isinstance(parsed := from_text(values[name]), list | dict):
                values[name] = parsed
        try:
            return self._jinja.render({k: "" if is_blank(v) else v for k, v in values.items()})
        except Exception as error:  # A filter can raise anything for a cell of the wrong type.
            raise ValueError(
                f"the prompt template fails on a row that has {brief([*cells])}: {error}"
            ) from None


def _containers(tree: jinja2.nodes.Template) -> Iterator[str]:
    """The variables that the template uses as lists or objects."""
    for node in tree.find_all(jinja2.nodes.Node):
        match node:
            case jinja2.nodes.For(iter=jinja2.nodes.Name(name=name)):
                yield name
            case jinja2.nodes.Getitem(node=jinja2.nodes.Name(name=name), arg=jinja2.nodes.Const()):
                yield name
            case jinja2.nodes.Getattr(node=jinja2.nodes.Name(name=name)):
                if not hasattr(str, node.attr):
                    yield name
            case jinja2.nodes.Filter(node=jinja2.nodes.Name(name=name)):
                if node.name in _LIST_FILTERS:
                    yield name


def _as_text(value: Any) -> str:
    if isinstance(value, list | dict):
        return _as_json(value)
    return "" if is_blank(value) else str(value)


def _as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)
