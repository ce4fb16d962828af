"""The `jaxmind` command. Results go to standard output; progress and errors to standard error."""

import _thread
import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import click

from jaxmind.cli.commands import jaxmind

# XLA gives this status to errors of several types, and to requests that it ends.
_EXHAUSTED = "RESOURCE_EXHAUSTED"
_SAVE_MEMORY = (
    "free some, lower --max-num-batched-tokens or --gpu-memory-utilization, or use a smaller model"
)


def main(arguments: Sequence[str] | None = None) -> None:
    logging.basicConfig(format="jaxmind: %(message)s")
    logging.getLogger("jaxmind").setLevel(logging.INFO)
    try:
        with _resend_dropped_interrupts():
            jaxmind.main(arguments, prog_name="jaxmind", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted", 130)
    except MemoryError as error:
        _fail(str(error) or f"out of memory: {_SAVE_MEMORY}")
    except (ValueError, OSError, RuntimeError) as error:
        if _EXHAUSTED in str(error):
            _fail(f"out of memory: {_SAVE_MEMORY} ({str(error).splitlines()[0]})")
        if isinstance(error, RuntimeError):  # A fault of ours, which needs its traceback.
            raise
        _fail(str(error))


@contextmanager
def _resend_dropped_interrupts() -> Iterator[None]:
    """Python drops a Ctrl-C that lands in a callback of the garbage collector, and JAX has one."""

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is KeyboardInterrupt:
            # From here it would only be dropped again.
            threading.Timer(0.05, _thread.interrupt_main).start()
        else:
            previous(dropped)

    previous, sys.unraisablehook = sys.unraisablehook, hook
    try:
        yield
    finally:
        sys.unraisablehook = previous


def _fail(message: str, status: int = 1) -> NoReturn:
    click.echo(f"jaxmind: error: {' '.join(message.split())}", err=True)
    sys.exit(status)
