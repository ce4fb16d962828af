"""The `bench` subcommand."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from jaxmind.cli.options import ENGINE_FIELDS, flags, resolve
from jaxmind.jobs.peers import PEERS
from jaxmind.jobs.workloads import BASIC_KINDS, STANDARD

if TYPE_CHECKING:
    from jaxmind.jobs.bench import BenchResult


@click.command()
@click.argument("workloads", nargs=-1)
@click.option("--model", help="Run on this model in place of the random-weight shapes.")
@click.option("--pipeline", is_flag=True, help="Go through pipeline(), with its defaults, not LLM.")
@click.option(
    "--engine", type=click.Choice(["jaxmind", *PEERS]), default="jaxmind", help="What to time."
)
@click.option(
    "--adapters",
    type=click.IntRange(0, 256),
    default=0,
    help="Spread the requests over so many random adapters, of rank --max-lora-rank or 32.",
)
@click.option("--json", "as_json", is_flag=True, help="Print each result as a line of JSON.")
@flags(ENGINE_FIELDS)
def bench(
    workloads: tuple[str, ...],
    model: str | None,
    pipeline: bool,
    engine: str,
    adapters: int,
    as_json: bool,
    **given: Any,
) -> None:
    """Measure tokens per second against the device's roofline, or those of an installed peer.

    WORKLOADS are mixed, single, few, some, prefill, score, long, rollout, shared, filtered or
    schema. Unless --model is given, each ends in a shape: -0.6b, -8b, -9b, -30b-a3b,
    -gemma4-26b-a4b or -glm-4.7-flash, each optionally with -fp8; or -8b-int4, -30b-a3b-int4 or
    -gpt-oss-20b. On those, schema downloads SmolLM2's tokenizer.
    """
    from jaxmind.jobs.bench import run_benchmarks
    from jaxmind.jobs.bench_peer import obstacle, run_peer

    settings, sampling = resolve(**given)
    if sampling:
        click.echo(
            f"jaxmind: workloads fix their own sampling; not using {', '.join(sampling)}", err=True
        )
    defaults = BASIC_KINDS if model else STANDARD
    if engine == "jaxmind":
        results = run_benchmarks(
            workloads or defaults, model, settings, pipeline=pipeline, adapters=adapters
        )
    elif pipeline or adapters:
        unused = "pipeline" if pipeline else "adapters"
        raise ValueError(f"{engine} runs with its own defaults: leave out {unused}")
    else:
        names = workloads or [name for name in defaults if not obstacle(engine, name)]
        results = run_peer(engine, names, model, settings)
    for result in results:
        rate = {"tokens_per_second": result.tokens / result.seconds}
        print(json.dumps(asdict(result) | rate) if as_json else _describe(result), flush=True)


def _describe(result: "BenchResult") -> str:
    line = f"{result.workload}: {result.tokens / result.seconds:,.0f} tokens/s"
    setting = result.device
    if (roofline := result.roofline_seconds) and (ceilings := result.ceilings):
        line += (
            f", {roofline / result.seconds:.0%} of the roofline's {result.tokens / roofline:,.0f}"
        )
        setting += f": {ceilings.bytes_per_second / 1e9:,.0f} GB/s"
        setting += f", {ceilings.flops_per_second / 1e12:.3g} TFLOP/s"
    if (update := result.adapter_update_seconds) is not None:
        setting += f"; an adapter's update takes {1000 * update:.0f} ms"
    return f"{line} ({setting}; {result.engine} started in {result.startup_seconds:.0f} s)"
