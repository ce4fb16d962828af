"""One declaration gives a setting its check, its flag and its roles."""

from dataclasses import dataclass

import click
import pytest
from click.testing import CliRunner

from jaxmind.cli.options import flags
from jaxmind.config import EngineConfig
from jaxmind.sampling_params import SamplingParams
from jaxmind.setting_kinds import integer, optional
from jaxmind.settings import names_where, setting, settings_of, values_where


@dataclass(frozen=True, kw_only=True)
class Extended(EngineConfig):
    draft_tokens: int | None = setting(None, optional(integer(1, 8)), "Tokens to propose.")
    undeclared: int = 0


def test_a_new_setting_is_checked():
    assert Extended(draft_tokens=8).draft_tokens == 8
    with pytest.raises(ValueError, match="draft_tokens=9 is invalid: use an integer from 1 to 8"):
        Extended(draft_tokens=9)


def test_a_new_setting_gets_a_flag():
    @click.command()
    @flags({"draft_tokens": settings_of(Extended)["draft_tokens"]})
    def command(config, draft_tokens):
        click.echo(repr(draft_tokens))

    assert CliRunner().invoke(command, ["--draft-tokens", "3"]).output == "3\n"
    assert "Tokens to propose." in CliRunner().invoke(command, ["--help"]).output


@pytest.mark.parametrize("name", ["draft_tokens", "undeclared"])
def test_a_setting_without_roles_gets_the_safe_ones(name):
    assert name in values_where(Extended(), lambda each: each.changes_results)
    assert name in values_where(Extended(), lambda each: each.shapes_programs)
    assert name not in names_where(Extended, lambda each: each.always_stored)
    assert name not in names_where(Extended, lambda each: each.pipeline_keyword)


@pytest.mark.parametrize("record", [EngineConfig, SamplingParams])
def test_every_setting_refuses_a_value_of_the_wrong_kind(record):
    for name in settings_of(record):
        with pytest.raises(ValueError, match=f"^{name}=<object .* is invalid: "):
            record(**{name: object()})
