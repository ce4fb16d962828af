"""The `generate` and `chat` subcommands."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from jaxmind.cli.options import (
    ENGINE_FIELDS,
    ONCE,
    SAMPLING_FIELDS,
    chat_flags,
    flags,
    resolve,
    start_llm,
)
from jaxmind.outputs import Completion
from jaxmind.protocol.job_parser import ChatDefaults
from jaxmind.protocol.plain import check_samples
from jaxmind.sampling_params import SamplingParams, whole_answer_params
from jaxmind.text.replies.style import ReplyStyle

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

# Plain text output cannot show these, so they need --json.
_JSON_ONLY_FIELDS = ("logprobs", "prompt_logprobs", "logprobs_mode")
# These commands offer no tools.
_FIELDS = {name: each for name, each in SAMPLING_FIELDS.items() if name != "tool_call_parser"}
# Nothing here chooses among named adapters. --lora-path applies one.
_ENGINE_FIELDS = {name: each for name, each in ENGINE_FIELDS.items() if name != "lora_modules"}
_CHAT_FIELDS = {k: v for k, v in _FIELDS.items() if k not in (*_JSON_ONLY_FIELDS, "n")}


@click.command()
@click.argument("model")
@click.option(
    "--prompt", required=True, help="The text to continue; - reads standard input.", **ONCE
)
@click.option("--chat", "as_chat", is_flag=True, help="Wrap the prompt in the chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole output as JSON at the end.")
@chat_flags
@flags(_FIELDS, _ENGINE_FIELDS)
def generate(
    model: str,
    prompt: str,
    as_chat: bool,
    as_json: bool,
    system: str | None,
    chat_template_kwargs: Any,
    **given: Any,
) -> None:
    """Stream the continuation of one prompt."""
    settings, sampling = resolve(**given)
    whole_answer_params(sampling)  # Validate before the model loads.
    if not as_json and (unseen := [name for name in _JSON_ONLY_FIELDS if name in sampling]):
        raise ValueError(f"{unseen[0]} shows only in JSON: add --json")
    as_chat |= bool(ChatDefaults(system, chat_template_kwargs))
    text = sys.stdin.read() if prompt == "-" else prompt
    with start_llm(model, settings) as llm:
        params = whole_answer_params({**llm.sampling_defaults, **sampling})
        request: str | list[int] = text
        if as_chat:
            asked = [*_opening(system), _message("user", text)]
            [request] = llm.encode_chats([asked], chat_template_kwargs, truncate_for=params)
        if not as_json:
            _print_stream(llm, request, params)
            return
        [output] = llm.generate([request], params, use_tqdm=False)
        # Flush now. If the pipe is closed, a flush at exit would print Python's own error.
        print(json.dumps(asdict(output), ensure_ascii=False), flush=True)
        _check_finish_reasons(output.samples, params)


@click.command()
@click.argument("model")
@chat_flags
@flags(_CHAT_FIELDS, _ENGINE_FIELDS)
def chat(model: str, system: str | None, chat_template_kwargs: Any, **given: Any) -> None:
    """Talk to a model, one line a turn. /clear starts afresh; /exit or Ctrl-D ends it."""
    settings, sampling = resolve(**given)
    if unused := sorted(sampling.keys() - _CHAT_FIELDS.keys()):
        raise ValueError(f"chat has no use for {unused[0]}: take it out of the preset")
    whole_answer_params(sampling)  # Validate before the model loads.
    variables = ChatDefaults(system, chat_template_kwargs).chat_template_kwargs
    initial_history = _opening(system)
    with start_llm(model, settings) as llm:
        params = whole_answer_params({**llm.sampling_defaults, **sampling})
        # Fail now if it cannot chat.
        llm.encode_chats([[*initial_history, _message("user", "")]], variables)
        history = initial_history
        while (line := _read_turn()) not in (None, "/exit"):
            if line == "/clear":
                history = initial_history
            elif line:
                history = _take_turn(llm, history, line, params, variables)


def _check_finish_reasons(samples: Sequence[Completion], params: SamplingParams) -> None:
    check_samples(samples, params)
    if any(sample.finish_reason == "length" for sample in samples):
        click.echo("jaxmind: the output was cut short by max_tokens or max_model_len", err=True)


def _print_stream(llm: "LLM", prompt: str | list[int], params: SamplingParams) -> str:
    """Print the first sample as it grows, then any others. Returns the first."""
    texts, final_deltas = [""] * params.n, []
    splits = bool(llm.codec and ReplyStyle(llm.codec).has_headers) and params.separate_reasoning
    is_thinking = False
    try:
        for delta in llm.stream([prompt], params):
            text = delta.content if splits else delta.text
            texts[delta.sample] += text
            if delta.sample == 0:
                if splits and delta.reasoning:
                    click.echo(delta.reasoning, nl=False, err=True)
                    is_thinking = True
                if is_thinking and (text or delta.finish_reason):
                    click.echo(err=True)
                    is_thinking = False
                print(text, end="", flush=True)
            if delta.error:
                raise ValueError(delta.error)
            if delta.finish_reason:
                final_deltas.append(delta)
    finally:
        if texts[0]:
            print(flush=True)
    for text in texts[1:]:
        print("---", text, sep="\n")
    _check_finish_reasons(final_deltas, params)
    return texts[0]


def _take_turn(
    llm: "LLM",
    history: list[dict[str, str]],
    line: str,
    params: SamplingParams,
    variables: Mapping[str, Any] | None,
) -> list[dict[str, str]]:
    """A turn that fails or is interrupted leaves the conversation as it was."""
    asked = [*history, _message("user", line)]
    try:
        [prompt] = llm.encode_chats([asked], variables, truncate_for=params)
        reply = _print_stream(llm, prompt, params)
    except ValueError as error:
        click.echo(f"jaxmind: {error} (/clear starts afresh)", err=True)
    except KeyboardInterrupt:
        click.echo("jaxmind: interrupted", err=True)
    else:
        return [*asked, _message("assistant", reply)]
    return history


def _read_turn() -> str | None:
    if sys.stdin.isatty():
        click.echo("> ", nl=False, err=True)
    line = sys.stdin.readline()
    return line.rstrip("\r\n") if line else None


def _opening(system: str | None) -> list[dict[str, str]]:
    return [_message("system", system)] if system else []


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
