"""The flags that run a command over several processes, and how such a command begins and ends."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

import jaxmind
from jaxmind.cli.options import ClickCommand
from jaxmind.config import EngineConfig

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM
    from jaxmind.jobs.cluster.roles import Leader

logger = logging.getLogger(__name__)

_FLAGS: dict[str, dict[str, Any]] = {
    "distributed": {
        "is_flag": True,
        "default": None,
        "help": "Run one engine over several processes. Slurm gives the next three their defaults.",
    },
    "coordinator-address": {"metavar": "HOST:PORT", "help": "Where process 0 awaits the others."},
    "num-processes": {"type": click.IntRange(1), "metavar": "N", "help": "How many there are."},
    "process-id": {"type": click.IntRange(0), "metavar": "I", "help": "This one's, from 0."},
}
_MAY_DIFFER = ("download_dir",)
_SECRET = ("api_key",)


def cluster_flags(command: ClickCommand) -> ClickCommand:
    def keep(context: click.Context, option: click.Parameter, value: Any) -> None:
        context.meta.setdefault(__name__, {})[option.name] = value

    for flag, details in reversed(_FLAGS.items()):
        command = click.option(f"--{flag}", expose_value=False, callback=keep, **details)(command)
    return command


@contextmanager
def in_process_zero(settings: Mapping[str, Any]) -> Iterator[Callable[..., "LLM"]]:
    """Yields what starts an engine, as `LLM` does. Any other process never gets to the block: it
    takes part in those engines, and exits when process 0 leaves the block."""
    if (leader := _join_or_follow(settings)) is None:
        yield lambda model, **keywords: jaxmind.LLM(model, **keywords)
        return
    import jax

    from jaxmind.engine.cluster.group import ProcessLost
    from jaxmind.jobs.cluster.joining import sizes_for

    try:
        sizes = sizes_for(jax.device_count(), settings)
        logger.info("Using tensor_parallel_size=%d and data_parallel_size=%d", *sizes.values())
        yield leader.start_engine
    except BaseException as error:
        leader.finish(*_outcome(error))
        if isinstance(error, ProcessLost) or (isinstance(error, RuntimeError) and leader.failure):
            raise click.ClickException(str(error)) from None  # It needs no traceback.
        raise
    leader.finish(int(bool(failure := leader.failure)), failure or "")
    if failure:
        raise click.ClickException(failure)


def _join_or_follow(settings: Mapping[str, Any]) -> "Leader | None":
    """None for a command that runs in one process."""
    context = click.get_current_context()
    given = context.meta[__name__]
    if all(value is None or value is False for value in given.values()):
        return None
    from jaxmind.jobs.cluster import joining, roles

    place = joining.find_place(
        given["coordinator_address"], given["num_processes"], given["process_id"]
    )
    if place.num_processes == 1:
        return None
    joining.join(place, EngineConfig(**settings))
    arguments = {"--num-processes": place.num_processes, **_arguments(context)}
    group = roles.agreeing_group(context.command_path, arguments | {"--config": _digest(settings)})
    return roles.follow(group) if place.process_id else roles.Leader(group)


def _arguments(context: click.Context) -> dict[str, Any]:
    """Those to compare, under the names that the user knows."""
    found = {}
    for parameter in context.command.params:
        if (name := parameter.name) in context.params and name not in (*_MAY_DIFFER, "config"):
            value = context.params[name]
            shown = parameter.opts[-1] if isinstance(parameter, click.Option) else name.upper()
            found[shown] = _digest({name: value}) if name in _SECRET else str(value)
    return found


def _digest(values: Mapping[str, Any]) -> bytes:
    compared = sorted(item for item in values.items() if item[0] not in _MAY_DIFFER)
    return hashlib.sha256(ascii(compared).encode()).digest()


def _outcome(error: BaseException) -> tuple[int, str]:
    """The exit status that `error` will give, and what to tell the other processes' users."""
    if isinstance(error, SystemExit):
        if isinstance(error.code, str):
            return 1, error.code
        return (error.code, f"exited with {error.code}: see its log") if error.code else (0, "")
    if isinstance(error, KeyboardInterrupt):
        return 130, "interrupted"
    if isinstance(error, click.ClickException):
        return error.exit_code, error.format_message()
    return 1, str(error) or repr(error)
