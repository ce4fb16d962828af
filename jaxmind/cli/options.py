"""Makes a flag of every engine and sampling field, and merges the flags over a YAML preset."""

import json
import re
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, TypeVar

import click
import yaml

from jaxmind.config import EngineConfig
from jaxmind.sampling_params import SamplingParams
from jaxmind.shipped import CONFIGS
from jaxmind.validation import check_names

Command = TypeVar("Command", bound=Callable[..., Any])

ENGINE_FIELDS = {field.name: field for field in fields(EngineConfig) if field.metadata}
SAMPLING_FIELDS = {field.name: field for field in fields(SamplingParams) if field.metadata}

_MAX_PRESET_BYTES = 1 << 20
_SPECIAL_FLAGS: dict[str, dict[str, Any]] = {
    "stop": {"multiple": True},
    "bad_words": {"multiple": True},
    "stop_token_ids": {"multiple": True, "type": int},
    "devices": {"multiple": True, "type": int},
    "kvcache_memory_fraction": {"type": float},
    **{
        name: {"type": json.loads, "metavar": "JSON"}
        for name in ("logit_bias", "response_format", "hf_overrides")
    },
}


def flags(*groups: dict[str, Field[Any]]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for field in reversed([field for group in groups for field in group.values()]):
            command = _flag(field)(command)
        described = "A YAML file of these settings, or a preset's name. Flags override it."
        return click.option("--config", metavar="FILE", help=described)(command)

    return decorate


def resolve(config: str | None, **given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The engine's and the sampler's keywords."""
    merged = read_preset(config) if config else {}
    merged |= {name: value for name, value in given.items() if value not in (None, ())}
    engine = {name: value for name, value in merged.items() if name in ENGINE_FIELDS}
    return engine, {name: value for name, value in merged.items() if name in SAMPLING_FIELDS}


def read_preset(name: str) -> dict[str, Any]:
    presets = {path.stem: path for path in sorted((CONFIGS / "presets").glob("*.yaml"))}
    path = Path(name) if Path(name).is_file() else presets.get(name, Path(name))
    if not path.exists():
        raise ValueError(f"--config {name} is neither a file nor one of {', '.join(presets)}")
    with path.open("rb") as file:
        content = file.read(_MAX_PRESET_BYTES + 1)
    if len(content) > _MAX_PRESET_BYTES:
        raise ValueError(f"{path} is larger than 1 MiB, the limit for a preset")
    try:
        settings = yaml.load(content, _PresetLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict | None):
        raise ValueError(f"{path} must hold settings, one `name: value` to a line")
    named = {str(key).replace("-", "_"): value for key, value in (settings or {}).items()}
    check_names(named, ENGINE_FIELDS | SAMPLING_FIELDS, f"setting in {path}:")
    return named


class _PresetLoader(yaml.SafeLoader):
    """Refuses a setting given twice, where YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if (name := str(key.value).replace("-", "_")) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} sets {name} again")
            seen.add(name)
        return super().construct_mapping(node, deep)


# YAML 1.1 would read 1e-6 as a string.
_PresetLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), list("-+0123456789.")
)


def _flag(field: Field[Any]) -> Callable[[Command], Command]:
    name, described = field.name.replace("_", "-"), field.metadata["help"]
    if field.default not in (None, ()):
        described += f"  [default: {field.default}]"
    # No flag has a default of its own, or it would hide the preset's value.
    if field.type is bool:
        return click.option(f"--{name}/--no-{name}", default=None, help=described)
    kind = int if field.type in (int, int | None) else float if field.type is float else str
    return click.option(
        f"--{name}", help=described, **_SPECIAL_FLAGS.get(field.name, {"type": kind})
    )
