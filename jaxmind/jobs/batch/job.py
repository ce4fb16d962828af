"""Runs a batch job from wherever it stopped. It refuses what it must before the model loads."""

import json
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

import jaxmind
from jaxmind.checkpoint.finding import find_model
from jaxmind.config import EngineConfig
from jaxmind.jobs.batch.choosing import choose_format
from jaxmind.jobs.batch.feeder import Feeder, Line
from jaxmind.jobs.batch.fingerprint import (
    Fingerprint,
    describe_model,
    describe_settings,
    digest_file,
)
from jaxmind.jobs.batch.formats import Format
from jaxmind.jobs.batch.index import Index
from jaxmind.jobs.batch.input_file import TABLES, InputFile
from jaxmind.jobs.batch.journal import Journal
from jaxmind.jobs.batch.openai_format import OpenAIFormat
from jaxmind.jobs.batch.state import State, earlier_state, write_state
from jaxmind.protocol.plain import rehearse
from jaxmind.sampling_params import SamplingParams

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Job:
    model: str
    input: InputFile
    output: Path
    settings: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    chat: bool = False
    shard: int = 0
    shards: int = 1

    def __post_init__(self) -> None:
        if (suffix := self.output.suffix.lower()) in (*TABLES, ".gz"):
            raise ValueError(f"the output is JSON Lines, never {suffix}: name it .jsonl")


@dataclass
class Summary:
    rows: int  # Of this shard.
    done: int = 0  # By any run, the failed included.
    failed: int = 0
    resumed: int = 0  # Done by earlier runs.
    tokens: int = 0
    seconds: float = 0.0
    stopped_by: signal.Signals | None = None


class EngineFailure(RuntimeError):
    """Says nothing about any row, so a rerun takes up those that were under way."""


def run_job(job: Job) -> Summary:
    config = EngineConfig.from_keywords(dict(job.settings))
    form = choose_format(job.input, job.sampling, job.chat)
    index = Index(job.input, form)
    fingerprint = _fingerprint(job, config, form)
    index.check_unchanged()
    with closing(Journal(job.output)) as journal:
        earlier = earlier_state(journal, fingerprint)
        wanted, summary = _take_stock(job, journal, index, form)
        journal.drop_torn_line()
        if summary.done == summary.rows:
            return summary
        with jaxmind.LLM(job.model, **job.settings) as llm:
            rehearse(llm, SamplingParams(**job.sampling), job.chat)
            if earlier and summary.done:
                earlier.check_context(llm.max_model_len)
            else:
                write_state(job.output, State(fingerprint, llm.max_model_len))
            _generate(Feeder(llm, form, index.tasks(wanted)), journal, summary)
    return summary


def _fingerprint(job: Job, config: EngineConfig, form: Format) -> Fingerprint:
    settings = describe_settings(config, job.sampling)
    reading = {
        "content": digest_file(job.input.path),
        "prompt_column": job.input.prompt_column,
        "encoding": job.input.encoding,
        "chat": job.chat,
        "shard": f"{job.shard}/{job.shards}",
    }
    if isinstance(form, OpenAIFormat):  # Its defaults differ, so giving ours is a change.
        settings["max_tokens"] = job.sampling.get("max_tokens", "unset")
    source, _ = find_model(job.model, config)
    return {"model": describe_model(source, config), "input": reading, "settings": settings}


def _take_stock(
    job: Job, journal: Journal, index: Index, form: Format
) -> tuple[bytearray, Summary]:
    """A flag for each row number that is still to do, and the count so far."""
    ours = range(job.shard + 1, len(index) + 1, job.shards)
    wanted = bytearray(number in ours for number in range(len(index) + 1))
    summary = Summary(len(ours))
    for place, line in journal.lines():
        try:
            number, row_id, failed = form.receipt(json.loads(line))
            is_ours = number in ours and wanted[number] and row_id == index.id_of(number)
        except (ValueError, TypeError, KeyError):
            is_ours = False
        if not is_ours or not line.endswith(b"\n"):
            raise ValueError(
                f"line {place} of {journal.path} is damaged, repeated or not this job's: "
                "delete that line, or choose another output"
            )
        wanted[number] = False
        summary.done += 1
        summary.failed += failed
    summary.resumed = summary.done
    return wanted, summary


def _generate(feeder: Feeder, journal: Journal, summary: Summary) -> None:
    def write(lines: list[Line]) -> None:
        if lines:
            journal.append(b"".join(line.content for line in lines))
            summary.done += len(lines)
            summary.failed += sum(line.failed for line in lines)
            bar.set_postfix_str(f"{summary.failed} failed", refresh=False)
            bar.update(len(lines))

    started = time.monotonic()
    bar = tqdm(desc="Generating", total=summary.rows, initial=summary.done, unit="row", smoothing=0)
    with _catching_signals() as caught, bar:
        while not (feeder.finished or feeder.engine_failure or caught):
            write([*feeder.turn(_POLL_SECONDS)])
            journal.sync()
        write([*feeder.collect()])
        journal.sync(patience=0)  # Now, since closing the engine waits for its step.
    summary.tokens, summary.seconds = feeder.tokens, time.monotonic() - started
    if feeder.engine_failure:
        raise EngineFailure(
            f"stopped after {summary.done:,} of {summary.rows:,} rows, since "
            f"{feeder.engine_failure}; the same command resumes"
        )
    if summary.done < summary.rows:
        summary.stopped_by = caught[0]


@contextmanager
def _catching_signals() -> Iterator[list[signal.Signals]]:
    caught: list[signal.Signals] = []
    usual = {
        stop: signal.signal(stop, lambda number, _: caught.append(signal.Signals(number)))
        for stop in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield caught
    finally:
        for stop, handler in usual.items():
            signal.signal(stop, handler)
