"""The sampling fields that both endpoints share, in OpenAI's and vLLM's spellings."""

from dataclasses import fields
from typing import Any

from jaxmind.protocol.errors import RequestError
from jaxmind.protocol.fields import Fields
from jaxmind.sampling_params import SamplingParams

# These ask for arrays, which only a caller in Python can be given.
ARRAY_FIELDS = ("hidden_states", "prompt_hidden_states")
# What a row or an HTTP request may set.
REQUEST_FIELDS = tuple(f.name for f in fields(SamplingParams) if f.name not in ARRAY_FIELDS)

# The engine's loop looks for every stop after every token, while other requests wait.
MAX_STOPS, MAX_STOP_CHARS = 64, 1024

# SamplingParams would take any iterable for a list, and 1 for true.
_KINDS: dict[str, tuple[type, ...]] = {
    "stop": (str, list),
    "stop_token_ids": (list,),
    "bad_words": (list,),
    "ignore_eos": (bool,),
    "max_tokens": (int,),
}
_SHARED = [name for name in REQUEST_FIELDS if name != "logprobs"]
_GRAMMARS = {"json": "json_schema", "regex": "regex_schema", "choice": "choice", "grammar": "lark"}


def read_sampling(body: Fields) -> dict[str, Any]:
    """The keywords for SamplingParams that the body sets, except `logprobs`."""
    given = {name: body.take(name, *_KINDS.get(name, ())) for name in _SHARED}
    formats = [*filter(None, _vllm_formats(body))]
    if len(formats) + (given["response_format"] is not None) > 1:
        raise RequestError("give only one of response_format, structured_outputs and guided_*")
    if formats:
        [given["response_format"]] = formats
    return {name: value for name, value in given.items() if value is not None}


def check_stops(params: SamplingParams) -> None:
    stops = params.stop or ()
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARS for stop in stops):
        raise RequestError(
            f"stop may hold {MAX_STOPS} strings of up to {MAX_STOP_CHARS} characters", param="stop"
        )


def _vllm_formats(body: Fields) -> list[dict[str, Any] | None]:
    nested = Fields(body.take("structured_outputs", default={}), "structured_outputs")
    formats = [
        _response_format(kind, source)
        for name, kind in _GRAMMARS.items()
        for source in (nested.take(name), body.take(f"guided_{name}"))
    ]
    formats.append({"type": "json_object"} if nested.take("json_object", bool) else None)
    nested.finish({})
    return formats


def _response_format(kind: str, source: object) -> dict[str, Any] | None:
    if source is None:
        return None
    return {"type": kind, kind: {"schema": source} if kind == "json_schema" else source}
