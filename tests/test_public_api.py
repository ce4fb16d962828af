"""Pins what users' programs rely on: names, signatures, defaults, flags and routes.

After a deliberate addition, `python -m tests.test_public_api` rewrites the listing. A line that
changes or goes in its diff is likely to break somebody.
"""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import is_typeddict
from unittest.mock import MagicMock

import pytest

import jaxmind
from jaxmind.cli.commands import jaxmind as command_line
from jaxmind.config import EngineConfig

LISTINGS = Path(__file__).parent / "data"
PROTOCOLS = ("__call__", "__enter__", "__getitem__", "__iter__")


def signature(function):
    """Without annotations, which can change freely."""
    whole = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"]
    return str(whole.replace(parameters=bare, return_annotation=whole.empty))


def describe(name, thing):
    if not inspect.isclass(thing):
        yield f"{name}{signature(thing)}"
    elif issubclass(thing, Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in thing)
    elif is_typeddict(thing):
        yield from (f"{name}[{key!r}]" for key in thing.__annotations__)
    else:
        yield from constructor(name, thing)
        own = [base for base in thing.__mro__ if base.__module__.startswith("jaxmind")]
        members = {member for base in own for member in vars(base)}
        if issubclass(thing, dict):
            yield f"{name} is a dict"
        for member in sorted(members):
            if member.startswith("_") and member not in PROTOCOLS:
                continue
            value = inspect.getattr_static(thing, member)
            if isinstance(value, property | cached_property):
                yield f"{name}.{member}"
            elif isinstance(value, Callable | classmethod):
                yield f"{name}.{member}{signature(getattr(thing, member))}"


def constructor(name, kind):
    if not is_dataclass(kind):
        yield f"{name}{signature(kind)}"
        return
    positions = iter(range(len(fields(kind))))
    for field in fields(kind):
        if not field.name.startswith("_"):
            default = field.default_factory() if callable(field.default_factory) else field.default
            place = "" if field.kw_only else f" [{next(positions)}]"
            yield f"{name}.{field.name}{place}" + ("" if default is MISSING else f" = {default!r}")


def core():
    for name in jaxmind.__all__:
        yield from describe(name, getattr(jaxmind, name))
    yield from constructor("settings", EngineConfig)
    for name, command in sorted(command_line.commands.items()):
        for option in command.params:
            spellings = "/".join(option.opts + option.secondary_opts)
            has_default = isinstance(option.default, str | int | float) and option.default
            yield f"jaxmind {name} {spellings}" + (f" = {option.default!r}" if has_default else "")


def extras():
    from jaxmind.integrations import lm_eval, ray
    from jaxmind.server.app import create_app

    for route in create_app(MagicMock()).routes:
        yield f"{'/'.join(sorted(route.methods))} {route.path}"
    yield from describe("lm_eval.JaxmindLM", lm_eval.JaxmindLM)
    yield from describe("ray.GenerateStage", ray.GenerateStage)


@pytest.mark.parametrize("part", [core, pytest.param(extras, marks=pytest.mark.integration)])
def test_the_public_api_is_as_listed(part):
    assert list(part()) == (LISTINGS / f"api-{part.__name__}.txt").read_text().splitlines()


if __name__ == "__main__":
    for part in (core, extras):
        (LISTINGS / f"api-{part.__name__}.txt").write_text("\n".join(part()) + "\n")
