"""Holds the product to its jaxtyping annotations, whenever an annotated function is traced or run.

Only shapes and dtypes are checked, so NumPy's and abstract arrays may stand in for JAX's. Other
types are left to mypy: a checker of those would turn bad input away before the product could.
"""

import inspect
import types
from functools import cache, wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Union, get_args, get_origin

import jaxtyping
from jaxtyping import AbstractArray, install_import_hook, jaxtyped


def check_on_import():
    modules = []
    for package in ("jaxmind", "pallas_kernels"):
        folder = Path(find_spec(package).origin).parent
        for path in folder.rglob("*.py"):
            if "from jaxtyping import" in path.read_text(encoding="utf-8"):
                parts = path.relative_to(folder.parent).with_suffix("").parts
                modules.append(".".join(parts).removesuffix(".__init__"))
    install_import_hook(modules, f"{__name__}.checked")
    jaxtyping.jaxtyped = _where_annotated


def _where_annotated(*, typechecker):
    """The hook would wrap every function, which is slow, and hides a Triton kernel's globals."""

    def decorate(target):
        has_shapes = any(map(_has_shape, target.__annotations__.values()))
        return jaxtyped(target, typechecker=typechecker) if has_shapes else target

    return decorate


def checked(function):
    """The type checker that jaxtyping calls. It keeps the sizes of named axes during a call."""
    hints = {name: hint for name, hint in function.__annotations__.items() if _has_shape(hint)}
    if not hints:
        return function
    signature = inspect.signature(function)

    @wraps(function)
    def check_and_call(*arguments, **keywords):
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            _check(name, value, hints.get(name))
        result = function(*arguments, **keywords)
        _check("the result", result, hints.get("return"))
        return result

    return check_and_call


def _check(name, value, hint):
    origin, parts = get_origin(hint), get_args(hint)
    if _is_array(hint):
        if hasattr(value, "dtype") and not isinstance(value, _of_any_class(hint)):
            raise TypeError(f"{name} is {value.dtype}{list(value.shape)}, not {hint.__name__}")
    elif origin in (Union, types.UnionType):
        # `Float[Array | np.ndarray, ...]` is a union too.
        errors = [_error(name, value, part) for part in parts if _has_shape(part)]
        if errors and all(errors):
            raise errors[0]
    elif origin is tuple and isinstance(value, tuple) and ... not in parts:
        for item, part in zip(value, parts, strict=False):
            _check(name, item, part)
    elif parts and isinstance(value, list | tuple) and not _is_record(origin):
        for item in value:
            _check(name, item, parts[0])
    elif _is_record(hint) and isinstance(value, hint):
        with jaxtyped("context"):  # A record names its axes for itself.
            for field, part in hint.__annotations__.items():
                _check(f"{name}.{field}", getattr(value, field), part)


def _error(name, value, hint):
    try:
        return _check(name, value, hint)
    except TypeError as error:
        return error


def _has_shape(hint):
    parts = hint.__annotations__.values() if _is_record(hint) else get_args(hint)
    return _is_array(hint) or any(map(_has_shape, parts))


def _is_array(hint):
    return isinstance(hint, type) and issubclass(hint, AbstractArray)


def _is_record(hint):
    """jaxtyping checks a dataclass when it is made, but not a NamedTuple."""
    return isinstance(hint, type) and issubclass(hint, tuple) and hasattr(hint, "_fields")


@cache
def _of_any_class(hint):
    return hint.dtype[Any, hint.dim_str]
