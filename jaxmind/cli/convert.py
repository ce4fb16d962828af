"""The `convert` subcommand."""

import signal
from typing import Any

import click

from jaxmind.cli.options import ENGINE_FIELDS, flags, resolve
from jaxmind.config import EngineConfig

_SOURCE_FIELDS = {
    name: ENGINE_FIELDS[name]
    for name in ("revision", "download_dir", "model_format", "hf_overrides", "trust_remote_code")
}


@click.command()
@click.argument("model")
@click.argument("out")
@click.option(
    "--quantize", type=click.Choice(["int4", "fp8", "mxfp4"]), help="Round the blocks' weights."
)
@click.option(
    "--group-size",
    type=int,
    help="Inputs that share an int4 scale: 32, 64, 128, or -1 for all.  [default: 128]",
)
@click.option("--keep-mtp", is_flag=True, help="Keep the MTP head, for speculation.")
@click.option("--force", is_flag=True, help="Replace OUT if it exists.")
@flags(_SOURCE_FIELDS)
def convert(
    model: str,
    out: str,
    quantize: str | None,
    group_size: int | None,
    keep_mtp: bool,
    force: bool,
    **given: Any,
) -> None:
    """Write a self-contained Orbax checkpoint to the folder OUT."""
    settings, sampling = resolve(**given)
    if unused := sorted((settings | sampling).keys() - _SOURCE_FIELDS.keys()):
        raise ValueError(f"convert has no use for {unused[0]}: take it out of the preset")
    if group_size is not None and quantize != "int4":
        raise ValueError("--group-size needs --quantize int4")
    from jaxmind.jobs.convert import convert

    config = EngineConfig(**settings)
    # Treat SIGTERM as Ctrl-C, so that it too removes the half-written checkpoint.
    previous = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        convert(
            model,
            out,
            config,
            quantize=quantize,
            group_size=group_size,
            keep_mtp=keep_mtp,
            force=force,
        )
    finally:
        signal.signal(signal.SIGTERM, previous)
