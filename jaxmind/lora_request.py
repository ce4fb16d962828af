"""How a caller names a LoRA adapter."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from jaxmind.setting_kinds import Kind
from jaxmind.validation import brief, check_int, check_names


@dataclass(frozen=True)
class LoRARequest:
    """The adapter in a PEFT folder or hub repository. Without a `lora_path`, the one that the
    engine knows by this name. Adapters are told apart by content, so the id is only a label."""

    lora_name: str
    lora_int_id: int = 1
    lora_path: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_adapter_name("lora_name", self.lora_name)
        check_int("lora_int_id", self.lora_int_id, 1)
        if self.lora_path is not None:
            _check_path("lora_path", self.lora_path)


def check_adapter_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ValueError(f"{what}={brief(name)} is invalid: use a string that is not empty")
    return name


def check_known_adapter(name: str, known: Collection[str]) -> None:
    if not known:
        raise ValueError(
            f"unknown adapter {brief(name)}; there are none: name each with lora_modules"
        )
    if name not in known:
        check_names([name[:200] + "..." * (len(name) > 200)], known, "adapter")


def _check_path(what: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ValueError(f"{what}={brief(path)} is invalid: use an adapter's folder or hub id")
    return os.fspath(path)


def _check_modules(what: str, given: Any) -> dict[str, str]:
    """A mapping, or as flags give it, strings of the form NAME=PATH."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        items = given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(item, str) and "=" in item for item in items):
            raise ValueError(f"{what}={brief(given)} is invalid: use a dict, or NAME=PATH for each")
        pairs = [item.split("=", 1) for item in items]
    modules: dict[str, str] = {}
    for name, path in pairs:
        if check_adapter_name(f"a name in {what}", name) in modules:
            raise ValueError(f"{what} has {name!r} twice: give each adapter a name of its own")
        modules[name] = _check_path(f"{what}[{name!r}]", path)
    return modules


ADAPTER_PATH = Kind(_check_path)
ADAPTER_PATHS = Kind(_check_modules, is_list=True)
