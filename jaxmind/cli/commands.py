"""The subcommands. Each imports JAX only once its arguments have been checked."""

import json
import signal
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

import jaxmind as package
from jaxmind.cli.options import ENGINE_FIELDS, SAMPLING_FIELDS, flags, resolve
from jaxmind.config import EngineConfig
from jaxmind.jobs.peers import PEERS
from jaxmind.jobs.workloads import BASIC_KINDS, STANDARD
from jaxmind.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM
    from jaxmind.jobs.bench import Result

# These have nowhere to appear in plain text.
_REPORTING = ("logprobs", "prompt_logprobs", "logprobs_mode")
_CHAT_FIELDS = {k: v for k, v in SAMPLING_FIELDS.items() if k not in (*_REPORTING, "n")}
_CHAT_MAX_TOKENS = 512
_SOURCE_FIELDS = {
    name: ENGINE_FIELDS[name]
    for name in ("revision", "download_dir", "model_format", "hf_overrides", "trust_remote_code")
}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package.__version__)
def jaxmind() -> None:
    """A fast LLM inference engine in JAX. MODEL is a folder or a Hugging Face hub id."""


@jaxmind.command()
@click.argument("model")
@click.option("--prompt", required=True, help="The text to continue; - reads standard input.")
@click.option("--chat", "as_chat", is_flag=True, help="Wrap the prompt in the chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole output as JSON at the end.")
@flags(SAMPLING_FIELDS, ENGINE_FIELDS)
def generate(model: str, prompt: str, as_chat: bool, as_json: bool, **given: Any) -> None:
    """Stream the continuation of one prompt."""
    settings, sampling = resolve(**given)
    params = SamplingParams(**sampling)
    if not as_json and (unseen := [name for name in _REPORTING if name in sampling]):
        raise ValueError(f"{unseen[0]} shows only in JSON: add --json")
    text = sys.stdin.read() if prompt == "-" else prompt
    with package.LLM(model, **settings) as llm:
        request = llm.encode_chats([[_message("user", text)]])[0] if as_chat else text
        if not as_json:
            _print_stream(llm, request, params)
            return
        [output] = llm.generate([request], params, use_tqdm=False)
        print(json.dumps(asdict(output), ensure_ascii=False))
        if errors := [sample.error for sample in output.samples if sample.error]:
            raise ValueError(errors[0])


@jaxmind.command()
@click.argument("model")
@click.option("--system", help="A system message.")
@flags(_CHAT_FIELDS, ENGINE_FIELDS)
def chat(model: str, system: str | None, **given: Any) -> None:
    """Talk to a model, one line a turn. /clear forgets the conversation; /exit or Ctrl-D ends it.

    Here --max-tokens defaults to 512.
    """
    settings, sampling = resolve(**given)
    if unused := sorted(sampling.keys() - _CHAT_FIELDS.keys()):
        raise ValueError(f"chat has no use for {unused[0]}: take it out of the preset")
    params = SamplingParams(**{"max_tokens": _CHAT_MAX_TOKENS, **sampling})
    opening = [_message("system", system)] if system else []
    with package.LLM(model, **settings) as llm:
        llm.encode_chats([[*opening, _message("user", "")]])  # Fail now if it cannot chat.
        history = opening
        while (line := _read_turn()) not in (None, "/exit"):
            if line == "/clear":
                history = opening
            elif line:
                history = _take_turn(llm, history, line, params)


@jaxmind.command()
@click.argument("workloads", nargs=-1)
@click.option("--model", help="Run on this model in place of the random-weight shapes.")
@click.option("--pipeline", is_flag=True, help="Go through pipeline(), with its defaults, not LLM.")
@click.option(
    "--engine", type=click.Choice(["jaxmind", *PEERS]), default="jaxmind", help="What to time."
)
@click.option("--json", "as_json", is_flag=True, help="Print each result as a line of JSON.")
@flags(ENGINE_FIELDS)
def bench(
    workloads: tuple[str, ...],
    model: str | None,
    pipeline: bool,
    engine: str,
    as_json: bool,
    **given: Any,
) -> None:
    """Measure tokens per second against the device's roofline, or those of an installed peer.

    WORKLOADS are mixed, single, prefill, filtered or schema, with -0.6b, -8b or -8b-int4 unless
    --model is given. Without it, schema downloads SmolLM2's tokenizer.
    """
    from jaxmind.jobs.bench import run_benchmarks
    from jaxmind.jobs.bench_peer import run_peer, suits_peers

    settings, sampling = resolve(**given)
    if sampling:
        click.echo(
            f"jaxmind: workloads fix their own sampling; not using {', '.join(sampling)}", err=True
        )
    usual = BASIC_KINDS if model else STANDARD
    if engine == "jaxmind":
        results = run_benchmarks(workloads or usual, model, settings, pipeline=pipeline)
    elif ours := [*settings, *["pipeline"] * pipeline]:
        raise ValueError(f"{engine} runs with its own defaults: leave out {', '.join(ours)}")
    else:
        results = run_peer(engine, workloads or list(filter(suits_peers, usual)), model)
    for result in results:
        rate = {"tokens_per_second": result.tokens / result.seconds}
        print(json.dumps(asdict(result) | rate) if as_json else _describe(result), flush=True)


@jaxmind.command()
@click.argument("model")
@click.argument("out")
@click.option("--quantize", type=click.Choice(["int4"]), help="Round the blocks' weights.")
@click.option(
    "--group-size",
    type=int,
    help="Inputs that share a scale: 32, 64, 128, or -1 for all.  [default: 128]",
)
@click.option("--force", is_flag=True, help="Replace OUT if it exists.")
@flags(_SOURCE_FIELDS)
def convert(
    model: str, out: str, quantize: str | None, group_size: int | None, force: bool, **given: Any
) -> None:
    """Write a self-contained Orbax checkpoint to the folder OUT."""
    settings, sampling = resolve(**given)
    if unused := sorted((settings | sampling).keys() - _SOURCE_FIELDS.keys()):
        raise ValueError(f"convert has no use for {unused[0]}: take it out of the preset")
    if group_size is not None and not quantize:
        raise ValueError("--group-size needs --quantize int4")
    from jaxmind.jobs.convert import convert

    size = (128 if group_size is None else group_size) if quantize else None
    # Like Ctrl-C, a polite kill should take the half-written draft with it.
    usual = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        convert(model, out, EngineConfig(**settings), group_size=size, force=force)
    finally:
        signal.signal(signal.SIGTERM, usual)


def _describe(result: "Result") -> str:
    line, setting = (
        f"{result.workload}: {result.tokens / result.seconds:,.0f} tokens/s",
        result.device,
    )
    if (floor := result.roofline_seconds) and (ceilings := result.ceilings):
        line += f", {floor / result.seconds:.0%} of the roofline's {result.tokens / floor:,.0f}"
        setting += f": {ceilings.bytes_per_second / 1e9:,.0f} GB/s"
        setting += f", {ceilings.flops_per_second / 1e12:.3g} TFLOP/s"
    return f"{line} ({setting}; {result.engine} started in {result.startup_seconds:.0f} s)"


def _print_stream(llm: "LLM", prompt: str | list[int], params: SamplingParams) -> str:
    """Print the first sample as it grows, then any others. Returns the first."""
    texts = [""] * params.n
    try:
        for delta in llm.stream([prompt], params):
            texts[delta.sample] += delta.text
            if delta.sample == 0:
                print(delta.text, end="", flush=True)
            if delta.error:
                raise ValueError(delta.error)
    finally:
        if texts[0]:
            print(flush=True)
    for text in texts[1:]:
        print("---", text, sep="\n")
    return texts[0]


def _take_turn(
    llm: "LLM", history: list[dict[str, str]], line: str, params: SamplingParams
) -> list[dict[str, str]]:
    """A turn that fails or is interrupted leaves the conversation as it was."""
    asked = [*history, _message("user", line)]
    try:
        reply = _print_stream(llm, llm.encode_chats([asked])[0], params)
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


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
