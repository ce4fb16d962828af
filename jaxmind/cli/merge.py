"""The `merge` subcommand."""

from pathlib import Path

import click

from jaxmind.cli.options import ONCE


@click.command()
@click.argument("parts", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    **ONCE,
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write: .parquet, or else JSON Lines.",
)
@click.option("--allow-missing", is_flag=True, help="Merge even if some rows have no record.")
@click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
def merge(parts: tuple[str, ...], output: Path, allow_missing: bool, overwrite: bool) -> None:
    """Join the outputs of `jaxmind batch` in the input's order, with each row once.

    PARTS are the outputs of one job's shards: files, a folder or a pattern.
    """
    from jaxmind.jobs.batch.find_inputs import find_parts
    from jaxmind.jobs.batch.merge import merge_parts

    found = find_parts(parts, output)
    merged = merge_parts(found, output, allow_missing=allow_missing, overwrite=overwrite)
    missing = f", {merged.missing:,} missing" if merged.missing else ""
    line = f"{merged.rows:,} rows are in {output}, {merged.failed:,} failed{missing}"
    click.echo(f"jaxmind: {line}", err=True)
