"""The `serve` subcommand."""

import os
from typing import Any

import click

from jaxmind.cli.cluster import cluster_flags, in_process_zero
from jaxmind.cli.options import ENGINE_FIELDS, SAMPLING_FIELDS, ClickCommand, flags, resolve
from jaxmind.config import EngineConfig
from jaxmind.extras import require_extra
from jaxmind.server.listening import listen
from jaxmind.server.settings import API_KEY_VARIABLE, ServerSettings

_DEFAULT_FIELDS = {name: each for name, each in SAMPLING_FIELDS.items() if not each.shapes_response}
_SERVER_FLAGS = {
    "host": "The address to listen on.",
    "port": "0 takes any free one.",
    "max_body_bytes": "A larger request gets a 413.",
    "max_queue": "Sequences that may wait beyond those that can run. Then requests get a 429.",
    "shutdown_timeout": "Seconds that open requests get to finish after SIGTERM or Ctrl-C.",
}


def _server_flags(command: ClickCommand) -> ClickCommand:
    for name, help_text in reversed(_SERVER_FLAGS.items()):
        flag, default = f"--{name.replace('_', '-')}", getattr(ServerSettings, name)
        command = click.option(flag, default=default, show_default=True, help=help_text)(command)
    return command


@click.command()
@click.argument("model")
@click.option("--served-model-name", help="The name that clients ask for.  [default: MODEL]")
@click.option("--api-key", help=f"Require this bearer token.  [default: ${API_KEY_VARIABLE}]")
@_server_flags
@cluster_flags
@flags(_DEFAULT_FIELDS, ENGINE_FIELDS)
def serve(model: str, served_model_name: str | None, api_key: str | None, **given: Any) -> None:
    """Answer OpenAI's completions and chat completions over HTTP.

    Sampling flags are defaults, which a request overrides. As in OpenAI's API, a completion
    that is no chat has 16 tokens unless either of them sets max_tokens.
    """
    chosen = {name: given.pop(name) for name in _SERVER_FLAGS}
    engine, sampling = resolve(**given)
    if unused := [name for name in sampling if name not in _DEFAULT_FIELDS]:
        raise ValueError(f"{unused[0]} is for each request to set: take it out of the preset")
    settings = ServerSettings(
        served_model_name=served_model_name or model,
        # Not click's `envvar`, which would treat an empty key as no key.
        api_key=os.environ.get(API_KEY_VARIABLE) if api_key is None else api_key,
        defaults=sampling,
        **chosen,
    )
    if settings.served_model_name in (EngineConfig(**engine).lora_modules or ()):
        raise ValueError(
            f"{settings.served_model_name!r} names the model and an adapter: rename one"
        )
    require_extra("serve", "jaxmind serve", "fastapi", "uvicorn", "prometheus_client")
    with (
        in_process_zero(engine) as start_engine,
        listen(settings) as listener,
        start_engine(model, **{"max_model_len": None, **engine}) as llm,
    ):
        from jaxmind.server.running import serve_until_signal

        serve_until_signal(llm, settings, listener)
