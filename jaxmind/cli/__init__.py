"""The `jaxmind` command. Results go to standard output; progress and errors to standard error."""

import logging
import sys
from collections.abc import Sequence

import click

from jaxmind.cli.commands import jaxmind


def main(arguments: Sequence[str] | None = None) -> None:
    logging.basicConfig(format="jaxmind: %(message)s")
    logging.getLogger("jaxmind").setLevel(logging.INFO)
    try:
        jaxmind.main(arguments, prog_name="jaxmind", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (ValueError, OSError, MemoryError) as error:
        _fail(str(error), 1)
    except click.Abort:
        _fail("interrupted", 130)


def _fail(message: str, status: int) -> None:
    click.echo(f"jaxmind: error: {' '.join(message.split())}", err=True)
    sys.exit(status)
