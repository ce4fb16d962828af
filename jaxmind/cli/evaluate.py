"""The `eval` subcommand."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from importlib import import_module
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import click

from jaxmind.cli.cluster import cluster_flags, in_process_zero
from jaxmind.cli.options import ENGINE_FIELDS, flags, resolve
from jaxmind.config import EngineConfig
from jaxmind.extras import require_extra

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

_USAGE = "jaxmind eval MODEL --tasks gsm8k, with no --model and no pretrained= in --model_args"


@click.command("eval", context_settings={"ignore_unknown_options": True})
@click.argument("model")
@click.argument("harness_arguments", nargs=-1, type=click.UNPROCESSED)
@cluster_flags
@flags(ENGINE_FIELDS)
def evaluate(model: str, harness_arguments: tuple[str, ...], **given: Any) -> None:
    """Run lm-evaluation-harness on MODEL.

    Name several checkpoints of one architecture to run them on one engine, and get one table.
    Flags that are not listed here go to `lm-eval run`, as in --tasks gsm8k --num_fewshot 5.
    """
    if model.startswith("-"):
        raise ValueError(f"name the model first, as in: {_USAGE}")
    settings, sampling = resolve(**given)
    if sampling:
        raise ValueError(
            f"tasks set their own sampling: move {', '.join(sampling)} to --gen_kwargs"
        )
    EngineConfig(**settings)
    require_extra("eval", "jaxmind eval", "lm_eval")
    others = [*takewhile(lambda argument: not argument.startswith("-"), harness_arguments)]
    flags_of_harness = harness_arguments[len(others) :]
    with in_process_zero(settings) as start_engine:
        if others:
            _compare([model, *others], settings, flags_of_harness, start_engine)
        else:
            with _starting_engines_with(start_engine, [model]):
                _run_harness(model, settings, flags_of_harness)


def _compare(
    models: list[str],
    settings: dict[str, Any],
    harness_arguments: Sequence[str],
    start_engine: Callable[..., "LLM"],
) -> None:
    """The harness's own command runs for each model, so that all its flags work."""
    from jaxmind.checkpoint.finding import find_model_or_base
    from jaxmind.integrations.checkpoint_series import EngineSeries, comparison_table

    for model in models:  # A mistyped name must not wait for the runs before it.
        find_model_or_base(model, EngineConfig(**settings))
    series = EngineSeries(start_engine)
    with _starting_engines_with(series.start, models) as runs:
        try:
            with closing(series), redirect_stdout(sys.stderr):
                for model in models:
                    _run_harness(model, settings, harness_arguments)
        finally:
            if runs:  # Also after a failure, since each run may have taken hours.
                click.echo(comparison_table(runs))


@contextmanager
def _starting_engines_with(
    start_engine: Callable[..., "LLM"], models: Sequence[str]
) -> Iterator[list[tuple[str, Any]]]:
    """The harness must run once for each of `models`, in order. Yields a list that gets each run's
    model and scores. The harness's command has no other way to take a running engine, or to give
    back its results."""
    import lm_eval

    runs: list[tuple[str, Any]] = []
    simple_evaluate, expected = lm_eval.simple_evaluate, iter(models)

    def on_our_engine(*, model: str, model_args: dict[str, Any], **keywords: Any) -> Any:
        # The user's flags come after ours, so those copied from an lm-eval command would win.
        if model != "jaxmind" or model_args["pretrained"] != next(expected):
            raise ValueError(f"another flag replaces the model: use {_USAGE}")
        results = simple_evaluate(
            model=model, model_args=model_args | {"start_engine": start_engine}, **keywords
        )
        if results:  # The harness gives none where LOCAL_RANK is set, and is not 0.
            results["config"]["model_args"] = model_args
            runs.append((model_args["pretrained"], {"results": results["results"]}))
        return results

    lm_eval.simple_evaluate = on_our_engine
    try:
        yield runs
    finally:
        lm_eval.simple_evaluate = simple_evaluate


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
