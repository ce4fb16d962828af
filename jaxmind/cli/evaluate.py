"""The `eval` subcommand."""

import json
import sys
from importlib import import_module
from typing import Any

import click

from jaxmind.cli.options import ENGINE_FIELDS, flags, resolve
from jaxmind.config import EngineConfig
from jaxmind.extras import require_extra


@click.command("eval", context_settings={"ignore_unknown_options": True})
@click.argument("model")
@click.argument("harness_arguments", nargs=-1, type=click.UNPROCESSED)
@flags(ENGINE_FIELDS)
def evaluate(model: str, harness_arguments: tuple[str, ...], **given: Any) -> None:
    """Run lm-evaluation-harness on MODEL.

    Flags that are not listed here go to `lm-eval run`, as in --tasks gsm8k --num_fewshot 5.
    """
    if model.startswith("-"):
        raise ValueError("name the model first, as in: jaxmind eval MODEL --tasks gsm8k")
    settings, sampling = resolve(**given)
    if sampling:
        raise ValueError(
            f"tasks set their own sampling: move {', '.join(sampling)} to --gen_kwargs"
        )
    EngineConfig(**settings)
    require_extra("eval", "jaxmind eval", "lm_eval")
    from lm_eval.__main__ import cli_evaluate

    # Importing registers the backend. lm-eval 0.4.13 does not read entry points.
    import_module("jaxmind.integrations.lm_eval")
    ours = ["--model", "jaxmind", "--model_args", json.dumps({"pretrained": model, **settings})]
    previous, sys.argv = sys.argv, ["jaxmind eval", "run", *ours, *harness_arguments]
    try:
        cli_evaluate()
    except ModuleNotFoundError as error:  # Many tasks need an extra of lm-eval's.
        raise click.ClickException(f"a task needs another package: {error}") from None
    finally:
        sys.argv = previous
