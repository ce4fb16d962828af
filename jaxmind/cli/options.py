"""Makes a flag of every engine and sampling field, and merges the flags over a YAML preset."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
import yaml

import jaxmind
from jaxmind._package import CONFIGS
from jaxmind.cli.documents import Json, Text, as_response_format
from jaxmind.config import EngineConfig
from jaxmind.sampling_params import SamplingParams
from jaxmind.settings import Setting, settings_of
from jaxmind.validation import check_names

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

ClickCommand = TypeVar("ClickCommand", bound=Callable[..., Any])

ENGINE_FIELDS = {name: each for name, each in settings_of(EngineConfig).items() if each.help}
SAMPLING_FIELDS = {name: each for name, each in settings_of(SamplingParams).items() if each.help}

_MAX_PRESET_BYTES = 1 << 20


def _only_one(_context: click.Context, _option: click.Parameter, values: tuple[Any, ...]) -> Any:
    if len(values) > 1:
        raise click.BadParameter(f"it is given {len(values)} times: give it once")
    return values[0] if values else None


# For an option that names an input, of which click would silently keep only the last.
ONCE: dict[str, Any] = {"multiple": True, "callback": _only_one}


def flags(*groups: dict[str, Setting]) -> Callable[[ClickCommand], ClickCommand]:
    def decorate(command: ClickCommand) -> ClickCommand:
        for name, setting in reversed([item for group in groups for item in group.items()]):
            command = _flag(name, setting)(command)
        help_text = "A YAML file of these settings, or a preset's name. Flags override it."
        return click.option("--config", metavar="FILE", help=help_text, **ONCE)(command)

    return decorate


def chat_flags(command: ClickCommand) -> ClickCommand:
    variables = "Variables for the chat template, such as enable_thinking."
    command = click.option("--chat-template-kwargs", type=Json(), help=variables, **ONCE)(command)
    return click.option("--system", type=Text(), help="A system message.", **ONCE)(command)


def resolve(config: str | None, **given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The engine's and the sampler's keywords: the preset `config`, overridden by the flags."""
    merged = read_preset(config) if config else {}
    merged |= {name: value for name, value in given.items() if value not in (None, ())}
    if "response_format" in merged:
        merged["response_format"] = as_response_format(merged["response_format"])
    engine = {name: value for name, value in merged.items() if name in ENGINE_FIELDS}
    return engine, {name: value for name, value in merged.items() if name in SAMPLING_FIELDS}


def start_llm(model: str, settings: Mapping[str, Any]) -> "LLM":
    return jaxmind.LLM(model, **{"max_model_len": None, **settings})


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


def _flag(name: str, setting: Setting) -> Callable[[ClickCommand], ClickCommand]:
    flag, kind, help_text = name.replace("_", "-"), setting.kind, setting.help
    if setting.default not in (None, ()):
        help_text = f"{help_text}  [default: {setting.command_default or setting.default}]"
    # No flag has a default of its own, or it would hide the preset's value.
    if kind.parse is bool:
        return click.option(f"--{flag}/--no-{flag}", default=None, help=help_text)
    parse = Json() if kind.parse is json.loads else kind.parse
    return click.option(f"--{flag}", type=parse, multiple=kind.is_list, help=help_text)
