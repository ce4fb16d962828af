"""The `eval` subcommand."""

import json
import sys
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from importlib import import_module
from itertools import takewhile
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

    Name several checkpoints of one architecture to run them on one engine, and get one table.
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
    others = [*takewhile(lambda argument: not argument.startswith("-"), harness_arguments)]
    if others:
        _compare([model, *others], settings, harness_arguments[len(others) :])
    else:
        _run_harness(model, settings, harness_arguments)


def _compare(models: list[str], settings: dict[str, Any], harness_arguments: Sequence[str]) -> None:
    """The harness's own command runs for each model, so that all its flags work."""
    import lm_eval

    from jaxmind.checkpoint.finding import find_model_or_base
    from jaxmind.integrations.checkpoint_series import EngineSeries, comparison_table

    for model in models:  # A mistyped name must not wait for the runs before it.
        find_model_or_base(model, EngineConfig(**settings))
    runs: list[tuple[str, Any]] = []
    simple_evaluate = lm_eval.simple_evaluate

    def on_shared_engine(*, model_args: dict[str, Any], **keywords: Any) -> Any:
        results = simple_evaluate(
            model_args=model_args | {"start_engine": series.start}, **keywords
        )
        results["config"]["model_args"] = model_args
        runs.append((model_args["pretrained"], {"results": results["results"]}))
        return results

    # The command has no other way to take a running engine, or to give back its results.
    lm_eval.simple_evaluate = on_shared_engine
    try:
        with closing(EngineSeries()) as series, redirect_stdout(sys.stderr):
            for model in models:
                _run_harness(model, settings, harness_arguments)
    finally:
        lm_eval.simple_evaluate = simple_evaluate
        if runs:  # Also after a failure, since each run may have taken hours.
            click.echo(comparison_table(runs))


def _run_harness(model: str, settings: dict[str, Any], harness_arguments: Sequence[str]) -> None:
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
