"""How a field of EngineConfig or SamplingParams describes itself.

Checks, flags, fingerprints and LMDeploy's names all come from these descriptions, so adding a
setting takes one declaration. Each role defaults to the answer that is safe if it is forgotten.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from jaxmind.setting_kinds import Kind
from jaxmind.validation import plain_number

_UNCHECKED = Kind(lambda _name, value: value)
_declared: dict[type, dict[str, "Setting"]] = {}  # Each assignment to a field looks here.


@dataclass(frozen=True)
class Setting:
    default: Any
    kind: Kind
    help: str | None = None  # Without it, the setting has no flag and no key in a preset.

    # For both records.
    lmdeploy_name: str | None = None  # Where LMDeploy has the setting under another name.
    command_default: str | None = None  # For --help, where the commands' default is another.
    none_is_default: bool = False  # None is accepted, and replaced by the default.
    # False if it changes at most the rounding, or shows in the model's own fingerprint. A batch
    # job may then resume, and lm-eval reuse its cache, under another value.
    changes_results: bool = True
    # A batch job stores it even at its default. Leave this off for a new setting, or the
    # fingerprint of every stored job would change.
    always_stored: bool = False

    # For EngineConfig.
    shapes_programs: bool = True  # If not, engines that differ in it share stored programs.
    sizes_pool: bool = False  # At most one of these settings may be given.
    pipeline_keyword: bool = False  # TurboMind lacks it, so `Engine` and `pipeline` take it.

    # For SamplingParams.
    model_default: bool = False  # A model's generation_config.json may give its default.
    shapes_response: bool = False  # So only a request may set it, and not the server's flags.
    returns_arrays: bool = False  # So a batch row or an HTTP request may not set it.
    python_only: bool = False  # A batch row or an HTTP request does not have it as a field.

    def checked(self, name: str, value: Any) -> Any:
        """The value to keep. Raises ValueError if it is invalid."""
        if value is self.default or (value is None and self.none_is_default):
            return self.default
        return self.kind.check(name, plain_number(value))


def setting(default: Any, kind: Kind, help: str | None = None, **roles: Any) -> Any:
    """A dataclass field that carries its Setting. `roles` are that record's other fields."""
    return field(default=default, metadata={"setting": Setting(default, kind, help, **roles)})


def settings_of(record_type: type) -> dict[str, Setting]:
    """By name, in order. A field that was declared without `setting` has the default roles."""
    if record_type not in _declared:
        _declared[record_type] = {
            each.name: each.metadata.get("setting") or Setting(each.default, _UNCHECKED)
            for each in fields(record_type)
        }
    return _declared[record_type]


def names_where(record_type: type, has_role: Callable[[Setting], object]) -> tuple[str, ...]:
    return tuple(name for name, each in settings_of(record_type).items() if has_role(each))


def values_where(record: object, has_role: Callable[[Setting], object]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names_where(type(record), has_role)}


def lmdeploy_names(record_type: type) -> dict[str, str]:
    """LMDeploy's name for each setting that it calls something else."""
    settings = settings_of(record_type)
    return {name: each.lmdeploy_name for name, each in settings.items() if each.lmdeploy_name}


def check_settings(record: object) -> None:
    """Check each field of a frozen record, and store the value that its check returns."""
    for name, each in settings_of(type(record)).items():
        object.__setattr__(record, name, each.checked(name, getattr(record, name)))
