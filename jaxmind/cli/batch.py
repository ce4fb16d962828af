"""The `batch` subcommand."""

import glob
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxmind.cli.cluster import cluster_flags, in_process_zero
from jaxmind.cli.documents import Json, Text, files_read
from jaxmind.cli.options import ENGINE_FIELDS, ONCE, SAMPLING_FIELDS, chat_flags, flags, resolve
from jaxmind.config import EngineConfig
from jaxmind.protocol.job_parser import ChatDefaults
from jaxmind.sampling_params import whole_answer_params

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM
    from jaxmind.jobs.batch.job import Summary
    from jaxmind.jobs.batch.spec import Job

# The exit code when some rows failed. 1 means an unfinished job, and 2 a mistake in the command.
_ROWS_FAILED = 3


def _read_shard(_context: click.Context, _option: click.Parameter, text: str) -> tuple[int, int]:
    if (found := re.fullmatch(r"(\d+)/(\d+)", text)) and int(found[1]) < int(found[2]):
        return int(found[1]), int(found[2])
    raise click.BadParameter(f"{text!r} is not I/N with I from 0 to N-1, such as 0/8")


def _check_inputs(names: tuple[str, ...]) -> None:
    for name in names:
        if not (os.path.exists(name) or glob.glob(os.path.expanduser(name), recursive=True)):
            message = f"{name} does not exist, and matches no file"
            raise click.BadParameter(message, param_hint=["-i", "--input"])


def _names_an_input(argument: str) -> bool:
    """Of several processes, only the first need have the file."""
    if os.path.exists(argument) or argument.startswith("-"):
        return os.path.isfile(argument)
    from jaxmind.jobs.batch.input_file import SUFFIXES, suffix_of

    return suffix_of(Path(argument)) in SUFFIXES


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A shell turns `-i *.csv` into one flag and many files. MODEL is never a file."""
        spelled: list[str] = []
        for argument in args:
            follows_an_input = spelled[-2:-1] in (["-i"], ["--input"])
            if follows_an_input and _names_an_input(argument):
                spelled.append("-i")
            spelled.append(argument)
        return super().parse_args(ctx, spelled)


@click.command(cls=_Command)
@click.argument("model")
@click.option(
    "-i",
    "--input",
    "inputs",
    required=True,
    multiple=True,
    metavar="PATH",
    help="Files, a folder or a pattern: .jsonl, .json, .csv, .tsv, .xlsx, .txt or .parquet, each "
    "perhaps with .gz. May be repeated.",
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
    "--id-column", metavar="NAME", help="The column that holds the ids.  [default: id]", **ONCE
)
@click.option(
    "--prompt-template",
    type=Text(),
    help="Builds each prompt from the row's columns, as in 'Translate: {text}', or in Jinja.",
    **ONCE,
)
@click.option("--sheet", metavar="NAME", help="The sheet of a workbook to read.", **ONCE)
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
@chat_flags
@click.option("--tools", type=Json(), help="A list of tools, in OpenAI's form.", **ONCE)
@click.option(
    "--tool-choice", metavar="NAME", help="auto, none, required, or a tool's name.", **ONCE
)
@click.option("--encoding", metavar="NAME", help="Of the input.  [default: detected]", **ONCE)
@click.option("--retry-failed", is_flag=True, help="Also run the failed and cut rows again.")
@click.option(
    "--shard",
    metavar="I/N",
    default="0/1",
    callback=_read_shard,
    help="Run every Nth row alone; I counts from 0. Each shard needs its own output.",
)
@cluster_flags
@flags(SAMPLING_FIELDS, ENGINE_FIELDS)
def batch(
    model: str,
    inputs: tuple[str, ...],
    output: Path,
    prompt_column: str | None,
    id_column: str | None,
    prompt_template: str | None,
    sheet: str | None,
    data_columns: tuple[str, ...],
    setting_columns: tuple[str, ...],
    chat: bool,
    system: str | None,
    chat_template_kwargs: Any,
    tools: Any,
    tool_choice: str | None,
    encoding: str | None,
    retry_failed: bool,
    shard: tuple[int, int],
    **given: Any,
) -> None:
    """Complete every row of the input. If it is stopped, the same command resumes.

    Exits with 0 if every row succeeded, 3 if the job finished but some rows failed, and otherwise
    has not finished.
    """
    settings, sampling = resolve(**given)
    sampling |= _tool_fields(tools, tool_choice)
    # Validate the options before the slow import of JAX.
    EngineConfig(**settings)
    whole_answer_params(sampling)
    chat_defaults = ChatDefaults(system, chat_template_kwargs)
    with in_process_zero(settings) as start_engine:
        _check_inputs(inputs)
        from jaxmind.jobs.batch.find_inputs import find_inputs
        from jaxmind.jobs.batch.spec import Job, ReadOptions

        reading = ReadOptions(
            prompt_column,
            encoding,
            chat,
            sorted(data_columns),
            sorted(setting_columns),
            sheet,
            prompt_template,
            id_column,
        )
        files = find_inputs(inputs, output, files_read(click.get_current_context()))
        job = Job(
            model, files, output, reading, settings, sampling, *shard, chat_defaults, retry_failed
        )
        _run(job, start_engine)


def _run(job: "Job", start_engine: Callable[..., "LLM"]) -> None:
    from jaxmind.jobs.batch.job import EngineFailure, run_job

    try:
        summary = run_job(job, start_engine)
    except EngineFailure as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"jaxmind: {_describe(summary, job.output)}", err=True)
    if summary.stopped_by:
        sys.exit(128 + summary.stopped_by)
    if summary.failed:
        sys.exit(_ROWS_FAILED)


def _tool_fields(tools: Any, choice: str | None) -> dict[str, Any]:
    fields = {} if tools is None else {"tools": tools}
    if choice in ("auto", "none", "required"):
        fields["tool_choice"] = choice
    elif choice is not None:
        fields["tool_choice"] = {"type": "function", "function": {"name": choice}}
    return fields


def _describe(summary: "Summary", output: Path) -> str:
    line = f"{summary.done:,} of {summary.rows:,} rows are in {output}, {summary.failed:,} failed"
    if summary.resumed:
        line += f"; earlier runs did {summary.resumed:,}"
    if summary.cut:
        line += f"; {summary.cut:,} cut short by max_tokens or max_model_len"
    if summary.unfinished:
        line += f"; {summary.unfinished:,} ended while thinking, with no answer"
    if seconds := summary.seconds:
        rows, tokens = (summary.done - summary.resumed) / seconds, summary.tokens / seconds
        line += f"; {rows:,.1f} rows/s, {tokens:,.0f} output tokens/s"
    if summary.stopped_by:
        line += f"; stopped by {summary.stopped_by.name}, and the same command resumes"
    elif summary.failed or summary.cut or summary.unfinished:
        line += "; --retry-failed runs such rows again"
    return line
