"""The subcommands. Each imports JAX only once its arguments have been checked."""

import click

from jaxmind import __version__
from jaxmind.cli.batch import batch
from jaxmind.cli.bench import bench
from jaxmind.cli.convert import convert
from jaxmind.cli.evaluate import evaluate
from jaxmind.cli.generate import chat, generate
from jaxmind.cli.merge import merge
from jaxmind.cli.serve import serve


@click.group(
    commands=[batch, bench, chat, convert, evaluate, generate, merge, serve],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
def jaxmind() -> None:
    """A fast LLM inference engine in JAX. MODEL is a folder or a Hugging Face hub id."""
