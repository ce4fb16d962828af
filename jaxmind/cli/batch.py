"""The `batch` subcommand."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxmind.cli.options import ENGINE_FIELDS, ONCE, SAMPLING_FIELDS, flags, resolve
from jaxmind.config import EngineConfig
from jaxmind.sampling_params import whole_answer_params

if TYPE_CHECKING:
    from jaxmind.jobs.batch.job import Summary

# The exit code when some rows failed. 1 means an unfinished job, and 2 a mistake in the command.
_ROWS_FAILED = 3


def _read_shard(_context: click.Context, _option: click.Parameter, text: str) -> tuple[int, int]:
    if (found := re.fullmatch(r"(\d+)/(\d+)", text)) and int(found[1]) < int(found[2]):
        return int(found[1]), int(found[2])
    raise click.BadParameter(f"{text!r} is not I/N with I from 0 to N-1, such as 0/8")


@click.command()
@click.argument("model")
@click.option(
    "-i",
    "--input",
    "inputs",
    required=True,
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Rows in .jsonl, .json, .csv, .tsv or .parquet, each perhaps with .gz. May be repeated.",
)
@click.option(
    "-o",
    "--output",
    **ONCE,
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The JSON Lines file to write, or to resume.",
)
@click.option("--prompt-column", metavar="NAME", help="The column that holds the prompts.", **ONCE)
@click.option(
    "--data-column",
    "data_columns",
    metavar="NAME",
    multiple=True,
    help="A column to copy, although a request has a field of its name.",
)
@click.option(
    "--setting-column",
    "setting_columns",
    metavar="NAME",
    multiple=True,
    help="A column such as n, stop or seed that is a request's field, and not data.",
)
@click.option("--chat", is_flag=True, help="Wrap each text prompt in the chat template.")
@click.option("--encoding", metavar="NAME", help="Of the input.  [default: utf-8]", **ONCE)
@click.option(
    "--shard",
    metavar="I/N",
    default="0/1",
    callback=_read_shard,
    help="Run every Nth row alone; I counts from 0. Each shard needs its own output.",
)
@flags(SAMPLING_FIELDS, ENGINE_FIELDS)
def batch(
    model: str,
    inputs: tuple[Path, ...],
    output: Path,
    prompt_column: str | None,
    data_columns: tuple[str, ...],
    setting_columns: tuple[str, ...],
    chat: bool,
    encoding: str | None,
    shard: tuple[int, int],
    **given: Any,
) -> None:
    """Complete every row of the input. If it is stopped, the same command resumes.

    Exits with 0 if every row succeeded, 3 if the job finished but some rows failed, and otherwise
    has not finished.
    """
    settings, sampling = resolve(**given)
    # Validate the options before the slow import of JAX.
    EngineConfig(**settings)
    whole_answer_params(sampling)
    from jaxmind.jobs.batch.job import EngineFailure, run_job
    from jaxmind.jobs.batch.spec import Job, ReadOptions

    reading = ReadOptions(
        prompt_column, encoding, chat, sorted(data_columns), sorted(setting_columns)
    )
    try:
        summary = run_job(Job(model, inputs, output, reading, settings, sampling, *shard))
    except EngineFailure as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"jaxmind: {_describe(summary, output)}", err=True)
    if summary.stopped_by:
        sys.exit(128 + summary.stopped_by)
    if summary.failed:
        sys.exit(_ROWS_FAILED)


def _describe(summary: "Summary", output: Path) -> str:
    line = f"{summary.done:,} of {summary.rows:,} rows are in {output}, {summary.failed:,} failed"
    if summary.resumed:
        line += f"; earlier runs did {summary.resumed:,}"
    if summary.cut:
        line += f"; {summary.cut:,} cut short by max_tokens or max_model_len"
    if seconds := summary.seconds:
        rows, tokens = (summary.done - summary.resumed) / seconds, summary.tokens / seconds
        line += f"; {rows:,.1f} rows/s, {tokens:,.0f} output tokens/s"
    if summary.stopped_by:
        line += f"; stopped by {summary.stopped_by.name}, and the same command resumes"
    return line
