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

# XLA puts this status in out-of-memory errors, which can be of several types. It also appears in
# the error of a request that ran out of memory.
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
        if isinstance(error, RuntimeError):  # This is a bug in jaxmind, so show its traceback.
            raise
        _fail(str(error))


@contextmanager
def _resend_dropped_interrupts() -> Iterator[None]:
    """Python ignores a Ctrl-C that arrives during a garbage collector's callback, and JAX has such
    a callback. This sends the interrupt again."""

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is KeyboardInterrupt:
            # Use a timer: an interrupt raised inside this hook would be ignored too.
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
